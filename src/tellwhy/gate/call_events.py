"""The events about a call, as both the loop and a person from outside write them."""

from collections.abc import Sequence
from typing import Any

from tellwhy.events.approvers import Signer
from tellwhy.events.causes import Cause, CauseCode
from tellwhy.events.context import tool_names
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import (
    Answer,
    AnswerGiven,
    CallChecked,
    CallResult,
    RunEnded,
    RunWaiting,
    Status,
)
from tellwhy.events.steps import Call, Outcome, failure, interrupted
from tellwhy.findings.subagent_use import children_used
from tellwhy.gate.recorder import Recorder
from tellwhy.text.display import call_text, clip
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_

NEVER_BEGAN = failure("cancelled", "cancelled", NP_("result", "It never began."), retryable=True)


def check(recorder: Recorder, call: Call, facts: Json, arguments: Json, **details: object) -> None:
    facts = {"call": call.id, "tool": call.tool, **facts}
    if call.intent:
        facts["recheck"] = True
    body = {"arguments": arguments, **without_empty(**details)}
    event = CallChecked.of(facts, body)
    if not event.effect:  # else the tool was found
        event = event.among(tool_names(recorder.state.steps[call.step - 1].manifest))
    recorder.record(call.step, event)


def finish(recorder: Recorder, call: Call, outcome: Outcome, **facts: object) -> None:
    body = {"value": outcome.value}
    if outcome.files:
        body["files"] = recorder.keep(outcome.files)
    if outcome.traceback:
        body["traceback"] = outcome.traceback
    if outcome.type_error:
        body["type_error"] = outcome.type_error
    recorder.record(
        call.step, CallResult.of(without_empty(call=call.id, status=outcome.status, **facts), body)
    )


def refuse(recorder: Recorder, call: Call, outcome: Outcome) -> None:
    """End a call that never reached the policy."""
    check(recorder, call, {}, call.arguments)
    finish(recorder, call, outcome)


def answer(
    recorder: Recorder, call: Call, word: Answer, signer: Signer, note: str = "", **more: Any
) -> None:
    """Record a person's answer. `more` are other fields of `AnswerGiven`."""
    assert call.question
    signed: Json = {"by": signer.name, "known_by": signer.known_by, "note": note}
    event = AnswerGiven(
        call=call.id, tool=call.tool, to=call.question.seq, answer=word, **signed, **more
    )
    recorder.record(call.step, event)


def reply(recorder: Recorder, call: Call, text: str, signer: Signer) -> None:
    answer(recorder, call, "replied", signer, text)
    finish(recorder, call, Outcome("ok", text))


def wait(recorder: Recorder, call: Call, cause: Cause) -> None:
    waiting = RunWaiting(
        status="waiting",
        call=call.id,
        cause_code=cause.code,
        cause=str(cause),
        cause_params=cause.params,
    )
    recorder.record(call.step, waiting)


def cause_of_wait(code: CauseCode, call: Call, request_id: str) -> Cause:
    return Cause(code, call=clip(call_text(call.tool, call.arguments, 40), 160), id=request_id)


def settle(
    recorder: Recorder, call: Call, happened: bool, result: Any, signer: Signer, note: str
) -> None:
    """Say what became of a write of unknown outcome. One that did not happen is made again."""
    answer(recorder, call, "happened" if happened else "not_happened", signer, note)
    if happened:
        told = f"It took effect, as {signer.name} confirmed. Its own result was lost."
        finish(recorder, call, Outcome("ok", told if result is None else result))
    else:
        outcome = failure(
            "cancelled", "cancelled", NP_("result", "It did not take effect."), retryable=True
        )
        finish(recorder, call, outcome, again=True)


def end(recorder: Recorder, status: Status, cause: Cause, found: Sequence[Json] = ()) -> None:
    """End the run with no answer. `found` is what the application's checks found."""
    signed = cause.params if cause.code == "cancelled" else {}
    told = RunEnded(
        status=status, cause_code=cause.code, cause=str(cause), **signed, cause_params=cause.params
    )
    _end(recorder, told, found)


def end_with_answer(
    recorder: Recorder, answer: Any, sources: Json | None = None, found: Sequence[Json] = ()
) -> None:
    _end(recorder, RunEnded(status="done", answer=answer, sources=sources or {}), found)


def _end(recorder: Recorder, event: RunEnded, found: Sequence[Json]) -> None:
    """Give each call that is still open a result first."""
    state = recorder.state
    for call in state.last_calls:
        if call.intent and call.in_flight:
            # A child's writes are on its own record.
            effect = "read" if call.child else call.intent.effect or "write"
            outcome = interrupted(call.tool, effect, "cancelled", NP_("ending", "was interrupted"))
            unsure = outcome.status != "unknown" and call.intent.effect != "read"
            finish(recorder, call, outcome, unsure=unsure or None)
        elif call.intent and not call.result:
            finish(recorder, call, NEVER_BEGAN)
        elif not call.result:
            refuse(recorder, call, NEVER_BEGAN)
    if state.children and (used := children_used(state, event.body)):
        event = event.replace(event.facts | {"used": used})
    if found:
        event = event.replace(body=event.body | {"findings": [*found]})
    recorder.record(len(state.steps), event)


def end_with_result(recorder: Recorder, call: Call) -> None:
    """End a run that was made for this one call."""
    assert call.result
    if call.status == "ok":
        end_with_answer(recorder, call.result.value)
    else:
        end(recorder, "failed", Cause("error", message=call.result.value["error"]["message"]))
