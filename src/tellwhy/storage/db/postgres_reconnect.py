"""A connection that outlasts a restart of its server.

A transaction's writes are held back and sent with its COMMIT, so a frozen process holds few locks.
If the connection is lost, the transaction is sent again. Each one inserts a mark of its own, so
one whose COMMIT did arrive is never made twice.
"""

import logging
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import errors, pq
from psycopg.adapt import Buffer, Loader
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tellwhy.errors import JournalError
from tellwhy.storage.db.connection import Duplicate, Parameters, Record, Unreachable, Unreadable
from tellwhy.storage.db.location import Server
from tellwhy.storage.db.postgres_dialect import bind
from tellwhy.text.recorded import english

FIRST_PATIENCE = 10.0  # seconds, for a server that has never answered: its URL may be wrong
PATIENCE = 300.0

_DEFAULT_OPTIONS: dict[str, Any] = {
    "connect_timeout": 5,
    "keepalives_idle": 15,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "tellwhy",
}
# The server ends the session of a process that froze while it held a run's lock.
_BEGIN = (
    b"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'"
)
_MARK = """INSERT INTO tellwhy_commits VALUES (:writer, :number);
    DELETE FROM tellwhy_commits WHERE writer = :writer AND number = :before"""
_NOW = b"SELECT extract(epoch FROM clock_timestamp())"
_DAMAGE = (errors.UndefinedTable, errors.UndefinedColumn, errors.DataCorrupted, psycopg.DataError)

_log = logging.getLogger("tellwhy")


class ReconnectingConnection:
    def __init__(self, server: Server) -> None:
        self.server = server
        self._skew = 0.0  # of the server's clock from this machine's
        self._epoch = 0.0  # when the monotonic clock began, by this machine's
        self._raw: psycopg.Connection[Any] | None = None
        self._mark = {"writer": secrets.token_hex(8), "number": 0, "before": 0}
        self._commits = 0
        self._unsent: list[bytes] | None = None  # None outside a transaction
        self._sent: list[tuple[bytes, list[Record]]] = []

    def now(self) -> float:
        if self._unsent is None:  # else `begin` has just checked
            self._check_clock()
        return time.time() + self._skew

    def select(self, query: str, parameters: Parameters = (), /) -> list[Record]:
        if self._unsent is None:
            return self._send(bind(query, parameters))
        statements = b";".join([*self._unsent, bind(query, parameters)])
        rows = self._send(statements)
        self._sent.append((statements, rows))
        self._unsent = []
        return rows

    def execute(self, query: str, parameters: Parameters = (), /) -> None:
        self.executemany(query, [parameters])

    def executemany(self, query: str, rows: Iterable[Parameters], /) -> None:
        assert self._unsent is not None
        self._unsent += (bind(query, row) for row in rows)

    def begin(self, *, durable: bool) -> None:
        """Begin to write. Every commit is as durable as the server makes it."""
        self._check_clock()
        self._commits += 1
        self._mark["number"] = self._commits
        self._unsent, self._sent = [_BEGIN, bind(_MARK, self._mark)], []

    def attempt(self, query: str, parameters: Parameters, durable: bool, /) -> bool:
        """Decline, since here a writer has to lock its run first."""
        return False

    def lock(self, name: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", (name,))

    def commit(self) -> None:
        try:
            self._send(b";".join([*(self._unsent or ()), b"COMMIT"]))
        except _AlreadyCommitted:
            self.rollback()
        self._mark["before"] = self._commits
        self._unsent, self._sent = None, []

    def rollback(self) -> None:
        self._unsent, self._sent = None, []
        if self._raw:
            try:
                self._raw.rollback()
            except psycopg.Error:
                self._raw.close()

    def close(self) -> None:
        if self._raw:
            with suppress(psycopg.Error):
                if self._commits:
                    forget = "DELETE FROM tellwhy_commits WHERE writer = :writer"
                    self._raw.execute(bind(forget, self._mark))
            self._raw.close()

    @contextmanager
    def direct(self) -> Iterator[psycopg.Connection[Any]]:
        """Lend the plain connection, for work that is not tried again."""
        if not self._raw or self._raw.closed:
            self._send(b"SELECT")
        assert self._raw
        try:
            yield self._raw
        except psycopg.Error as error:
            raise self._journal_error(error) from None

    def _send(self, statements: bytes) -> list[Record]:
        """Run statements, and reconnect and retry while the server is away."""
        began, failures = time.monotonic(), 0
        while True:
            try:
                rows = self._send_once(statements, again=failures > 0)
            except psycopg.Error as error:
                failures += 1
                self._wait_or_raise(error, failures, time.monotonic() - began)
            else:
                if failures > 2:
                    _log.warning("%s answers again.", self.server)
                return rows

    def _send_once(self, statements: bytes, *, again: bool) -> list[Record]:
        if not self._raw or self._raw.closed:
            self._raw = self._connect()
        if again and any(_rows(self._raw, earlier) != rows for earlier, rows in self._sent):
            raise JournalError(
                english(
                    "error",
                    "The journal {server} changed while the connection to it was lost, so "
                    "nothing was written. Try again.",
                    server=self.server,
                )
            )
        return _rows(self._raw, statements)

    def _wait_or_raise(self, error: psycopg.Error, failures: int, waited: float) -> None:
        if error.diag.constraint_name == "commit_made":
            raise _AlreadyCommitted
        if self._raw and isinstance(error, errors.DeadlockDetected):
            self._raw.close()
        lost = self._raw.closed if self._raw else self._may_recover(error, failures)
        if not lost:
            raise self._journal_error(error) from None
        problem = english(
            "error",
            "Cannot reach the journal {server}: {error}.",
            server=self.server,
            error=self._problem(error),
        )
        patience = PATIENCE if self._raw else FIRST_PATIENCE
        if waited > patience:
            raise Unreachable(
                english(
                    "error",
                    "{problem:error} Check the URL, and that the server is up.",
                    problem=problem,
                )
            ) from None
        if failures == 3:
            _log.warning("%s Waiting up to %g s for it.", problem, patience)
        time.sleep(min(0.1 * (failures - 1), 1))

    def _may_recover(self, error: psycopg.Error, failures: int) -> bool:
        """Tell whether waiting may help. A server that is up refuses a wrong password or name."""
        if not isinstance(error, psycopg.OperationalError):
            return False
        status = pq.PGconn.ping(self._address().encode())
        starting = failures < 2 or "the database system is" in str(error)
        return starting or status in (pq.Ping.REJECT, pq.Ping.NO_RESPONSE)

    def _address(self) -> str:
        given = _DEFAULT_OPTIONS | conninfo_to_dict(self.server.url) | {"client_encoding": "UTF8"}
        return make_conninfo("", **given)

    def _connect(self) -> psycopg.Connection[Any]:
        raw = psycopg.connect(self._address(), autocommit=True, prepare_threshold=None)
        raw.adapters.register_loader("numeric", _Number)
        # Compiling the views' expressions takes longer than any of our queries.
        self._set_clock(_rows(raw, b"SET jit = off;" + _NOW))
        return raw

    def _check_clock(self) -> None:
        """Ask the server for its time again if this machine's clock has jumped, or it has slept."""
        if self._raw and abs(time.time() - time.monotonic() - self._epoch) > 1:
            self._set_clock(self._send(_NOW))

    def _set_clock(self, rows: list[Record]) -> None:
        self._skew = rows[0][0] - time.time()
        self._epoch = time.time() - time.monotonic()

    def _journal_error(self, error: psycopg.Error) -> JournalError:
        problem = self._problem(error)
        message = english(
            "error",
            "Cannot use the journal {server}: {problem}.",
            server=self.server,
            problem=problem,
        )
        if 'database "' in problem and "not exist" in problem:
            message = english("error", "{error:error} Make it with createdb.", error=message)
        if isinstance(error, _DAMAGE):
            return Unreadable(message, problem)
        return (Duplicate if isinstance(error, errors.UniqueViolation) else JournalError)(message)

    def _problem(self, error: psycopg.Error) -> str:
        """Say what went wrong, without the details, which may quote a row."""
        said = error.diag.message_primary or str(error).strip().splitlines()[0]
        return self.server.without_passwords(said).rpartition("failed: ")[2].strip(" .")


class _AlreadyCommitted(Exception):
    """The COMMIT had arrived, and only its answer was lost."""


class _Number(Loader):
    def load(self, data: Buffer) -> int | float:
        text = bytes(data)
        return int(text) if text.lstrip(b"-").isdigit() else float(text)


class _Record(tuple[Any, ...]):
    places: dict[str, int]

    def __getitem__(self, key: Any, /) -> Any:
        return super().__getitem__(self.places[key] if isinstance(key, str) else key)

    def keys(self) -> list[str]:
        return [*self.places]


def _rows(raw: psycopg.Connection[Any], statements: bytes) -> list[Record]:
    """Run statements, and return the rows of the last."""
    with raw.execute(statements) as cursor:
        cursor.set_result(-1)
        if not (columns := cursor.description):
            return []
        places, records = {column.name: at for at, column in enumerate(columns)}, list[Record]()
        for row in cursor.fetchall():
            records.append(record := _Record(row))
            record.places = places
        return records
