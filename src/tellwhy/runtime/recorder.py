"""A run's only way to change: hold its lease, write an event, and fold it into the state."""

import asyncio
import secrets
import time
from collections.abc import Callable
from types import TracebackType
from typing import Self, get_args

from tellwhy.core.errors import JournalError
from tellwhy.core.events import VERSION, Event, Kind, stamp
from tellwhy.core.jsontext import Json
from tellwhy.core.state import RunState
from tellwhy.journal import chain
from tellwhy.journal.leases import Lease
from tellwhy.journal.store import Store

Listener = Callable[[Event], None]

_LETTERS = "abcdefghjkmnpqrstvwxyz"  # none that looks like a digit; so no id begins with "last"


class Recorder:
    """Events gather until `commit`. The listener hears of each once it is safely stored.

    Leaving its `with` block gives the lease up, and drops whatever was not committed.
    """

    def __init__(self, store: Store, lease: Lease, past: list[Event], head: bytes) -> None:
        self.lease = lease
        self.past = past
        self.state = RunState.fold(past)
        self.listener: Listener | None = None
        self._store = store
        self._head = head
        self._held = True
        self._pending: list[tuple[Event, chain.Row]] = []
        self._resumption: tuple[Json, Json] | None = None

    @classmethod
    def begin(cls, store: Store, facts: Json, body: Json) -> Self:
        start = Event(_new_id(), 1, "run_started", stamp(), 0, facts, body)
        recorder = cls(store, Lease(start.run_id), [start], chain.START)
        recorder._held = False  # until the first commit
        recorder._seal(start)
        return recorder

    @classmethod
    def reopen(cls, store: Store, run_id: str) -> Self:
        """Raises `RunHeld`."""
        lease = store.claim(run_id)
        try:
            rows = intact(store, run_id)
            return cls(store, lease, [chain.unseal(row) for row in rows], rows[-1].hash)
        except BaseException:
            store.release(lease)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._held:
            self._store.release(self.lease)

    def resuming(self, facts: Json, body: Json) -> None:
        """`resumed` is recorded only if something follows, so polling a run leaves no trace."""
        self._resumption = facts, body

    def record(self, kind: Kind, step: int, facts: Json, body: Json) -> None:
        if resumption := self._resumption:
            self._resumption = None
            self.record("resumed", len(self.state.steps), *resumption)
        event = Event(self.state.id, self.state.last.seq + 1, kind, stamp(), step, facts, body)
        self._seal(event)
        self.state.apply(event)

    def commit(self, *, durable: bool = False, last: bool = False) -> None:
        rows = [row for _, row in self._pending]
        self._store.append(self.lease, rows, durable=durable, last=last)
        stored, self._pending, self._held = self._pending, [], not last
        if self.listener:
            for event, _ in stored:
                self.listener(event)

    def proceed(self, *, durable: bool = False) -> None:
        """Commit before the next piece of work, which must not begin if a cancel has come."""
        self.commit(durable=durable)
        if self.lease.cancel:
            raise asyncio.CancelledError

    def text_listener(self, step: int) -> Callable[[str], None] | None:
        """Text is passed on as it arrives. The journal keeps it whole, in the decision."""
        if not (listener := self.listener):
            return None
        return lambda text: listener(
            Event(self.state.id, 0, "text", stamp(), step, {}, {"text": text})
        )

    def _seal(self, event: Event) -> None:
        row = chain.seal(event, self._head)
        self._head = row.hash
        self._pending.append((event, row))


def intact(store: Store, run_id: str) -> list[chain.Row]:
    """Nothing is built on a record that was tampered with, or that we do not understand."""
    rows = store.rows(run_id)
    if damage := chain.first_damage(rows):
        raise JournalError(
            f"Run {run_id} is damaged: event {damage[0]} {damage[1]}. "
            "Restore the journal from a backup."
        )
    if any(row.kind not in get_args(Kind) or row.version > VERSION for row in rows):
        raise JournalError(f"Run {run_id} was written by a newer tellwhy. Upgrade tellwhy.")
    return rows


def milliseconds_since(start: float) -> float:
    return round((time.perf_counter() - start) * 1000, 2)


def _new_id() -> str:
    # A letter first, so that no spreadsheet takes the id for a number.
    rest = (secrets.choice(_LETTERS + "0123456789") for _ in range(11))
    return secrets.choice(_LETTERS) + "".join(rest)
