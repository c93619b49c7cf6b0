"""Append events to the journal, and load runs from it."""

import logging
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tellwhy.errors import JournalError, RunDamaged, RunHeld, UsageError
from tellwhy.events.blanks import blanked
from tellwhy.events.event import KINDS, VERSION
from tellwhy.events.kinds import TOMBSTONES, Decision, RequestSent
from tellwhy.events.state import RunState
from tellwhy.storage import files, leases, rollups
from tellwhy.storage.append import INSERT, Append, ImportedRun, Rollup, write, write_at_once
from tellwhy.storage.db.connection import Connection, Duplicate
from tellwhy.storage.db.location import Location
from tellwhy.storage.hash_chain import COLUMNS, Row, decode_row, decode_rows, first_damage, unpack
from tellwhy.storage.leases import Lease
from tellwhy.storage.queries import RunQueries
from tellwhy.storage.vault import Vault
from tellwhy.text.json_text import Json
from tellwhy.text.recorded import english

T = TypeVar("T")

_TURN_INDEXES = re.compile("['\"](turns|successors)['\"]")  # as either database quotes them

_NOTE_DROP = """INSERT INTO settings VALUES ('last drop', ?)
    ON CONFLICT (name) DO UPDATE SET value = excluded.value"""
_CHOICES = """SELECT run_id, seq, time FROM events WHERE kind = 'decision' AND time >= ?
    AND json_extract(facts, '$.inherited') IS NULL AND body IS NOT NULL"""
# Format 1 kept the situation as a fact.
_LAST_CHOICE = f"""{_CHOICES} AND json_extract(facts, '$.situation') = ? UNION ALL
    {_CHOICES} AND json_extract(facts, '$.chose') IS NOT NULL
    AND json_extract(body, '$.situation') = ? ORDER BY time DESC LIMIT 1"""


