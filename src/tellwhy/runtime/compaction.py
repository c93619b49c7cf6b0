"""Compaction: keep a run's messages within its context budget. Every cut is an event."""

from collections.abc import Sequence

from tellwhy.errors import ContextOverflow
from tellwhy.events.context import READER, stays, visible
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import ContextCut, ContextOverflowed
from tellwhy.events.messages import (
    AssistantMessage,
    Message,
    ToolResult,
    UserMessage,
    size_of,
)
from tellwhy.events.steps import Call, Outcome, Step, failure
from tellwhy.gate import call_events
from tellwhy.gate.recorder import Recorder
from tellwhy.memory.working_memory import WorkingMemory, within
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.environment import Environment
from tellwhy.text.json_text import Json, as_text, fingerprint

# Shares of the budget. A cut goes well below it, so that a provider's cache lasts some steps.
_RESULTS, _NOTE, _SUMMARY, _KEPT = 1 / 3, 1 / 4, 1 / 8, 1 / 3
_OF_WINDOW = 0.6  # by default; tokens are only estimated, and a reply needs room too
_LEAST = 200  # tokens of a budget
_MOST_OVERFLOWS = 4  # in one step
_CLIP_NOTE = 30  # tokens


class RecordedOverflow(ContextOverflow):
    """In a replay, the request was too long then, and this budget came of it."""

    def __init__(self, budget: int) -> None:
        super().__init__("The request was too long.")
        self.budget = budget


