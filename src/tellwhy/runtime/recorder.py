"""A run's only way to change: hold its lease, write an event, and fold it into the state."""

import asyncio
import secrets
import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

from tellwhy.core.events import Event, Kind, run_id, stamp
from tellwhy.core.jsontext import Json
from tellwhy.core.state import RunState
from tellwhy.evidence.findings import with_findings
from tellwhy.journal import chain
from tellwhy.journal.leases import Lease
from tellwhy.journal.store import Store

Listener = Callable[[Event], None]


class Recorder:
    """Events gather until `commit`. The listener hears of each once it is safely stored.

    Leaving its `with` block gives the lease up, and drops whatever was not committed.
    With no store it keeps nothing, which is how a replay leaves no trace.
    """

    def __init__(self, store: Store | None, lease: Lease, past: list[Event], head: bytes) -> None:
        self.lease = lease
        self.past = past
        self.state = RunState.fold(past)
        self.listener: Listener | None = None
        self.store = store
        self._head = head
        self._held = True
        self._pending: list[tuple[Event, chain.Row]] = []
        self._resumption: tuple[Json, Json] | None = None

    @classmethod
    def begin(cls, store: Store | None, facts: Json, body: Json, id: str | None = None) -> Self:
        id = id or run_id(secrets.token_bytes(16))
        start = Event(id, 1, "run_started", stamp(), 0, facts, body)
        recorder = cls(store, Lease(start.run_id), [start], chain.START)
        recorder._held = False  # until the first commit
        recorder._seal(start)
        return recorder

    @classmethod
    def reopen(cls, store: Store, id: str) -> Self:
        """Raises `RunHeld`."""
        lease = store.claim(id)
        try:
            rows = store.intact(id)
            recorder = cls(store, lease, [chain.unseal(row) for row in rows], rows[-1].hash)
            store.with_children(recorder.state)
            return recorder
        except BaseException:
            store.release(lease)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._held and self.store:
            self.store.release(self.lease)

    def resuming(self, facts: Json, body: Json) -> None:
        """`resumed` is recorded only if something follows, so polling a run leaves no trace."""
        self._resumption = facts, body

    def wake(self) -> None:
        """Something follows, in this run or in a child."""
        if resumption := self._resumption:
            self._resumption = None
            self.record("resumed", len(self.state.steps), *resumption)

    def record(self, kind: Kind, step: int, facts: Json, body: Json) -> None:
        self.wake()
        event = Event(self.state.id, self.state.last.seq + 1, kind, stamp(), step, facts, body)
        event = with_findings(self.state, event) if kind == "run_ended" else event
        self._seal(event)
        self.state.apply(event)

    def commit(self, *, durable: bool = False, last: bool = False) -> None:
        if self.store:
            rows = [row for _, row in self._pending]
            self.store.append(self.lease, rows, durable=durable, last=last)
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
        """Text is passed on as it arrives. The journal keeps it whole, in the decision.

        A child writes for its parent, and not for the user.
        """
        if not (listener := self.listener) or self.state.works_for:
            return None
        return lambda text: listener(
            Event(self.state.id, 0, "text", stamp(), step, {}, {"text": text})
        )

    def _seal(self, event: Event) -> None:
        row = chain.seal(event, self._head)
        self._head = row.hash
        self._pending.append((event, row))


def milliseconds_since(start: float) -> float:
    return round((time.perf_counter() - start) * 1000, 2)
