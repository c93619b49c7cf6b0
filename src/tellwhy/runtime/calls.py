"""Run a step's calls: reads together, writes in order, and none before its intent is on record.

A child runs alone, so that its budget and its policy count all that came before it.
"""

import asyncio
import time

from tellwhy.core.outcome import interrupted
from tellwhy.core.steps import Call, Step
from tellwhy.runtime import entries
from tellwhy.runtime.gate import Admitted, Gate
from tellwhy.runtime.interrupting import Work
from tellwhy.runtime.recorder import Recorder, milliseconds_since
from tellwhy.runtime.setup import Setup
from tellwhy.runtime.team import Delegate
from tellwhy.runtime.world import World


class Caller:
    def __init__(
        self, setup: Setup, recorder: Recorder, gate: Gate, world: World, work: Work
    ) -> None:
        self._work = work
        self._tools = setup.all_tools
        self._recorder = recorder
        self._gate = gate
        self._world = world

    async def run(self, step: Step) -> Call | None:
        """Settle every call, or stop at the first that needs a person and return it."""
        while batch := self._next_batch(step):
            admitted, waiting = [], None
            for call in batch:
                await self._recover(call)
                if call.settled:
                    continue
                if call.status != "unknown" and (one := self._gate.admit(call)):
                    admitted.append(one)
                elif call.question:
                    waiting = call
                    break
            if admitted:
                await self._start(admitted)
                if len(admitted) > 1:
                    await self._read_together(admitted)
                elif (alone := admitted[0]).tool.effect == "read" or alone.parent:
                    await self._execute(alone, commit=False)  # the next commit follows at once
                    if not alone.call.result:  # a child waits
                        return alone.call
                else:
                    with self._work.writing():
                        await self._execute(alone, commit=True)
            if waiting:
                return waiting
        return None

    def _next_batch(self, step: Step) -> list[Call]:
        reads: list[Call] = []
        for call in step.calls:
            if call.settled:
                continue
            tool = self._tools.get(call.tool)
            if tool and (tool.effect != "read" or isinstance(tool, Delegate)):
                return reads or [call]
            reads.append(call)
        return reads

    async def _recover(self, call: Call) -> None:
        """A write that began is never simply made again. Any other call is, and a child goes on."""
        writing = call.intent and call.in_flight and call.intent.facts["effect"] == "write"
        if writing and not call.child:
            outcome = interrupted(call.tool, "write", "crash", "was running when its process died")
            entries.finish(self._recorder, call, outcome)
        tool = self._tools.get(call.tool)
        if not (call.result and call.status == "unknown" and tool and tool.reconcile):
            return
        await self._recorder.proceed()
        # "Not yet" proves nothing while the call may be on its way: after a timeout, or from a
        # process that is only slow. That is asked first, as it could act and then die.
        crashed = call.result.body["value"]["error"]["kind"] == "crash"
        final = crashed and self._recorder.state_of_caller(call) == "gone"
        happened, result = await self._world.reconcile(tool, call)
        if happened or (happened is False and final):
            entries.settle(self._recorder, call, happened, result, "its reconcile function", "")

    async def _start(self, admitted: list[Admitted]) -> None:
        try:
            await self._recorder.proceed(durable=admitted[0].tool.effect != "read")
        except asyncio.CancelledError:
            for one in admitted:
                entries.finish(self._recorder, one.call, entries.NEVER_BEGAN)
            raise

    async def _read_together(self, admitted: list[Admitted]) -> None:
        tasks = [asyncio.create_task(self._execute(one, commit=True)) for one in admitted]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for task in tasks:
                task.cancel()
            if not all(task.done() for task in tasks):
                await asyncio.gather(*tasks, return_exceptions=True)
            errors = [task.exception() for task in tasks if not task.cancelled()]
        for error in filter(None, errors):
            raise error
        if len(errors) < len(tasks):
            raise asyncio.CancelledError

    async def _execute(self, admitted: Admitted, *, commit: bool) -> None:
        started, tool = time.perf_counter(), admitted.tool
        outcome = await self._world.perform(admitted)
        if outcome.status == "waiting":  # a child does
            return
        # Another tool does not share this one's key, so it may stand in only after a sure failure.
        sure = tool.effect == "read" or outcome.sure
        alone = "alone" in self._recorder.state.fork
        fallback = tool.fallback if outcome.status == "error" and sure and not alone else None
        entries.finish(
            self._recorder,
            admitted.call,
            outcome,
            duration_ms=milliseconds_since(started),
            fallback=fallback and fallback.name,
            unsure=not sure or None,
        )
        if commit:
            await self._recorder.save()
