"""Tell a sentence's sort and its subject, by its likeness to the labelled ones in `examples/`.

This is a kernel ridge regression on an embedder's vectors, so each embedder gets a fit of its own.
"""

import re
import tomllib
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from tellwhy.errors import ModelError
from tellwhy.memory.embedder import Embedder, Floats
from tellwhy.text.json_text import fingerprint
from tellwhy.text.tokenize import phrases

_EXAMPLES = Path(__file__).with_name("examples")
_SORTS = ("fact", "change", "passing", "request", "forget")
_RIDGE = 0.15
_BUCKETS = 8192
_WORDING = 0.55  # the length of its vector, where that of a meaning is 1
_LONGEST = 600  # characters that are read
_MOST_KEPT = 4096  # readings
_TOKEN = re.compile(r"[a-z']+|\d+|\S")


class Reading(NamedTuple):
    """The score of each sort is about 1 for a text of that sort, and else about 0."""

    meaning: Floats  # the embedder's vector, less what all sentences share
    subject: Floats  # a score for each subject, as a unit vector
    fact: float
    change: float
    passing: float
    request: float
    forget: float

    @property
    def lasting(self) -> float:
        return self.fact + self.change


# Gives None for a text that cannot be read, which leaves its words to go by.
Reader = Callable[[Sequence[str]], list[Reading | None]]


def reader(embedder: Embedder | None) -> Reader:
    def read(texts: Sequence[str]) -> list[Reading | None]:
        with suppress(ModelError):
            if embedder and texts:
                return _classifier(embedder).read([text[:_LONGEST] for text in texts])
        return [None] * len(texts)

    return read


class _Example(NamedTuple):
    text: str
    subject: str
    sort: str


class _Fit(NamedTuple):
    centre: Floats  # of the examples' vectors
    meanings: Floats  # of the examples
    subjects: Floats  # weights: by example and subject,
    sorts: Floats  # by example and sort,
    wordings: Floats  # and by bucket and sort


class _Classifier:
    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._fit = _kept_fit(embedder)
        self._readings: dict[str, Reading | None] = {}

    def read(self, texts: Sequence[str]) -> list[Reading | None]:
        """Every run reads its user's facts again, so readings are kept."""
        if len(self._readings) > _MOST_KEPT:
            self._readings = {}
        readings = self._readings  # which another thread may replace
        new = [*{text for text in texts if text not in readings}]
        for text, vector in zip(new, self._embedder.embed(new), strict=True):
            readings[text] = None if vector is None else self._reading(text, vector)
        return [readings[text] for text in texts]

    def _reading(self, text: str, vector: Floats) -> Reading:
        fit = self._fit
        meaning = _unit(vector - fit.centre)
        likeness = _kernel(fit.meanings @ meaning)
        sorts = likeness @ fit.sorts + _wording(text) @ fit.wordings
        return Reading(meaning, _unit(np.maximum(likeness @ fit.subjects, 0)), *sorts.tolist())


_classifier = lru_cache(maxsize=8)(_Classifier)


def _kept_fit(embedder: Embedder) -> _Fit:
    """Embedding the examples takes many seconds, so a fit is kept on disk where it can be."""
    examples = _examples()
    if not embedder.cache:
        return _fitted(embedder, examples)
    file = embedder.cache / f"{fingerprint([examples, _RIDGE, _BUCKETS, _WORDING])}.npz"
    with suppress(OSError, EOFError, BadZipFile), np.load(file) as kept:  # missing, or half written
        return _Fit(**kept)
    fit = _fitted(embedder, examples)
    with suppress(OSError):  # a cache that cannot be written only costs time
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, **fit._asdict())
    return fit


def _fitted(embedder: Embedder, examples: Sequence[_Example]) -> _Fit:
    embedded = embedder.embed([one.text for one in examples])
    readable = [one for one, vector in zip(examples, embedded, strict=True) if vector is not None]
    if not readable:
        raise ModelError(f"{embedder.name} can read none of the examples.")
    vectors = np.array([vector for vector in embedded if vector is not None])
    meanings = _unit(vectors - (centre := vectors.mean(0)))
    kernel = _kernel(meanings @ meanings.T) + _RIDGE * np.eye(len(readable), dtype=np.float32)
    named = [one.subject for one in readable]
    subjects = np.linalg.solve(kernel, _one_hot(named, sorted({*named})))
    # A vector tells what a sentence is about, and its wording tells more of what it is for.
    wordings = np.array([_wording(one.text) for one in readable])
    labels = _one_hot([one.sort for one in readable], _SORTS)
    sorts = np.linalg.solve(kernel + wordings @ wordings.T, labels)
    return _Fit(centre, meanings, subjects, sorts, wordings.T @ sorts)


def _examples() -> list[_Example]:
    return [
        _Example(text, subject, sort)
        for file in sorted(_EXAMPLES.glob("*.toml"))
        for subject, by_sort in tomllib.loads(file.read_text("utf-8")).items()
        for sort, listing in by_sort.items()
        for text in phrases(listing)
    ]


def _kernel(cosines: Floats) -> Floats:
    likeness: Floats = np.exp(cosines - 1)
    return likeness


def _wording(text: str) -> Floats:
    """Hash a text's words, their pairs and their endings into a vector."""
    words = ["^", *_TOKEN.findall(re.sub(r"\d+", "0", text.lower())), "$"]
    endings = (f"-{word[-2:]}" for word in words if len(word) > 4)
    features = (*words, *map(" ".join, pairwise(words)), *endings)
    vector = np.zeros(_BUCKETS, np.float32)
    vector[[zlib.crc32(one.encode(errors="replace")) % _BUCKETS for one in features]] = 1
    return _WORDING * _unit(vector)


def _one_hot(labels: Sequence[str], names: Sequence[str]) -> Floats:
    return np.array([[label == name for name in names] for label in labels], np.float32)


def _unit(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
    return unit
