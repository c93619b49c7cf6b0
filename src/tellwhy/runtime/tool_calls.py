"""Run a step's calls: reads together, writes in order, and none before its intent is on record.

A sub-agent runs alone, so that its budget and its policy count all that came before it.
"""

import asyncio
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tellwhy.events.approvers import Signer
from tellwhy.events.steps import Call, Step
from tellwhy.gate import call_events
from tellwhy.gate.outcomes import Allowed, CheckOutcome, NeedsApproval, OutcomeUnknown
from tellwhy.gate.recorder import Recorder, milliseconds_since
from tellwhy.gate.session import Session
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.environment import Environment
from tellwhy.runtime.subagents import AgentTool, Parent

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
        """Whether it ran to its end, as it may have just before a cancel came."""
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
        session: Session,
        environment: Environment,
        task: CancellableTask,
        parent: Parent | None,
    ) -> None:
        self._tools = config.all_tools
        self._recorder = recorder
        self._session = session
        self._environment = environment
        self._task = task
        self._as_parent = partial(Parent, config, recorder, session, above=parent)

    async def run(self, step: Step) -> Call | None:
        """Settle every call, or stop at the first that needs a person and return it."""
        while batch := self._next_batch(step):
            allowed, waiting = [], None
            for call in batch:
                match await self._check(call):
                    case Allowed() as one:
                        allowed.append(one)
                    case NeedsApproval() | OutcomeUnknown():
                        waiting = call
                        break
            if allowed:
                await self._session.start(allowed)
                await self._run_batch(allowed)
                if not allowed[0].call.result:  # a child waits
                    return allowed[0].call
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

    async def _check(self, call: Call) -> CheckOutcome:
        recorded = self._environment.recorded(call)
        outcome = await self._session.check(call, recorded)
        if isinstance(outcome, OutcomeUnknown) and await self._reconcile(call):
            return await self._session.check(call, recorded)
        return outcome

    async def _reconcile(self, call: Call) -> bool:
        """Have the tool's reconcile function settle an unknown write, and tell whether it did."""
        tool = self._tools.get(call.tool)
        if not (tool and tool.reconcile and call.result):
            return False
        await self._recorder.checkpoint()
        # "Not yet" proves nothing while the call may be on its way: after a timeout, or from a
        # process that is only slow. That is asked first, as it could act and then die.
        crashed = call.result.value["error"]["kind"] == "crash"
        final = crashed and self._recorder.state_of_caller(call) == "gone"
        happened, result = await self._environment.reconcile(tool, call, self._session.context)
        if happened is None or not (happened or final):
            return False
        signer = Signer("its reconcile function", None)
        call_events.settle(self._recorder, call, happened, result, signer, "")
        return True

    async def _run_batch(self, allowed: list[Allowed]) -> None:
        tool = allowed[0].tool
        if len(allowed) > 1:
            await self._read_together(allowed)
        elif tool.effect == "read" or isinstance(tool, AgentTool):
            await self._execute(allowed[0], commit=False)  # the next commit follows at once
        else:
            with self._task.writing():
                await self._execute(allowed[0], commit=True)

    async def _read_together(self, allowed: list[Allowed]) -> None:
        tasks = [asyncio.create_task(self._execute(one, commit=True)) for one in allowed]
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

    async def _execute(self, allowed: Allowed, *, commit: bool) -> None:
        started, tool = time.perf_counter(), allowed.tool
        if isinstance(tool, AgentTool):
            outcome = await self._environment.delegate(allowed, tool, self._as_parent(allowed.call))
        else:
            outcome = await self._environment.perform(allowed, self._session.context)
        if outcome.status != "waiting":  # as a child may be
            self._session.finish(allowed, outcome, milliseconds_since(started))
        if commit:
            await self._recorder.save()
