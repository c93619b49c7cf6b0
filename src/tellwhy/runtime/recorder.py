"""A run's only way to change: hold its lease, write an event, and fold it into the state."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from types import TracebackType
from typing import Self

from tellwhy.core.events import Event, Kind, run_id, stamp
from tellwhy.core.jsontext import Json, dumps
from tellwhy.core.state import RunState
from tellwhy.evidence.findings import with_findings
from tellwhy.journal import chain
from tellwhy.journal.appending import Append, Derived
from tellwhy.journal.leases import Lease
from tellwhy.journal.store import Store
from tellwhy.privacy.veil import Veil
from tellwhy.runtime.grouping import commit_together

Listener = Callable[[Event], None]

_NOTHING: Sequence[tuple[object, ...]] = ()
_SURE_SECONDS = 1.0
_TALLY_SECONDS = 1.0  # how far the totals may lag behind a run that is at work


class Recorder:
    """Events gather until `commit`. The listener hears of each once it is safely stored.

    Every event is masked on its way in, and the model is shown only what was recorded.
    Leaving its `with` block gives the lease up, and drops whatever was not committed.
    With no store it keeps nothing, which is how a replay leaves no trace.
    """

    state: RunState

    def __init__(self, store: Store | None, lease: Lease, originals: dict[str, str]) -> None:
        self.store = store
        self.lease = lease
        self.veil = Veil(originals)
        self.past: list[Event] = []
        self.listener: Listener | None = None
        self.stopping: threading.Event | None = None  # set when its worker is to hand it over
        self._head = chain.START
        self._salts = chain.salts()
        self._sure_at = 0.0  # when the run was last known to be ours
        self._held = False
        self._pending: list[Event] = []
        self._rows: list[chain.Row] = []  # of those
        self._resumption: tuple[Json, Json] | None = None
        self._originals_saved = 0
        self._uncounted: list[Event] = []
        self._counted_at = float("-inf")

    @classmethod
    def begin(
        cls,
        store: Store | None,
        facts: Json,
        body: Json,
        id: str | None = None,
        originals: Mapping[str, str] | None = None,
    ) -> Self:
        """`originals` are those of the run that this one goes on from."""
        id = id or run_id(secrets.token_bytes(16))
        recorder = cls(store, Lease(id), dict(originals or {}))
        recorder.mask_as(body["manifest"])
        start = recorder._seal(Event(id, 1, "run_started", stamp(), 0, facts, body))
        recorder.state = RunState.fold([start])
        recorder.state.originals = recorder.veil.originals
        return recorder

    @classmethod
    def reopen(cls, store: Store, id: str) -> Self:
        """Raises `RunHeld`."""
        lease = store.claim(id)
        try:
            rows = store.intact(id)
            past = [*map(chain.unseal, rows)]
            state = store.completed(RunState.fold(past))
            recorder = cls(store, lease, state.originals)
            recorder.state, recorder.past, recorder._head = state, past, rows[-1].hash
            recorder._held, recorder._originals_saved = True, len(state.originals)
            recorder._uncounted = past[store.counted(id) :]
            recorder.mask_as(state.manifest)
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
        if self._resumption:
            self.wake()
        last = self.state.last
        event = Event(last.run_id, last.seq + 1, kind, stamp(), step, facts, body)
        self.state.apply(self._seal(event))

    def mask_as(self, manifest: Json) -> None:
        if "mask" in manifest:
            self.veil.mask(
                manifest["mask"]["patterns"], self.store.vault.secret if self.store else b""
            )

    def commit(
        self, *, durable: bool = False, last: bool = False, queue: str | None = None
    ) -> None:
        """A first commit may put the run in a `queue` for workers."""
        append = self.uncommitted(durable=durable, last=last, queue=queue)
        if self.store:
            self.store.append([append], durable=durable)
        self.committed(append)

    def uncommitted(
        self, *, durable: bool = False, last: bool = False, queue: str | None = None
    ) -> Append:
        store, rows, originals = self.store, self._rows, self.veil.originals
        now = self._sure_at = time.time()
        first = bool(rows) and rows[0].seq == 1
        derived, sealed, wakes = None, _NOTHING, None
        if store and self._uncounted and (last or abs(now - self._counted_at) > _TALLY_SECONDS):
            derived = Derived.of(self.state, self._uncounted)
        if store and len(originals) > self._originals_saved:
            new = islice(originals.items(), self._originals_saved, None)
            sealed = store.vault.sealed(self.state.id, new)
        if store and last and durable and not first:  # as only a person's answer or cancel is
            wakes = store.root(self.state.id)
        return Append(self.lease, rows, first, last, derived, sealed, queue, wakes)

    def committed(self, append: Append) -> None:
        stored, self._pending, self._rows, self._held = self._pending, [], [], not append.last
        self._originals_saved = len(self.veil.originals)
        if append.derived:
            self._uncounted, self._counted_at = [], self._sure_at
        if self.listener:
            for event in stored:
                self.listener(event)

    def make_sure(self) -> None:
        """Just before a tool starts: a process that stood still may have lost the run meanwhile."""
        if abs(time.time() - self._sure_at) > _SURE_SECONDS:
            self.commit()

    async def proceed(self, *, durable: bool = False) -> None:
        """Commit before the next piece of work, which must not begin if a cancel has come."""
        if self.store and self.store.has_others_than(self.lease):
            await commit_together(self, self.store, durable=durable)
        else:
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

    def _seal(self, event: Event) -> Event:
        if self.veil.masks and event.kind != "request":  # which is made of earlier events
            event = replace(event, body=self.veil.hide_content(event.body))
        written = dumps(event.body)
        if (body := self.veil.without_keys(event.body, written)) is not event.body:
            event, written = replace(event, body=body), ""
        if event.kind == "run_ended":
            event, written = with_findings(self.state, event), ""
        row = chain.seal(event, self._head, written, next(self._salts))
        self._head = row.hash
        self._pending.append(event)
        self._rows.append(row)
        self._uncounted.append(event)
        return event


def milliseconds_since(start: float) -> float:
    return round((time.perf_counter() - start) * 1000, 2)
