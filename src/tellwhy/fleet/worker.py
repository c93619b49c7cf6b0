"""A worker, which takes each run as far as the journal says that it can go.

Temporal is served on this event loop and runs on another, so a blocking tool stops no heartbeat.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner
from temporalio.worker import Worker as Poller

from tellwhy.errors import JournalError, RunHeld, TellwhyError
from tellwhy.events.kinds import OPEN
from tellwhy.events.state import RunState
from tellwhy.fleet import temporal
from tellwhy.fleet.advancer import Advancer, advancers_for, wait_ends
from tellwhy.fleet.resumer import Resumer
from tellwhy.fleet.submission import tell
from tellwhy.fleet.temporal import NoTemporal, Temporal, queue_of
from tellwhy.runner import Runner
from tellwhy.storage import wakeups
from tellwhy.storage.db.connection import Unreachable
from tellwhy.storage.store import Store
from tellwhy.threads import BackgroundTask, off_loop

_POLL_SECONDS = 0.5  # between looks for runs that are due
_HEARTBEAT_SECONDS = 2.0

_log = logging.getLogger("tellwhy")


class Worker:
    def __init__(
        self,
        agents: Sequence[Runner],
        address: str | None,
        concurrency: int,
        on_ready: Callable[[str], None],
        on_moved: Callable[[RunState], None],
    ) -> None:
        self.stopping = threading.Event()
        self._advancers = advancers_for(agents, self.stopping)
        self._agents = agents
        self._temporal = Temporal(address)
        self._concurrency = concurrency
        self._slots = asyncio.Semaphore(concurrency)  # Temporal's own limit is for each queue
        self._on_ready = on_ready
        self._on_moved = on_moved
        self._last_warning = ""

    async def work(self) -> None:
        """Work until `stopping` is set, and each run has then reached the end of its step."""
        resumer = Resumer(
            self._advancers,
            self.stopping,
            self._on_moved,
            concurrency=self._concurrency,
            beside_temporal=True,
        )
        resumer.start()  # for the runs that were not submitted
        try:
            await self._work_for_temporal()
        finally:
            self.stopping.set()
            await asyncio.to_thread(resumer.join)

    async def _work_for_temporal(self) -> None:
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
        advancer = self._advancers[agent.name]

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
                    BackgroundTask(_advance_submitted(advancer, run_id)).outcome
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


async def _advance_submitted(
    advancer: Advancer, run_id: str
) -> tuple[RunState | None, float | None]:
    """Return the run's state if it moved, and the seconds until it is due again."""
    store = advancer.agent.store
    if not (token := await off_loop(lambda: wakeups.token_of(store, run_id))):
        return None, None
    run, moved = await advancer.advance(run_id)
    pause = 0 if run.status == "queued" else await off_loop(lambda: _schedule(store, run, token))
    return run if moved else None, pause


def _schedule(store: Store, run: RunState, token: str) -> float | None:
    if run.status not in OPEN:
        wakeups.remove(store, run.id)
        return None
    wakeups.rest(store, run.id, token, until := wait_ends(run))
    return None if until is None else max(until - time.time(), 0) + 0.1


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
