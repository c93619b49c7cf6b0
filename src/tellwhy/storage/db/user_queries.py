"""What a user's own query gives back, and what is said when it fails."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

MOST_ROWS = 1_000_000
MOST_BYTES = 256 * 2**20
SECRET_TABLES = ("vault", "settings", "conversation_keys")
IS_SECRET = NP_("advice", "The vault of masked values cannot be queried.")
IS_READ_ONLY = NP_("advice", "The journal is read-only here. Give a SELECT statement.")
VIEWS = NP_(
    "advice",
    "The views are runs, decisions, tool_calls, answers, findings, feedback, reflections, "
    "recalls and flight_events.",
)


def collect(names: list[str], found: Iterable[Sequence[Any]]) -> tuple[list[str], list[Json]]:
    """Return a query's columns and its rows as objects, or raise if there are too many."""
    columns, rows, size = _distinct(names), [], 0
    for row in found:
        rows.append(dict(zip(columns, map(_plain, row), strict=True)))
        size += sum(len(value) for value in row if isinstance(value, str | bytes))
        if len(rows) > MOST_ROWS or size > MOST_BYTES:
            raise UsageError(
                english(
                    "error",
                    "The result is over {most_rows:,} rows or 256 MB. Add a LIMIT.",
                    most_rows=MOST_ROWS,
                )
            )
    return columns, rows


def too_slow(seconds: float) -> str:
    return english(
        "error",
        "The query was stopped after {seconds:g} s. Narrow it, or raise --timeout.",
        seconds=seconds,
    )


def failed(problem: str) -> str:
    advice = "SELECT * FROM a view shows its columns." if "column" in problem else VIEWS
    return english(
        "error",
        "The query failed: {problem}. {advice:advice}",
        problem=problem.rstrip("."),
        advice=advice,
    )


def _distinct(names: list[str]) -> list[str]:
    """Number the names that a join repeats, since a row is an object."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}:{seen[name]}")
    return distinct


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_plain, value)]
    if isinstance(value, str | int | float | dict | None):
        return value
    return value.hex() if isinstance(value, bytes) else str(value)
