"""Lists of phrases, written so that they can be read."""

import re


def phrases(listing: str) -> list[str]:
    """Regular expressions, parted by line ends or by a bar between spaces."""
    return re.split(r"\s*\n\s*| \| ", listing.strip())


def any_of(listing: str) -> re.Pattern[str]:
    """English ones match whole words. `\\b` would not part them from Chinese, so it is not used."""
    english = [phrase for phrase in phrases(listing) if phrase.isascii()]
    others = [phrase for phrase in phrases(listing) if not phrase.isascii()]
    words = [f"(?<![a-z])(?:{'|'.join(english)})(?![a-z])"] if english else []
    return re.compile("|".join([*words, *others]))
