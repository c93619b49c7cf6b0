"""Record a live run: hold its lease, and commit its events."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar

from tellwhy.errors import RunHeld, TellwhyError
from tellwhy.events.event import BaseEvent, run_id, timestamp
from tellwhy.events.kinds import CallResult, Launch, RunResumed, RunStarted, TextPiece
from tellwhy.events.messages import Attachment
from tellwhy.events.state import Earlier, RunState
from tellwhy.events.steps import Call
from tellwhy.gate.commit_queue import Commit, CommitQueue
from tellwhy.gate.conversation import Conversation
from tellwhy.gate.writer import EventWriter
from tellwhy.masking.masker import Masker
from tellwhy.policy.call_history import had_no_effect
from tellwhy.storage import hash_chain, liveness, rollups
from tellwhy.storage.append import Append, Rollup
from tellwhy.storage.db.connection import Busy, Connection
from tellwhy.storage.hash_chain import Row
from tellwhy.storage.leases import Lease
from tellwhy.storage.limits import Ledger
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json
from tellwhy.text.placeholders import PLACEHOLDER
from tellwhy.threads import Uninterruptible, off_loop, paced

T = TypeVar("T")
Listener = Callable[[BaseEvent], None]

_PATIENCE = 1.0  # seconds
_SURE_SECONDS = 1.0
_TALLY_SECONDS = 1.0  # how far the totals may lag behind a run that is at work


class Recorder(EventWriter):
    """Events gather until `commit`. The listener hears of each once it is safely stored.

    On an event loop use `save` and `async with`, which leave the loop free while they wait.
    Leaving its `with` block gives the lease up, and drops whatever was not committed.
    With no store it keeps nothing, which is how a replay leaves no trace.
    """

    def __init__(self, store: Store | None, lease: Lease, originals: dict[str, str]) -> None:
        super().__init__(Masker(originals))
        self.earlier: Conversation | None = None  # the turns before this one
        self.replayed: RunState | None = None  # the recorded run that this one plays again
        self.store = store
        self.lease = lease
        self.past: list[BaseEvent] = []
        self.listener: Listener | None = None
        self.stopping: threading.Event | None = None  # set when its worker is to hand it over
        self.deps: Any = None  # as its caller gave them
        self._sure_at = 0.0  # when the run was last known to be ours
        self._held = False
        self._resumption: RunResumed | None = None
        self._originals_saved = self._originals_sent = 0
        self._inherited: dict[str, str] = {}  # earlier turns' originals that its vault lacks
        self._released: list[str] = []  # calls that no longer count towards a limit
        self._files: list[Attachment] = []  # that events not yet committed name
        self.aliases: list[tuple[str, str]] = []  # to be committed
        self._queued = 0  # commits
        self._counted_at = float("-inf")
        self._standing: rollups.Counts = {}  # as the totals have the run

    @classmethod
    def begin(
        cls,
        store: Store | None,
        event: RunStarted,
        id: str | None = None,
        originals: Mapping[str, str] | None = None,
        earlier: Conversation | None = None,
    ) -> Self:
        """Begin a run. `originals` are those of the run that it was made from."""
        id = id or new_run_id()
        recorder, facts = cls(store, Lease(id), {}), event.facts | {"process": liveness.mark()}
        before = recorder._inherit(earlier, event)
        if before:
            facts["earlier_messages"] = len(before.messages)
        recorder.masker.originals.update(originals or {})
        recorder.mask_as(event.manifest)
        recorder.start(id, event.replace(facts))
        recorder.state.originals = recorder.masker.originals
        if before:
            recorder.state.continue_from(before)
        return recorder

    @classmethod
    def reopen(cls, store: Store, id: str) -> Self:
        """Become a stored run's writer, or raise `RunHeld`."""
        lease = store.claim(id)
        try:
            rows = store.complete_rows(id)
            past = [*map(hash_chain.decode_row, rows)]
            state = store.attach_children_and_originals(RunState.fold(past))
            recorder = cls(store, lease, state.originals)
            recorder.follow(state, rows[-1].hash)
            recorder.past = past
            recorder._held, recorder._originals_saved = True, len(state.originals)
            counted = store.counted(id)
            recorder.events = past[counted:]
            if counted:
                then = RunState.fold(past[:counted]) if recorder.events else state
                recorder._standing = rollups.standing(then)
            recorder.mask_as(state.manifest)
            return recorder
        except BaseException:
            store.release(lease)
            raise

    @classmethod
    async def areopen(cls, store: Store, id: str) -> Self:
        """`reopen` off the event loop. Whoever records an answer holds the run for a moment."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            opening = off_loop(lambda: cls.reopen(store, id))
            try:
                return await opening
            except asyncio.CancelledError:
                if not opening.exception():
                    await opening.result().__aexit__()
                raise
            except RunHeld:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.05)

    @classmethod
    def read_only(cls, state: RunState) -> Self:
        """Stand on a past run with no store, so that nothing can be added to it."""
        recorder = cls(None, Lease(state.id), state.originals)
        recorder.state = state
        if state.originals or "mask" in state.manifest:
            recorder.masker.enable({}, b"")
        return recorder

    def continue_from(self, earlier: Conversation | None) -> None:
        """Give a stored run the turns before it, and any that have overtaken it."""
        state, own = self.state, self.masker.originals
        before = self._inherit(earlier, state.start)
        if before and not state.opening:
            state.continue_from(before)
        self.masker.originals.update(own)
        state.originals, self._originals_saved = self.masker.originals, len(self.masker.originals)
        self.mask_as(state.manifest)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._held and self.store:
            self._held = False
            self.store.release(self.lease)
        self._put_back()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._held and self.store:
            await off_loop(self.__exit__)
        self._put_back()

    def resuming(self, event: RunResumed) -> None:
        """Record this once something follows it, so that polling a run leaves no trace."""
        self._resumption = event.replace(event.facts | {"process": liveness.mark()})

    def state_of_caller(self, call: Call) -> liveness.State:
        """Say what became of the process that began a call before this run was reopened."""
        before = reversed(self.past[: call.intent.seq] if call.intent else [])
        began = next((event for event in before if isinstance(event, Launch)), None)
        if began is None:
            return "unknown"
        # Format 1 names no process, and an upgrade ends those that wrote it.
        return liveness.state_of_marked(began.process) if began.process else "gone"

    def wake(self) -> None:
        """Record the resumption, since something follows in this run or in a child."""
        if resumption := self._resumption:
            self._resumption = None
            self.record(len(self.state.steps), resumption)

    def record(self, step: int, event: BaseEvent, time: str | None = None) -> None:
        self.wake()
        super().record(step, event, time)
        if isinstance(event, CallResult):
            check = self.state.calls[event.call].intent
            if check and check.charged and had_no_effect(event):
                self._released.append(event.call)

    def keep(self, files: Iterable[Attachment]) -> list[Json]:
        """Store files with the next commit, and return them as an event names them."""
        self._files += (files := [*files])
        return [file.recorded() for file in files]

    def mask_as(self, manifest: Json) -> None:
        if "mask" in manifest:
            self.masker.enable(
                manifest["mask"]["patterns"], self.store.vault.secret if self.store else b""
            )

    def commit(self, *, durable: bool = False, last: bool = False) -> None:
        """Store the new events. The `last` commit gives the lease up."""
        self._store(self.uncommitted(last=last), durable=durable)

    def commit_to_queue(self, queue: str) -> None:
        """Store a new run for a worker to begin."""
        self._store(replace(self.uncommitted(last=True), queue=queue), durable=True)

    def commit_and_wake(self) -> None:
        """Store a person's answer or cancel durably, and wake the run's worker."""
        assert self.store
        self._store(self.uncommitted(last=True, wakes=self.store.root(self.state.id)), durable=True)

    @property
    def is_among_others(self) -> bool:
        return bool(self.store and self.store.has_others_than(self.lease))

    async def save(
        self, *, durable: bool = False, last: bool = False, wakes: str | None = None
    ) -> None:
        """Commit without holding up the event loop. A cancel takes effect once that is over."""
        if not (store := self.store):
            return self.commit(last=last)
        if not (self._queued or self.is_among_others):
            append = self.uncommitted(last=last, wakes=wakes)
            try:
                store.append([append], durable=durable, wait=False)
            except Busy:
                pass
            else:
                return self.committed(append)
        uncommitted = partial(self.uncommitted, last=last, wakes=wakes)
        commit = Commit(self.state.id, uncommitted, self.committed, durable, Uninterruptible())
        CommitQueue.add(store, commit)
        self._queued += 1
        try:
            await commit.done
        finally:
            self._queued -= 1
        return await paced()

    async def save_with_ledger(
        self, call: Call, counters: Iterable[str], decide: Callable[[Ledger], T], *, durable: bool
    ) -> T:
        """Commit what `decide` records, in the transaction in which it reads and charges limits."""
        store, done = self.store, list[tuple[T, Append]]()
        assert store

        def prepare(secret: bytes, connection: Connection) -> list[Append]:
            name = self.state.id, call.id
            outcome = decide(Ledger(connection, secret, name, counters, again=call.ran))
            done.append((outcome, append := self.uncommitted()))
            return [append]

        def commit() -> None:
            work = partial(prepare, store.vault.shared_secret)
            store.append_after(work, durable=durable, create=True)

        committing = off_loop(commit)
        try:
            await committing
        finally:  # a cancel is heard only once that is over
            if not committing.exception():
                self.committed(done[0][1])
        return done[0][0]

    def uncommitted(self, *, last: bool = False, wakes: str | None = None) -> Append:
        """Return what is to be stored. More may be recorded before that is `committed`."""
        rows, originals = [*self.rows], self.masker.originals
        now = self._sure_at = time.time()
        append = Append(self.lease, rows, bool(rows) and rows[0].seq == 1, last, wakes=wakes)
        if (last or abs(now - self._counted_at) > _TALLY_SECONDS) and self.store and self.events:
            append.derived = Rollup.of(self.state, self.events, self._standing)
        append.released, append.files = self._released[:], self._files[:]
        append.aliases = self.aliases[:]
        if originals and self.store and (kept := self._for_the_vault(rows)):
            append.sealed = self.store.vault.encrypt(self.state.id, kept.items())
        append.drops_secrets = last and bool(originals) and not self.state.resumable
        self._originals_sent = len(originals)
        return append

    def committed(self, append: Append) -> None:
        del self.rows[: len(append.rows)]
        del self._released[: len(append.released)], self._files[: len(append.files)]
        del self.aliases[: len(append.aliases)]
        for _, name, _ in append.sealed:
            self._inherited.pop(str(name), None)
        stored = len(self.events) - len(self.rows)
        events = self.events[stored - len(append.rows) : stored]
        self._held, self._originals_saved = not append.last, self._originals_sent
        if append.derived:
            del self.events[:stored]
            self._counted_at, self._standing = self._sure_at, append.derived.standing
        if self.listener:
            for event in events:
                self.listener(event)

    async def check_lease(self) -> None:
        """Raise if the run was lost while this process stood still. Call it just before a tool."""
        if abs(time.time() - self._sure_at) > _SURE_SECONDS:
            await self.save()

    async def checkpoint(self, *, durable: bool = False) -> None:
        """Commit before the next piece of work, which must not begin if a cancel has come."""
        await self.save(durable=durable)
        if self.lease.cancel:
            raise asyncio.CancelledError

    async def finish(self) -> None:
        """Commit what is left and give the lease up, unless that has been done."""
        if self.rows or self._held:
            await self.save(last=True)

    def text_listener(self, step: int) -> Callable[[str], None] | None:
        """Return where to stream a step's text. A child writes for its parent, not for the user."""
        if not (listener := self.listener) or self.state.works_for:
            return None
        return lambda text: listener(
            TextPiece(text=text).placed(self.state.id, 0, timestamp(), step)
        )

    def _inherit(self, earlier: Conversation | None, start: RunStarted) -> Earlier | None:
        """Take over earlier turns' originals, and return their messages unless it has a copy."""
        self.earlier = earlier
        if not earlier:
            return None
        self.masker = earlier.masker.copy()
        self._inherited = dict(self.masker.originals)
        self._originals_saved = len(self._inherited)
        return None if start.history or not start.after else earlier.earlier_for(self.lease.run_id)

    def _put_back(self) -> None:
        earlier, self.earlier = self.earlier, None
        if earlier and self.store and (key := self.state.start.conversation_key):
            earlier.put_back(self.store, key)

    def _for_the_vault(self, rows: list[Row]) -> dict[str, str]:
        """An API key is never stored. A password is, while a run that needs it is put aside."""
        state, originals = self.state, self.masker.originals
        new = islice(reversed(originals.items()), len(originals) - self._originals_saved)
        kept = {name: original for name, original in new if not name.startswith("KEY_")}
        if self._inherited:  # so that the run can be read, approved and forked by itself
            named = (name for row in rows for name in PLACEHOLDER.findall(row.body or ""))
            kept |= {name: self._inherited[name] for name in named if name in self._inherited}
        if state.resumable and state.status != "running":
            pending = [[one.decided, one.received] for one in state.last_calls if not one.settled]
            kept |= self.masker.passwords_in([state.start.prompt, pending])
        return kept

    def _store(self, append: Append, *, durable: bool) -> None:
        if self.store:
            self.store.append([append], durable=durable)
        self.committed(append)


def catch_up(store: Store) -> None:
    """Add to the totals what killed processes had recorded in their last second."""
    for id in store.left_uncounted():
        with suppress(TellwhyError), Recorder.reopen(store, id) as recorder:
            recorder.commit(last=True)


def new_run_id() -> str:
    return run_id(secrets.token_bytes(16))


def milliseconds_since(start: float) -> float:
    return round((time.perf_counter() - start) * 100_000) / 100
