"""Finding many known values in a text."""

import re
from collections.abc import Iterator

from tellwhy.privacy.escapes import Span


class Literals:
    """Texts to look for. A search takes no longer when there are many of them."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, str]] = {}  # each one's rank and kind
        self._lengths: dict[str, set[int]] = {}  # by first letter

    def add(self, wanted: str, kind: str) -> None:
        self._known.setdefault(wanted, (len(self._known), kind))
        self._lengths.setdefault(wanted[:1], set()).add(len(wanted))

    def found_in(self, text: str) -> Iterator[Span]:
        """Those that were added first come first."""
        found = []
        for letter in self._lengths.keys() & text:
            for at in (match.start() for match in re.finditer(re.escape(letter), text)):
                for part in (text[at : at + length] for length in self._lengths[letter]):
                    if part in self._known:
                        found.append((*self._known[part], at, at + len(part)))
        return ((start, end, kind) for _, kind, start, end in sorted(found))
