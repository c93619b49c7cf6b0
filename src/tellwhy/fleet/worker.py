"""A worker, which takes each run as far as the journal says that it can go.

Temporal is served on this event loop and runs on another, so a blocking tool stops no heartbeat.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from datetime import datetime, timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner
from temporalio.worker import Worker as Poller

from tellwhy.errors import JournalError, RunHeld, TellwhyError, UsageError
from tellwhy.events.causes import Cause
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import OPEN, RunResumed
from tellwhy.events.pending import expiry
from tellwhy.events.state import RunState
from tellwhy.fleet import temporal
from tellwhy.fleet.submission import tell
from tellwhy.fleet.temporal import NoTemporal, Temporal, queue_of
from tellwhy.gate import call_events
from tellwhy.gate.recorder import Recorder
from tellwhy.runner import Runner
from tellwhy.runtime.loop import Handover
from tellwhy.storage import wakeups
from tellwhy.storage.db.connection import Unreachable
from tellwhy.threads import BackgroundTask, off_loop

MOST_CRASHES = 3  # in a row, with no decision made in between

_POLL_SECONDS = 0.5  # between looks for runs that are due
_HEARTBEAT_SECONDS = 2.0

_log = logging.getLogger("tellwhy")


class Advancer:
    def __init__(self, agent: Runner, stopping: threading.Event, last_try: asyncio.Lock) -> None:
        self._store = agent.store
        self._agent = agent
        self._with_models = {tuple(model.name for model in agent.config.models): agent}
        self._stopping = stopping
        self._last_try = last_try

    async def advance(self, run_id: str) -> tuple[RunState | None, float | None]:
        """Advance a run. Return its state if it moved, and the seconds until it is due again."""
        if not (token := await off_loop(lambda: wakeups.token_of(self._store, run_id))):
            return None, None
        async with AsyncExitStack() as held:
            recorder = await held.enter_async_context(await Recorder.areopen(self._store, run_id))
            state, before = recorder.state, recorder.state.last
            crashes, agent = _crashes(state), self._agent_for(state)
            if crashes >= MOST_CRASHES:
                await off_loop(lambda: self._give_up(recorder, crashes))
            elif state.status in OPEN:
                # A crash takes other runs with it. Taking turns shows which one is the cause.
                if crashes == MOST_CRASHES - 1:
                    await held.enter_async_context(self._last_try)
                try:
                    await self._resume(agent, recorder, crashes)
                except Handover:
                    return state, 0
        await agent.outcome(state)
        pause = await off_loop(lambda: self._schedule(state, token))
        return state if state.last is not before else None, pause

    async def _resume(self, agent: Runner, recorder: Recorder, crashes: int) -> None:
        agent.today()
        recorder.stopping = self._stopping
        loop = await agent.reopened(recorder, False, **without_empty(crashes=crashes or None))
        if crashes:  # the attempt is counted before it can crash
            recorder.wake()
            await recorder.save()
        await loop.run()

    def _agent_for(self, run: RunState) -> Runner:
        """Return the agent with the model that the run was submitted for, or has had so far."""
        if not (models := tuple(run.launch.get("models", ()))):
            return self._agent
        if models not in self._with_models:
            self._with_models[models] = self._agent.launched(self._agent.target, models, None)
        return self._with_models[models]

    def _give_up(self, recorder: Recorder, crashes: int) -> None:
        cause = Cause("worker_crashes", times=crashes)
        for child in [*recorder.state.team()][:0:-1]:
            if child.status in OPEN:
                with Recorder.reopen(self._store, child.id) as theirs:
                    call_events.end(theirs, "failed", cause)
                    theirs.commit(last=True)
        call_events.end(recorder, "failed", cause)
        recorder.commit(last=True)

    def _schedule(self, run: RunState, token: str) -> float | None:
        if run.status not in OPEN:
            wakeups.remove(self._store, run.id)
            return None
        asked = (one.awaited for one in run.team())
        times = [expiry(call) for call in asked if call and call.status == "waiting"]
        until = datetime.fromisoformat(min(times)).timestamp() if times else None
        wakeups.rest(self._store, run.id, token, until)
        return None if until is None else max(until - time.time(), 0) + 0.1


def _crashes(run: RunState) -> int:
    """Count a run's crashes in a row. One that is `running` with a free lease has crashed."""
    if run.status != "running":
        return 0
    moved = any(event.time > run.turn.time for one in run.team() for event in one.decisions[-1:])
    if isinstance(run.turn, RunResumed) and not moved:
        return run.turn.crashes + 1
    return 1


