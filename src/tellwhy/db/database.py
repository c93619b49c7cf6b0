"""One database file. It is opened on first use, and may be shared by threads."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tellwhy.db import sqlite


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._connections: dict[tuple[int, bool], sqlite3.Connection] = {}
        # Also at exit: closing folds the write-ahead log into the file, which is then whole.
        weakref.finalize(self, _close, self._connections, self._lock)

    def exists(self) -> bool:
        """Before the first run or memory there is no file, and so nothing to find."""
        try:
            with self._using(write=False):
                return True
        except sqlite.NoJournal:
            return False

    def select(self, query: str, *parameters: Any) -> list[sqlite3.Row]:
        with self._using(write=False) as connection:
            return connection.execute(query, parameters).fetchall()

    def setting(self, name: str, *, default: str) -> str:
        """The first to ask for it decides its value."""
        query = "SELECT value FROM settings WHERE name = ?"
        if not (self.exists() and self.select(query, name)):
            with self.writing(durable=True, create=True) as connection:
                insert = "INSERT INTO settings VALUES (?, ?) ON CONFLICT DO NOTHING"
                connection.execute(insert, (name, default))
        return str(self.select(query, name)[0][0])

    def set(self, name: str, value: str) -> None:
        with self.writing() as connection:
            connection.execute("UPDATE settings SET value = ? WHERE name = ?", (value, name))

    def size(self) -> int:
        """In bytes."""
        files = (self.path, Path(f"{self.path}-wal"))
        return sum(file.stat().st_size for file in files if file.exists())

    def purge(self, *, rewrite: bool) -> bool:
        """Leave nothing that was deleted in the files. False if a reader kept the log from going.

        To `rewrite` gives the space back too, and other writers wait for it.
        """
        with self._using(write=True) as connection:
            if rewrite:
                connection.execute("VACUUM")
            return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    @contextmanager
    def writing(
        self, *, durable: bool = False, create: bool = False
    ) -> Iterator[sqlite3.Connection]:
        with self._using(write=True, create=create) as connection:
            if durable:
                connection.execute("PRAGMA synchronous = FULL")
            with sqlite.transaction(connection):
                yield connection
            if durable:
                connection.execute("PRAGMA synchronous = NORMAL")

    @contextmanager
    def _using(self, *, write: bool, create: bool = False) -> Iterator[sqlite3.Connection]:
        key = os.getpid(), write  # a connection must not cross a fork
        with self._lock, sqlite.explained(self.path):
            if key not in self._connections:
                self._connections[key] = sqlite.connect(self.path, write=write, create=create)
                self._connections[key].row_factory = sqlite3.Row
            yield self._connections[key]


def _close(connections: dict[tuple[int, bool], sqlite3.Connection], lock: threading.Lock) -> None:
    if lock.acquire(timeout=1):
        for write in (False, True):
            if connection := connections.pop((os.getpid(), write), None):
                connection.close()
        lock.release()
