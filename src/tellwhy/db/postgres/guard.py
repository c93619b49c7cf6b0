"""Run a user's SQL so that it can only read, and only for a while."""

import re
import time
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg import errors

from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json
from tellwhy.db import results

# A read-only transaction would still run these, and some write files or end other sessions.
_WITH_EFFECTS = """SELECT proname FROM pg_proc WHERE proname = ANY(%s)
    AND (provolatile = 'v' OR proname ~ '_to_xml')
    AND proname !~ '^(random|clock_timestamp)$|_size$'"""
_WRITING = re.compile(r"\W*(insert|update|delete|drop|create|alter|truncate|vacuum|copy)\b", re.I)


def select(
    raw: psycopg.Connection[Any], query: str, seconds: float
) -> tuple[list[str], list[Json]]:
    if _WRITING.match(query):
        raise UsageError(results.IS_READ_ONLY)
    deadline = time.monotonic() + seconds
    raw.execute("BEGIN READ ONLY")
    try:
        _limit(raw, deadline)
        _check_plan(raw, query)
        with raw.cursor("query") as cursor:
            cursor.execute(query)
            columns = [column.name for column in cursor.description or ()]
            return results.collect(columns, _fetched(cursor, deadline))
    except errors.QueryCanceled:
        raise UsageError(results.too_slow(seconds)) from None
    except (errors.ReadOnlySqlTransaction, errors.FeatureNotSupported):
        raise UsageError(results.IS_READ_ONLY) from None
    except psycopg.Error as error:
        raise UsageError(results.failed(error.diag.message_primary or str(error))) from None
    except UnicodeEncodeError as error:
        raise UsageError(results.failed(str(error))) from None


def _check_plan(raw: psycopg.Connection[Any], query: str) -> None:
    # Asking for binary results sends it as one statement, and a cursor can only be a query.
    explain = f"EXPLAIN (VERBOSE) DECLARE plan CURSOR FOR {query}"
    lines = raw.execute(explain, binary=True).fetchall()
    plan = re.sub(r"""("[^"]*")|'[^']*'""", r"\1", "\n".join(line for (line,) in lines))
    if re.search(rf" on \S+\.({'|'.join(results.SECRET_TABLES)})\b", plan):
        raise UsageError(results.IS_SECRET)
    for (name,) in raw.execute(_WITH_EFFECTS, (re.findall(r"(\w+)\(", plan),)):
        raise UsageError(f"{name} may do more than read. {results.IS_READ_ONLY}")


def _fetched(cursor: psycopg.ServerCursor[Any], deadline: float) -> Iterator[Any]:
    while True:
        _limit(cursor.connection, deadline)
        if not (rows := cursor.fetchmany(500)):
            return
        yield from rows


def _limit(raw: psycopg.Connection[Any], deadline: float) -> None:
    if (left := deadline - time.monotonic()) <= 0:
        raise errors.QueryCanceled
    raw.execute(f"SET LOCAL statement_timeout = {int(left * 1000) + 1}")
