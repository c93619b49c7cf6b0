"""An embedder and a reranker. Each gives None for a text that it cannot read."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tellwhy.core.errors import ModelError
from tellwhy.memory.encoders.checkpoint import Checkpoint, side_by_side
from tellwhy.memory.encoders.network import Floats

_LONGEST_QUESTION = 96  # tokens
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
    def __init__(self, name: str) -> None:
        self.name = name
        self._checkpoint = Checkpoint(name)
        self.size = self._checkpoint.size

    @cached_property
    def unrelated(self) -> tuple[float, float]:
        """The mean and spread of the similarity of unrelated texts, which differ by model."""
        asked, told = (np.array(self.embed(texts)) for texts in zip(*_UNRELATED, strict=True))
        similarities = asked @ told.T
        return float(similarities.mean()), float(similarities.std())

    def embed(self, texts: Sequence[str]) -> list[Floats | None]:
        return side_by_side(self._vector, texts)

    def _vector(self, text: str) -> Floats | None:
        if not (tokens := self._checkpoint.tokens(text)):
            return None
        first = self._checkpoint.pooling.get("pooling_mode_cls_token")
        stretches = self._checkpoint.states(tokens)
        vector: Floats = np.mean([one[0] if first else one.mean(0) for one in stretches], axis=0)
        return vector / np.linalg.norm(vector)


class Reranker:
    def __init__(self, name: str) -> None:
        checkpoint = self._checkpoint = Checkpoint(name)
        head = ("classifier.dense", "classifier.out_proj")
        head = head if checkpoint.has(f"{head[0]}.weight") else ("pooler.dense", "classifier")
        if not checkpoint.has(f"{head[1]}.weight"):
            raise ModelError(f"{name} is not a cross-encoder, so it cannot rerank.")
        self._head = [
            checkpoint.weights(f"{n}.{part}") for n in head for part in ("weight", "bias")
        ]

    def judge(self, question: str, texts: Sequence[str]) -> list[float | None]:
        """The log odds that each text answers the question."""
        if not (asked := self._checkpoint.tokens(question)):
            return [None] * len(texts)
        # A long request tends to say what it wants at its start or at its end.
        half = _LONGEST_QUESTION // 2
        asked = asked[:half] + asked[half:][-half:]
        return side_by_side(lambda text: self._odds(asked, text), texts)

    def _odds(self, question: list[int], text: str) -> float | None:
        if not (tokens := self._checkpoint.tokens(text)):
            return None
        dense, dense_bias, out, out_bias = self._head
        firsts = np.array([one[0] for one in self._checkpoint.states(tokens, question)])
        return float((np.tanh(firsts @ dense.T + dense_bias) @ out.T + out_bias).max())
