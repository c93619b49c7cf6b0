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
from tellwhy.events.steps import Call
from tellwhy.findings.error_results import reports_failure
from tellwhy.gate.writer import EventWriter
from tellwhy.importers.transcript import ImportedCall, Transcript, Turn
from tellwhy.masking.masker import Masker
from tellwhy.models.prices import context_window
from tellwhy.provenance.tracer import SourceTracer
from tellwhy.storage.append import ImportedRun, Rollup
from tellwhy.text.display import clip
from tellwhy.text.json_repair import read_json
from tellwhy.text.json_text import Json, as_text, dumps, encodable, fingerprint


def family(
    transcript: Transcript | None, parent: str | None = None
) -> Iterator[tuple[Transcript, str, str | None]]:
    """A run and all those below it, each with its id and its parent's."""
    if transcript:
        yield transcript, (id := _identity(transcript)), parent
        for child in transcript.children:
            yield from family(child, id)


def _identity(transcript: Transcript) -> str:
    """The same run gets the same id, whatever its file's name, layout or encoding."""
    turns = [
        [turn.role, turn.text, turn.time, [(u.tool, u.arguments, u.result) for u in turn.uses]]
        for turn in transcript.turns
    ]
    return run_id(hashlib.sha256(dumps([transcript.external_id, turns]).encode()).digest())


def record(transcript: Transcript, id: str, parent: str | None, origin: str) -> ImportedRun:
    writer = _Writer(transcript, id, parent, origin)
    for turn in transcript.turns[writer.opening :]:
        writer.take(turn)
    writer.end()
    return ImportedRun(writer.rows, Rollup.of(writer.state, writer.events))


