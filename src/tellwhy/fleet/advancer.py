"""Take one stored run as far as the journal says that it can go."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import AsyncExitStack
from datetime import datetime

from tellwhy.errors import UsageError
from tellwhy.events.causes import Cause
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import OPEN, RunResumed
from tellwhy.events.pending import expiry
from tellwhy.events.state import RunState
from tellwhy.gate import call_events
from tellwhy.gate.recorder import Recorder
from tellwhy.runner import Runner
from tellwhy.runtime.loop import Handover
from tellwhy.threads import off_loop

MOST_CRASHES = 3  # in a row, with no decision made in between


class Advancer:
    """Advances one agent's runs. A run on its last attempt holds `last_try`, which all share."""

    def __init__(self, agent: Runner, stopping: threading.Event, last_try: asyncio.Lock) -> None:
        self.agent = agent
        self._store = agent.store
        self._with_models = {tuple(model.name for model in agent.config.models): agent}
        self._stopping = stopping
        self._last_try = last_try

    async def advance(self, run_id: str) -> tuple[RunState, bool]:
        """Return the run's state, and whether it moved. It is `queued` if it was handed over."""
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
                    return state, True
        await agent.outcome(state)
        return state, state.last is not before

    async def _resume(self, agent: Runner, recorder: Recorder, crashes: int) -> None:
        await agent.atoday()
        recorder.stopping = self._stopping
        loop = await agent.reopened(recorder, False, **without_empty(crashes=crashes or None))
        if crashes:  # the attempt is counted before it can crash
            recorder.wake()
            await recorder.save()
        await loop.run()

    def _agent_for(self, run: RunState) -> Runner:
        """Return the agent with the model that the run was submitted for, or has had so far."""
        if not (models := tuple(run.launch.get("models", ()))):
            return self.agent
        if models not in self._with_models:
            self._with_models[models] = self.agent.launched(self.agent.target, models, None)
        return self._with_models[models]

    def _give_up(self, recorder: Recorder, crashes: int) -> None:
        cause = Cause("worker_crashes", times=crashes)
        _, *children = recorder.state.team()
        for child in reversed(children):
            if child.status in OPEN:
                with Recorder.reopen(self._store, child.id) as theirs:
                    call_events.end(theirs, "failed", cause)
                    theirs.commit(last=True)
        call_events.end(recorder, "failed", cause)
        recorder.commit(last=True)


def advancers_for(agents: Sequence[Runner], stopping: threading.Event) -> dict[str, Advancer]:
    names, last_try = [agent.name for agent in agents], asyncio.Lock()
    if name := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"Two of the targets are named {name}. Give each agent its own name.")
    return {agent.name: Advancer(agent, stopping, last_try) for agent in agents}


def wait_ends(run: RunState) -> float | None:
    """Return when a run's wait expires, in seconds since the epoch."""
    asked = (call for one in run.team() for call in one.all_awaited)
    times = [expiry(call) for call in asked if call.status == "waiting"]
    return datetime.fromisoformat(min(times)).timestamp() if times else None


def _crashes(run: RunState) -> int:
    """Count a run's crashes in a row. One that is `running` with a free lease has crashed."""
    if run.status != "running":
        return 0
    moved = any(event.time > run.turn.time for one in run.team() for event in one.decisions[-1:])
    if isinstance(run.turn, RunResumed) and not moved:
        return run.turn.crashes + 1
    return 1
