"""A journal in a SQLite file: opening it, its transactions, and users' read-only queries."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

from tellwhy.errors import JournalError, UsageError
from tellwhy.storage.db import user_queries
from tellwhy.storage.db.connection import (
    PATIENCE,
    Busy,
    Duplicate,
    NoJournal,
    Parameters,
    Record,
    Unreadable,
)
from tellwhy.storage.db.location import ELSEWHERE, Location
from tellwhy.storage.db.migrations import MIGRATIONS, migrations
from tellwhy.storage.db.sqlite_locks import FileLocks, close_unused, opening
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

_APPLICATION_ID = 0x54574859  # "TWHY", which marks a file as ours
ERRORS = (sqlite3.Error, OSError)

_OLDEST = (3, 35)  # which brought RETURNING
_ADVICE = {
    "SQLITE_NOTADB": english(
        "advice", "It is not a tellwhy journal; {elsewhere:advice}.", elsewhere=ELSEWHERE
    ),
    "SQLITE_CORRUPT": english(
        "advice",
        "The file is damaged. Restore it from a backup, or {elsewhere:advice}.",
        elsewhere=ELSEWHERE,
    ),
    "SQLITE_FULL": NP_("advice", "Free some disk space; what was recorded is safe."),
    "SQLITE_IOERR": NP_("advice", "The disk may be full, or failing; what was recorded is safe."),
}
_READ_ACTIONS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_SCHEMA_PRAGMAS = {"table_info", "table_xinfo", "table_list"}


class SQLite(sqlite3.Connection):
    reusable = False  # until it has the log open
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
        """Close it. A journal that lost its log stays locked, so no file in its place is hurt."""
        with opening:
            self._end_writing()
            locks, self.locks, self.reusable = self.locks, None, False
            if locks and (not locks.lost or str(locks.path) in locks.lost):
                locks.leave()
            elif locks and locks.log_can_be_saved:
                with suppress(sqlite3.Error):
                    self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            super().close()
            close_unused()

    def lock(self, name: str) -> None:
        """Do nothing, since a writer has the whole file."""

    def format(self) -> int:
        return int(self.execute("PRAGMA user_version").fetchone()[0])

    def snapshot(self) -> None:
        self.execute("BEGIN")

    def scan(self, query: str) -> Iterator[Sequence[Any]]:
        return self.execute(query)

    def schema_damage(self) -> Iterator[str]:
        version = self.format()
        with closing(sqlite3.connect(":memory:")) as fresh:
            for statement in statements(0, version):
                fresh.execute(statement)
            expected = _definitions(fresh)
        actual = _definitions(self)
        for (kind, name), text in expected.items():
            if actual.get((kind, name)) != text:
                yield english(
                    "damage", "The {kind} {name} has been changed or removed.", kind=kind, name=name
                )
        for kind, name in actual.keys() - expected.keys():
            if kind == "trigger":
                yield english("damage", "The trigger {name} has been added.", name=name)
        (finding,) = self.execute("PRAGMA integrity_check(1)").fetchone()
        if finding != "ok":
            yield english(
                "damage", "The file is damaged: {problem}.", problem=" ".join(finding.split())
            )

    def user_query(self, query: str, seconds: float) -> tuple[list[str], list[Json]]:
        deadline = time.monotonic() + seconds
        # Loading a table-valued function looks like a write to the authorizer, so that is first.
        self.execute("SELECT 1 FROM json_each('0'), json_tree('0'), pragma_table_info('events')")
        # A read-only connection would still run ATTACH and VACUUM INTO.
        self.set_authorizer(_authorize)
        self.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        self.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, user_queries.MOST_BYTES)
        self.text_factory = lambda data: data.decode(errors="replace")
        try:
            cursor = self.execute(query)
            if cursor.description is None:
                raise UsageError(
                    english(
                        "error", "Give a SELECT statement. {views:advice}", views=user_queries.VIEWS
                    )
                )
            return user_queries.collect([column[0] for column in cursor.description], cursor)
        except (sqlite3.Error, UnicodeEncodeError) as error:
            raise UsageError(_query_error(error, seconds)) from None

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
                english(
                    "error",
                    "{path} was deleted or replaced while the journal was open, so the work "
                    "stopped. Keep the journal where no tool changes files, and run `tellwhy "
                    "verify`.",
                    path=lost[0],
                )
            )


def connect(path: Path, *, write: bool, create: bool) -> SQLite:
    """Open the file, or raise `Busy` at once."""
    _check_library()
    if path.is_dir():
        raise JournalError(
            english("error", "{path} is a folder. Name a file for the journal.", path=path)
        )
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


def journal_error(error: Exception, location: Location) -> JournalError:
    """Turn an error of SQLite or the file system into one line of advice."""
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_BUSY"):
        return Busy.at(location)
    usual = english(
        "advice",
        "Check that the file and its folder are writable, or {elsewhere:advice}.",
        elsewhere=ELSEWHERE,
    )
    problem = getattr(error, "strerror", None) or str(error)
    advice = next((text for kind, text in _ADVICE.items() if name.startswith(kind)), usual)
    message = english(
        "error",
        "Cannot use the journal {location}: {problem}. {advice:advice}",
        location=location,
        problem=problem,
        advice=advice,
    )
    if name.startswith("SQLITE_CORRUPT") or name == "SQLITE_ERROR":
        return Unreadable(message, problem)
    return (Duplicate if isinstance(error, sqlite3.IntegrityError) else JournalError)(message)


def statements(version: int = 0, until: int | None = None) -> Iterator[str]:
    """Yield the statements that upgrade a journal from `version`, by default to today's."""
    for statement in migrations(version, until):
        if replaced := re.match(r"CREATE OR REPLACE (VIEW \w+)", statement):
            yield f"DROP {replaced[1]}"
            statement = statement.replace(" OR REPLACE", "", 1)
        yield re.sub(r"json_text\(([\w.]+), ('[^']+')\)", _json_text_sql, statement)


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
        connection.reusable = True
    # An archived copy is read in the format that it has.
    writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    if version < len(MIGRATIONS) and (write or writable):
        connection.begin(durable=False)
        for statement in statements(_version(connection, path)):  # another may have won
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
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
    if owner != _APPLICATION_ID and (owner or version or objects or path.stat().st_size == 1):
        raise JournalError(
            english(
                "error",
                "{path} is not a tellwhy journal, and was left as it is; {elsewhere:advice}.",
                path=path,
                elsewhere=ELSEWHERE,
            )
        )
    if version > len(MIGRATIONS):
        raise JournalError(
            english(
                "error",
                "{path} was written by a newer tellwhy. Upgrade tellwhy to open it.",
                path=path,
            )
        )
    return int(version)


