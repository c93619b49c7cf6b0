"""Read a text through its backslash and percent escapes, and find the value that a span means."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tellwhy.text.placeholders import Original

Span = tuple[int, int, str]  # where, and of what kind
Found = tuple[int, int, str, Original]  # where, of what kind, and what

_BACKSLASH = re.compile(
    r"""\\[nrt"'/\\]|\\u[\da-fA-F]{4}|\\x[c-f][\da-f](?:\\x[89ab][\da-f]){1,3}|\\x[\da-f]{2}"""
)
# No encoder escapes a plain letter or digit, so the % of LIKE '%4155550132%' begins no escape.
_PERCENT = re.compile(
    r"%(?:0[9AD]|2[\dA-F]|[37][B-E]|3[AF]|[46]0|5[B-F]|[C-F][\dA-F](?:%[89AB][\dA-F]){1,3})",
    re.IGNORECASE | re.ASCII,
)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_DEPTH = 3  # such as JSON in a field of JSON, in a repr
_NESTED = re.compile(r"""\\"[:,\]}]|'[{\[]"|"[{\[]'""")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|(\d++(?:\.0++)?+)(?![.eE\d])|[\d.eE]++')


@dataclass
class Reading:
    """A text with one more layer of escapes undone than its `source`."""

    text: str
    source: "Reading | None" = None
    ends: list[int] = field(default_factory=lambda: [0])  # of each escape, in this text
    source_ends: list[int] = field(default_factory=lambda: [0])

    def place(self, at: int) -> int:
        """Return the position in the original text, which is never inside an escape."""
        if self.source is None:
            return at
        index = bisect_right(self.ends, at) - 1
        return self.source.place(self.source_ends[index] + at - self.ends[index])


def readings(text: str) -> list[Reading]:
    """Return the text as it stands, and then after each layer of escapes is undone."""
    found = [Reading(text)]
    for _ in range(_DEPTH):
        last = found[-1]
        if "\\" not in last.text or not (reading := _undo(last, _BACKSLASH, _from_backslash)):
            break
        found.append(reading)
        if not _NESTED.search(last.text):  # then CORP\\nancy holds a backslash, and no newline
            break
    for _ in range(_DEPTH):
        if "%" not in found[-1].text or not (reading := _undo(found[-1], _PERCENT, _from_percent)):
            break
        found.append(reading)
    return found


def originals_in(text: str, spans: list[Span]) -> Iterator[Found]:
    """Yield each span with its value. That of a number in JSON grows to take in its `.0`."""
    numbers = _json_numbers(text) if any(text[start].isdigit() for start, _, _ in spans) else {}
    for start, end, kind in spans:
        if (number := numbers.get(start)) and len(number.partition(".")[0]) == end - start:
            yield start, start + len(number), kind, Original(number, json.loads(number))
        else:
            yield start, end, kind, Original(text[start:end], _unescaped(text[start:end], kind))


def _undo(
    source: Reading, escape: re.Pattern[str], meaning: Callable[[str], str]
) -> Reading | None:
    reading, pieces = Reading("", source), list[str]()
    for found in escape.finditer(source.text):
        piece = source.text[reading.source_ends[-1] : found.start()] + meaning(found[0])
        pieces.append(piece)
        reading.ends.append(reading.ends[-1] + len(piece))
        reading.source_ends.append(found.end())
    reading.text = "".join(pieces) + source.text[reading.source_ends[-1] :]
    return reading if pieces else None


def _from_backslash(escape: str) -> str:
    if len(escape) == 2:
        return _CONTROLS.get(escape[1], escape[1])
    if escape.count("\\") == 1:
        return chr(int(escape[2:], 16))
    return _from_percent(escape.replace("\\x", "%"))


def _from_percent(escape: str) -> str:
    """Return one character for the escape, so that no span can end inside it."""
    return bytes.fromhex(escape.replace("%", "")).decode(errors="replace")[0]


def _json_numbers(text: str) -> dict[int, str]:
    """Return the whole numbers of a JSON text by where they begin, and none of any other text."""
    if not text.lstrip().startswith(("{", "[")):
        return {}
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return {token.start(): token[1] for token in _JSON_TOKEN.finditer(text) if token[1]}


def _unescaped(written: str, kind: str) -> str:
    if kind == "EMAIL" and "@" in written and "\\" not in written:  # an address may hold a %
        return written
    if kind == "PHONE" and written.startswith("%2"):  # where + is escaped, a plain one is a space
        written = written.replace("+", " ")
    value = readings(written)[-1].text
    # A second backslash is an escape in JSON within JSON, but may be a letter of a password.
    return value if kind == "KEY" else readings(readings(value)[-1].text)[-1].text
