"""A journal on a PostgreSQL server: opening and checking it, and users' read-only queries."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import errors, sql

from tellwhy.errors import JournalError, UsageError
from tellwhy.storage.db import postgres_dialect, user_queries
from tellwhy.storage.db.connection import NoJournal
from tellwhy.storage.db.location import ELSEWHERE, Server
from tellwhy.storage.db.migrations import MIGRATIONS, names
from tellwhy.storage.db.postgres_reconnect import ReconnectingConnection
from tellwhy.text.json_text import Json
from tellwhy.text.recorded import english

OLDEST_SERVER = 15

# A read-only transaction would still run these, and some write files or end other sessions.
_WITH_EFFECTS = """SELECT proname FROM pg_proc WHERE proname = ANY(%s)
    AND (provolatile = 'v' OR proname ~ '_to_xml')
    AND proname !~ '^(random|clock_timestamp)$|_size$'"""
_WRITE_STATEMENT = re.compile(
    r"\W*(insert|update|delete|drop|create|alter|truncate|vacuum|copy)\b", re.I
)
_TABLES = names("TABLE")
_ADDITIONS = """
    SELECT 'trigger', tgname FROM pg_trigger WHERE NOT tgisinternal AND tgrelid = ANY(%(r)s)
    UNION SELECT 'rule', rulename FROM pg_rewrite WHERE ev_type != '1' AND ev_class = ANY(%(r)s)
    UNION SELECT 'row policy of', relname FROM pg_class WHERE relrowsecurity AND oid = ANY(%(r)s)"""
_DEFINITION = {
    "VIEW": "SELECT pg_get_viewdef(to_regclass(%s))",
    "FUNCTION": """SELECT max(coalesce(pg_get_function_sqlbody(oid), prosrc)) FROM pg_proc
        WHERE oid = to_regproc(%s)""",
}
_EXISTS = """SELECT count(*) FROM pg_class
    WHERE relname = 'tellwhy_format' AND pg_table_is_visible(oid)"""
_SAMPLED_COLUMNS = """SELECT attrelid::regclass, attname, format_type(atttypid, atttypmod)
    FROM pg_attribute WHERE attrelid = ANY(%s::regclass[]) AND attname = ANY(%s)
    AND attstattarget IS DISTINCT FROM 0"""
# What an erasure takes: content, and whatever a guess at it could be tested against.
_ERASABLE_COLUMNS = [
    *("body", "request", "words", "span", "data", "sealed", "cancel"),
    *("text", "summary", "entities", "metadata", "about", "conversation", "terms", "vector"),
    *("quote", "entity", "entity_key", "attribute", "value", "value_key"),
    *("salt", "content_hash", "digest", "alias"),
]
_INDEXES_ON_BODIES = ("user_runs", "routing_choices")


class Postgres(ReconnectingConnection):
    reusable = True

    def format(self) -> int:
        return int(self.select("SELECT version FROM tellwhy_format")[0][0])

    def snapshot(self) -> None:
        with self.direct() as raw:
            raw.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")

    def scan(self, query: str) -> Iterator[Sequence[Any]]:
        with self.direct() as raw, raw.cursor("scan") as cursor:
            yield from cursor.execute(postgres_dialect.bind(query, ()))

    def schema_damage(self) -> Iterator[str]:
        with self.direct() as raw, raw.transaction(force_rollback=True):
            ours = []
            for kind in ("TABLE", "INDEX", "VIEW"):
                for name in names(kind):
                    if not (id := _value(raw, "SELECT to_regclass(%s)::oid", name)):
                        yield english(
                            "damage",
                            "The {kind} {name} has been changed or removed.",
                            kind=kind.lower(),
                            name=name,
                        )
                        return
                    ours.append(str(id))
            for kind, name in raw.execute(_ADDITIONS, {"r": f"{{{','.join(ours)}}}"}).fetchall():
                yield english("damage", "The {kind} {name} has been added.", kind=kind, name=name)
            yield from _redefined(raw)

    def user_query(self, query: str, seconds: float) -> tuple[list[str], list[Json]]:
        with self.direct() as raw:
            return _user_query(raw, query, seconds)

    def size(self) -> int:
        each = (f"pg_total_relation_size('{table}')" for table in _TABLES)
        return int(self.select(f"SELECT {' + '.join(each)}")[0][0])

    def purge(self, *, rewrite: bool) -> bool:
        """Rewrite the tables. A deleted row stays while an older transaction could see it."""
        if not rewrite:
            return False
        # An ordinary role is not shown the type or the start of another role's session.
        older = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
            AND usesysid IS NOT NULL AND pid != pg_backend_pid()
            AND backend_xmin IS NOT NULL AND coalesce(xact_start < now(), true)"""
        with self.direct() as raw:
            hidden_from_all = not _value(raw, older)
            raw.execute(f"VACUUM FULL {', '.join(_TABLES)}")
        return hidden_from_all

    @contextmanager
    def bulk_load(self) -> Iterator[None]:
        """Begin one transaction on an empty journal, in which `copy_rows` can be called."""
        with self.direct() as raw, raw.transaction():
            raw.execute(f"LOCK {', '.join(_TABLES)}")
            if any(_value(raw, f"SELECT count(*) FROM {name}") for name in ("events", "memories")):
                raise UsageError(
                    english(
                        "error",
                        "{server} already holds runs or memories. Name an empty one.",
                        server=self.server,
                    )
                )
            raw.execute(f"TRUNCATE {', '.join(_TABLES)}")
            yield
            raw.execute(
                "SELECT setval(pg_get_serial_sequence('memories', 'seq'), max(seq)) FROM memories"
            )
            raw.execute(f"ANALYZE {', '.join(_TABLES)}")

    def copy_rows(self, table: str, columns: list[str], rows: Iterable[Sequence[Any]]) -> None:
        statement = sql.SQL("COPY {} ({}) FROM STDIN").format(
            sql.Identifier(table), sql.SQL(", ").join(map(sql.Identifier, columns))
        )
        with self.direct() as raw, raw.cursor().copy(statement) as copy:
            for row in rows:
                copy.write_row([*map(postgres_dialect.storable, row)])


