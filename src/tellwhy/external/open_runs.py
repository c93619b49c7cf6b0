"""Keep the runs of a loop that is not ours, which may repeat itself, branch or move process.

A turn's run id follows from its key, and a call's key from its place and arguments. So whoever
brings a call again finds what came of it. Any thread's event loop may bring one.
"""

import asyncio
import dataclasses
import hashlib
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from typing import Any, TypeVar

from tellwhy.errors import JournalError, RunHeld, UsageError
from tellwhy.events.causes import Cause
from tellwhy.events.event import run_id, without_empty
from tellwhy.events.kinds import OPEN, RunEnded, RunResumed, RunStarted
from tellwhy.events.model_protocol import Reply, Request
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Outcome, failure
from tellwhy.findings.registry import as_recorded
from tellwhy.gate import call_events
from tellwhy.gate.outcomes import Allowed
from tellwhy.gate.recorder import Recorder
from tellwhy.gate.session import Session
from tellwhy.gate.webhook import announce
from tellwhy.runtime import conversations
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.parse_reply import read_decision
from tellwhy.storage import aliases as call_aliases
from tellwhy.storage import conversation_keys
from tellwhy.storage.db.connection import Duplicate
from tellwhy.storage.run_search import user_key
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json
from tellwhy.threads import Monitor, after_fork, in_background, off_loop

T = TypeVar("T")

IDLE_SECONDS = 2.0  # for which a run is kept open after its loop was last heard of
PATIENCE = 120.0  # seconds to wait for another process that is working on the same run
_SKIPPED = failure("cancelled", "cancelled", "Its agent went on without bringing it to the gate.")


@dataclass(frozen=True)
class Opening:
    """A turn. `read` gives its first event's content, and is called only to begin a run.

    `supersedes` gives the keys of earlier turns that its framework can no longer resume.
    """

    key: str
    framework: str
    config: AgentConfig
    read: Callable[[], Json]
    supersedes: Callable[[], Iterable[str]]

    def config_for(self, run: RunState) -> AgentConfig:
        """Fall back on the recorded instructions: a framework shows them only with a request."""
        if self.config.instructions or not (told := run.manifest.get("instructions")):
            return self.config
        return dataclasses.replace(self.config, instructions=run.unmasked(told))


@dataclass(frozen=True)
class Decided:
    """A model's reply, with the key of each call."""

    reply: Reply
    keys: Sequence[str]
    measures: Json


@dataclass
class _Held:
    """A turn in this process: its runs that are over, and the open one if there is any."""

    monitor: Monitor = field(default_factory=Monitor)
    users: int = 0
    is_read: bool = False
    over: list[RunState] = field(default_factory=list)
    recorder: Recorder | None = None
    session: Session | None = None
    config: AgentConfig | None = None
    steps_added: int = 0  # steps that the session has
    by_key: dict[str, tuple[RunState, Call]] = field(default_factory=dict)
    running: dict[str, Allowed] = field(default_factory=dict)  # by key
    used_at: float = 0.0
    is_watched: bool = False

    def index(self, run: RunState, calls: Sequence[Call]) -> None:
        self.by_key |= {call.decided["identity"]: (run, call) for call in calls}


