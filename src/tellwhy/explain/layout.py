"""Lay out labelled lines for a terminal, by the width that characters take on screen."""

import re
from collections.abc import Iterator
from string import Formatter

from rich.cells import cell_len, chop_cells
from rich.text import Text

from tellwhy.text.language import joined

Piece = str | tuple[str, str]  # text, or text and its style

# Controls, direction overrides, invisible characters and half surrogates could disguise a text.
# The last range is the tag characters: an invisible copy of ASCII, which models can read.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2064"
    "\u2066-\u2069\ud800-\udfff\ufeff\U000e0000-\U000e007f]"
)
# A line may break around any Chinese or Japanese character, but not before closing punctuation,
# after an opening one, or inside a tag or a step's name.
_WIDE = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"
_UNBREAKABLE = re.compile(
    rf"[（「『【《“]*(?:第 \d+ [步轮]|\[[{_WIDE}]{{1,4}}\]|[{_WIDE}]"
    rf"|[^ {_WIDE}](?:(?![“\[][{_WIDE}])[^ {_WIDE}])*)"
    r"[，。、；：？！）」』】》”…\",)}\]]* *| +"
)


def safe(text: str) -> str:
    """Escape whatever in a text could move the cursor or recolour the screen."""
    if text.isprintable():  # most texts are, and no unsafe character is
        return text
    shown = text.replace("\r\n", "\n").replace("\t", "    ")
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], shown)


def styled(*pieces: Piece) -> Text:
    texts = joined(safe(piece if isinstance(piece, str) else piece[0]) for piece in pieces)
    styles = ("" if isinstance(piece, str) else piece[1] for piece in pieces)
    return Text.assemble(*zip(texts, styles, strict=True))


def spliced(template: str, **pieces: Piece) -> list[Piece]:
    """Put styled pieces into a sentence, wherever its translation has them."""
    parts = Formatter().parse(template)
    return [piece for text, name, *_ in parts for piece in (text, pieces[name] if name else "")]


def padded(text: str, width: int) -> str:
    """Fill a text up to a number of columns, of which a Chinese character takes two."""
    return text + " " * (width - cell_len(text))


class Page:
    def __init__(self, width: int) -> None:
        self.width = width
        self._lines: list[Text] = []

    def add(self, label: Piece, *pieces: Piece) -> None:
        """Add a line that begins with `label`. Whatever wraps is indented to clear it."""
        margin = styled(label)
        for line in _wrap(styled(*pieces), max(self.width - margin.cell_len, 16)):
            whole = Text.assemble(margin, line)
            whole.rstrip()
            self._lines.append(whole)
            margin = Text(" " * margin.cell_len)

    def nest(self, margin: str, inner: "Page") -> None:
        self._lines += (Text.assemble((margin, "dim"), line) for line in inner._lines)

    def gap(self) -> None:
        self._lines.append(Text())

    def text(self) -> Text:
        return Text("\n").join(self._lines)


def _wrap(text: Text, width: int) -> Iterator[Text]:
    for paragraph in text.split("\n", allow_blank=True):
        breaks, at, used = [], 0, 0
        for word in _UNBREAKABLE.findall(paragraph.plain):
            for part in _chopped(word, width) if cell_len(word.rstrip()) > width else [word]:
                if used and used + cell_len(part.rstrip()) > width:
                    breaks.append(at)
                    used = 0
                at, used = at + len(part), used + cell_len(part)
        yield from paragraph.divide(breaks)


def _chopped(word: str, width: int) -> list[str]:
    """Cut a word that is longer than a line. Chinese punctuation takes a character along."""
    *parts, last = chop_cells(word, width)
    if parts and last[0] in "，。、；：？！）":
        parts[-1], last = parts[-1][:-1], parts[-1][-1] + last
    return [*parts, last]
