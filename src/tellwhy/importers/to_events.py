"""Write a transcript as the events that tellwhy's own loop would have written, and no more."""

import hashlib
from collections.abc import Iterator
from typing import Any

from tellwhy.events.event import BaseEvent, run_id, timestamp, without_empty
from tellwhy.events.kinds import (
    CallChecked,
    CallResult,
    Decision,
    MessageAdded,
    RequestFailed,
    RunEnded,
    RunStarted,
)
from tellwhy.events.state import E
from tellwhy.events.steps import Call
from tellwhy.findings.error_results import reports_failure
from tellwhy.gate.writer import EventWriter
from tellwhy.importers.transcript import ImportedCall, Transcript, Turn
from tellwhy.masking.masker import Masker
from tellwhy.models.prices import context_window
from tellwhy.provenance import places
from tellwhy.provenance.tracer import SourceTracer
from tellwhy.storage.append import ImportedRun, Rollup
from tellwhy.text.display import clip
from tellwhy.text.json_repair import read_json
from tellwhy.text.json_text import Json, as_text, dumps, encodable, fingerprint

_MOST_UNREAD = 10


def runs_of(
    transcript: Transcript | None, parent: str | None = None
) -> Iterator[tuple[Transcript, str, str | None]]:
    """Yield a run and all those below it, each with its id and its parent's."""
    if transcript:
        yield transcript, (id := _run_id(transcript)), parent
        for child in transcript.children:
            yield from runs_of(child, id)


def _run_id(transcript: Transcript) -> str:
    """Derive a run's id from its content, whatever its file's name, layout or encoding."""
    turns = [
        [turn.role, turn.text, turn.time, [(u.tool, u.arguments, u.result) for u in turn.calls]]
        for turn in transcript.turns
    ]
    return run_id(hashlib.sha256(dumps([transcript.external_id, turns]).encode()).digest())


def to_events(transcript: Transcript, id: str, parent: str | None, origin: str) -> ImportedRun:
    writer = _Writer(transcript, id, parent, origin)
    for turn in transcript.turns[writer.opening :]:
        writer.add_turn(turn)
    writer.end()
    return ImportedRun(writer.rows, Rollup.of(writer.state, writer.events, {}))


