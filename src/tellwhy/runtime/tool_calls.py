"""Run a step's calls: reads together, writes in order, and none before its intent is on record.

In a parallel step, sub-agents that only read join the reads, and a workflow's branches all run
together. A batch is judged call by call before any of it starts, so each counts those before it.
"""

import asyncio
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, nullcontext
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
        self._config = config
        self._tools = config.all_tools
        self._recorder = recorder
        self._session = session
        self._environment = environment
        self._task = task
        self._parent = parent
        self._judging = parent.judging if parent else asyncio.Lock()
        self._deciding: set[asyncio.Future[None]] = set()

    async def run(self, step: Step) -> Call | None:
        """Settle every call that can be, and return the first that needs a person.

        Calls after that one are left for later, unless they are branches.
        """
        waiting: set[str] = set()
        while batch := self._next_batch(step, waiting):
            if allowed := await self._check_batch(step, batch, waiting):
                await self._session.start(allowed)
                if len(allowed) > 1:
                    await self._run_together(allowed, to_the_end=step.is_parallel)
                else:
                    await self._execute(allowed[0], self._task, alone=True)
                waiting.update(one.call.id for one in allowed if not one.call.result)  # children
        return next(call for call in step.calls if call.id in waiting) if waiting else None

    def _next_batch(self, step: Step, waiting: set[str]) -> list[Call]:
        if step.has_branches:
            return [call for call in step.calls if not (call.settled or call.id in waiting)]
        if waiting:
            return []
        reads: list[Call] = []
        for call in step.calls:
            if call.settled:
                continue
            tool = self._tools.get(call.tool)
            in_turn = isinstance(tool, AgentTool) and not step.is_parallel
            if tool and (tool.effect != "read" or in_turn):
                return reads or [call]
            reads.append(call)
        return reads

    async def _check_batch(self, step: Step, batch: list[Call], waiting: set[str]) -> list[Allowed]:
        """Return the calls that may start, and add to `waiting` those that need a person."""
        allowed: list[Allowed] = []
        try:
            for call in batch:
                match await self._check(call):
                    case Allowed() as one:
                        allowed.append(one)
                    case NeedsApproval() | OutcomeUnknown():
                        waiting.add(call.id)
                        if not step.has_branches:
                            break
        except asyncio.CancelledError:
            self._session.withdraw(allowed)
            raise
        return allowed

    async def _check(self, call: Call) -> CheckOutcome:
        outcome = await self._judge(call)
        if isinstance(outcome, OutcomeUnknown) and await self._reconcile(call):
            return await self._judge(call)
        return outcome

    async def _judge(self, call: Call) -> CheckOutcome:
        async with self._judging:  # or two children could both take the last of a total
            return await self._session.check(call, self._environment.recorded(call))

    async def _reconcile(self, call: Call) -> bool:
        """Have the tool's reconcile function settle an unknown write, and tell whether it did."""
        tool = self._tools.get(call.tool)
        if not (tool and tool.reconcile and call.result):
            return False
        await self._recorder.checkpoint(durable=True)  # with the intents of other branches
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

    async def _run_together(self, allowed: list[Allowed], *, to_the_end: bool) -> None:
        """With `to_the_end`, what one raises does not cut the others off, which may be writing."""
        tasks = [CancellableTask() for _ in allowed]
        for one, task in zip(allowed, tasks, strict=True):
            task.start(self._execute(one, task, alone=False))
        try:
            until = asyncio.ALL_COMPLETED if to_the_end else asyncio.FIRST_EXCEPTION
            await asyncio.wait(tasks, return_when=until)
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

    async def _execute(self, allowed: Allowed, task: CancellableTask, *, alone: bool) -> None:
        started, tool = time.perf_counter(), allowed.tool
        writes = tool.effect != "read" and not isinstance(tool, AgentTool)
        with task.writing() if writes else nullcontext():
            if isinstance(tool, AgentTool):
                outcome = await self._environment.delegate(allowed, tool, self._as_parent(allowed))
            else:
                outcome = await self._environment.perform(allowed, self._session.context)
            if outcome.status != "waiting":  # as a child may be
                self._session.finish(allowed, outcome, milliseconds_since(started))
            if writes or not alone:  # else the next commit follows at once
                await self._recorder.save()

    def _as_parent(self, allowed: Allowed) -> Parent:
        return Parent(
            config=self._config.with_models(allowed.call.decided.get("models", ())),
            recorder=self._recorder,
            session=self._session,
            call=allowed.call,
            above=self._parent,
            judging=self._judging,
            deciding=self._deciding,
        )
