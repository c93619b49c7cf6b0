"""Run a step's calls: reads together, writes in order, and none before its intent is on record.

A sub-agent runs alone, so that its budget and its policy count all that came before it.
"""

import asyncio
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from tellwhy.events.steps import Call, Step, interrupted
from tellwhy.gate import call_events
from tellwhy.gate.gate import Allowed, Gate
from tellwhy.gate.recorder import Recorder, milliseconds_since
from tellwhy.gate.subagents import AgentTool
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.environment import Environment

GRACE_SECONDS = 2.0


class CancellableTask(asyncio.Future[None]):
    """Ends as its task does. Cancelling it, or whatever awaits it, interrupts that task."""

    def __init__(self) -> None:
        super().__init__()
        self._writing = False
        self._grace: asyncio.TimerHandle | None = None

    def start(self, steps: Coroutine[Any, Any, None]) -> None:
        self._task = asyncio.create_task(steps)
        self._task.add_done_callback(self._settle)

    @property
    def succeeded(self) -> bool:
        """A cancel may come just after the last event."""
        return self._task.done() and not self._task.cancelled() and not self._task.exception()

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._writing = True
        try:
            yield
        finally:
            self._writing = False
            if self._grace:
                self._grace.cancel()
        if self._grace:
            raise asyncio.CancelledError

    def cancel(self, msg: Any = None) -> bool:
        if self._writing and not self._grace:
            self._grace = self.get_loop().call_later(GRACE_SECONDS, self._task.cancel)
            return True
        return self._task.cancel()

    def _settle(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            super().cancel()
        elif error := task.exception():
            self.set_exception(error)
        else:
            self.set_result(None)


class ToolRunner:
    def __init__(
        self,
        config: AgentConfig,
        recorder: Recorder,
        gate: Gate,
        environment: Environment,
        work: CancellableTask,
    ) -> None:
        self._work = work
        self._tools = config.all_tools
        self._recorder = recorder
        self._gate = gate
        self._environment = environment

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
            if tool and (tool.effect != "read" or isinstance(tool, AgentTool)):
                return reads or [call]
            reads.append(call)
        return reads

    async def _recover(self, call: Call) -> None:
        """A write that began is never simply made again. Any other call is, and a child goes on."""
        writing = call.intent and call.in_flight and call.intent.facts["effect"] == "write"
        if writing and not call.child:
            outcome = interrupted(call.tool, "write", "crash", "was running when its process died")
            call_events.finish(self._recorder, call, outcome)
        tool = self._tools.get(call.tool)
        if not (call.result and call.status == "unknown" and tool and tool.reconcile):
            return
        await self._recorder.checkpoint()
        # "Not yet" proves nothing while the call may be on its way: after a timeout, or from a
        # process that is only slow. That is asked first, as it could act and then die.
        crashed = call.result.body["value"]["error"]["kind"] == "crash"
        final = crashed and self._recorder.state_of_caller(call) == "gone"
        happened, result = await self._environment.reconcile(tool, call)
        if happened or (happened is False and final):
            call_events.settle(self._recorder, call, happened, result, "its reconcile function", "")

    async def _start(self, admitted: list[Allowed]) -> None:
        try:
            await self._recorder.checkpoint(durable=admitted[0].tool.effect != "read")
        except asyncio.CancelledError:
            for one in admitted:
                call_events.finish(self._recorder, one.call, call_events.NEVER_BEGAN)
            raise

    async def _read_together(self, admitted: list[Allowed]) -> None:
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

    async def _execute(self, admitted: Allowed, *, commit: bool) -> None:
        started, tool = time.perf_counter(), admitted.tool
        outcome = await self._environment.perform(admitted)
        if outcome.status == "waiting":  # a child does
            return
        # Another tool does not share this one's key, so it may stand in only after a sure failure.
        sure = tool.effect == "read" or outcome.sure
        alone = "alone" in self._recorder.state.fork
        fallback = tool.fallback if outcome.status == "error" and sure and not alone else None
        call_events.finish(
            self._recorder,
            admitted.call,
            outcome,
            duration_ms=milliseconds_since(started),
            fallback=fallback and fallback.name,
            unsure=not sure or None,
        )
        if commit:
            await self._recorder.save()