def connect(server: Server, *, create: bool) -> Postgres:
    connection = Postgres(server)
    try:
        with connection.direct() as raw:
            _check_server(raw, server)
            if not (version := _version(raw, server)) and not create:
                raise NoJournal(
                    english(
                        "error",
                        "There is no journal at {path}. Run an agent first, or {elsewhere:advice}.",
                        path=server,
                        elsewhere=ELSEWHERE,
                    )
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
            english(
                "error",
                "{server} runs PostgreSQL {major}, and tellwhy needs {oldest_server} or "
                "newer. Upgrade the server, or {elsewhere:advice}.",
                server=server,
                major=major,
                oldest_server=OLDEST_SERVER,
                elsewhere=ELSEWHERE,
            )
        )


def _version(raw: psycopg.Connection[Any], server: Server) -> int:
    if not _value(raw, _EXISTS):
        return 0
    version = int(_value(raw, "SELECT version FROM tellwhy_format"))
    if version > len(MIGRATIONS):
        raise JournalError(
            english(
                "error",
                "{path} was written by a newer tellwhy. Upgrade tellwhy to open it.",
                path=server,
            )
        )
    return version


def _migrate(raw: psycopg.Connection[Any], server: Server) -> None:
    if (encoding := raw.info.parameter_status("server_encoding")) != "UTF8":
        raise JournalError(f"{server} is in {encoding}. Make one with: createdb --encoding UTF8")
    with raw.transaction():
        raw.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        raw.execute("SELECT pg_advisory_xact_lock(hashtextextended('tellwhy_format', 0))")
        version = _version(raw, server)  # another may have won
        for statement in postgres_dialect.statements(version):
            _apply(raw, statement, server)
        if not version:
            _try_pgvector(raw)
        _stop_sampling(raw, upgrading=version > 0)
        raw.execute("UPDATE tellwhy_format SET version = %s", (len(MIGRATIONS),))


def _stop_sampling(raw: psycopg.Connection[Any], *, upgrading: bool) -> None:
    """Turn off the planner's statistics wherever their samples would outlast an erasure."""
    columns = raw.execute(_SAMPLED_COLUMNS, (_TABLES, _ERASABLE_COLUMNS)).fetchall()
    for table, column, type_name in columns:
        alter = f"ALTER TABLE {table} ALTER {column}"
        raw.execute(f"{alter} SET STATISTICS 0")
        if upgrading:
            # Restating a type deletes the old samples. It is refused if a view reads the column.
            collation = ' COLLATE "C"' if type_name == "text" else ""
            with suppress(errors.FeatureNotSupported), raw.transaction():
                raw.execute(f"{alter} TYPE {type_name}{collation}")
    for index in _INDEXES_ON_BODIES:
        raw.execute(f"ALTER INDEX {index} ALTER 1 SET STATISTICS 0")


