"""Work out the value that a span of text stands for, where it is escaped or a number in JSON."""

import json
import re
from collections.abc import Iterator

from tellwhy.core.placeholders import Original
from tellwhy.privacy.escapes import Span, readings

Found = tuple[int, int, str, Original]  # where, of what kind, and what

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|(\d++(?:\.0++)?+)(?![.eE\d])|[\d.eE]++')


def originals_in(text: str, spans: list[Span]) -> Iterator[Found]:
    """Yield each span with its value. That of a number in JSON grows to take in its `.0`."""
    numbers = _json_numbers(text) if any(text[start].isdigit() for start, _, _ in spans) else {}
    for start, end, kind in spans:
        if (number := numbers.get(start)) and len(number.partition(".")[0]) == end - start:
            yield start, start + len(number), kind, Original(number, json.loads(number))
        else:
            yield start, end, kind, Original(text[start:end], _unescaped(text[start:end], kind))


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
