"""Take one run as far as it will go. The journal says how far that is, and Temporal never does."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack
from datetime import datetime

from tellwhy.core.approvals import expiry
from tellwhy.core.events import OPEN, present
from tellwhy.core.state import RunState
from tellwhy.core.threads import off_loop
from tellwhy.journal import wakeups
from tellwhy.runner import Runner
from tellwhy.runtime import entries, resuming
from tellwhy.runtime.loop import Handover
from tellwhy.runtime.recorder import Recorder

MOST_CRASHES = 3  # in a row, with no decision made in between


class Advancer:
    def __init__(self, agent: Runner, stopping: threading.Event, last_try: asyncio.Lock) -> None:
        self._store = agent.store
        self._agent = agent
        self._with_models = {tuple(model.name for model in agent.setup.models): agent}
        self._stopping = stopping
        self._last_try = last_try

    async def advance(self, run_id: str) -> tuple[RunState | None, float | None]:
        """Its state if it moved, and the seconds until it needs a worker without being woken."""
        if not (token := await off_loop(lambda: wakeups.token_of(self._store, run_id))):
            return None, None
        async with AsyncExitStack() as held:
            recorder = await held.enter_async_context(await resuming.reopen(self._store, run_id))
            state, before = recorder.state, recorder.state.last
            crashes, agent = _crashes(state), self._agent_for(state)
            if crashes >= MOST_CRASHES:
                await off_loop(lambda: self._give_up(recorder, crashes))
            elif state.status in OPEN:
                # A crash takes other runs with it. Taking turns shows which one is the cause.
                if crashes == MOST_CRASHES - 1:
                    await held.enter_async_context(self._last_try)
                try:
                    await self._carry_on(agent, recorder, crashes)
                except Handover:
                    return state, 0
        await agent.outcome(state)
        pause = await off_loop(lambda: self._rest(state, token))
        return state if state.last is not before else None, pause

    async def _carry_on(self, agent: Runner, recorder: Recorder, crashes: int) -> None:
        agent.today()
        recorder.stopping = self._stopping
        loop = await agent.reopened(recorder, False, **present(crashes=crashes or None))
        if crashes:  # the attempt is counted before it can crash
            recorder.wake()
            await recorder.save()
        await loop.run()

    def _agent_for(self, run: RunState) -> Runner:
        """With the model that the run was submitted for, or has had so far."""
        if not (models := tuple(run.launch.get("models", ()))):
            return self._agent
        if models not in self._with_models:
            self._with_models[models] = self._agent.launched(self._agent.target, models, None)
        return self._with_models[models]

    def _give_up(self, recorder: Recorder, crashes: int) -> None:
        cause = (
            f"Its worker died {crashes} times in a row at the same step, so it was not tried "
            "again. Once the cause is put right, `tellwhy resume` goes on from there."
        )
        for child in [*recorder.state.team()][:0:-1]:
            if child.status in OPEN:
                with Recorder.reopen(self._store, child.id) as theirs:
                    entries.end(theirs, "failed", {"cause": cause})
                    theirs.commit(last=True)
        entries.end(recorder, "failed", {"cause": cause})
        recorder.commit(last=True)

    def _rest(self, run: RunState, token: str) -> float | None:
        if run.status not in OPEN:
            wakeups.remove(self._store, run.id)
            return None
        asked = (one.awaited for one in run.team())
        times = [expiry(call) for call in asked if call and call.status == "waiting"]
        until = datetime.fromisoformat(min(times)).timestamp() if times else None
        wakeups.rest(self._store, run.id, token, until)
        return until and max(until - time.time(), 0) + 0.1


def _crashes(run: RunState) -> int:
    """A run that is `running` although its lease was free has lost its process."""
    if run.status != "running":
        return 0
    moved = any(event.time > run.turn.time for one in run.team() for event in one.decisions[-1:])
    return 1 + (0 if moved else int(run.turn.facts.get("crashes", 0)))
