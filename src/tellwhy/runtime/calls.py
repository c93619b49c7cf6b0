"""Run a step's calls: reads together, writes in order, and none before its intent is on record."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tellwhy.core.events import present
from tellwhy.core.explanation import Source
from tellwhy.core.jsontext import Json
from tellwhy.core.state import Call
from tellwhy.core.wording import describe_error
from tellwhy.evidence.sources import Evidence
from tellwhy.runtime.recorder import Recorder, milliseconds_since
from tellwhy.tools.outcome import Outcome, failure, interrupted, run_tool
from tellwhy.tools.parameters import InvalidArguments
from tellwhy.tools.tool import Tool, bind


@dataclass(frozen=True, slots=True)
class _Ready:
    call: Call
    tool: Tool
    keywords: Json


class Caller:
    def __init__(self, tools: Mapping[str, Tool], recorder: Recorder, evidence: Evidence) -> None:
        self._tools = tools
        self._recorder = recorder
        self._evidence = evidence

    async def run(self, calls: Sequence[Call]) -> None:
        """Every call has a result afterwards, whether it ran or not."""
        for batch in self._batches(calls):
            if ready := [admitted for call in batch if (admitted := self._admit(call))]:
                self._recorder.commit(durable=ready[0].tool.effect != "read")
                await self._run_together(ready)
        # Only now: the model had seen none of these results when it chose this step's arguments.
        for call in calls:
            if call.result:
                self._evidence.received(
                    call.step, call.tool, call.arguments, call.result.body["value"]
                )

    def abandon(self) -> None:
        """Give a result to each call that a cancellation left without one."""
        for call in self._recorder.state.calls.values():
            if call.result:
                continue
            if call.intent:
                tool = self._tools[call.tool]
                self._finish(call, interrupted(tool, "cancelled", "cancelled", "was interrupted"))
            else:
                self._refuse(
                    call, failure("cancelled", "cancelled", "It never began.", retryable=True)
                )

    def _batches(self, calls: Sequence[Call]) -> Iterator[list[Call]]:
        reads: list[Call] = []
        for call in calls:
            if call.tool in self._tools and self._tools[call.tool].effect != "read":
                yield reads
                yield [call]
                reads = []
            else:
                reads.append(call)
        yield reads

    def _admit(self, call: Call) -> _Ready | None:
        """Record the intent to run a call, or why it cannot run."""
        tool = self._tools.get(call.tool)
        if tool is None:
            known = ", ".join(self._tools) or "none"
            problem = f"There is no tool named {call.tool}. The tools are: {known}."
            self._refuse(call, failure("invalid", "unknown_tool", problem))
            return None
        try:
            if "problem" in call.decided:
                raise InvalidArguments(call.decided["problem"])
            arguments, keywords, repairs = bind(tool, call.arguments)
        except Exception as error:  # a validator of the user's may raise anything
            kind = "truncated" if call.decided.get("cut") else "invalid_arguments"
            problem = str(error) if isinstance(error, InvalidArguments) else describe_error(error)
            advice = f"{tool.name} did not run. Correct the arguments and call it again."
            self._refuse(call, failure("invalid", kind, f"{problem.rstrip('.')}. {advice}"))
            return None
        sources = self._evidence.trace(arguments, tool.parameters)
        self._intend(
            call,
            {"effect": tool.effect, "verdict": "allow"},
            arguments,
            sources={path: _recorded(source) for path, source in sources.items()},
            repairs=repairs,
        )
        return _Ready(call, tool, keywords)

    async def _run_together(self, ready: list[_Ready]) -> None:
        if len(ready) == 1:
            await self._execute(ready[0], commit=False)  # the next commit follows at once
            return
        tasks = [asyncio.create_task(self._execute(one, commit=True)) for one in ready]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _execute(self, ready: _Ready, *, commit: bool) -> None:
        started = time.perf_counter()
        outcome = await run_tool(ready.tool, ready.keywords)
        self._finish(ready.call, outcome, milliseconds_since(started))
        if commit or ready.tool.effect != "read":
            self._recorder.commit()

    def _refuse(self, call: Call, outcome: Outcome) -> None:
        self._intend(call, {}, call.arguments)
        self._finish(call, outcome)

    def _intend(self, call: Call, facts: Json, arguments: Json, **details: object) -> None:
        facts = {"call": call.id, "tool": call.tool, **facts}
        self._recorder.record(
            "call", call.step, facts, {"arguments": arguments, **present(**details)}
        )

    def _finish(self, call: Call, outcome: Outcome, duration: float | None = None) -> None:
        facts = present(call=call.id, status=outcome.status, duration_ms=duration)
        body = {"value": outcome.value, **present(traceback=outcome.traceback)}
        self._recorder.record("result", call.step, facts, body)


def _recorded(source: Source) -> Json:
    return present(
        kind=source.kind,
        origin=source.origin if source.kind == "derived" else None,
        step=source.step,
        tool=source.tool,
        field=source.field,
        quote=source.quote,
    )
