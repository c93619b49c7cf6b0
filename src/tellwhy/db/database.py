"""One database. It is opened on first use, and may be shared by threads."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tellwhy.core.errors import UsageError
from tellwhy.db.connection import Connection, NoJournal, Parameters, Record
from tellwhy.db.location import Location
from tellwhy.db.sqlite import opening


class Database:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._lock = threading.Lock()
        self._connections: dict[tuple[int, bool], Connection] = {}
        # Also at exit: closing folds SQLite's log into its file, which is then whole.
        weakref.finalize(self, _close, self._connections, self._lock)

    def exists(self) -> bool:
        """Before the first run or memory there is no journal, and so nothing to find."""
        try:
            with self._using(write=False):
                return True
        except NoJournal:
            return False

    def select(self, query: str, *parameters: Any) -> list[Record]:
        with self._using(write=False) as connection:
            return connection.select(query, parameters)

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
        with self._using(write=False) as connection:
            return connection.size()

    def purge(self, *, rewrite: bool) -> bool:
        with self._using(write=True) as connection:
            return connection.purge(rewrite=rewrite)

    @contextmanager
    def writing(self, *, durable: bool = False, create: bool = False) -> Iterator[Connection]:
        with self._lock, _explaining(self.location):
            connection = self._connection(write=True, create=create)
            try:
                connection.begin(durable=durable)
                yield connection
                connection.commit()
            except BaseException:
                connection.rollback()
                raise

    def attempt(self, query: str, parameters: Parameters, *, durable: bool) -> bool:
        """Whether a statement, as a transaction of its own, wrote anything."""
        with self._lock:
            try:  # not `_explaining`, since every step comes here twice
                return self._connection(write=True, create=False).attempt(
                    query, parameters, durable
                )
            except opening.ERRORS as error:
                raise opening.explained(error, self.location) from error

    @contextmanager
    def _using(self, *, write: bool) -> Iterator[Connection]:
        with self._lock, _explaining(self.location):
            yield self._connection(write=write, create=False)

    def _connection(self, *, write: bool, create: bool) -> Connection:
        key = os.getpid(), write  # a connection must not cross a fork
        if known := self._connections.get(key):
            if known.keeps:
                return known
            self._connections.pop(key).close()
        self._connections[key] = _connect(self.location, write=write, create=create)
        return self._connections[key]


@contextmanager
def reading(location: Location) -> Iterator[Connection]:
    """A connection of its own, for work that takes long or leaves it changed."""
    with _explaining(location), closing(_connect(location, write=False, create=False)) as one:
        yield one


def _connect(location: Location, *, write: bool, create: bool) -> Connection:
    """An older journal is upgraded. A database that is not ours, or newer, is left untouched."""
    if isinstance(location, Path):
        return opening.connect(location, write=write, create=create)
    postgres_installed()
    from tellwhy.db.postgres.opening import connect

    return connect(location, create=create)


def postgres_installed() -> None:
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise UsageError(
            "PostgreSQL needs psycopg. Install tellwhy with the extra [postgres]."
        ) from None


@contextmanager
def _explaining(location: Location) -> Iterator[None]:
    try:
        yield
    except opening.ERRORS as error:
        raise opening.explained(error, location) from error


def _close(connections: dict[tuple[int, bool], Connection], lock: threading.Lock) -> None:
    if lock.acquire(timeout=1):
        for write in (False, True):
            if connection := connections.pop((os.getpid(), write), None):
                connection.close()
        lock.release()
