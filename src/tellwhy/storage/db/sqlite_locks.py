"""Locks on a journal's files that the rest of the process cannot drop.

SQLite uses POSIX locks, and a process loses all of those on a file when it closes any handle on
it, as a tool does that reads the working folder. Another process then takes the journal for
unused, and deletes its write-ahead log. So we hold open file description locks beside SQLite's:
these belong to our own handle. The bytes are those of sqlite.org/walformat.html.
"""

import os
import struct
import sys
import threading
from functools import cache
from pathlib import Path

from tellwhy.errors import JournalError
from tellwhy.storage.db.connection import Busy
from tellwhy.text.recorded import english

if sys.platform == "linux":
    import fcntl

_SHARED = (0x40000002, 510)  # of the database: while held, nobody deletes its log
_ATTACHED = (128, 1)  # of the log's index: while held, nobody truncates that
_WRITER = (0x40000200, 1)  # of the database, and ours alone: SQLite's is in the index

_open: dict[tuple[int, int] | None, "FileLocks"] = {}
opening = threading.RLock()  # held while a journal is opened or closed, and across a fork


class FileLocks:
    """Shared by a process's connections to one file, since closing a handle drops SQLite's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.writable = os.access(path, os.W_OK)
        self._database: int | None = None
        self._index: int | None = None
        self._files: dict[str, tuple[int, int] | None] = {}
        self._users = 0
        self._writer = threading.Lock()
        if sys.platform == "linux":  # only it has such locks; Windows' own belong to a handle
            self._database = os.open(path, os.O_RDWR if self.writable else os.O_RDONLY)

    @classmethod
    def join(cls, path: Path) -> "FileLocks":
        """Begin to use the file, before SQLite reads it."""
        key = _identity(str(path))
        locks = _open[key] = _open.get(key) or cls(path)
        if not locks._users:
            locks.path, locks._files = path, {}
        elif lost := locks.lost:
            raise JournalError(
                english(
                    "error",
                    "{path} was deleted while it was open. Restart this process.",
                    path=lost[0],
                )
            )
        # Locked, a file that has no log yet could not be given one.
        if locks._database is not None and os.pread(locks._database, 2, 18) == b"\2\2":
            locks._lock(locks._database, "read", _SHARED)
        locks._users += 1
        return locks

    def attach(self) -> None:
        """Lock the log that SQLite has just opened, and note which files are the journal."""
        if self._files:
            return
        if self._database is not None:
            index = Path(f"{self.path}-shm")
            if self._index is None or not os.path.samestat(os.fstat(self._index), index.stat()):
                stale, self._index = self._index, os.open(index, os.O_RDONLY)
                _close(stale)
            self._lock(self._database, "read", _SHARED)
            self._lock(self._index, "read", _ATTACHED)
        names = (f"{self.path}{suffix}" for suffix in ("", "-wal", "-shm"))
        self._files = {name: _identity(name) for name in names}

    def leave(self) -> None:
        """The last to leave unlocks the files, so that SQLite can fold the log in as it closes."""
        self._users -= 1
        if not self._users:
            self._lock(self._database, "none", _SHARED)
            self._lock(self._index, "none", _ATTACHED)

    @property
    def lost(self) -> list[str]:
        """The files that were deleted or replaced, so that no other process would see a commit."""
        return [name for name, identity in self._files.items() if _identity(name) != identity]

    @property
    def log_can_be_saved(self) -> bool:
        """The log is gone, and nobody has opened the journal since: that would have made one."""
        return self._database is not None and not _identity(f"{self.path}-wal")

    def begin_writing(self) -> None:
        if not self._writer.acquire(blocking=False):
            raise Busy.at(self.path)
        try:
            self._lock(self._database, "write", _WRITER)
        except BaseException:
            self._writer.release()
            raise

    def end_writing(self) -> None:
        self._lock(self._database, "none", _WRITER)
        self._writer.release()

    def _lock(self, handle: int | None, mode: str, span: tuple[int, int]) -> None:
        if handle is None:
            return
        try:
            fcntl.fcntl(handle, fcntl.F_OFD_SETLK, _flock(mode, span))
        except BlockingIOError:
            raise Busy.at(self.path) from None

    def _close(self) -> None:
        _close(self._database)
        _close(self._index)
        self._database = self._index = None


def close_unused() -> None:
    """Close our handles on each file that has no log, and so no connection of anyone's."""
    for key, locks in [*_open.items()]:
        if not locks._users and not _identity(f"{locks.path}-wal"):
            _open.pop(key, None)
            locks._close()


def close_inherited() -> None:
    """Close a forked child's copies of the handles, which would keep a dead parent's locks."""
    while _open:
        _open.popitem()[1]._close()


@cache
def _flock(mode: str, span: tuple[int, int]) -> bytes:
    """Pack a `struct flock`."""
    kind = {"read": fcntl.F_RDLCK, "write": fcntl.F_WRLCK, "none": fcntl.F_UNLCK}[mode]
    return struct.pack("hhqqi4x", kind, 0, *span, 0)


def _close(handle: int | None) -> None:
    if handle is not None:
        os.close(handle)


def _identity(name: str) -> tuple[int, int] | None:
    try:
        status = os.stat(name)  # noqa: PTH116  (every commit asks, and pathlib is slower)
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino
