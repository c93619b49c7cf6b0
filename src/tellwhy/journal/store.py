"""Append events, and read them back."""

import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

from tellwhy.core.errors import JournalError, UsageError
from tellwhy.core.events import VERSION, Event, Kind
from tellwhy.core.jsontext import Json, encodable
from tellwhy.core.state import RunState
from tellwhy.db import sqlite
from tellwhy.journal import leases
from tellwhy.journal.chain import Row, first_damage, unseal
from tellwhy.journal.leases import Lease

COLUMNS = ", ".join(Row._fields)

_INSERT = f"INSERT INTO events ({COLUMNS}) VALUES ({', '.join('?' * len(Row._fields))})"


class Store:
    """One database file. It is opened on first use, and may be shared by threads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._connections: dict[tuple[int, bool], sqlite3.Connection] = {}
        self._pulse = leases.Pulse(self._beat)
        # Also at exit: closing folds the write-ahead log into the file, which is then whole.
        weakref.finalize(self, _close, self._connections, self._lock)

    def claim(self, run_id: str) -> Lease:
        """Become the run's one writer, or raise `RunHeld`."""
        lease = Lease(run_id)
        with self._writing() as connection:
            leases.claim(connection, lease)
        self._pulse.add(lease)
        return lease

    def append(self, lease: Lease, rows: Sequence[Row], *, durable: bool, last: bool) -> None:
        """All or nothing. A commit survives a killed process; a `durable` one, a power cut too.

        A run's first rows claim its lease. Its `last` ones give the lease up.
        """
        first = bool(rows) and rows[0].seq == 1
        with self._writing(durable=durable, create=first) as connection:
            (leases.claim if first else leases.check)(connection, lease)
            connection.executemany(_INSERT, rows)
            if last:
                ended = bool(rows) and rows[-1].kind == "run_ended"
                leases.release(connection, lease, keep_cancel=not ended)
            else:
                leases.renew(connection, lease)
        if last:
            self._pulse.remove(lease)
        elif first:
            self._pulse.add(lease)

    def add(self, runs: Sequence[Sequence[Row]]) -> None:
        """Whole runs from elsewhere. One that is already there is left as it is."""
        with self._writing(create=True) as connection:
            for rows in runs:
                known = "SELECT 1 FROM events WHERE run_id = ? LIMIT 1"
                if not connection.execute(known, (rows[0].run_id,)).fetchone():
                    connection.executemany(_INSERT, rows)

    def release(self, lease: Lease) -> None:
        self._pulse.remove(lease)
        with suppress(JournalError), self._writing() as connection:  # else it lapses
            leases.release(connection, lease, keep_cancel=True)

    def ask_to_cancel(self, run_id: str, request: Json) -> bool:
        """Leave word for the process that holds the run. False if none does any more."""
        with self._writing(durable=True) as connection:
            return leases.ask_to_cancel(connection, run_id, request)

    def rows(self, run_id: str) -> list[Row]:
        query = f"SELECT {COLUMNS} FROM events WHERE run_id = ? ORDER BY seq"
        return [Row(*row) for row in self.select(query, run_id)]

    def intact(self, run_id: str) -> list[Row]:
        """Nothing is built on a record that was tampered with, or that we do not understand."""
        rows = self.undamaged(run_id)
        if any(row.kind not in get_args(Kind) or row.version > VERSION for row in rows):
            raise JournalError(f"Run {run_id} was written by a newer tellwhy. Upgrade tellwhy.")
        return rows

    def undamaged(self, run_id: str) -> list[Row]:
        rows = self.rows(run_id)
        if damage := first_damage(rows):
            raise JournalError(
                f"Run {run_id} is damaged: event {damage[0]} {damage[1]}. "
                "Restore the journal from a backup."
            )
        return rows

    def record(self, name: str) -> RunState:
        """The run that a user names, fit to be built on."""
        return RunState.fold(map(unseal, self.intact(self.find(name))))

    def state(self, run_id: str) -> RunState:
        """Unchecked, and so quick. The fold has no use for what was sent to the model."""
        query = (
            "SELECT seq, kind, time, step, facts, iif(kind = 'request', '{}', body) FROM events"
            " WHERE run_id = ? ORDER BY seq"
        )
        with _readable(run_id):
            return RunState.fold(
                Event(run_id, seq, kind, time, step, json.loads(facts), json.loads(body))
                for seq, kind, time, step, facts, body in self.select(query, run_id)
            )

    def runs(self, limit: int, agent: str | None = None, status: str | None = None) -> list[Json]:
        """Rows of the `runs` view, newest first."""
        rows = self.select(
            "SELECT * FROM runs WHERE agent = coalesce(?, agent) AND status = coalesce(?, status)"
            " ORDER BY recorded_at DESC LIMIT ?",
            agent,
            status,
            limit,
        )
        return [dict(row) for row in rows]

    def ids(self, since: str = "", agent: str | None = None) -> list[str]:
        """Oldest first."""
        query = (
            "SELECT id FROM runs WHERE coalesce(started_at, recorded_at) >= ?"
            " AND agent = coalesce(?, agent) ORDER BY recorded_at"
        )
        return [row[0] for row in self.select(query, since, agent)]

    def corrected(self, agent: str, limit: int) -> list[str]:
        """Those whose reflection a person has corrected, the latest first."""
        query = (
            "SELECT c.run_id FROM events c JOIN runs ON id = c.run_id WHERE c.kind = 'correction'"
            " AND agent = ? GROUP BY c.run_id ORDER BY max(c.time) DESC LIMIT ?"
        )
        return [row[0] for row in self.select(query, agent, limit)]

    def needing_a_person(self) -> list[str]:
        """Those that wait, and those that ended with a write of unknown outcome."""
        query = (
            "SELECT id FROM runs WHERE imported IS NULL AND (status = 'waiting' OR status IN"
            " ('stopped', 'cancelled') AND EXISTS"
            " (SELECT 1 FROM tool_calls WHERE run_id = id AND tool_calls.status = 'unknown'))"
        )
        return [row[0] for row in self.select(query)]

    def judged(self, agent: str | None) -> list[str]:
        query = (
            "SELECT id FROM runs WHERE agent = coalesce(?, agent)"
            " AND id IN (SELECT run_id FROM feedback)"
        )
        return [row[0] for row in self.select(query, agent)]

    def has(self, run_id: str) -> bool:
        return bool(self.select("SELECT 1 FROM events WHERE run_id = ? LIMIT 1", encodable(run_id)))

    def find(self, name: str) -> str:
        """`name` is an id, the start of one, `last`, or an imported run's own id."""
        if not isinstance(name, str):
            raise UsageError(f"Name the run by its id, not with a {type(name).__name__}.")
        prefix = encodable(name).strip().lower()
        if prefix == "last":
            rows = self.select("SELECT id FROM runs ORDER BY recorded_at DESC LIMIT 1")
        else:
            rows = self.select(
                "SELECT run_id FROM events WHERE run_id >= ? AND run_id < ? AND seq = 1 LIMIT 4",
                prefix,
                prefix and prefix + "~",
            )
        query = "SELECT id FROM runs WHERE external_id = ? LIMIT 4"
        ids = [str(row[0]) for row in rows or self.select(query, encodable(name))]
        if not ids:
            raise UsageError(f"There is no run {name!r} in {self.path}. `tellwhy runs` lists them.")
        if len(ids) > 1:
            raise UsageError(
                f"Several runs begin with {name!r}: {', '.join(ids)}. Type more of it."
            )
        return ids[0]

    def select(self, query: str, *parameters: Any) -> list[sqlite3.Row]:
        with self._lock, sqlite.explained(self.path):
            return self._connection(write=False).execute(query, parameters).fetchall()

    def _beat(self, held: list[Lease]) -> None:
        with self._lock, sqlite.explained(self.path):
            for lease in held:
                leases.watch(self._connection(write=True), lease)
        if any(lease.due for lease in held):
            with self._writing() as connection:
                for lease in held:
                    leases.renew(connection, lease)

    @contextmanager
    def _writing(
        self, *, durable: bool = False, create: bool = False
    ) -> Iterator[sqlite3.Connection]:
        with self._lock, sqlite.explained(self.path):
            connection = self._connection(write=True, create=create)
            if durable:
                connection.execute("PRAGMA synchronous = FULL")
            with sqlite.transaction(connection):
                yield connection
            if durable:
                connection.execute("PRAGMA synchronous = NORMAL")

    def _connection(self, *, write: bool, create: bool = False) -> sqlite3.Connection:
        key = os.getpid(), write  # a connection must not cross a fork
        if key not in self._connections:
            self._connections[key] = sqlite.connect(self.path, write=write, create=create)
            self._connections[key].row_factory = sqlite3.Row
        return self._connections[key]


@contextmanager
def _readable(run_id: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError):
        raise JournalError(f"Run {run_id} is damaged. `tellwhy verify` says where.") from None


def _close(connections: dict[tuple[int, bool], sqlite3.Connection], lock: threading.Lock) -> None:
    if lock.acquire(timeout=1):
        for write in (False, True):
            if connection := connections.pop((os.getpid(), write), None):
                connection.close()
        lock.release()