class OpenRuns:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._forget()
        after_fork(self, OpenRuns._forget)

    def _forget(self) -> None:
        self._held: dict[str, _Held] = {}
        self._lock = threading.Lock()

    async def decide(self, turn: Opening, decided: Decided, aliases: Mapping[str, str]) -> None:
        """Record a reply that has calls, unless it only repeats what is on record.

        As in our own loop, it is committed with the first of them.
        """

        async def decide(held: _Held) -> None:
            await self._record(held, turn, decided, decided.keys)
            if aliases and held.recorder and held.recorder.rows:
                held.recorder.aliases += aliases.items()
            elif aliases:
                await off_loop(partial(self._add_aliases, turn, aliases))

        await self._with_turn(turn, decide, lazy=True)

    async def flush(self, turn: Opening) -> None:
        await self._with_turn(turn, lambda _: asyncio.sleep(0))

    async def check(
        self, turn: Opening, decided: Decided, key: str, *, start: bool
    ) -> tuple[RunState, Call, bool]:
        """Judge a call, and tell whether it may run. With `start`, its intent is then committed."""

        async def check(held: _Held) -> tuple[RunState, Call, bool]:
            await held.monitor.wait_for(lambda: key not in held.running)
            await self._read(held, turn)
            await self._record(held, turn, decided, [key])
            if key not in held.by_key:
                raise UsageError(f"Run {held.over[-1].id} was cancelled, so no call of it runs.")
            run, call = held.by_key[key]
            if not (held.recorder and held.session and run is held.recorder.state) or call.settled:
                return run, call, False
            outcome = await held.session.check(call, start=start)
            if isinstance(outcome, Allowed) and start:
                await held.session.start([outcome])
                held.running[key] = outcome
            return run, call, isinstance(outcome, Allowed)

        return await self._with_turn(turn, check, lazy=not start)

    async def finish(
        self, turn: Opening, key: str, outcome: Outcome, milliseconds: float, *, again: bool = False
    ) -> tuple[RunState, Call]:
        """Record what came of a call. With `again` it had no effect, and will be brought again."""

        async def finish(held: _Held) -> tuple[RunState, Call]:
            allowed = held.running.pop(key)
            if not (held.recorder and held.session):
                raise JournalError(f"The result of {allowed.tool.name} could not be recorded.")
            if again:
                call_events.finish(held.recorder, allowed.call, outcome, again=True)
            else:
                held.session.finish(allowed, outcome, milliseconds)
            return held.recorder.state, allowed.call

        return await self._with_turn(turn, finish, retry=False)

    async def end(self, turn: Opening, decided: Decided | None, answer: Any) -> RunState:
        """End a turn with its answer. One that is over stays as it is."""

        async def end(held: _Held) -> RunState:
            await self._read(held, turn)
            if held.over and not held.recorder:
                return held.over[-1]
            await held.monitor.wait_for(lambda: not held.running)
            recorder, session = await self._ready_for_a_step(held, turn)
            if decided:
                self._add_decision(held, decided, [])
            sources = session.sources.tracer.trace_answer(recorder.masker.mask(answer))
            traced = {word: source.recorded() for word, source in sources.items()}
            checks, found = turn.config.checks, []
            if checks:
                ending = RunEnded(status="done", answer=recorder.masker.mask(answer))
                found = await checks.findings(dataclasses.replace(recorder.state, turn=ending))
            call_events.end_with_answer(recorder, answer, traced, as_recorded(found))
            return recorder.state

        return await self._with_turn(turn, end)

    def _recorded_runs(self, key: str) -> Iterator[str]:
        """Yield the ids of a turn's runs, the first one first."""
        if self._store.exists():
            yield from takewhile(self._store.has, (_run_id(key, branch) for branch in count()))

    async def _with_turn(
        self,
        turn: Opening,
        work: Callable[[_Held], Awaitable[T]],
        *,
        retry: bool = True,
        lazy: bool = False,
    ) -> T:
        """Do `work` under the turn's lock, and commit it. A `lazy` commit may join the next.

        With `retry`, it is done again if another process held the run or asked to cancel it.
        """
        with self._lock:
            held = self._held.setdefault(turn.key, _Held())
            held.users += 1
        deadline = time.monotonic() + PATIENCE
        try:
            async with held.monitor:
                while True:
                    try:
                        done = await work(held)
                        await self._commit(held, turn, lazy)
                        return done
                    except BaseException as error:
                        is_cancelled = await self._release(held)
                        is_busy = isinstance(error, RunHeld | Duplicate)
                        may_retry = retry and (is_busy or is_cancelled)
                        if not may_retry or time.monotonic() > deadline:
                            raise
                    await asyncio.sleep(0.05)
        finally:
            self._leave(held, turn)

    async def _commit(self, held: _Held, turn: Opening, lazy: bool) -> None:
        recorder, session = held.recorder, held.session
        if not (recorder and session):
            return
        run = recorder.state
        asked = next((call for call in run.last_calls if call.question), None)
        if asked and not held.running and run.status in OPEN:
            await session.wait(run.awaited if run.awaited and run.awaited.question else asked)
        if run.status == "running":
            if recorder.rows and not (lazy and recorder.rows[0].seq > 1):
                await recorder.save()
            return
        await recorder.finish()
        await self._release(held)
        if turn.config.webhook:
            await announce(turn.config.webhook, self._store, run)

    def _leave(self, held: _Held, turn: Opening) -> None:
        with self._lock:
            held.users, held.used_at = held.users - 1, time.monotonic()
            if not (held.users or held.running or held.recorder):
                del self._held[turn.key]
            if held.is_watched or not held.recorder:
                return
            held.is_watched = True
        in_background(self._close_when_idle(held, turn))

    async def _close_when_idle(self, held: _Held, turn: Opening) -> None:
        """Give a run up once its loop has been silent for a moment, as it may never come back."""

        async def close(held: _Held) -> None:
            held.is_watched = False
            if held.recorder and not held.running:
                await held.recorder.finish()
                await self._release(held)

        while (left := held.used_at + IDLE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)
        if self._held.get(turn.key) is held:
            with suppress(JournalError, RunHeld):
                await self._with_turn(turn, close, retry=False)

    async def _release(self, held: _Held) -> bool:
        """Give up the lease and all that was read. Return whether a cancel request ended it."""
        recorder, request = held.recorder, None
        held.recorder = held.session = None
        held.is_read, held.over, held.by_key = False, [], {}
        if recorder:
            async with recorder:
                if recorder.state.status in OPEN and (request := recorder.lease.cancel):
                    call_events.end(recorder, "cancelled", Cause("cancelled", **request))
                    await recorder.save(durable=True, last=True)
        return request is not None

    async def _read(self, held: _Held, turn: Opening) -> None:
        """Load the turn's runs, and open the last if it can go on."""
        if held.is_read:
            return

        def read() -> None:
            for id in self._recorded_runs(turn.key):
                run = self._store.load_complete(id)
                if run.status in OPEN:
                    held.recorder = Recorder.reopen(self._store, id)
                    run = held.recorder.state
                    if run.status not in OPEN:
                        raise RunHeld(f"Run {id} has just ended.")
                    self._resume(held.recorder, turn.config_for(run))
                else:
                    held.over.append(run)
                held.index(run, [*run.calls.values()])

        await off_loop(read)
        held.is_read = True
        if held.recorder:
            self._new_session(held, turn.config_for(held.recorder.state))

    def _resume(self, recorder: Recorder, config: AgentConfig) -> None:
        run = recorder.state
        if run.status == "waiting" and (key := run.start.conversation_key):
            self._end_abandoned_turn(key, other_than=run.id)
        facts = conversations.resumed_turn(recorder, config)
        recorder.mask_as(config.manifest)
        changed = config.manifest if config.manifest != run.manifest else None
        if changed or run.status == "waiting":
            recorder.resuming(
                RunResumed.of(config.versions | facts, without_empty(manifest=changed))
            )

    def _new_session(self, held: _Held, config: AgentConfig) -> None:
        assert held.recorder
        held.session, held.config, held.steps_added = Session(config, held.recorder), config, 0
        self._add_steps(held, len(held.recorder.state.steps) - 1)

    def _add_steps(self, held: _Held, up_to: int) -> None:
        assert held.recorder and held.session
        for step in held.recorder.state.steps[held.steps_added : max(up_to, 0)]:
            held.session.add_step(step)
            held.steps_added = step.number

    async def _record(
        self, held: _Held, turn: Opening, decided: Decided, needed: Sequence[str]
    ) -> None:
        """Record those of a reply's calls that are new, if any of those `needed` is."""
        await self._read(held, turn)
        if any(run.status == "cancelled" for run in held.over):
            return
        if not all(self._is_recorded(held, key) for key in needed):
            await held.monitor.wait_for(lambda: not held.running)
            await self._read(held, turn)
            new = [at for at, key in enumerate(decided.keys) if not self._is_recorded(held, key)]
            if new:
                await self._ready_for_a_step(held, turn)
                self._add_decision(held, decided, new)

    def _add_aliases(self, turn: Opening, aliases: Mapping[str, str]) -> None:
        with self._store.transaction() as connection:
            call_aliases.add(connection, _run_id(turn.key, 0), aliases.items())

    def _is_recorded(self, held: _Held, key: str) -> bool:
        """Tell whether a call is on record, and either came to something or still can."""
        if key not in held.by_key:
            return False
        run, call = held.by_key[key]
        is_open = run.status in OPEN and not call.settled
        return is_open or call.status != "cancelled"

    async def _ready_for_a_step(self, held: _Held, turn: Opening) -> tuple[Recorder, Session]:
        """Close the step before. Past a write of unknown outcome, only another run can go on."""
        if recorder := held.recorder:
            left = [call for call in recorder.state.last_calls if not call.settled]
            if any(call.in_flight or call.status == "unknown" for call in left):
                call_events.end(recorder, "failed", Cause("abandoned"))
                await recorder.finish()
                await self._release(held)
                await self._read(held, turn)
            else:
                for call in left:
                    close = call_events.finish if call.intent else call_events.refuse
                    close(recorder, call, _SKIPPED)
        if not held.recorder:
            held.recorder = await off_loop(partial(self._begin, turn, len(held.over)))
            self._new_session(held, turn.config)
        run = held.recorder.state
        config = turn.config_for(run)
        if config is not held.config and config.manifest != run.manifest:
            if run.status == "running":
                held.recorder.resuming(
                    RunResumed.of(config.versions, {"manifest": config.manifest})
                )
            self._new_session(held, config)
        assert held.session
        self._add_steps(held, len(held.recorder.state.steps))
        return held.recorder, held.session

    def _add_decision(self, held: _Held, decided: Decided, new: Sequence[int]) -> None:
        assert held.recorder and held.config
        recorder, config = held.recorder, held.config
        number = recorder.state.next_step
        reply = dataclasses.replace(decided.reply, calls=[decided.reply.calls[at] for at in new])
        request = Request(number, "", config.specs, [], config.explain, None, lambda *_: {}, None)
        decision = read_decision(reply, decided.measures, request).decision
        for call, at in zip(decision.calls, new, strict=True):
            call["identity"] = decided.keys[at]  # as "key", it would be searched for secrets
        recorder.record(number, decision)
        held.index(recorder.state, recorder.state.last_calls)

    def _begin(self, turn: Opening, branch: int) -> Recorder:
        store, config = self._store, turn.config
        id, opening = _run_id(turn.key, branch), turn.read()
        facts = {"agent": config.name, "framework": turn.framework, **config.versions}
        if not opening["prompt"]:
            facts["sees_no_user"] = True
        name, history = opening.get("conversation"), opening.pop("history")
        key = conversation_keys.find(store, name) if name and store.exists() else None
        if key:
            self._end_abandoned_turn(key, other_than=id, superseded=turn.supersedes())
        else:
            opening |= conversations.given_history(history(), id, lenient=True)
        next_turn = conversations.next_turn(store, config, opening)
        user = user_key(store, opening.get("user", {}), masked=config.mask is not None)
        body = next_turn.body | without_empty(manifest=config.manifest, user_key=user)
        start = RunStarted.of(facts | next_turn.facts, body)
        return Recorder.begin(store, start, id, None, next_turn.earlier)

    def _end_abandoned_turn(
        self, conversation: str, *, other_than: str, superseded: Iterable[str] = ()
    ) -> None:
        """End a conversation's last turn if its loop has left it, as it does on an exception.

        One that waits for an approval is ended only if its key is among the `superseded`.
        """
        last = conversations.last_turn(self._store, conversation)
        if not last or last.id == other_than or not last.start.framework:
            return
        unknown = next((call for call in last.last_calls if call.status == "unknown"), None)
        if last.status == "waiting" and unknown and not last.start.sees_no_user:
            raise UsageError(
                f"The conversation cannot go on while nobody knows whether {unknown.tool} took "
                f"effect in run {last.id}. `tellwhy approvals` lists it."
            )
        is_dropped = last.status == "waiting" and (
            unknown or any(last.id in self._recorded_runs(key) for key in superseded)
        )
        if last.status == "running" or is_dropped:
            with Recorder.reopen(self._store, last.id) as recorder:
                if recorder.state.status in OPEN:
                    call_events.end(recorder, "failed", Cause("abandoned"))
                    recorder.commit(last=True)


def _run_id(turn_key: str, branch: int) -> str:
    return run_id(hashlib.sha256(f"{turn_key} {branch}".encode()).digest())
