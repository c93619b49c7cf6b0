"""What an embedder adds where no rule knows a sentence's words."""

import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from tellwhy.errors import ModelError
from tellwhy.events.memories import Entry
from tellwhy.memory.embedder import Embedder, Floats

_RIDGE = 0.05
_SURELY = 0.15


class Meaning:
    """Where there is no embedder, or it fails, the words are left to go by."""

    def __init__(self, embedder: Callable[[], Embedder | None]) -> None:
        self._embedder = embedder

    def likeness(self, text: str, entries: Sequence[Entry]) -> list[float]:
        """Say how far each is more like a text than unrelated ones are, in standard deviations."""
        with suppress(ModelError):
            if embedder := self._embedder():
                wanted, *others = embedder.embed([text, *(entry.text for entry in entries)])
                usual, spread = embedder.baseline
                return [
                    0 if wanted is None or one is None else (float(wanted @ one) - usual) / spread
                    for one in others
                ]
        return []

    def lastingness(self, text: str) -> float:
        """Return about 1 for a text like the lasting examples, and -1 for one like the passing."""
        return self._between(text, "lasting", "passing")

    def asks_to_forget(self, text: str) -> bool:
        return self._between(text, "forgetting", "other_business") > _SURELY

    def _between(self, text: str, one: str, other: str) -> float:
        with suppress(ModelError):
            if (embedder := self._embedder()) and (fitted := _fitted(embedder, one, other)):
                (vector,), (centre, weights) = embedder.embed([text]), fitted
                return -1 if vector is None else float((vector - centre) @ weights)
        return -1


@lru_cache(maxsize=8)
def _fitted(embedder: Embedder, one: str, other: str) -> tuple[Floats, Floats] | None:
    """Fit a ridge regression to the examples. It is made anew for each embedder, as they differ."""
    examples = tomllib.loads(Path(__file__).with_name("examples.toml").read_text("utf-8"))
    labelled = [
        (vector, label)
        for name, label in ((one, 1), (other, -1))
        for vector in embedder.embed(examples[name].strip().splitlines())
        if vector is not None
    ]
    if not labelled:
        return None
    vectors, labels = map(np.array, zip(*labelled, strict=True))
    centred = vectors - (centre := vectors.mean(0))
    gram = centred @ centred.T
    ridge = _RIDGE * len(labels) ** 0.5 * max(float(gram.diagonal().mean()), 1e-6)
    return centre, centred.T @ np.linalg.solve(gram + ridge * np.eye(len(labels)), labels)