class Worker:
    def __init__(
        self,
        agents: Sequence[Runner],
        address: str | None,
        concurrency: int,
        on_ready: Callable[[str], None],
        on_moved: Callable[[RunState], None],
    ) -> None:
        names = [agent.name for agent in agents]
        if name := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"Two of the targets are named {name}. Give each agent its own name.")
        self.stopping = threading.Event()
        self._agents = agents
        self._temporal = Temporal(address)
        self._concurrency = concurrency
        self._slots = asyncio.Semaphore(concurrency)  # Temporal's own limit is for each queue
        self._last_try = asyncio.Lock()
        self._on_ready = on_ready
        self._on_moved = on_moved
        self._last_warning = ""

    async def work(self) -> None:
        """Work until `stopping` is set, and each run has then reached the end of its step."""
        queues = await self._queues()
        pollers = [await self._poller(queue, agent) for queue, agent in queues.items()]
        polling = [asyncio.create_task(poller.run()) for poller in pollers]
        if queues:
            self._on_ready(self._temporal.address)
        while not (self.stopping.is_set() or any(task.done() for task in polling)):
            await self._wake_due_runs(queues)
        self.stopping.set()
        at_work = (one for one, task in zip(pollers, polling, strict=True) if not task.done())
        await asyncio.gather(*(poller.shutdown() for poller in at_work))
        for outcome in await asyncio.gather(*polling, return_exceptions=True):
            if outcome:
                raise NoTemporal(f"Temporal at {self._temporal.address} refused: {outcome}")

    async def _queues(self) -> dict[str, Runner]:
        """Return each queue's agent, once Temporal and the journal both answer."""
        while not self.stopping.is_set():
            try:
                await self._temporal.client()
                return {
                    await asyncio.to_thread(queue_of, agent.store, agent.name): agent
                    for agent in self._agents
                }
            except (NoTemporal, Unreachable) as error:
                await self._warn_and_wait(error)
        return {}

    async def _poller(self, queue: str, agent: Runner) -> Poller:
        advancer = Advancer(agent, self.stopping, self._last_try)

        @activity.defn(name=temporal.ACTIVITY)
        async def advance(run_id: str) -> float | None:
            return await _with_heartbeats(asyncio.create_task(self._advance(advancer, run_id)))

        return Poller(
            await self._temporal.client(),
            task_queue=queue,
            workflows=[temporal.RunFlow],
            activities=[advance],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_cached_workflows=0,  # so a waiting run holds no memory, and sticks to no worker
            max_concurrent_activities=self._concurrency,
            # Each open poll of a frozen worker takes a task, and keeps it until it times out.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            max_heartbeat_throttle_interval=timedelta(seconds=_HEARTBEAT_SECONDS),
        )

    async def _advance(self, advancer: Advancer, run_id: str) -> float | None:
        """Advance a run for Temporal. An error's text stays here, as it may quote the run."""
        try:
            async with self._slots:
                if self.stopping.is_set():
                    return 0
                moved, pause = await asyncio.wrap_future(
                    BackgroundTask(advancer.advance(run_id)).outcome
                )
        except RunHeld:
            raise _retry_error("Another process holds the run.") from None
        except Unreachable as error:
            _log.warning("%s", error)
            raise _retry_error("The journal cannot be reached.") from None
        except TellwhyError as error:  # it stays due, and is offered again later
            _log.warning("Run %s cannot go on. %s", run_id, error)
            return None
        except (Exception, SystemExit):
            _log.exception("Run %s broke off.", run_id)
            raise _retry_error("The worker's log has the error.") from None
        if moved:
            self._on_moved(moved)
        return pause

    async def _wake_due_runs(self, queues: dict[str, Runner]) -> None:
        """Tell Temporal of due runs, so that whoever approves or cancels needs no way to it."""
        busy = False
        try:
            for queue, agent in queues.items():
                if due := await asyncio.to_thread(wakeups.due, agent.store, queue):
                    await tell(self._temporal, agent.store, queue, due)
                    busy, self._last_warning = True, ""
        except (NoTemporal, JournalError) as error:
            await self._warn_and_wait(error)
        await asyncio.sleep(0 if busy else _POLL_SECONDS)

    async def _warn_and_wait(self, error: TellwhyError) -> None:
        if str(error) != self._last_warning:
            _log.warning("%s Trying again until it answers.", error)
        self._last_warning = str(error)
        await asyncio.sleep(1)


async def _with_heartbeats(work: asyncio.Task[float | None]) -> float | None:
    """Await `work` even if Temporal gives up: only the lease decides whether a run goes on."""
    while not work.done():
        with suppress(asyncio.CancelledError):
            if not (await asyncio.wait([work], timeout=_HEARTBEAT_SECONDS))[0]:
                activity.heartbeat()
    return work.result()


def _retry_error(why: str) -> ApplicationError:
    delay = timedelta(seconds=2)
    return ApplicationError(why, next_retry_delay=delay, category=ApplicationErrorCategory.BENIGN)
