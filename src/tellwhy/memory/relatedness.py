"""Weigh the signs that two statements are about the same thing."""

from collections.abc import Sequence

from tellwhy.memory.classifier import Reader, Reading
from tellwhy.memory.vocabulary import Gist, gist, same_person

# Log odds, from a logistic regression on the dialogues in `tests/cases/dialogues.json`.
_MEANING, _SUBJECT = 3.6, 2.4
_UNREAD = 0.9  # stands for those two, where there is no embedder
_WORD, _CHARACTER = 1.5, 0.35  # each of up to two words, and three Chinese characters
_TOPIC = 1.4
_OTHER_PERSON = -0.6


def relatedness(text: str, others: Sequence[str], read: Reader) -> list[float]:
    """Unrelated statements score about 1, and those on one matter 4 or more."""
    own, *readings = read([text, *others])
    return [
        _by_meaning(own, reading) + _by_words(gist(text), gist(other))
        for other, reading in zip(others, readings, strict=True)
    ]


def _by_meaning(one: Reading | None, other: Reading | None) -> float:
    if not (one and other):
        return _UNREAD
    return float(_MEANING * one.meaning @ other.meaning + _SUBJECT * one.subject @ other.subject)


def _by_words(one: Gist, other: Gist) -> float:
    shared = one.terms & other.terms
    words = sum(len(term) > 1 for term in shared)
    return (
        _WORD * min(words, 2)
        + _CHARACTER * min(len(shared) - words, 3)
        + (_TOPIC if one.topics & other.topics else 0)
        + (0 if same_person(one, other) else _OTHER_PERSON)
    )
