"""Run a user's SQL so that it can only read, and only for a while."""

import sqlite3
import time
from collections import Counter
from typing import Any

from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json

MOST_ROWS = 1_000_000
_MOST_BYTES = 256 * 2**20
_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_DESCRIBING = {"table_info", "table_xinfo", "table_list"}
_VIEWS = (
    "The views are runs, decisions, tool_calls, answers, findings, feedback, reflections, "
    "recalls and flight_events."
)


def select(
    connection: sqlite3.Connection, query: str, seconds: float
) -> tuple[list[str], list[Json]]:
    """The columns and rows of `query`. The connection is good for nothing else afterwards."""
    deadline = time.monotonic() + seconds
    # Loading a table-valued function looks like a write to the authorizer, so load them first.
    connection.execute("SELECT 1 FROM json_each('0'), json_tree('0'), pragma_table_info('events')")
    # A read-only connection would still run ATTACH and VACUUM INTO.
    connection.set_authorizer(_authorize)
    connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MOST_BYTES)
    connection.text_factory = lambda data: data.decode(errors="replace")
    try:
        cursor = connection.execute(query)
        if cursor.description is None:
            raise UsageError(f"Give a SELECT statement. {_VIEWS}")
        columns = _distinct([column[0] for column in cursor.description])
        return columns, _rows(cursor, columns)
    except (sqlite3.Error, UnicodeEncodeError) as error:
        raise UsageError(_explain(error, seconds)) from None


def too_slow(seconds: float) -> str:
    return f"The query was stopped after {seconds:g} s. Narrow it, or raise --timeout."


def _rows(cursor: sqlite3.Cursor, columns: list[str]) -> list[Json]:
    rows, size = [], 0
    for row in cursor:
        rows.append(dict(zip(columns, map(_plain, row), strict=True)))
        size += sum(len(value) for value in row if isinstance(value, str | bytes))
        if len(rows) > MOST_ROWS or size > _MOST_BYTES:
            raise UsageError(f"The result is over {MOST_ROWS:,} rows or 256 MB. Add a LIMIT.")
    return rows


def _authorize(action: int, name: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_READ and name in ("vault", "settings"):
        return sqlite3.SQLITE_DENY
    describing = action == sqlite3.SQLITE_PRAGMA and str(name).lower() in _DESCRIBING
    return sqlite3.SQLITE_OK if action in _READING or describing else sqlite3.SQLITE_DENY


def _explain(error: Exception, seconds: float) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_INTERRUPT":
        return too_slow(seconds)
    if str(error).startswith("access to"):
        return "The vault of masked values cannot be queried."
    if name == "SQLITE_AUTH" or str(error).startswith(("cannot modify", "not authorized")):
        return "The journal is read-only here. Give a SELECT statement."
    return f"The query failed: {str(error).rstrip('.')}. {_VIEWS}"


def _distinct(names: list[str]) -> list[str]:
    """A join may repeat a name, and a row is an object."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}:{seen[name]}")
    return distinct


def _plain(value: Any) -> Any:
    return value.hex() if isinstance(value, bytes) else value
