"""Split text into sentences and words, and match phrases, in English and Chinese."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import compress, count, pairwise
from operator import ne
from typing import Any, cast

_CLOSERS = r"""["'”’)）\]】」』]*"""
_END = re.compile(rf"[。！？；]+{_CLOSERS}|[.!?]+{_CLOSERS}(?=\s|[\u4e00-\u9fff]|$)|\n")
# A full stop after one of these, or after a list's number, ends nothing.
_SHORTENED = re.compile(
    r"(?:\b(?:e\.g|i\.e|vs|mrs?|ms|dr|st|approx|u\.s|[ap]\.m(?=\. [a-z]))|^\s*\d{1,3})\.", re.I
)
WORD = re.compile(r"([\u3040-\u30ff\u3400-\u9fff]+)|[^\W_\u3040-\u30ff\u3400-\u9fff]+")
_FILLER = """a about all also am an and any are as at be because been but by can could did do does
    for from had has have he her his how i if in into is it its me my of on or our s she should so
    t than that the their them then there these they this those to us was we were what when where
    which who why will with would you your"""
FILLER = frozenset(_FILLER.split())


def sentences(text: str) -> list[tuple[int, int]]:
    """Where each sentence or line begins and ends, without the space around it."""
    spans, start = [], 0
    for end in (*(match.end() for match in _END.finditer(text)), len(text)):
        shortened = _SHORTENED.finditer(text[max(start, end - 12) : end + 2])
        if end < len(text) and any(m.end() == end - max(start, end - 12) for m in shortened):
            continue
        piece = text[start:end]
        if any(map(str.isalnum, piece)):
            spans.append((end - len(piece.lstrip()), start + len(piece.rstrip())))
        start = end
    return spans


def words(text: str) -> list[str]:
    """List a text's words in lower case. In Chinese, each pair of characters is one."""
    found: list[str] = []
    for match in WORD.finditer(unicodedata.normalize("NFKC", text).lower()):
        found += map("".join, pairwise(match[0])) if len(match[1] or "") > 1 else [match[0]]
    return found


def is_chinese(word: str) -> bool:
    """Tell whether a word is Chinese or Japanese, which are written without spaces."""
    return "\u3040" <= word[0] <= "\u30ff" or "\u3400" <= word[0] <= "\u9fff"


def keywords(text: str) -> set[str]:
    """Return the words that carry meaning, cut short so that their endings do not matter."""
    return {word[:5] if word.isalpha() else word for word in words(text) if word not in FILLER}


def common_prefix_length(old: Sequence[object], new: Sequence[object]) -> int:
    if new[: len(old)] == old:
        return len(old)
    return next(compress(count(), map(ne, old, new)), len(new))


def phrases(listing: str) -> list[str]:
    """Split a list of regular expressions at line ends, and at each bar between spaces."""
    return re.split(r"\s*\n\s*| \| ", listing.strip())


def any_of(listing: str) -> re.Pattern[str]:
    """Return a pattern that matches any of the phrases, and English ones only as whole words.

    `\\b` is not used, since it finds no boundary between English and Chinese.
    """
    return cast(re.Pattern[str], _OnFirstUse(listing))


class _OnFirstUse:
    """Most lists are never needed, and compiling them all would slow every start."""

    def __init__(self, listing: str) -> None:
        self._listing = listing

    def __getattr__(self, name: str) -> Any:
        english = [phrase for phrase in phrases(self._listing) if phrase.isascii()]
        others = [phrase for phrase in phrases(self._listing) if not phrase.isascii()]
        words = [f"(?<![a-z])(?:{'|'.join(english)})(?![a-z])"] if english else []
        setattr(self, name, getattr(re.compile("|".join([*words, *others])), name))
        return getattr(self, name)
