"""Lists of phrases, written so that they can be read."""

import re
from typing import Any, cast


def phrases(listing: str) -> list[str]:
    """Regular expressions, parted by line ends or by a bar between spaces."""
    return re.split(r"\s*\n\s*| \| ", listing.strip())


def any_of(listing: str) -> re.Pattern[str]:
    """English ones match whole words. `\\b` would not part them from Chinese, so it is not used."""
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
