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

    @contextmanager
    def _writing(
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
