"""Append events, and read them back."""

import json
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import get_args

from tellwhy.core.blanks import blanked
from tellwhy.core.errors import JournalError, RunHeld, UsageError
from tellwhy.core.events import TOMBSTONES, VERSION, Event, Kind
from tellwhy.core.jsontext import Json, encodable
from tellwhy.core.state import RunState
from tellwhy.db.connection import Duplicate
from tellwhy.db.database import Database
from tellwhy.db.location import Location
from tellwhy.journal import leases, summaries
from tellwhy.journal.appending import COLUMNS, INSERT, Append, Derived, Whole, write, write_at_once
from tellwhy.journal.chain import Row, first_damage, unpacked, unseal, unsealed
from tellwhy.journal.leases import Lease
from tellwhy.journal.vault import Vault


class Store(Database):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.vault = Vault(weakref.proxy(self))  # so that a store is closed once it is let go
        self._pulse = leases.Pulse(self._beat)

    def claim(self, run_id: str) -> Lease:
        """Become the run's one writer, or raise `RunHeld`."""
        lease = Lease(run_id)
        with self.writing() as connection:
            leases.claim(connection, lease)
        self._pulse.add(lease)
        return lease

    def append(self, appends: Sequence[Append], *, durable: bool) -> None:
        """All or nothing. A commit survives a killed process; a `durable` one, a power cut too."""
        if len(appends) == 1 and write_at_once(self, appends[0], durable=durable):
            return
        try:
            with self.writing(durable=durable, create=appends[0].first) as connection:
                write(connection, appends)
        except Duplicate as error:
            if "turns" not in str(error):
                raise
            raise RunHeld("Another run has just taken this turn of the conversation.") from None
        for one in appends:
            if one.last:
                self._pulse.remove(one.lease)
            elif one.first:
                self._pulse.add(one.lease)

    def has_others_than(self, lease: Lease) -> bool:
        """Whether other runs are at work in this process."""
        return self._pulse.has_others_than(lease)

    def add(self, runs: Sequence[Whole]) -> None:
        with self.writing(create=True) as connection:
            for run in runs:
                run.save(connection)

    def drop(
        self,
        lease: Lease,
        tombstone: Row,
        gone: Collection[int],
        left: RunState,
        placeholders: Sequence[str] | None,
    ) -> None:
        """Take the bodies that are `gone`, and these of its originals, or all."""
        id = lease.run_id
        names = self.vault.placeholders(id) if placeholders is None else placeholders
        with self.writing() as connection:
            leases.check(connection, lease)
            query = "UPDATE events SET body = NULL, salt = NULL WHERE run_id = ? AND seq = ?"
            connection.executemany(query, [(id, seq) for seq in gone])
            connection.execute(INSERT, tombstone)
            query = "DELETE FROM vault WHERE run_id = ? AND placeholder = ?"
            connection.executemany(query, [(id, name) for name in names])
            Derived.of(left, ()).save(connection)

    def repack(self, lease: Lease, rows: Sequence[Row]) -> None:
        with self.writing() as connection:
            leases.check(connection, lease)
            query = "UPDATE events SET body = ? WHERE run_id = ? AND seq = ?"
            connection.executemany(query, [(row.body, row.run_id, row.seq) for row in rows])

    def release(self, lease: Lease) -> None:
        self._pulse.remove(lease)
        with suppress(JournalError), self.writing() as connection:  # else it lapses
            leases.release(connection, lease, keep_cancel=True)

    def ask_to_cancel(self, run_id: str, request: Json) -> bool:
        """Leave word for the process that holds the run. False if none does any more."""
        with self.writing(durable=True) as connection:
            return leases.ask_to_cancel(connection, run_id, request)

    def stored(self, run_id: str) -> list[Row]:
        query = f"SELECT {COLUMNS} FROM events WHERE run_id = ? ORDER BY seq"
        return [Row(*row) for row in self.select(query, run_id)]

    def intact(self, run_id: str) -> list[Row]:
        """Nothing is built on a record that was tampered with, or that we do not understand."""
        rows = self.undamaged(run_id)
        if any(row.kind not in get_args(Kind) or row.version > VERSION for row in rows):
            raise JournalError(f"Run {run_id} was written by a newer tellwhy. Upgrade tellwhy.")
        for row in (row for row in rows if row.kind in TOMBSTONES):
            raise UsageError(
                f"Run {run_id} was {row.kind} on {row.time[:10]}, so there is nothing to build on. "
                "`tellwhy why` shows what is left."
            )
        return rows

    def undamaged(self, run_id: str) -> list[Row]:
        rows = unpacked(self.stored(run_id))
        if damage := first_damage(rows):
            raise JournalError(
                f"Run {run_id} is damaged: event {damage[0]} {damage[1]}. "
                "Restore the journal from a backup."
            )
        return rows

    def record(self, name: str) -> RunState:
        """The run that a user names, fit to be built on."""
        return self.completed(RunState.fold(map(unseal, self.intact(self.find(name)))))

    def checked(self, run_id: str) -> RunState:
        """Fit to be shown, even if it was erased."""
        return self.completed(RunState.fold(unsealed(self.undamaged(run_id))))

    def outline(self, run_id: str) -> RunState:
        """From its facts alone, with nothing that anyone said."""
        events = [*map(unseal, self.undamaged(run_id))]
        run = RunState.fold(blanked(events, range(len(events) + 1)))
        run.withheld = True
        run.children.update((id, self.outline(id)) for id in self._children(run))
        return run

    def completed(self, run: RunState) -> RunState:
        """With what is kept outside its own events: its children, and what was masked."""
        run.children.update((id, self.checked(id)) for id in self._children(run))
        if "mask" in run.manifest or "mask" in run.start.body["manifest"] or run.history:
            run.originals.update(self.vault.originals(run.id))
        return run

    def counted(self, run_id: str) -> int:
        """The seq up to which its events are in the tallies."""
        rows = self.select("SELECT counted FROM summaries WHERE id = ?", run_id)
        return int(rows[0][0]) if rows else 0

    def root(self, name: str) -> str:
        """The run that the named one works for in the end, or else itself."""
        id = self.find(name)
        query = "SELECT parent_id FROM runs WHERE id = ? AND parent_step IS NOT NULL"
        return next((self.root(row[0]) for row in self.select(query, id)), id)

    def choice(self, situation: str, since: str) -> Event | None:
        """What a model last chose for a workflow in this situation."""
        query = (
            f"SELECT {COLUMNS} FROM events WHERE kind = 'decision' AND time >= ?"
            " AND json_extract(facts, '$.situation') = ? AND body IS NOT NULL"
            " AND json_extract(facts, '$.inherited') IS NULL ORDER BY time DESC LIMIT 1"
        )
        return next((unseal(Row(*row)) for row in self.select(query, since, situation)), None)

    def state(self, run_id: str) -> RunState:
        """Unchecked, and so quick. The fold has no use for what was sent to the model."""
        query = (
            "SELECT seq, kind, time, step, facts, CASE kind WHEN 'request' THEN '{}' ELSE body END"
            " FROM events WHERE run_id = ? ORDER BY seq"
        )
        with _readable(run_id):
            rows = self.select(query, run_id)
            events = [
                Event(run_id, seq, kind, time, step, json.loads(facts), json.loads(body or "{}"))
                for seq, kind, time, step, facts, body in rows
            ]
            gone = {row[0] for row in rows if row[5] is None}
            run = RunState.fold(blanked(events, gone) if gone else events)
        return self.completed(run)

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

    def conversation(self, key: str, limit: int = 2**31) -> list[str]:
        """Its runs, the latest first."""
        query = (
            "SELECT run_id FROM events WHERE json_extract(facts, '$.conversation') = ?"
            " AND kind = 'run_started' ORDER BY json_extract(facts, '$.turn') DESC LIMIT ?"
        )
        return [row[0] for row in self.select(query, key, limit)] if self.exists() else []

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
            f"SELECT id FROM summaries WHERE {summaries.OPEN} AND status = 'waiting' UNION"
            " SELECT id FROM summaries WHERE unsettled > 0 AND status IN ('stopped', 'cancelled')"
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
            rows = self.select(
                "SELECT id FROM runs WHERE parent_step IS NULL ORDER BY recorded_at DESC LIMIT 1"
            )
        else:
            rows = self.select(
                "SELECT run_id FROM events WHERE run_id >= ? AND run_id < ? AND seq = 1 LIMIT 4",
                prefix,
                prefix and prefix + "~",
            )
        query = "SELECT id FROM runs WHERE external_id = ? LIMIT 4"
        ids = [str(row[0]) for row in rows or self.select(query, encodable(name))]
        if not ids:
            raise UsageError(
                f"There is no run {name!r} in {self.location}. `tellwhy runs` lists them."
            )
        if len(ids) > 1:
            raise UsageError(
                f"Several runs begin with {name!r}: {', '.join(ids)}. Type more of it."
            )
        return ids[0]

    def _children(self, run: RunState) -> list[str]:
        """A child has no record if its parent's process died just before it began."""
        return [call.child for call in run.calls.values() if call.child and self.has(call.child)]

    def _beat(self, held: list[Lease]) -> None:
        with self._using(write=True) as connection:
            leases.watch(connection, held)
        if any(lease.due for lease in held):
            with self.writing() as connection:
                for lease in held:
                    leases.renew(connection, lease)


@contextmanager
def _readable(run_id: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError):
        raise JournalError(f"Run {run_id} is damaged. `tellwhy verify` says where.") from None
