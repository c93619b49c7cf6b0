"""SQLite's own connection, with what the journal needs added."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tellwhy.core.jsontext import Json
from tellwhy.db.connection import Parameters, Record
from tellwhy.db.sqlite import guard
from tellwhy.db.sqlite.dialect import statements


class SQLite(sqlite3.Connection):
    skew = 0.0
    keeps = True
    path: Path
    _durable = False

    def select(self, query: str, parameters: Parameters = (), /) -> list[Record]:
        return self.execute(query, parameters).fetchall()

    def begin(self, *, durable: bool) -> None:
        self._sync(durable)
        self.execute("BEGIN IMMEDIATE")

    def attempt(self, query: str, parameters: Parameters, durable: bool, /) -> bool:
        self._sync(durable)
        return self.execute(query, parameters).rowcount > 0

    def lock(self, name: str) -> None:
        """A writer has the whole file."""

    def snapshot(self) -> None:
        self.execute("BEGIN")

    def scan(self, query: str) -> Iterator[Sequence[Any]]:
        return self.execute(query)

    def tampering(self) -> Iterator[str]:
        with closing(sqlite3.connect(":memory:")) as fresh:
            for statement in statements():
                fresh.execute(statement)
            expected = _definitions(fresh)
        actual = _definitions(self)
        for (kind, name), text in expected.items():
            if actual.get((kind, name)) != text:
                yield f"The {kind} {name} has been changed or removed."
        for kind, name in actual.keys() - expected.keys():
            if kind == "trigger":
                yield f"The trigger {name} has been added."
        (finding,) = self.execute("PRAGMA integrity_check(1)").fetchone()
        if finding != "ok":
            yield f"The file is damaged: {' '.join(finding.split())}."

    def guarded(self, query: str, seconds: float) -> tuple[list[str], list[Json]]:
        return guard.select(self, query, seconds)

    def size(self) -> int:
        files = (self.path, Path(f"{self.path}-wal"))
        return sum(file.stat().st_size for file in files if file.exists())

    def purge(self, *, rewrite: bool) -> bool:
        if rewrite:
            self.execute("VACUUM")
        return not self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    def _sync(self, durable: bool) -> None:
        if durable != self._durable:
            self.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable


def _definitions(connection: sqlite3.Connection) -> Mapping[tuple[str, str], str]:
    query = "SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL"
    return {(kind, name): text for kind, name, text in connection.execute(query)}
