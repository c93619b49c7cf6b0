"""A list of runs as CSV, in which a spreadsheet takes every text for a text."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

from tellwhy.text.json_text import Json

_COLUMNS = (
    *("id", "recorded_at", "agent", "status", "steps", "blocked", "failures", "findings"),
    *("seconds", "tokens", "cost", "request", "user", "conversation", "turn"),
)
# A formula, or a number that would lose its zeros, its last digits or its letter.
_MISREAD = re.compile(r"\s*(?:[=+\-@＝＋－＠]|(?:0\d+|\d{12,}|\d+[eE]\d+)\s*$)")


def as_csv(rows: Iterable[Json]) -> bytes:
    """Write runs as CSV, with a BOM, or Excel would not read Chinese."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerows([_COLUMNS, *([_cell(row[name]) for name in _COLUMNS] for row in rows)])
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _MISREAD.match(value) else value
