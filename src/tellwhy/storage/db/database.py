"""One database. It is opened on first use, may be shared by threads, and survives a fork."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tellwhy.errors import UsageError
from tellwhy.storage.db import sqlite, sqlite_locks
from tellwhy.storage.db.connection import PATIENCE, Busy, Connection, NoJournal, Parameters, Record
from tellwhy.storage.db.location import Location
from tellwhy.text.recorded import english

T = TypeVar("T")

_slots: weakref.WeakSet["_Slot"] = weakref.WeakSet()
_slots_lock = threading.RLock()
_held_for_fork: list["_Slot"] = []


class Database:
    """With `wait=False`, a write raises `Busy` where it would hold up an event loop."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._reader = _Slot(location, write=False)
        self._writer = _Slot(location, write=True)
        # Also at exit: closing folds SQLite's log into its file, which is then whole.
        weakref.finalize(self, _close, self._reader, self._writer)

    def exists(self) -> bool:
        """Tell whether there is a journal. There is none before the first run or memory."""
        try:
            return self._reader.use(lambda _: True)
        except NoJournal:
            return False

    def select(self, query: str, *parameters: Any) -> list[Record]:
        return self._reader.use(lambda connection: connection.select(query, parameters))

    def setting(self, name: str, *, default: str) -> str:
        """Return a setting. The first to ask for it decides its value."""
        query = "SELECT value FROM settings WHERE name = ?"
        if not (self.exists() and self.select(query, name)):
            with self.transaction(durable=True, create=True) as connection:
                insert = "INSERT INTO settings VALUES (?, ?) ON CONFLICT DO NOTHING"
                connection.execute(insert, (name, default))
        return str(self.select(query, name)[0][0])

    def set(self, name: str, value: str) -> None:
        with self.transaction() as connection:
            connection.execute("UPDATE settings SET value = ? WHERE name = ?", (value, name))

    def size(self) -> int:
        return self._reader.use(lambda connection: connection.size())

    def purge(self, *, rewrite: bool) -> bool:
        return self._writer.use(lambda connection: connection.purge(rewrite=rewrite))

    @contextmanager
    def transaction(
        self, *, durable: bool = False, create: bool = False, wait: bool = True
    ) -> Iterator[Connection]:
        with ExitStack() as stack:
            yield _retry_while_busy(
                lambda: stack.enter_context(self._transaction(durable, create, wait)), wait
            )

    def attempt(self, query: str, parameters: Parameters, *, durable: bool, wait: bool) -> bool:
        """Run a statement as a transaction of its own, and say whether it wrote anything."""
        return self._writer.use(lambda one: one.attempt(query, parameters, durable), wait)

    @contextmanager
    def _transaction(self, durable: bool, create: bool, wait: bool) -> Iterator[Connection]:
        with self._writer.acquire(create, wait) as connection:
            try:
                connection.begin(durable=durable)
                yield connection
                connection.commit()
            except BaseException:
                if connection.reusable:  # else it has closed itself
                    connection.rollback()
                raise


class _Slot:
    """A connection, which one thread uses at a time."""

    def __init__(self, location: Location, *, write: bool) -> None:
        self.location = location
        self.lock = threading.Lock()
        self.connection: Connection | None = None
        self._write = write
        with _slots_lock:
            _slots.add(self)

    def use(self, work: Callable[[Connection], T], wait: bool = True) -> T:
        return _retry_while_busy(lambda: self._use(work, True)) if wait else self._use(work, False)

    def _use(self, work: Callable[[Connection], T], wait: bool) -> T:
        """Do as `with self.acquire` does, without a generator. Most commits come this way."""
        if not self.lock.acquire(wait):
            raise Busy.at(self.location)
        try:
            return work(self._open(False, wait))
        except sqlite.ERRORS as error:
            raise sqlite.journal_error(error, self.location) from error
        finally:
            self.lock.release()

    @contextmanager
    def acquire(self, create: bool, wait: bool) -> Iterator[Connection]:
        """Lock and open the connection."""
        if not self.lock.acquire(wait):
            raise Busy.at(self.location)
        try:
            yield self._open(create, wait)
        except sqlite.ERRORS as error:
            raise sqlite.journal_error(error, self.location) from error
        finally:
            self.lock.release()

    def _open(self, create: bool, wait: bool) -> Connection:
        """Return the connection. Without `wait` only an open file will do: it is quick."""
        if self.connection and not self.connection.reusable:
            self.close()
        if not wait and not (self.connection and isinstance(self.location, Path)):
            raise Busy.at(self.location)
        if not self.connection:
            self.connection = _connect(self.location, write=self._write, create=create)
        return self.connection

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.close()


@contextmanager
def own_connection(location: Location) -> Iterator[Connection]:
    """Open a connection of its own, for work that takes long or leaves it changed."""
    slot = _Slot(location, write=False)
    # Out of its slot, a fork neither waits for it nor closes it.
    connection, slot.connection = slot.use(lambda connection: connection), None
    try:
        with closing(connection):
            yield connection
    except sqlite.ERRORS as error:
        raise sqlite.journal_error(error, location) from error


def _connect(location: Location, *, write: bool, create: bool) -> Connection:
    """Open a journal, and upgrade an older one. A foreign or newer one is left untouched."""
    if isinstance(location, Path):
        return sqlite.connect(location, write=write, create=create)
    require_psycopg()
    from tellwhy.storage.db.postgres import connect

    return connect(location, create=create)


def require_psycopg() -> None:
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise UsageError(
            english("error", "PostgreSQL needs psycopg. Install tellwhy with the extra [postgres].")
        ) from None


def _retry_while_busy(work: Callable[[], T], wait: bool = True) -> T:
    """Wait for a locked file between attempts, so that no lock of ours is held meanwhile."""
    deadline, pause = time.monotonic() + PATIENCE, 0.001
    while True:
        try:
            return work()
        except Busy:
            if not wait or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.02)


def _close(*slots: _Slot) -> None:
    for slot in slots:
        if slot.lock.acquire(timeout=1):
            slot.close()
            slot.lock.release()


def _before_fork() -> None:
    """Close every file: SQLite's connections in a child would count on its parent's locks."""
    _slots_lock.acquire()
    for slot in [*_slots]:
        if isinstance(slot.location, Path) and slot.lock.acquire(timeout=PATIENCE):
            _held_for_fork.append(slot)
            slot.close()
    sqlite_locks.opening.acquire()


def _after_fork() -> None:
    sqlite_locks.opening.release()
    while _held_for_fork:
        _held_for_fork.pop().lock.release()
    _slots_lock.release()


def _after_fork_in_child() -> None:
    """Drop the inherited connections. That sends nothing on a server's, which is the parent's."""
    sqlite_locks.close_inherited()
    _after_fork()
    for slot in _slots:
        slot.lock, slot.connection = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