class ContextCompactor:
    def __init__(self, config: AgentConfig, recorder: Recorder, environment: Environment) -> None:
        self._config = config
        self._recorder = recorder
        self._state = recorder.state
        self._environment = environment
        self._measured = 0  # messages
        self._used = 0
        self._working: WorkingMemory | None = None
        self._taken_in = 0  # steps

    async def fit(self, step: int) -> Sequence[Message]:
        state = self._state
        if budget := self._budget():
            await self._measure(step, budget)
            if self._used > budget or (state.history.get("cut") and not state.window):
                await self._cut(step, budget)
        return visible(state, state.window)

    def can_shrink(self, step: int, messages: Sequence[Message]) -> bool:
        """Tell whether a request that is too long could be followed by a shorter one."""
        tries = sum(len(one.overflows) for one in self._state.steps[step - 1 :])
        return len(messages) > 1 and tries < _MOST_OVERFLOWS and self._state.room != _LEAST

    def shrink(self, step: int, error: ContextOverflow) -> None:
        """Lower the budget, for the rest of the conversation. `fit` then cuts to it."""
        budget = max(int(self._shown() * _OF_WINDOW), _LEAST)
        share = self._share_of(error.window)
        if share and share < self._shown() and not self._state.room:
            budget = share
        if isinstance(error, RecordedOverflow):
            budget = error.budget
        self._recorder.record(step, ContextOverflowed(budget=budget))
        self._measured = 0

    def serve(self, step: Step) -> None:
        """Answer calls that read on in a clipped result. That only reads the record: no policy."""
        for call in step.calls:
            if self._state.clipped and call.tool == READER.name and not call.settled:
                call_events.check(self._recorder, call, {"effect": "read"}, call.arguments)
                call_events.finish(self._recorder, call, self._read_on(call, len(step.calls)))

    def _budget(self) -> int | None:
        stated = getattr(self._config.models[0], "context_window", None)
        budget = self._config.context_budget or self._share_of(stated or self._state.context_window)
        room = self._state.room
        return min(budget, room) if budget and room else budget or room

    def _share_of(self, window: int | None) -> int | None:
        return window and max(int(window * _OF_WINDOW) - self._config.fixed_tokens, _LEAST)

    async def _measure(self, step: int, budget: int) -> None:
        """Measure the new messages, after clipping the results among them that are too long."""
        state, known = self._state, self._measured
        made = state.steps[step - 2].calls if step > 1 else []
        for message in state.messages[max(known, state.opening) :]:
            if isinstance(message, ToolResult) and message.step == step - 1:
                await self._clip(step, message, _share(budget, len(made)))
        self._used = (
            self._used + sum(map(size_of, state.messages[known:])) if known else self._shown()
        )
        self._measured = len(state.messages)

    def _shown(self) -> int:
        return sum(map(size_of, visible(self._state, self._state.window)))

    async def _clip(self, step: int, result: ToolResult, room: int) -> None:
        if result.tool == READER.name:
            return
        # After a resume or an overflow, it may have been clipped already.
        kept = [cut.kept for cut in self._state.steps[-1].cuts if cut.call == result.call_id]
        text = self._state.calls[result.call_id].shown.text if kept else result.text
        if len(start := within(text, room)) < min([len(text), *kept]) - 4 * _CLIP_NOTE:
            name, facts = fingerprint(text), Json()
            summary = error = None
            if self._config.summarisers and not kept:
                call = self._state.calls[result.call_id]
                summary, error, facts = await self._environment.summarise_result(
                    step, call, text, room
                )
            shown, told = len(start), _more(name, len(start), len(text))
            if summary := summary and within(summary, room):
                shown, told = 0, _summarised(name, summary, len(text))
            facts |= {"call": result.call_id, "result": name, "kept": shown, "of": len(text)}
            body = without_empty(text=told, summary=summary, error=error)
            self._recorder.record(step, ContextCut.of(facts, body))

    def _read_on(self, call: Call, calls: int) -> Outcome:
        name, given = str(call.arguments.get("result")), str(call.arguments.get("start"))
        if name not in self._state.clipped:
            problem = f"This run has no clipped result {name}. Call its tool again."
            return failure("invalid", "invalid_arguments", problem)
        text = as_text(self._state.calls[self._state.clipped[name]].shown.value)
        start = int(given) if given.isdecimal() and len(given) < 12 else -1
        if not 0 <= start < len(text):
            problem = f"start is a number from 0 to {len(text) - 1}."
            return failure("invalid", "invalid_arguments", problem)
        piece = within(text[start:], _share(self._budget() or 0, calls))
        end = start + len(piece)
        return Outcome("ok", piece + (_more(name, end, len(text)) if end < len(text) else ""))

    async def _cut(self, step: int, budget: int) -> None:
        state, recorder = self._state, self._recorder
        before = state.window.kept_from if state.window else state.earlier.kept_from
        start = self._first_kept(before, budget) if self._used > budget else before
        left_out = [m for m in state.messages[before:start] if not stays(m)]
        if not left_out and (state.window or not state.history.get("cut")):
            return
        if not state.window:  # an earlier turn's request, which stayed only for that turn
            left_out[:0] = (one for one in state.earlier.lead if isinstance(one, UserMessage))
        summary = state.window.summary if state.window else state.history.get("summary")
        facts: Json = {}
        error = None
        if self._config.summarisers and left_out:
            room = int(budget * _SUMMARY)
            written, error, facts = await self._environment.summarise(step, summary, left_out, room)
            summary = within(written, room) if written else summary
        text, lost = self._working_memory(step).note(int(budget * _NOTE), summary)
        facts |= {"kept_from": start, "left_out": len(left_out), "tokens": self._used}
        body = without_empty(text=text, summary=summary, lost_constraints=lost, error=error)
        recorder.record(step, ContextCut.of(facts | {"budget": budget}, body))
        self._used = self._shown()

    def _first_kept(self, before: int, budget: int) -> int:
        """Find the first message to keep. It is never a result, and the latest step stays."""
        messages, start, size = self._state.messages, None, 0
        for at in range(len(messages) - 1, before - 1, -1):
            size += size_of(messages[at])
            if isinstance(messages[at], UserMessage | AssistantMessage):
                if start is not None and size > budget * _KEPT:
                    break
                start = at
        return before if start is None else start

    def _working_memory(self, step: int) -> WorkingMemory:
        self._working = self._working or WorkingMemory(self._state)
        for over in self._state.steps[self._taken_in : step - 1]:
            self._working.add_step(over)
        self._taken_in = step - 1
        return self._working


def _share(budget: int, calls: int) -> int:
    return max(int(budget * _RESULTS) // max(calls, 1) - _CLIP_NOTE, 16)


def _summarised(name: str, summary: str, length: int) -> str:
    call = f'{READER.name}(result="{name}", start=0)'
    return f"[A summary of {length} characters. For the whole: {call}]\n{summary}"


def _more(name: str, kept: int, length: int) -> str:
    call = f'{READER.name}(result="{name}", start={kept})'
    return f"\n[Clipped at {kept} of {length} characters. For more: {call}]"
