"""What stands in a text for a value that was masked, such as [EMAIL_3f9a1c2b]."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tellwhy.text.json_text import dumps

PLACEHOLDER = re.compile(r"\[([A-Z]{2,24}_[0-9a-f]{8})\]")
_LOOSE = re.compile(r"(\[)?([A-Z]{2,24}_[0-9a-f]{8})(?(1)\])")  # a model may drop the brackets
_PAIR = "\0original:"
_JSON_TEXT = re.compile(r'(?:[{\[,]\s*|\A\s*)\\*"')
_LINK_BEFORE = re.compile(r"[/=?&:]")
_LONGEST_LINK = 2000


class Original(NamedTuple):
    """A masked value, and how it was written. These differ for a number and for escaped text."""

    written: str
    value: str | int | float

    @classmethod
    def read(cls, stored: str) -> "Original":
        if stored.startswith(_PAIR):
            return cls(*json.loads(stored.removeprefix(_PAIR)))
        return cls(stored, stored)

    @property
    def stored(self) -> str:
        """The text that a run's originals and the vault hold for it."""
        if self.value == self.written and not self.written.startswith(_PAIR):
            return self.written
        return _PAIR + dumps(self)

    @property
    def text(self) -> str:
        """The value as one would write it in a sentence."""
        return digits_of(self.value) or str(self.value)


def unmasked(value: Any, originals: Mapping[str, str]) -> Any:
    """Put the originals back. A number's placeholder that stands alone becomes that number."""
    if not originals:
        return value
    if isinstance(value, dict):
        return {
            unmasked_text(str(key), originals): unmasked(item, originals)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [unmasked(item, originals) for item in value]
    if not isinstance(value, str):
        return value
    if (alone := _LOOSE.fullmatch(value)) and alone[2] in originals:
        return Original.read(originals[alone[2]]).value
    return unmasked_text(value, originals)


def unmasked_text(text: str, originals: Mapping[str, str]) -> str:
    """Put the originals back into a text. What was escaped is so again in a link or in JSON."""
    if not originals or not _LOOSE.search(text):
        return text
    is_json = bool(_JSON_TEXT.search(text))

    def restore(found: re.Match[str]) -> str:
        if found[2] not in originals:
            return found[0]
        original = Original.read(originals[found[2]])
        if original.written == original.text:
            return original.written
        if "%" in original.written:
            before = text[max(found.start() - _LONGEST_LINK, 0) : found.start()]
            word = before.rsplit(maxsplit=1)[-1] if before[-1:].strip() else ""
            return original.written if _LINK_BEFORE.search(word) else original.text
        return original.written if is_json else original.text

    return _LOOSE.sub(restore, text)


def masked_span(
    masked: str, clear: str, start: int, end: int, unmask: Callable[[str], Any]
) -> tuple[int, int]:
    """Move a span of an unmasked text into the masked one. It takes in any placeholder it meets."""
    first, last, shift = start, end, 0  # `shift` is how much longer the clear text is so far
    for found in _LOOSE.finditer(masked):
        if (begins := found.start() + shift) >= end:
            break
        original = str(unmask(found[0]))
        if clear.startswith(original, begins):
            ends = begins + len(original)
        else:  # it is escaped there, and ends where the text goes on
            rest = _LOOSE.split(masked[found.end() :], maxsplit=1)[0]
            ends = clear.find(rest, begins + 1) if rest else len(clear)
        shift = ends - found.end()
        if start >= begins:
            first = found.start() if start < ends else start - shift
        last = found.end() if end <= ends else end - shift
    return first, last


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    """Change every text in `value`, keys too."""
    if isinstance(value, dict):
        return {change(str(key)): each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def alike(one: Any, other: Any, originals: Mapping[str, str]) -> bool:
    """Tell whether two recorded values differ only in how they were masked."""

    def spelt(value: Any) -> Any:
        if isinstance(value, dict):
            return {spelt(key): spelt(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(spelt, value)]
        clear = unmasked(value, originals)
        # Older records hold a masked number as its digits.
        return digits if len(digits := digits_of(clear)) >= 7 else clear

    return bool(originals) and bool(spelt(one) == spelt(other))


def digits_of(value: Any) -> str:
    """Return the digits of a whole number, with its sign, and nothing for any other value."""
    whole = type(value) is int or (type(value) is float and value.is_integer())
    return str(int(value)) if whole and abs(value) < 10**30 else ""
