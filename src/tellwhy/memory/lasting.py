"""Judge by its meaning whether a sentence is of the lasting sort, where no rule knows its words."""

import tomllib
from functools import lru_cache
from pathlib import Path

import numpy as np

from tellwhy.memory.embedder import Embedder, Floats

_RIDGE = 0.05


def lastingness(embedder: Embedder, text: str) -> float:
    """Return about 1 for a text like the lasting examples, and -1 for one like the passing ones."""
    (vector,), fitted = embedder.embed([text]), _fitted(embedder)
    if vector is None or fitted is None:
        return -1
    centre, weights = fitted
    return float((vector - centre) @ weights)


@lru_cache(maxsize=4)
def _fitted(embedder: Embedder) -> tuple[Floats, Floats] | None:
    """Fit a ridge regression to the examples. It is made anew for each embedder, as they differ."""
    examples = tomllib.loads(Path(__file__).with_name("examples.toml").read_text("utf-8"))
    labelled = [
        (vector, label)
        for name, label in (("lasting", 1), ("passing", -1))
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