def _no_journal(path: Path) -> JournalError:
    return NoJournal(
        english(
            "error",
            "There is no journal at {path}. Run an agent first, or {elsewhere:advice}.",
            path=path,
            elsewhere=ELSEWHERE,
        )
    )


def _json_text_sql(call: re.Match[str]) -> str:
    """Expand `json_text`. Half a surrogate pair and NUL stay escaped: no text can hold them."""
    json, path = call.groups()
    unambiguous = rf"replace({json}, '\\', '\u005c')"
    escaped = rf"replace(replace({unambiguous}, '\ud', '\\ud'), '\u0000', '\\u0000')"
    return (
        f"CASE json_type({json}, {path}) WHEN 'text' THEN json_extract({escaped}, {path})"
        " WHEN 'true' THEN 'true' WHEN 'false' THEN 'false'"
        f" ELSE CAST(json_extract({json}, {path}) AS TEXT) END"
    )


def _authorize(action: int, name: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_READ and name in user_queries.SECRET_TABLES:
        return sqlite3.SQLITE_DENY
    describing = action == sqlite3.SQLITE_PRAGMA and str(name).lower() in _SCHEMA_PRAGMAS
    return sqlite3.SQLITE_OK if action in _READ_ACTIONS or describing else sqlite3.SQLITE_DENY


def _query_error(error: Exception, seconds: float) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_INTERRUPT":
        return user_queries.too_slow(seconds)
    if str(error).startswith("access to"):
        return user_queries.IS_SECRET
    if name == "SQLITE_AUTH" or str(error).startswith(("cannot modify", "not authorized")):
        return user_queries.IS_READ_ONLY
    return user_queries.failed(str(error))


def _definitions(connection: sqlite3.Connection) -> Mapping[tuple[str, str], str]:
    query = "SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL"
    return {(kind, name): text for kind, name, text in connection.execute(query)}
