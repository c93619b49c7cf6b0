"""The events about a call, as both the loop and a person from outside write them."""

from typing import Any

from tellwhy.events.context import tool_names
from tellwhy.events.event import Status, content_in_body, without_empty
from tellwhy.events.steps import Call, Outcome, failure, interrupted
from tellwhy.findings.subagent_use import children_used
from tellwhy.gate.recorder import Recorder
from tellwhy.text.json_text import Json

NEVER_BEGAN = failure("cancelled", "cancelled", "It never began.", retryable=True)


def check(recorder: Recorder, call: Call, facts: Json, arguments: Json, **details: object) -> None:
    facts = {"call": call.id, "tool": call.tool, **facts}
    if call.intent:
        facts["recheck"] = True
    body = {"arguments": arguments, **without_empty(**details)}
    if "effect" not in facts:  # else the tool was found
        offered = tool_names(recorder.state.steps[call.step - 1].manifest)
        facts, body = content_in_body(facts, body, offered)
    recorder.record("call", call.step, facts, body)


def finish(recorder: Recorder, call: Call, outcome: Outcome, **facts: object) -> None:
    body = {"value": outcome.value}
    if outcome.traceback:
        body["traceback"] = outcome.traceback
    recorder.record(
        "result", call.step, without_empty(call=call.id, status=outcome.status, **facts), body
    )


def refuse(recorder: Recorder, call: Call, outcome: Outcome) -> None:
    """End a call that never reached the policy."""
    check(recorder, call, {}, call.arguments)
    finish(recorder, call, outcome)


def answer(recorder: Recorder, call: Call, word: str, by: str, note: str = "") -> None:
    assert call.question
    facts = {"call": call.id, "tool": call.tool, "to": call.question.seq, "answer": word}
    recorder.record("answer", call.step, facts, without_empty(by=by, note=note))


def reply(recorder: Recorder, call: Call, text: str, by: str) -> None:
    answer(recorder, call, "replied", by, text)
    finish(recorder, call, Outcome("ok", text))


def settle(recorder: Recorder, call: Call, happened: bool, result: Any, by: str, note: str) -> None:
    """Say what became of a write of unknown outcome. One that did not happen is made again."""
    answer(recorder, call, "happened" if happened else "not_happened", by, note)
    if happened:
        told = f"It took effect, as {by} confirmed. Its own result was lost."
        finish(recorder, call, Outcome("ok", told if result is None else result))
    else:
        outcome = failure("cancelled", "cancelled", "It did not take effect.", retryable=True)
        finish(recorder, call, outcome, again=True)


def end(recorder: Recorder, status: Status, body: Json) -> None:
    """End the run. Each call that is still open gets a result first."""
    state = recorder.state
    for call in state.steps[-1].calls if state.steps else ():
        if call.intent and call.in_flight:
            # A child's writes are on its own record.
            effect = "read" if call.child else call.intent.facts["effect"]
            finish(recorder, call, interrupted(call.tool, effect, "cancelled", "was interrupted"))
        elif call.intent and not call.result:
            finish(recorder, call, NEVER_BEGAN)
        elif not call.result:
            refuse(recorder, call, NEVER_BEGAN)
    facts = without_empty(
        status=status, used=children_used(state, body) if state.children else None
    )
    recorder.record("run_ended", len(state.steps), facts, body)


def end_with_result(recorder: Recorder, call: Call) -> None:
    """End a run that was made for this one call."""
    assert call.result
    if call.status == "ok":
        end(recorder, "done", {"answer": call.result.body["value"]})
    else:
        end(recorder, "failed", {"cause": call.result.body["value"]["error"]["message"]})


def end_cancelled(recorder: Recorder, request: Json) -> None:
    note = f": {request['note']}" if "note" in request else "."
    end(recorder, "cancelled", {"cause": f"It was cancelled by {request['by']}{note}", **request})
