"""Open a journal on a server, making or upgrading its tables if need be."""

from contextlib import suppress
from typing import Any

import psycopg
from psycopg import errors

from tellwhy.core.errors import JournalError
from tellwhy.db.connection import NoJournal
from tellwhy.db.location import ELSEWHERE, Server
from tellwhy.db.postgres import dialect
from tellwhy.db.postgres.connection import Postgres
from tellwhy.db.schema import MIGRATIONS, names

OLDEST_SERVER = 15

_EXISTS = """SELECT count(*) FROM pg_class
    WHERE relname = 'tellwhy_format' AND pg_table_is_visible(oid)"""
_TEXTS = """SELECT attrelid::regclass, attname FROM pg_attribute
    WHERE attrelid = ANY(%s::regclass[]) AND attname = ANY(%s)"""
_SAID = [
    *("body", "request", "words", "span"),
    *("text", "summary", "entities", "metadata", "about", "conversation", "terms"),
]


def connect(server: Server, *, create: bool) -> Postgres:
    connection = Postgres(server)
    try:
        with connection.direct() as raw:
            _check_server(raw, server)
            if not (version := _version(raw, server)) and not create:
                raise NoJournal(
                    f"There is no journal at {server}. Run an agent first, or {ELSEWHERE}."
                )
            if version < len(MIGRATIONS):
                _migrate(raw, server)
            if create:  # the marks of processes that died
                raw.execute("DELETE FROM tellwhy_commits WHERE made_at < now() - interval '1 day'")
    except BaseException:
        connection.close()
        raise
    return connection


def _check_server(raw: psycopg.Connection[Any], server: Server) -> None:
    if (major := raw.info.server_version // 10_000) < OLDEST_SERVER:
        raise JournalError(
            f"{server} runs PostgreSQL {major}, and tellwhy needs {OLDEST_SERVER} or newer. "
            f"Upgrade the server, or {ELSEWHERE}."
        )


def _version(raw: psycopg.Connection[Any], server: Server) -> int:
    if not raw.execute(_EXISTS).fetchall()[0][0]:
        return 0
    version = int(raw.execute("SELECT version FROM tellwhy_format").fetchall()[0][0])
    if version > len(MIGRATIONS):
        raise JournalError(f"{server} was written by a newer tellwhy. Upgrade tellwhy to open it.")
    return version


def _migrate(raw: psycopg.Connection[Any], server: Server) -> None:
    if (encoding := raw.info.parameter_status("server_encoding")) != "UTF8":
        raise JournalError(f"{server} is in {encoding}. Make one with: createdb --encoding UTF8")
    with raw.transaction():
        raw.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        raw.execute("SELECT pg_advisory_xact_lock(hashtextextended('tellwhy_format', 0))")
        version = _version(raw, server)  # another may have won
        for statement in dialect.statements(version):
            _apply(raw, statement, server)
        if not version:
            _try_pgvector(raw)
        # Statistics keep samples of a column, which would outlast an erasure.
        for table, column in raw.execute(_TEXTS, (names("TABLE"), _SAID)).fetchall():
            raw.execute(f"ALTER TABLE {table} ALTER {column} SET STATISTICS 0")
        raw.execute("UPDATE tellwhy_format SET version = %s", (len(MIGRATIONS),))


def _apply(raw: psycopg.Connection[Any], statement: str, server: Server) -> None:
    try:
        raw.execute(statement)
    except errors.DuplicateTable as error:
        raise JournalError(
            f"{server} is not a tellwhy journal ({error.diag.message_primary}), and was left as "
            f"it is; {ELSEWHERE}."
        ) from None


def _try_pgvector(raw: psycopg.Connection[Any]) -> None:
    """Give the new, empty table of memories pgvector's type, so that the server compares them.

    They stay bytes if it is not installed, is older than 0.7, or may not be created by this role.
    """
    with suppress(psycopg.Error), raw.transaction():
        raw.execute("CREATE EXTENSION IF NOT EXISTS vector")
        raw.execute("ALTER TABLE memories ALTER vector TYPE halfvec USING NULL")
