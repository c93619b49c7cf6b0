"""What is done to a whole database: proving it, copying into it, and giving space back."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg

from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json
from tellwhy.db.postgres import dialect, guard
from tellwhy.db.postgres.link import Link
from tellwhy.db.schema import names

_TABLES = names("TABLE")
_ADDITIONS = """
    SELECT 'trigger', tgname FROM pg_trigger WHERE NOT tgisinternal AND tgrelid = ANY(%(r)s)
    UNION SELECT 'rule', rulename FROM pg_rewrite WHERE ev_type != '1' AND ev_class = ANY(%(r)s)
    UNION SELECT 'row policy of', relname FROM pg_class WHERE relrowsecurity AND oid = ANY(%(r)s)"""
_DEFINITION = {
    "VIEW": "SELECT pg_get_viewdef(to_regclass(%s))",
    "FUNCTION": "SELECT pg_get_function_sqlbody(to_regproc(%s))",
}


class Postgres(Link):
    keeps = True

    def snapshot(self) -> None:
        with self.direct() as raw:
            raw.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")

    def scan(self, query: str) -> Iterator[Sequence[Any]]:
        with self.direct() as raw, raw.cursor("scan") as cursor:
            yield from cursor.execute(dialect.bound(query, ()))

    def tampering(self) -> Iterator[str]:
        with self.direct() as raw, raw.transaction(force_rollback=True):
            ours = []
            for kind in ("TABLE", "INDEX", "VIEW"):
                for name in names(kind):
                    if not (id := _value(raw, "SELECT to_regclass(%s)::oid", name)):
                        yield f"The {kind.lower()} {name} has been changed or removed."
                        return
                    ours.append(str(id))
            for kind, name in raw.execute(_ADDITIONS, {"r": f"{{{','.join(ours)}}}"}).fetchall():
                yield f"The {kind} {name} has been added."
            yield from _redefined(raw)

    def guarded(self, query: str, seconds: float) -> tuple[list[str], list[Json]]:
        with self.direct() as raw:
            return guard.select(raw, query, seconds)

    def size(self) -> int:
        each = (f"pg_total_relation_size('{table}')" for table in _TABLES)
        return int(self.select(f"SELECT {' + '.join(each)}")[0][0])

    def purge(self, *, rewrite: bool) -> bool:
        """A deleted row stays in the files while any older transaction could still see it."""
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
    def filling(self) -> Iterator[None]:
        """One transaction, in which `fill` can be called."""
        with self.direct() as raw, raw.transaction():
            raw.execute(f"LOCK {', '.join(_TABLES)}")
            if any(_value(raw, f"SELECT count(*) FROM {name}") for name in ("events", "memories")):
                raise UsageError(
                    f"{self.server} already holds runs or memories. Name an empty one."
                )
            raw.execute(f"TRUNCATE {', '.join(_TABLES)}")
            yield
            raw.execute(
                "SELECT setval(pg_get_serial_sequence('memories', 'seq'), max(seq)) FROM memories"
            )
            raw.execute(f"ANALYZE {', '.join(_TABLES)}")

    def fill(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        with self.direct() as raw, raw.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row([*map(dialect.storable, row)])


def _redefined(raw: psycopg.Connection[Any]) -> Iterator[str]:
    """The server words a definition anew, so each is compared with a temporary twin."""
    defining = re.compile(r"CREATE (?:OR REPLACE )?(VIEW|FUNCTION) (\w+)(.*)", re.S)
    found = (defining.match(s) for s in dialect.statements())
    for (kind, name), rest in {(one[1], one[2]): one[3] for one in found if one}.items():
        twin = f"twin_{name}"
        raw.execute(f"CREATE {kind} pg_temp.{twin}{rest}")
        expected = _value(raw, _DEFINITION[kind], f"pg_temp.{twin}").replace(twin, name)
        if _value(raw, _DEFINITION[kind], name) != expected:
            yield f"The {kind.lower()} {name} has been changed or removed."


def _value(raw: psycopg.Connection[Any], query: str, *parameters: Any) -> Any:
    return raw.execute(query, parameters or None).fetchall()[0][0]
