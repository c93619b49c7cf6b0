"""Append events, and read them back."""

import logging
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tellwhy.errors import JournalError, RunDamaged, RunHeld, UsageError
from tellwhy.events.blanks import blanked
from tellwhy.events.event import KINDS, VERSION, BaseEvent
from tellwhy.events.kinds import TOMBSTONES
from tellwhy.events.state import RunState
from tellwhy.storage import leases
from tellwhy.storage.append import (
    COLUMNS,
    INSERT,
    Append,
    ImportedRun,
    Rollup,
    write,
    write_at_once,
)
from tellwhy.storage.db.connection import Duplicate
from tellwhy.storage.db.location import Location
from tellwhy.storage.hash_chain import Row, decode_row, decode_rows, first_damage, unpacked
from tellwhy.storage.leases import Lease
from tellwhy.storage.queries import RunQueries
from tellwhy.storage.vault import Vault
from tellwhy.text.json_text import Json

T = TypeVar("T")

_TURNS = re.compile("['\"](turns|successors)['\"]")  # as either database quotes these indexes


class Store(RunQueries):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.vault = Vault(weakref.proxy(self))  # so that a store is closed once it is let go
        self._heartbeat = leases.Heartbeat(self)

    def claim(self, run_id: str) -> Lease:
        """Become the run's one writer, or raise `RunHeld`."""
        lease = Lease(run_id)
        with self.writing() as connection:
            leases.claim(connection, lease)
        self._heartbeat.add(lease)
        return lease

    def append(self, appends: Sequence[Append], *, durable: bool, wait: bool = True) -> None:
        """All or nothing. A commit survives a killed process; a `durable` one, a power cut too."""
        if len(appends) == 1 and write_at_once(self, appends[0], durable=durable, wait=wait):
            return
        try:
            create = all(one.first for one in appends)
            with self.writing(durable=durable, create=create, wait=wait) as connection:
                write(connection, appends)
        except Duplicate as error:
            if not _TURNS.search(str(error)):
                raise
            raise RunHeld("Another run has just taken this turn of the conversation.") from None
        for one in appends:
            if one.last:
                self._heartbeat.remove(one.lease)
            elif one.first:
                self._heartbeat.add(one.lease)

    def has_others_than(self, lease: Lease) -> bool:
        """Whether other runs are at work in this process."""
        return self._heartbeat.has_others_than(lease)

    def add(self, runs: Sequence[ImportedRun]) -> None:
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
            # A request to cancel that came too late has a note of its own.
            connection.execute("UPDATE leases SET cancel = NULL WHERE run_id = ?", (id,))
            query = "DELETE FROM vault WHERE run_id = ? AND placeholder = ?"
            connection.executemany(query, [(id, name) for name in names])
            Rollup.of(left, ()).save(connection)

    def repack(self, lease: Lease, rows: Sequence[Row]) -> None:
        with self.writing() as connection:
            leases.check(connection, lease)
            query = "UPDATE events SET body = ? WHERE run_id = ? AND seq = ?"
            connection.executemany(query, [(row.body, row.run_id, row.seq) for row in rows])

    def release(self, lease: Lease) -> None:
        self._heartbeat.remove(lease)
        leases.give_up(self, lease)

    def ask_to_cancel(self, run_id: str, request: Json) -> bool:
        """Leave word for the process that holds the run. False if none does any more."""
        with self.writing(durable=True) as connection:
            return leases.ask_to_cancel(connection, run_id, request)

    def unverified_rows(self, run_id: str) -> list[Row]:
        query = f"SELECT {COLUMNS} FROM events WHERE run_id = ? ORDER BY seq"
        return [Row(*row) for row in self.select(query, run_id)]

    def whole_rows(self, run_id: str) -> list[Row]:
        """Nothing is built on a record that was tampered with, or that we do not understand."""
        rows = self.verified_rows(run_id)
        if any(row.kind not in KINDS or row.version > VERSION for row in rows):
            raise JournalError(f"Run {run_id} was written by a newer tellwhy. Upgrade tellwhy.")
        for row in (row for row in rows if row.kind in TOMBSTONES):
            raise UsageError(
                f"Run {run_id} was {row.kind} on {row.time[:10]}, so there is nothing to build on. "
                "`tellwhy why` shows what is left."
            )
        return rows

    def verified_rows(self, run_id: str) -> list[Row]:
        rows = unpacked(self.unverified_rows(run_id))
        if damage := first_damage(rows):
            raise RunDamaged(
                f"Run {run_id} is damaged: event {damage[0]} {damage[1]}. "
                "Restore the journal from a backup."
            )
        return rows

    def load_whole(self, name: str) -> RunState:
        """The run that a user names, fit to be built on."""
        return self.attach_outside(RunState.fold(map(decode_row, self.whole_rows(self.find(name)))))

    def load(self, run_id: str) -> RunState:
        """Verify a run and fold it, even if it was erased. Raises `RunDamaged`."""
        rows = [  # the fold has no use for what was sent to the model, which is slow to parse
            row._replace(body="{}") if row.kind == "request" and row.body else row
            for row in self.verified_rows(run_id)
        ]
        with _readable(run_id):
            run = RunState.fold(decode_rows(rows))
        return self.attach_outside(run)

    def choice(self, situation: str, since: str) -> BaseEvent | None:
        """What a model last chose for a workflow in this situation, unless that run is damaged."""
        places = self.last_choice(situation, since)
        rows = next(skipping_damaged(self.verified_rows, places), ())
        chosen = (row for row in rows if row.seq == places[row.run_id] and row.body)
        return next(map(decode_row, chosen), None)

    def load_facts(self, run_id: str) -> RunState:
        """From its facts alone, with nothing that anyone said."""
        events = [*map(decode_row, self.verified_rows(run_id))]
        run = RunState.fold(blanked(events, range(len(events) + 1)))
        run.withheld = True
        run.children.update((id, self.load_facts(id)) for id in self._children(run))
        return run

    def attach_outside(self, run: RunState) -> RunState:
        """With what is kept outside its own events: its children, and what was masked."""
        run.children.update((id, self.load(id)) for id in self._children(run))
        if (
            "mask" in run.manifest
            or "mask" in run.start.body["manifest"]
            or run.history
            or run.resumable
        ):
            run.originals.update(self.vault.originals(run.id))
        return run

    def counted(self, run_id: str) -> int:
        """The seq up to which its events are in the tallies."""
        rows = self.select("SELECT counted FROM summaries WHERE id = ?", run_id)
        return int(rows[0][0]) if rows else 0

    def _children(self, run: RunState) -> list[str]:
        """A child has no record if its parent's process died just before it began."""
        return [call.child for call in run.calls.values() if call.child and self.has(call.child)]


def skipping_damaged(
    read: Callable[[str], T], run_ids: Iterable[str], problems: list[str] | None = None
) -> Iterator[T]:
    """Read each run that is intact. The others are named in `problems`, or else in the log."""
    for run_id in run_ids:
        try:
            yield read(run_id)
        except RunDamaged as error:
            if problems is None:
                logging.getLogger("tellwhy").warning("%s", error)
            elif str(error) not in problems:  # a parent fails for its child
                problems.append(str(error))


@contextmanager
def _readable(run_id: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError):
        raise RunDamaged(f"Run {run_id} is damaged. `tellwhy verify` says where.") from None