class _Writer(EventWriter):
    encode = staticmethod(dumps)

    def __init__(self, transcript: Transcript, id: str, parent: str | None, origin: str) -> None:
        super().__init__(Masker({}))
        self._transcript = transcript
        self._now = timestamp()
        self._answer: Json = {}  # with its sources
        self._schemas = {tool["name"]: tool.get("parameters", {}) for tool in transcript.tools}
        self._tools = _real_tools(transcript)
        turns = transcript.turns
        system_turns = next(
            (at for at, turn in enumerate(turns) if turn.role != "system"), len(turns)
        )
        beside = [transcript.instructions] if transcript.instructions else []
        instructions = "\n\n".join(beside + [turn.text for turn in turns[:system_turns]])
        asked = next((turn for turn in turns if turn.role == "user"), Turn("user"))
        opens = system_turns < len(turns) and turns[system_turns] is asked
        self.opening = system_turns + 1 if opens else system_turns
        replies = [t for t in turns if t.role == "assistant" and (t.text.strip() or t.calls)]
        self._last_reply = next((t for t in reversed(replies) if t.text.strip()), None)
        # Whether the model may have read something that the record lacks.
        self._has_gap = asked.withheld or not replies
        self._has_gap |= any(turn.withheld or turn.after_gap for turn in turns[: self.opening])
        self._logs_results = any(one.ended for turn in turns for one in turn.calls)
        later: Json = {} if opens else {"prompt_comes_later": True}
        event = RunStarted(
            agent=_name(transcript.agent) or "imported",
            instructions_version=fingerprint(instructions) if instructions else None,
            imported=transcript.format,
            imported_at=self._now,
            parent_id=parent,
            origin=origin,
            external_id=encodable(transcript.external_id or ""),
            earlier=[*map(_earlier, transcript.earlier)],
            earlier_calls=[imported.tool for turn in transcript.earlier for imported in turn.calls],
            unread=[*map(_name, transcript.unread[:_MOST_UNREAD])],
            **later,
            prompt=asked.text,
            manifest=without_empty(instructions=instructions, tools=transcript.tools),
        )
        time = transcript.started or asked.time
        self.start(id, _timed(event, time), time or self._now)
        start = self.state.start  # the tracer reads what is on record, where its places are
        self._tracer = SourceTracer(start.manifest.get("instructions", ""))
        self._add_earlier(start.earlier)
        self._tracer.add_user_text(start.prompt if opens else "", at=places.REQUEST)

    def add_turn(self, turn: Turn) -> None:
        state = self.state
        self._has_gap |= turn.after_gap
        if turn.role != "assistant":
            self._has_gap |= turn.withheld
            self._add(len(state.steps), MessageAdded(role=turn.role, text=turn.text), turn.time)
            heard = state.steps[-1].heard if state.steps else state.heard_first
            at = places.message(len(state.steps), len(heard) - 1)
            if turn.role == "system":
                self._tracer.add_instructions(heard[-1].text, at)
            else:
                self._tracer.add_user_text(heard[-1].text, len(state.steps) or None, at=at)
        elif turn.error is not None:
            failed = RequestFailed.of(_usage(turn), {"error": turn.error or "The request failed."})
            self._add(state.next_step, failed, turn.time)
        else:
            self._add_decision(turn, state.next_step)

    def end(self) -> None:
        transcript, state = self._transcript, self.state
        error = transcript.error
        if state.steps and not state.steps[-1].decision:
            error = state.steps[-1].failures[-1].error
        if transcript.answer is not None:
            self._set_answer(transcript.answer, self._has_gap)
        if error is None:
            event = RunEnded(status="done", **self._answer)
        else:
            event = RunEnded(status="failed", cause=error or "Its trace is marked as failed.")
        time = transcript.ended or (transcript.turns[-1].time if transcript.turns else None)
        self._add(len(state.steps), event, time)

    def _add_earlier(self, earlier: list[Json]) -> None:
        for index, turn in enumerate(earlier):
            if turn["role"] != "assistant":
                self._tracer.add_user_text(turn["text"], at=places.earlier(index))
            for number, call in enumerate(turn.get("calls", ())):
                made = call["tool"], call["arguments"], call["result"]
                at = places.earlier(index, number)
                self._tracer.add_result(0, *made, ok=not call["failed"], at=at)

    def _add_decision(self, turn: Turn, number: int) -> None:
        calls = [
            without_empty(
                id=f"c{number:05}{at:03}",
                tool=_name(imported.tool) or "unnamed",
                external_id=imported.id,
            )
            | read_arguments(imported)
            for at, imported in enumerate(turn.calls, 1)
        ]
        action = ", ".join(call["tool"] for call in calls) or ("answer" if turn.text else "none")
        withheld = (
            turn.withheld
            or self._has_gap
            or any(imported.arguments is None for imported in turn.calls)
        )
        usage = _usage(turn)
        if usage["model"] and "input_tokens" in usage:
            usage |= without_empty(context_window=context_window(usage["model"]))
        facts = {"action": "unknown" if withheld and action == "none" else action} | usage
        if withheld:
            facts["withheld"] = True
        body = without_empty(text=turn.text, calls=calls, reasoning=turn.reasoning)
        decision = Decision.of(facts, body)
        self._add(number, decision.among(self._tools), turn.time)
        if turn is self._last_reply:
            self._set_answer(turn.text, withheld)
        step = self.state.steps[-1]
        for call, imported in zip(step.calls, turn.calls, strict=True):
            self._add_call(call, imported, withheld)
        self._tracer.add_step(step)
        self._has_gap |= any(not self._logs_results or _hides_result(one) for one in turn.calls)

    def _set_answer(self, answer: Any, withheld: bool) -> None:
        sources = _known(self._tracer.trace_answer(answer), withheld)
        self._answer = {"answer": answer, "sources": sources}

    def _add_call(self, call: Call, imported: ImportedCall, withheld: bool) -> None:
        sources = self._tracer.trace(call.arguments, self._schemas.get(imported.tool, {}))
        given: Json = {"arguments": call.arguments} if "arguments" in call.decided else {}
        checked = CallChecked(
            call=call.id, tool=call.tool, started=True, sources=_known(sources, withheld), **given
        )
        self._add(call.step, checked.among(self._tools), imported.time)
        known = imported.answered or imported.result is not None
        failed = imported.failed or (
            known and not imported.stated and reports_failure(call, imported.result)
        )
        facts = without_empty(
            call=call.id,
            status="error" if failed else "ok" if imported.ended else "unknown",
            inferred=(failed and not imported.failed) or None,
            stated=imported.stated or None,
            duration_ms=imported.duration_ms,
        )
        body = {"value": imported.result} if known else {}
        self._add(call.step, CallResult.of(facts, body), imported.time)

    def _add(self, step: int, event: BaseEvent, time: str | None) -> None:
        self.record(step, _timed(event, time), time or self._now)


