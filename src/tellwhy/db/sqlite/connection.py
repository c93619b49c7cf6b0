"""SQLite's own connection, with what the journal needs added."""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tellwhy.core.errors import JournalError
from tellwhy.core.jsontext import Json
from tellwhy.db.connection import PATIENCE, Parameters, Record
from tellwhy.db.sqlite import guard
from tellwhy.db.sqlite.dialect import statements
from tellwhy.db.sqlite.locks import FileLocks, close_unused, opening


class SQLite(sqlite3.Connection):
    keeps = False  # until it has the log open
    path: Path
    locks: FileLocks | None = None
    _durable = False
    _writing = False

    def now(self) -> float:
        return time.time()

    def select(self, query: str, parameters: Parameters = (), /) -> list[Record]:
        if not self.in_transaction:
            self._check_files()
        return self.execute(query, parameters).fetchall()

    def begin(self, *, durable: bool) -> None:
        self._begin_writing(durable)
        self.execute("BEGIN IMMEDIATE")

    def commit(self) -> None:
        super().commit()
        self._end_writing()

    def rollback(self) -> None:
        try:
            super().rollback()
        finally:
            self._end_writing()

    def attempt(self, query: str, parameters: Parameters, durable: bool, /) -> bool:
        try:
            self._begin_writing(durable)
            return self.execute(query, parameters).rowcount > 0
        finally:
            self._end_writing()

    def close(self) -> None:
        """A journal that lost its log stays locked, so SQLite touches no file that replaced it."""
        with opening:
            self._end_writing()
            locks, self.locks, self.keeps = self.locks, None, False
            if locks and (not locks.lost or str(locks.path) in locks.lost):
                locks.leave()
            elif locks and locks.log_can_be_saved:
                with suppress(sqlite3.Error):
                    self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            super().close()
            close_unused()

    def lock(self, name: str) -> None:
        """A writer has the whole file."""

    def snapshot(self) -> None:
        self.execute("BEGIN")

    def scan(self, query: str) -> Iterator[Sequence[Any]]:
        return self.execute(query)

    def tampering(self) -> Iterator[str]:
        (version,) = self.execute("PRAGMA user_version").fetchone()
        with closing(sqlite3.connect(":memory:")) as fresh:
            for statement in statements(0, version):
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
        self._check_files()
        try:
            self._begin_writing(self._durable)
            self.execute(f"PRAGMA busy_timeout = {PATIENCE * 1000}")  # for readers to finish
            if rewrite:
                self.execute("VACUUM")
            return not self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        finally:
            self._end_writing()
            self.execute("PRAGMA busy_timeout = 0")

    def _begin_writing(self, durable: bool) -> None:
        self._check_files()
        if self.locks and self.locks.writable:  # else SQLite says that it is read-only
            self.locks.begin_writing()
            self._writing = True
        if durable != self._durable:
            self.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable

    def _end_writing(self) -> None:
        if self.locks and self._writing:
            self._writing = False
            self.locks.end_writing()

    def _check_files(self) -> None:
        """Raise unless this connection has the files that other processes see."""
        if self.locks and (lost := self.locks.lost):
            self.close()
            raise JournalError(
                f"{lost[0]} was deleted or replaced while the journal was open, so the work "
                "stopped. Keep the journal where no tool changes files, and run `tellwhy verify`."
            )


def _definitions(connection: sqlite3.Connection) -> Mapping[tuple[str, str], str]:
    query = "SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL"
    return {(kind, name): text for kind, name, text in connection.execute(query)}
