"""Stream the JSON records of a file: lines, one array, or documents one after another."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from tellwhy.text.json_repair import check_depth

MOST_MEGABYTES = 64  # of one record
DEEPEST = 100

_CHUNK = 2**18
_BLANK = re.compile(r"[\s\ufeff]*")
_FIRST_KEY = re.compile(r'\{\s*("[^"\\\n]{1,60}")')
_NOT_TEXT = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class Record:
    """A value, or else a `problem`. `array` tells apart the items of different arrays."""

    line: int
    value: Any = None
    problem: str | None = None
    array: int = 0


class Records:
    """Iterates over a stream's records. After a broken one, it finds the next of a known format.

    `is_whole` tells a record that stands alone, and `is_line` one that is a piece of a run.
    """

    def __init__(
        self, stream: TextIO, is_whole: Callable[[Any], object], is_line: Callable[[Any], bool]
    ) -> None:
        self._stream = stream
        self._is_whole, self._is_line = is_whole, is_line
        self._text, self._at, self._line = "", 0, 1
        self._ended = False
        self._arrays, self._inside = 0, False

    def __iter__(self) -> Iterator[Record]:
        lost: tuple[str, bool] | None = None  # how records begin, and whether to look mid-line
        last = None
        while char := self._peek():
            if char in "[]," and not lost and (char == "[") != self._inside:
                if char == "[":
                    self._arrays += 1
                self._inside = char != "]"
                self._advance(self._at + 1)
                continue
            line, key = self._line, _FIRST_KEY.match(self._text, self._at)
            starts_a_line = self._text[self._at - 1 : self._at] == "\n" and not self._inside
            try:
                value = self._decode()
            except ValueError as error:
                if not lost or starts_a_line:
                    yield Record(line, problem=str(error))
                lost = lost or (key[1] if key else "", self._inside)
                self._find_next(*lost)
                continue
            if lost and not self._is_whole(value):
                # A message may also be from within the broken record.
                may_be_a_line = starts_a_line or self._is_line(last)
                if not (may_be_a_line and self._is_line(value)):
                    self._find_next(*lost, skip=0)
                    continue
            lost, last = None, value
            yield Record(line, value, array=self._arrays if self._inside else 0)

    def _decode(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise ValueError(f"it is nested more than {DEEPEST} levels deep") from None
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                if not unfinished or self._ended:
                    raise ValueError(self._describe(error)) from None
            held = len(self._text) - self._at
            if held > MOST_MEGABYTES * 2**20:
                raise ValueError(f"it is over {MOST_MEGABYTES} MB. Split it into smaller records")
            self._read(min(3 * held, MOST_MEGABYTES * 2**20 + 1 - held))
        if _NOT_TEXT.search(self._text, self._at, end):
            raise ValueError("its text is neither UTF-8 nor UTF-16. Save the file as UTF-8")
        check_depth(value, DEEPEST)
        self._advance(end)
        return value

    def _describe(self, error: json.JSONDecodeError) -> str:
        opens = self._text[self._at] in "{["
        at_a_line_end = "\n" in self._text[max(error.pos - 1, self._at) : error.pos + 1]
        cut = opens and (at_a_line_end or error.pos == len(self._text) or "Unterm" in error.msg)
        return "it is cut off" if cut else f"it is not JSON ({error.msg})"

    def _find_next(self, key: str, mid_line: bool, skip: int = 1) -> None:
        """Go to the next line that opens an object, or to whatever else could begin a record."""
        item = rf"(?<=,)\s{{0,200}}(?=\{{\s{{0,200}}{re.escape(key)})"
        other = item if mid_line else r"\n(?=[^\s}\]])"
        opening = re.compile(rf"\n[ \t\ufeff]{{0,200}}(?=\{{)|{other}")
        self._advance(self._at + skip)
        while not (match := opening.search(self._text, self._at)) and not self._ended:
            self._advance(max(self._at, len(self._text) - 512))
            self._read(_CHUNK)
        self._advance(match.end() if match else len(self._text))

    def _peek(self) -> str:
        while True:
            blank = _BLANK.match(self._text, self._at)
            self._advance(blank.end() if blank else self._at)
            if len(self._text) - self._at > 512 or self._ended:
                return self._text[self._at : self._at + 1]
            self._read(_CHUNK)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self, size: int) -> None:
        more, kept = self._stream.read(max(size, _CHUNK)), max(self._at - 1, 0)
        self._text, self._at = self._text[kept:] + more, self._at - kept
        self._ended = not more
