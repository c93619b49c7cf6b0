"""Run a user's SQL so that it can only read, and only for a while."""

import sqlite3
import time

from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json
from tellwhy.db import results

_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_DESCRIBING = {"table_info", "table_xinfo", "table_list"}


def select(
    connection: sqlite3.Connection, query: str, seconds: float
) -> tuple[list[str], list[Json]]:
    deadline = time.monotonic() + seconds
    # Loading a table-valued function looks like a write to the authorizer, so load them first.
    connection.execute("SELECT 1 FROM json_each('0'), json_tree('0'), pragma_table_info('events')")
    # A read-only connection would still run ATTACH and VACUUM INTO.
    connection.set_authorizer(_authorize)
    connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, results.MOST_BYTES)
    connection.text_factory = lambda data: data.decode(errors="replace")
    try:
        cursor = connection.execute(query)
        if cursor.description is None:
            raise UsageError(f"Give a SELECT statement. {results.VIEWS}")
        return results.collect([column[0] for column in cursor.description], cursor)
    except (sqlite3.Error, UnicodeEncodeError) as error:
        raise UsageError(_explain(error, seconds)) from None


def _authorize(action: int, name: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_READ and name in results.SECRET_TABLES:
        return sqlite3.SQLITE_DENY
    describing = action == sqlite3.SQLITE_PRAGMA and str(name).lower() in _DESCRIBING
    return sqlite3.SQLITE_OK if action in _READING or describing else sqlite3.SQLITE_DENY


def _explain(error: Exception, seconds: float) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_INTERRUPT":
        return results.too_slow(seconds)
    if str(error).startswith("access to"):
        return results.IS_SECRET
    if name == "SQLITE_AUTH" or str(error).startswith(("cannot modify", "not authorized")):
        return results.IS_READ_ONLY
    return results.failed(str(error))