def _earlier(turn: Turn) -> Json:
    """Return a message from before the run, with its calls, which a policy may ask about."""
    calls = [
        {
            "tool": one.tool,
            "arguments": read_arguments(one).get("arguments", {}),
            "result": one.result,
            "failed": one.failed,
        }
        for one in turn.calls
    ]
    return {"role": turn.role, "text": turn.text} | without_empty(calls=calls)


def _hides_result(call: ImportedCall) -> bool:
    """Tell whether the model saw a result that the record lacks. An unanswered call had none."""
    return call.withheld or (call.ended and not call.answered and call.result is None)


def _timed(event: E, time: str | None) -> E:
    """Mark an event whose own time is not on record."""
    return event if time else event.replace(event.facts | {"untimed": True})


def _known(sources: Json, withheld: bool) -> Json:
    """Return the provenance to store. Where the record has gaps, "no source" is not known."""
    return {
        path: source.recorded()
        for path, source in sources.items()
        if not (withheld and source.kind in ("none", "composed"))
    }


def _real_tools(transcript: Transcript) -> set[str]:
    """Return the tools that the record declares, or else those that it shows to have worked."""
    if transcript.tools:
        return {_name(tool["name"]) for tool in transcript.tools}
    return {
        _name(imported.tool)
        for turn in transcript.turns
        for imported in turn.calls
        if _worked(imported)
    }


def _worked(imported: ImportedCall) -> bool:
    """Tell whether a tool ran. A framework that knows no such tool mostly answers with its name."""
    if imported.stated and not imported.failed:
        return True
    if imported.failed or not imported.ended or imported.tool in as_text(imported.result)[:200]:
        return False
    return not reports_failure(Call(0, {"id": "", "tool": imported.tool}), imported.result)


def _name(text: str | None) -> str:
    """Fit a name for a column, which holds neither NUL nor half a surrogate pair."""
    return clip(encodable(text or "").replace("\0", ""), 128)


def _usage(turn: Turn) -> Json:
    return turn.usage | {"model": _name(turn.usage.get("model")) or None}


def read_arguments(imported: ImportedCall) -> Json:
    value: Any = imported.arguments
    if value is None:
        return {}
    try:
        value = (read_json(value)[0] if value.strip() else {}) if isinstance(value, str) else value
    except ValueError:
        value = imported.arguments
    if isinstance(value, dict):
        return {"arguments": value}
    return {
        "problem": "The arguments are not a JSON object.",
        "unread": as_text(imported.arguments),
    }
