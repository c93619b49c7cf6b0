"""Open a journal's SQLite file, and say plainly why if that cannot be done."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tellwhy.core.errors import JournalError, UsageError
from tellwhy.db.schema import APPLICATION_ID, MIGRATIONS

_PATIENCE = 30  # seconds to wait for another writer
_ELSEWHERE = "choose another with --db or TELLWHY_DB"
_ADVICE = {
    "SQLITE_NOTADB": f"It is not a tellwhy journal; {_ELSEWHERE}.",
    "SQLITE_CORRUPT": f"The file is damaged. Restore it from a backup, or {_ELSEWHERE}.",
    "SQLITE_FULL": "Free some disk space; what was recorded is safe.",
    "SQLITE_BUSY": "Another program holds it. Close that and try again.",
}


class NoJournal(JournalError):
    """There is no file yet, or another process is only just making it."""


def locate(db: str | os.PathLike[str] | None) -> Path:
    name = os.fspath(db or os.environ.get("TELLWHY_DB") or "tellwhy.db")
    if "://" in name:  # not quoted, as it may hold a password
        raise UsageError("The journal is a SQLite file. Give its path, not a URL.")
    if name == ":memory:":
        raise UsageError("The journal must outlive the run. Give a file's path, not :memory:.")
    return Path(name).expanduser().absolute()


def connect(path: Path, *, write: bool, create: bool = False) -> sqlite3.Connection:
    """An older journal is upgraded. A file that is not ours is left untouched."""
    with explained(path):
        if path.is_dir():
            raise JournalError(f"{path} is a folder. Name a file for the journal.")
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            raise _no_journal(path)
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode={'rwc' if create else 'rw'}",
            uri=True,
            timeout=_PATIENCE,
            isolation_level=None,
            check_same_thread=False,
        )
        # Text that someone has damaged must reach `verify`, and not stop it.
        connection.text_factory = lambda data: data.decode(errors="surrogateescape")
        try:
            _prepare(connection, path, write, create)
        except BaseException:
            connection.close()
            raise
    return connection


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the errors of SQLite and the file system into one line of advice."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        usual = f"Check that the file and its folder are writable, or {_ELSEWHERE}."
        advice = _ADVICE.get(getattr(error, "sqlite_errorname", ""), usual)
        problem = getattr(error, "strerror", None) or error
        raise JournalError(f"Cannot use the journal {path}: {problem}. {advice}") from error


def damage_in(error: BaseException) -> str | None:
    """What SQLite said, if `error` means that the file or its tables are damaged."""
    cause = error.__cause__ if isinstance(error, JournalError) else error
    name = getattr(cause, "sqlite_errorname", "")
    return str(cause) if name.startswith("SQLITE_CORRUPT") or name == "SQLITE_ERROR" else None


def _prepare(connection: sqlite3.Connection, path: Path, write: bool, create: bool) -> None:
    version = _version(connection, path)
    if not create and version == 0:
        raise _no_journal(path)
    if write:
        _use_wal(connection)
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA secure_delete = ON")  # what is forgotten leaves the file too
    if version < len(MIGRATIONS):
        with transaction(connection):
            for migration in MIGRATIONS[_version(connection, path) :]:  # another may have won
                for statement in migration:
                    connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
    connection.execute(f"PRAGMA query_only = {not write}")


def _version(connection: sqlite3.Connection, path: Path) -> int:
    owner, version, objects = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    # SQLite takes any one-byte file for an empty database.
    if owner != APPLICATION_ID and (owner or version or objects or path.stat().st_size == 1):
        raise JournalError(f"{path} is not a tellwhy journal, and was left as it is; {_ELSEWHERE}.")
    if version > len(MIGRATIONS):
        raise JournalError(f"{path} was written by a newer tellwhy. Upgrade tellwhy to open it.")
    return int(version)


def _use_wal(connection: sqlite3.Connection) -> None:
    """SQLite does not wait for this lock as it does for others."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _no_journal(path: Path) -> JournalError:
    return NoJournal(f"There is no journal at {path}. Run an agent first, or {_ELSEWHERE}.")
