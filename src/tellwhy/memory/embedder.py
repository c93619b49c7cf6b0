"""What search needs of an embedder, and the application's own function as one."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tellwhy.errors import ModelError
from tellwhy.text.display import describe_error

Floats = NDArray[np.float32]
EmbedFunction = Callable[[list[str]], Any]  # gives a vector for each text

OWN = "own:"  # begins the stored name of an application's embedder
_BATCH = 64
_LEAST_SPREAD = 0.01
_UNRELATED = [
    ("How deep is the lake?", "The meeting was moved to Thursday."),
    ("Who painted this picture?", "My laptop has a broken hinge."),
    ("Cancel my subscription", "She grew up near the mountains."),
    ("What do bees eat?", "The contract runs for two years."),
    ("Where can I park?", "Our team won the prize last spring."),
    ("Is it safe to freeze rice?", "The password must have twelve characters."),
    ("history of the bicycle", "He prefers short emails."),
    ("Why do ships float?", "The parcel weighs three kilos."),
]


class Embedder:
    name: str  # stored with each vector, since another model's cannot be compared with it
    size: int
    cache: Path | None = None  # a folder for what is worked out with this very model

    def embed(self, texts: Sequence[str]) -> list[Floats | None]:
        """Return each text's unit vector, or None for one that the model cannot read."""
        raise NotImplementedError

    @cached_property
    def baseline(self) -> tuple[float, float]:
        """Return the mean and spread of unrelated texts' similarity, which differ by model."""
        asked, told = (
            [one for one in self.embed(texts) if one is not None]
            for texts in zip(*_UNRELATED, strict=True)
        )
        similarities = np.array(asked) @ np.array(told).T if asked and told else np.zeros(1)
        return float(similarities.mean()), max(float(similarities.std()), _LEAST_SPREAD)


class OwnEmbedder(Embedder):
    def __init__(self, function: EmbedFunction) -> None:
        self._function = function
        owner = getattr(function, "__self__", function)
        named = (getattr(owner, key, None) for key in ("name", "model", "model_name"))
        own_name = getattr(function, "__qualname__", type(function).__qualname__)
        self._label = next((one for one in named if isinstance(one, str)), own_name)
        self.size = self._vectors(["size"]).shape[1]
        self.name = f"{OWN}{self._label}:{self.size}"

    def embed(self, texts: Sequence[str]) -> list[Floats | None]:
        found: list[Floats | None] = []
        for at in range(0, len(texts), _BATCH):
            vectors = self._vectors([*texts[at : at + _BATCH]])
            if vectors.shape[1] != self.size:
                sizes = f"{vectors.shape[1]} numbers, after {self.size}"
                raise ModelError(f"The embedder {self._label} gave vectors of {sizes}.")
            lengths = np.linalg.norm(vectors, axis=1)
            found += (v / n if n else None for v, n in zip(vectors, lengths, strict=True))
        return found

    def _vectors(self, texts: list[str]) -> Floats:
        try:
            vectors = np.asarray(self._function(texts), np.float32)
        except Exception as error:
            raise ModelError(
                f"The embedder {self._label} failed: {describe_error(error)}"
            ) from error
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise ModelError(f"The embedder {self._label} did not give one vector for each text.")
        return vectors