class Store(RunQueries):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.vault = Vault(weakref.proxy(self))  # so that a store is closed once it is let go
        self._heartbeat = leases.Heartbeat(self)

    def claim(self, run_id: str) -> Lease:
        """Become the run's one writer, or raise `RunHeld`."""
        lease = Lease(run_id)
        with self.transaction() as connection:
            leases.claim(connection, lease)
        self._heartbeat.add(lease)
        return lease

    def append(self, appends: Sequence[Append], *, durable: bool, wait: bool = True) -> None:
        """Commit all or nothing. It survives a killed process, and if `durable` a power cut."""
        if len(appends) == 1 and write_at_once(self, appends[0], durable=durable, wait=wait):
            return
        create = all(one.first for one in appends)
        self.append_after(lambda _: appends, durable=durable, create=create, wait=wait)

    def append_after(
        self,
        prepare: Callable[[Connection], Sequence[Append]],
        *,
        durable: bool,
        create: bool = False,
        wait: bool = True,
    ) -> None:
        """Commit what `prepare` returns, in one transaction with what it reads and writes."""
        try:
            with self.transaction(durable=durable, create=create, wait=wait) as connection:
                write(connection, appends := prepare(connection))
        except Duplicate as error:
            if not _TURN_INDEXES.search(str(error)):
                raise
            raise RunHeld(
                english("error", "Another run has just taken this turn of the conversation.")
            ) from None
        for one in appends:
            if one.last:
                self._heartbeat.remove(one.lease)
            elif one.first:
                self._heartbeat.add(one.lease)

    def has_others_than(self, lease: Lease) -> bool:
        """Tell whether other runs are at work in this process."""
        return self._heartbeat.has_others_than(lease)

    def add(self, runs: Sequence[ImportedRun]) -> None:
        """Save imported runs, and create the journal if there is none."""
        with self.transaction(create=True) as connection:
            for run in runs:
                run.save(connection)

    def drop_bodies(
        self,
        lease: Lease,
        tombstone: Row,
        gone: Collection[int],
        remaining: RunState,
        placeholders: Sequence[str] | None,
        *,
        with_files: bool,
    ) -> None:
        """Delete the bodies that are `gone`, and these of the run's originals, or all."""
        id = lease.run_id
        names = self.vault.placeholders(id) if placeholders is None else placeholders
        with self.transaction() as connection:
            leases.check(connection, lease)
            query = "UPDATE events SET body = NULL, salt = NULL WHERE run_id = ? AND seq = ?"
            connection.executemany(query, [(id, seq) for seq in gone])
            connection.execute(INSERT, tombstone)
            # A request to cancel that came too late has a note of its own.
            connection.execute("UPDATE leases SET cancel = NULL WHERE run_id = ?", (id,))
            query = "DELETE FROM vault WHERE run_id = ? AND placeholder = ?"
            connection.executemany(query, [(id, name) for name in names])
            if with_files:
                files.drop(connection, id)
                connection.execute("DELETE FROM call_aliases WHERE run_id = ?", (id,))
            Rollup(rollups.summary_of(remaining), [], {}).save(connection)
            connection.execute(_NOTE_DROP, (tombstone.hash.hex(),))

    def drops(self) -> str | None:
        """Return a mark that changes whenever bodies are dropped, which outdates any copy."""
        rows = self.select("SELECT value FROM settings WHERE name = 'last drop'")
        return rows[0][0] if rows else None

    def replace_bodies(self, lease: Lease, rows: Sequence[Row]) -> None:
        """Store these rows' bodies, which are the same content compressed."""
        with self.transaction() as connection:
            leases.check(connection, lease)
            query = "UPDATE events SET body = ? WHERE run_id = ? AND seq = ?"
            connection.executemany(query, [(row.body, row.run_id, row.seq) for row in rows])

    def release(self, lease: Lease) -> None:
        self._heartbeat.remove(lease)
        leases.give_up(self, lease)

    def ask_to_cancel(self, run_id: str, request: Json) -> bool:
        """Ask the process that holds a run to cancel it. Return False if none holds it."""
        with self.transaction(durable=True) as connection:
            return leases.ask_to_cancel(connection, run_id, request)

    def load(self, run_id: str) -> RunState:
        """Verify a run and fold it, even if it was erased. Raises `RunDamaged`."""
        return self.attach_children_and_originals(self.load_alone(run_id))

    def load_alone(self, run_id: str) -> RunState:
        """As `load`, without its children and the originals of its masked values."""
        rows = [  # the fold has no use for what was sent to the model, which is slow to parse
            row._replace(body="{}") if row.kind == RequestSent.kind and row.body else row
            for row in self.verified_rows(run_id)
        ]
        with damage_named(run_id):
            return RunState.fold(decode_rows(rows))

    def load_complete(self, name: str) -> RunState:
        """Load the run that a user names, to resume, replay or fork it. See `complete_rows`."""
        rows = self.complete_rows(run_id := self.find(name))
        with damage_named(run_id):
            run = RunState.fold(map(decode_row, rows))
        return self.attach_children_and_originals(run)

    def load_facts(self, run_id: str) -> RunState:
        """Load a run from its facts alone, for a reader who may not see what was said."""
        rows = self.verified_rows(run_id)
        with damage_named(run_id):
            run = RunState.fold(blanked([*map(decode_row, rows)], range(len(rows) + 1)))
        run.withheld = True
        run.children.update((id, self.load_facts(id)) for id in self._children(run))
        return run

    def attach_children_and_originals(self, run: RunState) -> RunState:
        """Add to a folded run its children, and the originals of its masked values."""
        run.children.update((id, self.load(id)) for id in self._children(run))
        if run.may_have_originals:
            run.originals.update(self.vault.originals(run.id))
        return run

    def unverified_rows(self, run_id: str) -> list[Row]:
        """Return a run's rows as they are stored. This is the one read that verifies nothing."""
        query = f"SELECT {COLUMNS} FROM events WHERE run_id = ? ORDER BY seq"
        return [Row(*row) for row in self.select(query, run_id)]

    def verified_rows(self, run_id: str) -> list[Row]:
        """Return a run's rows, or raise `RunDamaged` if its hash chain is broken."""
        rows = unpack(self.unverified_rows(run_id))
        if damage := first_damage(rows):
            raise RunDamaged(
                english(
                    "error",
                    "Run {run_id} is damaged: event {seq:d} {problem:fault}. Restore the "
                    "journal from a backup.",
                    run_id=run_id,
                    seq=damage[0],
                    problem=damage[1],
                )
            )
        return rows

    def complete_rows(self, run_id: str) -> list[Row]:
        """Return a run's verified rows, or raise if it is erased, pruned or of a later release."""
        rows = self.verified_rows(run_id)
        if any(row.kind not in KINDS or row.version > VERSION for row in rows):
            raise JournalError(
                english(
                    "error",
                    "Run {run_id} was written by a newer tellwhy. Upgrade tellwhy.",
                    run_id=run_id,
                )
            )
        if tombstone := next((row for row in rows if row.kind in TOMBSTONES), None):
            raise UsageError(
                english(
                    "error",
                    "Run {run_id} was {kind:status} on {time}, so there is nothing to build "
                    "on. `tellwhy why` shows what is left.",
                    run_id=run_id,
                    kind=tombstone.kind,
                    time=tombstone.time[:10],
                )
            )
        return rows

    def choice(self, situation: str, since: str) -> Decision | None:
        """Return what a model last chose for a workflow in this situation, if its run is intact."""
        found = self.select(_LAST_CHOICE, since, situation, since, situation)
        if not found:
            return None
        run_id, seq, _ = found[0]
        rows = next(skip_damaged(self.verified_rows, [run_id]), [])
        events = (decode_row(row) for row in rows if row.seq == seq and row.body)
        return next((event for event in events if isinstance(event, Decision)), None)

    def _children(self, run: RunState) -> list[str]:
        """Return its sub-agents' runs. One has no record if its parent died before it began."""
        return [call.child for call in run.calls.values() if call.child and self.has(call.child)]


@contextmanager
def damage_named(run_id: str) -> Iterator[None]:
    """Events that make no sense may have a whole chain, if somebody has hashed them anew."""
    try:
        yield
    except (LookupError, TypeError, ValueError):
        raise RunDamaged(
            english("error", "Run {id} is damaged. `tellwhy verify` says where.", id=run_id)
        ) from None


def skip_damaged(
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
