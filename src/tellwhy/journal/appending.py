"""Write events, and in the same transaction all that has to change with them."""

from collections.abc import Sequence
from typing import NamedTuple

from tellwhy.core.events import Event, stamp
from tellwhy.core.state import RunState
from tellwhy.db.connection import Connection
from tellwhy.journal import leases, summaries, tallies, wakeups
from tellwhy.journal.chain import Row
from tellwhy.journal.leases import Lease

COLUMNS = ", ".join(Row._fields)

INSERT = f"INSERT INTO events ({COLUMNS}) VALUES ({', '.join('?' * len(Row._fields))})"
_KEEP = "INSERT INTO vault VALUES (?, ?, ?) ON CONFLICT DO NOTHING"


class Derived(NamedTuple):
    """What is kept beside a run's events, and worked out from them."""

    summary: summaries.Summary
    tallies: list[tallies.Tally]

    @classmethod
    def of(cls, run: RunState, uncounted: Sequence[Event]) -> "Derived":
        return cls(summaries.summary_of(run), tallies.tallies(run, uncounted))

    def save(self, connection: Connection) -> None:
        connection.execute(summaries.SAVE, (*self.summary, stamp()))
        connection.executemany(tallies.ADD, self.tallies)


class Whole(NamedTuple):
    """A run from elsewhere."""

    rows: Sequence[Row]
    derived: Derived

    def save(self, connection: Connection) -> bool:
        """One that is already there is left as it is."""
        known = "SELECT 1 FROM events WHERE run_id = ? LIMIT 1"
        connection.lock(self.rows[0].run_id)
        if new := not connection.select(known, (self.rows[0].run_id,)):
            connection.executemany(INSERT, self.rows)
            self.derived.save(connection)
        return new


class Append(NamedTuple):
    """A run's first rows claim its lease, and its `last` ones give it up."""

    lease: Lease
    rows: Sequence[Row]
    first: bool
    last: bool
    derived: Derived | None
    sealed: Sequence[tuple[object, ...]]  # for the vault
    queue: str | None = None  # of the workers that are to begin it
    wakes: str | None = None  # the run whose worker must hear of this


def write(connection: Connection, appends: Sequence[Append]) -> None:
    """Every lease is checked first, so that a server is sent all the writes in one piece."""
    rows: list[Row] = []
    counted: list[tallies.Tally] = []
    for one in appends:
        (leases.claim if one.first else leases.check)(connection, one.lease)
        rows += one.rows
    connection.executemany(INSERT, rows)
    for lease, own, _, last, derived, sealed, queue, wakes in appends:
        if sealed:
            connection.executemany(_KEEP, sealed)
        if last:
            leases.release(connection, lease, keep_cancel=not own or own[-1].kind != "run_ended")
        else:
            leases.renew(connection, lease)
        if queue:
            wakeups.enlist(connection, lease.run_id, queue)
        elif wakes:
            wakeups.wake(connection, wakes)
        if derived:
            connection.execute(summaries.SAVE, (*derived.summary, stamp()))
            counted += derived.tallies
    if counted:
        connection.executemany(tallies.ADD, tallies.merged(counted))
