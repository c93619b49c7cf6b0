"""Open a journal's SQLite file, and say plainly why if that cannot be done."""

import os
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

from tellwhy.core.errors import JournalError
from tellwhy.db.connection import PATIENCE, Busy, Duplicate, NoJournal, Unreadable
from tellwhy.db.location import ELSEWHERE, Location
from tellwhy.db.schema import MIGRATIONS
from tellwhy.db.sqlite.connection import SQLite
from tellwhy.db.sqlite.dialect import statements
from tellwhy.db.sqlite.locks import FileLocks, opening

APPLICATION_ID = 0x54574859  # "TWHY", which marks a file as ours
ERRORS = (sqlite3.Error, OSError)

_OLDEST = (3, 35)  # which brought RETURNING
_ADVICE = {
    "SQLITE_NOTADB": f"It is not a tellwhy journal; {ELSEWHERE}.",
    "SQLITE_CORRUPT": f"The file is damaged. Restore it from a backup, or {ELSEWHERE}.",
    "SQLITE_FULL": "Free some disk space; what was recorded is safe.",
    "SQLITE_IOERR": "The disk may be full, or failing; what was recorded is safe.",
}


def connect(path: Path, *, write: bool, create: bool) -> SQLite:
    """Open the file, or raise `Busy` at once."""
    _check_library()
    if path.is_dir():
        raise JournalError(f"{path} is a folder. Name a file for the journal.")
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.exists():
        raise _no_journal(path)
    # SQLite would want to make its log beside the file, even to read it.
    sealed = not (write or os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists())
    with opening:
        connection = sqlite3.connect(
            f"{path.as_uri()}?{'immutable=1' if sealed else 'mode=rwc' if create else 'mode=rw'}",
            uri=True,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            factory=SQLite,
        )
        connection.path, connection.row_factory = path, sqlite3.Row
        # Text that someone has damaged must reach `verify`, and not stop it.
        connection.text_factory = lambda data: data.decode(errors="surrogateescape")
        try:
            connection.locks = FileLocks.join(path.resolve())
            _prepare(connection, write, create)
        except BaseException:
            connection.close()
            raise
    return connection


def explained(error: Exception, location: Location) -> JournalError:
    """An error of SQLite or the file system, as one line of advice."""
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_BUSY"):
        return Busy.at(location)
    usual = f"Check that the file and its folder are writable, or {ELSEWHERE}."
    problem = getattr(error, "strerror", None) or str(error)
    advice = next((text for kind, text in _ADVICE.items() if name.startswith(kind)), usual)
    message = f"Cannot use the journal {location}: {problem}. {advice}"
    if name.startswith("SQLITE_CORRUPT") or name == "SQLITE_ERROR":
        return Unreadable(message, problem)
    return (Duplicate if isinstance(error, sqlite3.IntegrityError) else JournalError)(message)


def _prepare(connection: SQLite, write: bool, create: bool) -> None:
    path = connection.path
    version = _version(connection, path)
    if not create and version == 0:
        raise _no_journal(path)
    if write:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA secure_delete = ON")  # what is forgotten leaves the file too
    version = _version(connection, path)  # reading opens the log
    if connection.locks and connection.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
        connection.locks.attach()
        connection.keeps = True
    # An archived copy is read in the format that it has.
    writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    if version < len(MIGRATIONS) and (write or writable):
        connection.begin(durable=False)
        for statement in statements(_version(connection, path)):  # another may have won
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
        connection.commit()
    if not write:
        connection.execute("PRAGMA query_only = ON")
        connection.execute(f"PRAGMA busy_timeout = {PATIENCE * 1000}")


@cache
def _check_library() -> None:
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.execute("SELECT json('0')")
            has_json = True
        except sqlite3.OperationalError:
            has_json = False
    if sqlite3.sqlite_version_info < _OLDEST or not has_json:
        raise JournalError(
            f"tellwhy needs SQLite {_OLDEST[0]}.{_OLDEST[1]} or newer with its JSON functions, and "
            f"this Python has {sqlite3.sqlite_version}{'' if has_json else ' without them'}. "
            "Use a newer build of Python, or a postgresql:// journal."
        )


def _version(connection: sqlite3.Connection, path: Path) -> int:
    owner, version, objects = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    # SQLite takes any one-byte file for an empty database.
    if owner != APPLICATION_ID and (owner or version or objects or path.stat().st_size == 1):
        raise JournalError(f"{path} is not a tellwhy journal, and was left as it is; {ELSEWHERE}.")
    if version > len(MIGRATIONS):
        raise JournalError(f"{path} was written by a newer tellwhy. Upgrade tellwhy to open it.")
    return int(version)


def _no_journal(path: Path) -> JournalError:
    return NoJournal(f"There is no journal at {path}. Run an agent first, or {ELSEWHERE}.")