def _apply(raw: psycopg.Connection[Any], statement: str, server: Server) -> None:
    try:
        raw.execute(statement)
    except errors.DuplicateTable as error:
        raise JournalError(
            english(
                "error",
                "{server} is not a tellwhy journal ({message_primary}), and was left as it "
                "is; {elsewhere:advice}.",
                server=server,
                message_primary=error.diag.message_primary,
                elsewhere=ELSEWHERE,
            )
        ) from None


def _try_pgvector(raw: psycopg.Connection[Any]) -> None:
    """Give the new, empty table of memories pgvector's type, so that the server compares them.

    They stay bytes if it is not installed, is older than 0.7, or may not be created by this role.
    """
    with suppress(psycopg.Error), raw.transaction():
        raw.execute("CREATE EXTENSION IF NOT EXISTS vector")
        raw.execute("ALTER TABLE memories ALTER vector TYPE halfvec USING NULL")


def _user_query(
    raw: psycopg.Connection[Any], query: str, seconds: float
) -> tuple[list[str], list[Json]]:
    if _WRITE_STATEMENT.match(query):
        raise UsageError(user_queries.IS_READ_ONLY)
    deadline = time.monotonic() + seconds
    raw.execute("BEGIN READ ONLY")
    try:
        _set_timeout(raw, deadline)
        _check_plan(raw, query)
        with raw.cursor("query") as cursor:
            cursor.execute(query)
            columns = [column.name for column in cursor.description or ()]
            return user_queries.collect(columns, _fetch(cursor, deadline))
    except errors.QueryCanceled:
        raise UsageError(user_queries.too_slow(seconds)) from None
    except (errors.ReadOnlySqlTransaction, errors.FeatureNotSupported):
        raise UsageError(user_queries.IS_READ_ONLY) from None
    except psycopg.Error as error:
        raise UsageError(user_queries.failed(error.diag.message_primary or str(error))) from None
    except UnicodeEncodeError as error:
        raise UsageError(user_queries.failed(str(error))) from None


def _check_plan(raw: psycopg.Connection[Any], query: str) -> None:
    # Asking for binary results sends it as one statement, and a cursor can only be a query.
    explain = f"EXPLAIN (VERBOSE) DECLARE plan CURSOR FOR {query}"
    lines = raw.execute(explain, binary=True).fetchall()
    plan = re.sub(r"""("[^"]*")|'[^']*'""", r"\1", "\n".join(line for (line,) in lines))
    if re.search(rf" on \S+\.({'|'.join(user_queries.SECRET_TABLES)})\b", plan):
        raise UsageError(user_queries.IS_SECRET)
    if function := raw.execute(_WITH_EFFECTS, (re.findall(r"(\w+)\(", plan),)).fetchone():
        raise UsageError(f"{function[0]} may do more than read. {user_queries.IS_READ_ONLY}")


def _fetch(cursor: psycopg.ServerCursor[Any], deadline: float) -> Iterator[Any]:
    while True:
        _set_timeout(cursor.connection, deadline)
        if not (rows := cursor.fetchmany(500)):
            return
        yield from rows


def _set_timeout(raw: psycopg.Connection[Any], deadline: float) -> None:
    if (left := deadline - time.monotonic()) <= 0:
        raise errors.QueryCanceled
    raw.execute(f"SET LOCAL statement_timeout = {int(left * 1000) + 1}")


def _redefined(raw: psycopg.Connection[Any]) -> Iterator[str]:
    """Find edited views and functions. The server rewords each, so it is compared to a twin."""
    defining = re.compile(r"CREATE (?:OR REPLACE )?(VIEW|FUNCTION) (\w+)(.*)", re.S)
    found = (defining.match(s) for s in postgres_dialect.statements())
    for (kind, name), rest in {(one[1], one[2]): one[3] for one in found if one}.items():
        twin = f"twin_{name}"
        raw.execute(f"CREATE {kind} pg_temp.{twin}{rest}")
        expected = _value(raw, _DEFINITION[kind], f"pg_temp.{twin}").replace(twin, name)
        if _value(raw, _DEFINITION[kind], name) != expected:
            yield english(
                "damage",
                "The {kind} {name} has been changed or removed.",
                kind=kind.lower(),
                name=name,
            )


def _value(raw: psycopg.Connection[Any], query: str, *parameters: Any) -> Any:
    return raw.execute(query, parameters or None).fetchall()[0][0]
