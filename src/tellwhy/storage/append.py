"""Write events, and in the same transaction all that has to change with them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tellwhy.events.event import BaseEvent, timestamp
from tellwhy.events.kinds import RunEnded
from tellwhy.events.messages import Attachment
from tellwhy.events.state import RunState
from tellwhy.storage import aliases, files, leases, limits, rollups, wakeups
from tellwhy.storage.db.connection import Connection
from tellwhy.storage.db.database import Database
from tellwhy.storage.hash_chain import COLUMNS, Row
from tellwhy.storage.leases import Lease

_ROW = f"({', '.join('?' * len(Row._fields))})"
INSERT = f"INSERT INTO events ({COLUMNS}) VALUES {_ROW}"
_INSERT_IF_HELD = {
    rows: f"INSERT INTO events ({COLUMNS}) SELECT * FROM (VALUES {', '.join([_ROW] * rows)})"
    f" WHERE {leases.STILL_HELD}"
    for rows in range(1, 9)
}
_DROP_SECRETS = "DELETE FROM vault WHERE run_id = ? AND substr(placeholder, 1, 4) = 'KEY_'"
_ADD_TO_VAULT = "INSERT INTO vault VALUES (?, ?, ?) ON CONFLICT DO NOTHING"


class Rollup(NamedTuple):
    """What is kept beside a run's events, and worked out from them."""

    summary: rollups.Summary
    tallies: list[rollups.Tally]
    standing: rollups.Counts  # what the totals then hold of the run

    @classmethod
    def of(cls, run: RunState, uncounted: Sequence[BaseEvent], before: rollups.Counts) -> "Rollup":
        """`before` is the run's `standing` without the uncounted events."""
        now = rollups.standing(run)
        tallies = rollups.tallies(run, uncounted, now, before)
        return cls(rollups.summary_of(run), [*rollups.corrections(tallies), *tallies], now)

    def save(self, connection: Connection) -> None:
        connection.execute(rollups.SAVE, (*self.summary, timestamp()))
        connection.executemany(rollups.ADD, self.tallies)


class ImportedRun(NamedTuple):
    """A run from elsewhere."""

    rows: Sequence[Row]
    derived: Rollup

    def save(self, connection: Connection) -> bool:
        """Insert the run unless it is already there, and tell whether it was new."""
        known = "SELECT 1 FROM events WHERE run_id = ? LIMIT 1"
        connection.lock(self.rows[0].run_id)
        if connection.select(known, (self.rows[0].run_id,)):
            return False
        connection.executemany(INSERT, self.rows)
        self.derived.save(connection)
        return True


@dataclass(slots=True)
class Append:
    """One run's part of a commit. Its `first` rows claim its lease, and its `last` free it."""

    lease: Lease
    rows: Sequence[Row]
    first: bool
    last: bool
    derived: Rollup | None = None
    sealed: Sequence[tuple[object, ...]] = ()  # for the vault
    drops_secrets: bool = False  # from the vault, as the run is over
    released: Sequence[str] = ()  # calls that no longer count towards a limit
    files: Sequence[Attachment] = ()  # that its rows name
    aliases: Sequence[tuple[str, str]] = ()
    queue: str | None = None  # of the workers that are to begin it
    wakes: str | None = None  # the run whose worker must hear of this


def write_at_once(database: Database, append: Append, *, durable: bool, wait: bool) -> bool:
    """Commit a few events and nothing else in one statement, as most commits can be.

    Return False if this one needs `write`, as it does once the run is cancelled or taken over.
    """
    rows, lease = append.rows, append.lease
    beside = append.derived or append.sealed or append.released or append.files or append.aliases
    if append.first or append.last or beside or lease.process != os.getpid():
        return False
    if not (query := _INSERT_IF_HELD.get(len(rows))):
        return False
    values = (*sum(rows, ()), lease.run_id, lease.token)
    return database.attempt(query, values, durable=durable, wait=wait)


def write(connection: Connection, appends: Sequence[Append]) -> None:
    """Write the appends. Leases are checked first, so a server gets all writes in one piece."""
    leases.check(connection, *[one.lease for one in appends if not one.first])
    for lease in [one.lease for one in appends if one.first]:
        leases.claim(connection, lease)
    connection.executemany(INSERT, [row for one in appends for row in one.rows])
    limits.release(connection, [(one.lease.run_id, id) for one in appends for id in one.released])
    tallies: list[rollups.Tally] = []
    for one in appends:
        if one.sealed:
            connection.executemany(_ADD_TO_VAULT, one.sealed)
        if one.files:
            files.add(connection, one.lease.run_id, one.files)
        if one.aliases:
            aliases.add(connection, one.lease.run_id, one.aliases)
        if one.drops_secrets:
            connection.execute(_DROP_SECRETS, (one.lease.run_id,))
        if one.last:
            ended = bool(one.rows) and one.rows[-1].kind == RunEnded.kind
            leases.release(connection, one.lease, keep_cancel=not ended)
        else:
            leases.renew(connection, one.lease)
        if one.queue:
            wakeups.add(connection, one.lease.run_id, one.queue)
        elif one.wakes:
            wakeups.wake(connection, one.wakes)
        if one.derived:
            connection.execute(rollups.SAVE, (*one.derived.summary, timestamp()))
            tallies += one.derived.tallies
    if tallies:
        connection.executemany(rollups.ADD, rollups.merged(tallies))
