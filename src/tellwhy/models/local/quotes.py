"""Find the words that two texts share, and quote them without cutting a word or a placeholder."""

import re
from collections.abc import Hashable
from decimal import Decimal
from difflib import SequenceMatcher

from tellwhy.provenance.normalize import normalize
from tellwhy.text.display import clip
from tellwhy.text.placeholders import PLACEHOLDER

Span = tuple[int, int]

_LETTERS = r"[^\W_\u3040-\u30ff\u3400-\u9fff]+"
# A code, an address or a number is one word. So is each Chinese character.
_WORD = re.compile(
    rf"{PLACEHOLDER.pattern}"
    rf"|(?:(?<![A-Za-z\d-])-(?=\d))?{_LETTERS}(?:[-_.@/:']{_LETTERS}|(?<=\d),\d{{3}}(?!\d))*|[^\W_]"
)
_NUMBER = re.compile(r"-?(?:0|[1-9][\d,]*)(?:\.\d+)?", re.ASCII)


class Words:
    """A text in which to look for the words of others. Case and punctuation do not count."""

    def __init__(self, text: str) -> None:
        self._words = [*_WORD.finditer(text)]
        self._matcher = SequenceMatcher(None, [], [*map(_key, self._words)], autojunk=False)

    def shared_with(self, other: str) -> tuple[Span, Span, bool] | None:
        """Place the longest run of words in common: here, there, and whether it is all of those."""
        theirs = [*_WORD.finditer(other)]
        self._matcher.set_seq1([*map(_key, theirs)])
        there, here, size = self._matcher.find_longest_match()
        if not size:
            return None
        return (
            (self._words[here].start(), self._words[here + size - 1].end()),
            (theirs[there].start(), theirs[there + size - 1].end()),
            size == len(theirs),
        )


def quote(text: str, around: Span = (0, 0), length: int = 80) -> str:
    """Quote a text, or if it is long, whole words around a place in it."""
    start, end = 0, len(text)
    if end > length:
        first = max(min(around[0], (sum(around) - length) // 2, end - length), 0)
        first = around[0] if around[1] - around[0] > length else first
        words = [word for word in _WORD.finditer(text) if word.start() >= first]
        if fitting := [word for word in words if word.end() <= first + length] or words[:1]:
            start = fitting[0].start() if first else 0
            end = end if fitting[-1] is words[-1] else fitting[-1].end()
    kept = clip(text[start:end], length + 20).rstrip(".。")
    return f"“{'…' if start else ''}{kept}{'…' if end < len(text) else ''}”"


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def _key(word: re.Match[str]) -> Hashable:
    """Return one key for 1,200.50 and 1200.5, and for a placeholder with or without brackets."""
    text = normalize(word[0].strip("[]"))
    return Decimal(text.replace(",", "")) if is_number(text) else text