class _Writer(EventWriter):
    encode = staticmethod(dumps)

    def __init__(self, transcript: Transcript, id: str, parent: str | None, origin: str) -> None:
        super().__init__(Masker({}))
        self._transcript = transcript
        self._now = timestamp()
        self._answer: tuple[str, Json] | None = None
        self._schemas = {tool["name"]: tool.get("parameters", {}) for tool in transcript.tools}
        self._tools = _real_tools(transcript)
        turns = transcript.turns
        told = next((at for at, turn in enumerate(turns) if turn.role != "system"), len(turns))
        instructions = "\n\n".join(turn.text for turn in turns[:told])
        asked = next((turn for turn in turns if turn.role == "user"), Turn("user"))
        opens = told < len(turns) and turns[told] is asked
        self.opening = told + opens
        spoken = [t for t in turns if t.role == "assistant" and (t.text.strip() or t.uses)]
        self._last_word = next((t for t in reversed(spoken) if t.text.strip()), None)
        self._blind = asked.withheld or not spoken
        self._evidence = SourceTracer(self.masker.mask(instructions))
        self._recall(transcript.earlier)
        self._evidence.add_user_text(self.masker.mask(asked.text) if opens else "")
        facts = without_empty(
            agent=_name(transcript.agent) or "imported",
            instructions=instructions and fingerprint(instructions),
            imported=transcript.format,
            imported_at=self._now,
            parent_id=parent,
        )
        body = without_empty(
            origin=origin,
            external_id=transcript.external_id and encodable(transcript.external_id),
            earlier=[{"role": turn.role, "text": turn.text} for turn in transcript.earlier],
            earlier_calls=[use.tool for turn in transcript.earlier for use in turn.uses],
            prompt_comes_later=not opens or None,
        )
        body |= {
            "prompt": asked.text,
            "manifest": without_empty(instructions=instructions, tools=transcript.tools),
        }
        time = transcript.started or asked.time
        self.start(id, RunStarted.of(_timed(facts, time), body), time or self._now)

    def take(self, turn: Turn) -> None:
        state = self.state
        if turn.role != "assistant":
            self._blind |= turn.withheld
            self._add(
                MessageAdded, len(state.steps), {"role": turn.role}, {"text": turn.text}, turn.time
            )
            if turn.role == "system":
                self._evidence.add_instructions(self.masker.mask(turn.text))
            else:
                self._evidence.add_user_text(self.masker.mask(turn.text), len(state.steps) or None)
        elif turn.error is not None:
            error = {"error": turn.error or "The request failed."}
            self._add(RequestFailed, state.next_step, _measures(turn), error, turn.time)
        else:
            self._decide(turn, state.next_step)

    def end(self) -> None:
        transcript, state = self._transcript, self.state
        unanswered = (
            state.steps[-1].failures if state.steps and not state.steps[-1].decision else []
        )
        error = unanswered[-1].body["error"] if unanswered else transcript.error
        if error is not None:
            status, body = "failed", {"cause": error or "Its trace is marked as failed."}
        else:
            text, sources = self._answer or (None, {})
            status, body = "done", without_empty(answer=text, sources=sources)
        time = transcript.ended or (transcript.turns[-1].time if transcript.turns else None)
        self._add(RunEnded, len(state.steps), {"status": status}, body, time)

    def _recall(self, earlier: list[Turn]) -> None:
        for turn in earlier:
            if turn.role != "assistant":
                self._evidence.add_user_text(turn.text)
            for use in turn.uses:
                self._evidence.add_result(
                    0, use.tool, _arguments(use).get("arguments", {}), use.result, ok=False
                )

    def _decide(self, turn: Turn, number: int) -> None:
        calls = [
            without_empty(
                id=f"c{number:05}{at:03}",
                tool=_name(use.tool) or "unnamed",
                external_id=use.id,
            )
            | _arguments(use)
            for at, use in enumerate(turn.uses, 1)
        ]
        action = ", ".join(call["tool"] for call in calls) or ("answer" if turn.text else "none")
        withheld = turn.withheld or self._blind or any(use.arguments is None for use in turn.uses)
        facts = {"action": "unknown" if withheld and action == "none" else action} | _measures(turn)
        if facts["model"] and "input_tokens" in facts:
            facts |= without_empty(context_window=context_window(facts["model"]))
        facts |= without_empty(withheld=withheld or None)
        self._add(Decision, number, facts, without_empty(text=turn.text, calls=calls), turn.time)
        if turn is self._last_word:
            self._answer = turn.text, self._traced(self._evidence.trace_answer(turn.text), withheld)
        step = self.state.steps[-1]
        for call, use in zip(step.calls, turn.uses, strict=True):
            self._call(call, use, withheld)
        self._evidence.add_step(step)
        # From here on, the model may have read something that the record lacks.
        self._blind |= any(not use.answered and use.result is None for use in turn.uses)

    def _call(self, call: Call, use: ImportedCall, withheld: bool) -> None:
        sources = self._evidence.trace(call.arguments, self._schemas.get(use.tool, {}))
        body = without_empty(sources=self._traced(sources, withheld))
        body |= {"arguments": call.arguments} if "arguments" in call.decided else {}
        self._add(
            CallChecked,
            call.step,
            {"call": call.id, "tool": call.tool, "started": True},
            body,
            use.time,
        )
        known = use.answered or use.result is not None
        failed = use.failed or (known and reports_failure(call, use.result))
        facts = without_empty(
            call=call.id,
            status="error" if failed else "ok" if use.ended else "unknown",
            inferred=(failed and not use.failed) or None,
            duration_ms=use.duration_ms,
        )
        self._add(CallResult, call.step, facts, {"value": use.result} if known else {}, use.time)

    def _traced(self, sources: Json, withheld: bool) -> Json:
        """Where the record has gaps, "no source" is not known."""
        return {
            path: source.recorded()
            for path, source in sources.items()
            if not (withheld and source.kind in ("none", "composed"))
        }

    def _add(
        self, kind: type[BaseEvent], step: int, facts: Json, body: Json, time: str | None
    ) -> None:
        event = kind.of(_timed(facts, time), body)
        if isinstance(event, Decision | CallChecked):
            event = event.among(self._tools)
        self.record(step, event, time or self._now)


def _timed(facts: Json, time: str | None) -> Json:
    return facts if time else facts | {"untimed": True}


def _real_tools(transcript: Transcript) -> set[str]:
    """Those that the record declares. If it declares none, those that it shows to have worked."""
    if transcript.tools:
        return {_name(tool["name"]) for tool in transcript.tools}
    return {_name(use.tool) for turn in transcript.turns for use in turn.uses if _worked(use)}


def _worked(use: ImportedCall) -> bool:
    """A framework that knows no such tool mostly answers with its name."""
    if use.failed or not use.ended or use.tool in as_text(use.result)[:200]:
        return False
    return not reports_failure(Call(0, {"id": "", "tool": use.tool}), use.result)


def _name(text: str | None) -> str:
    """Names go into columns, which hold neither NUL nor half a surrogate pair."""
    return clip(encodable(text or "").replace("\0", ""), 128)


def _measures(turn: Turn) -> Json:
    return turn.facts | {"model": _name(turn.facts.get("model")) or None}


def _arguments(use: ImportedCall) -> Json:
    value: Any = use.arguments
    if value is None:
        return {}
    try:
        value = (read_json(value)[0] if value.strip() else {}) if isinstance(value, str) else value
    except ValueError:
        value = use.arguments
    if isinstance(value, dict):
        return {"arguments": value}
    return {"problem": "The arguments are not a JSON object.", "unread": as_text(use.arguments)}
