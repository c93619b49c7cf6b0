"""A run's story as plain data: what `why --json` prints, and what `why` puts into words."""

from dataclasses import asdict

from tellwhy.events.kinds import CauseTested, Feedback, MemoriesSaved, Reflection
from tellwhy.events.memories import DEFAULT_SCOPE
from tellwhy.events.pending import pending
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.findings.registry import findings
from tellwhy.text.json_text import Json

_MEASURES = ("input_tokens", "output_tokens", "cost")
_OF_WORKFLOWS = ("state", "via", "cached_from")
_DECISION_FACTS = (
    *("model", "confidence", "confidence_method", "duration_ms"),
    *_MEASURES,
    *_OF_WORKFLOWS,
)
_EXPLANATION = (
    "reason",
    "reason_method",
    "alternatives",
    "alternatives_method",
    "understanding",
    "plan",
)


def run_report(state: RunState, step: int | None = None) -> Json:
    """Every key is always present. What was not recorded is null. Totals include its children."""
    if step is not None:
        state.step(step)
    tests = {event.step: tested(event.facts, event.body) for event in state.noted(CauseTested)}
    steps = [_step(one, state) | {"tested": tests.get(one.number)} for one in state.steps]
    reflections = state.noted(Reflection)
    lost = state.lost
    approval, timed = pending(state), "untimed" not in state.start.facts
    found = [asdict(one) for one in findings(state) if step in (None, one.step)]
    team = [one for run in state.team() for one in run.steps]
    spent = [e.facts for one in team for e in (*one.votes, one.decision) if e]
    spent += (cut.facts for one in team for cut in one.cuts if "model" in cut.facts)
    return {
        "id": state.id,
        "agent": state.start.facts["agent"],
        "status": state.status,
        "prompt": state.start.body["prompt"],
        "answer": state.answer,
        "cause": state.cause,
        "answer_sources": state.turn.body.get("sources", {}),
        "findings": found,
        "confidence": state.confidence,
        "weakest_steps": [{"step": n, "confidence": p} for n, p in state.confidences.items()][:3],
        "feedback": [
            {
                "step": e.step or None,
                "good": e.facts["good"],
                "note": None,
                **e.body,
                "time": e.time,
            }
            for e in state.noted(Feedback)
        ],
        "reflection": reflections[-1].body if reflections else None,
        "conversation": state.start.body.get("conversation"),
        "turn": state.start.facts.get("turn"),
        "earlier_messages": state.opening,
        "scope": state.start.body.get("scope", DEFAULT_SCOPE)
        if "memory" in state.manifest
        else None,
        "lost": lost
        and {
            "how": lost.kind,
            "whole": "through" in lost.facts,
            "time": lost.time,
            "by": None,
            "note": None,
        }
        | lost.body,
        "remembered": [one for e in state.noted(MemoriesSaved) for one in e.facts["memories"]],
        "parent_id": state.start.facts.get("parent_id"),
        "parent_step": state.start.facts.get("parent_step"),
        "workflow": state.is_workflow,
        "fork": _fork(state.fork) if "step" in state.fork else None,
        "imported": state.imported,
        "origin": state.start.body.get("origin"),
        "external_id": state.start.body.get("external_id"),
        "started_at": state.start.time if timed else None,
        "duration_ms": round(state.seconds_worked * 1000, 2) if timed else None,
        "explain": state.manifest.get("explain"),
        "expired": bool(state.awaited and state.awaited.question and not approval),
        "instructions_version": state.versions.instructions_version,
        "policy_version": state.versions.policy_version,
        "approval": approval and asdict(approval),
        "models": list(dict.fromkeys(facts["model"] for facts in spent if facts.get("model"))),
        **{name: _total([facts.get(name) for facts in spent]) for name in _MEASURES},
        "step_count": len(steps),
        "steps": steps if step is None else [steps[step - 1]],
    }


def tested(facts: Json, body: Json) -> Json:
    """Of a `cause` event."""
    return {"agrees": None, "cost": None} | facts | body


def _fork(fork: Json) -> Json:
    return {"step": fork["step"], "alone": "alone" in fork, "stubs_writes": "stubs" in fork}


def _total(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known and len(known) == len(values) else None


def _step(step: Step, run: RunState) -> Json:
    facts, body = (step.decision.facts, step.decision.body) if step.decision else ({}, {})
    notice = step.notice and step.notice.body["text"]
    return {
        "step": step.number,
        "action": step.decision and step.decision.action_as_said,
        **{name: facts.get(name) for name in _DECISION_FACTS},
        **{name: body.get("explanation", {}).get(name) for name in _EXPLANATION},
        "text": body.get("text"),
        "repairs": body.get("repairs", []),
        "failed_requests": [
            {
                "model": e.facts["model"],
                "error": e.body["error"],
                "retry_in": e.facts.get("retry_in"),
            }
            for e in step.failures
        ],
        "calls": [_call(call) | _child(call, run) for call in step.calls],
        "inherited": "inherited" in facts,
        "recalls": [{"tool": event.facts.get("tool"), **event.body} for event in step.recalls],
        "cuts": [event.facts | event.body for event in step.cuts],
        "voters": facts.get("voters"),
        "heard": [{"role": e.facts["role"], "text": e.body["text"]} for e in step.heard],
        "sent_back": notice if not step.calls else None,
        "warned": notice if step.calls else None,
    }


def _child(call: Call, run: RunState) -> Json:
    child = None if call.inherited else run.children.get(call.child or "")
    return {"child": run_report(child) if child else None}


def _call(call: Call) -> Json:
    ruled, checked = (call.intent.facts, call.intent.body) if call.intent else ({}, {})
    asked = call.asked
    facts, body = (call.result.facts, call.result.body) if call.result else ({}, {})
    return {
        "id": call.id,
        "tool": call.tool,
        "arguments": call.arguments,
        "received": call.received,
        "explanation": call.decided.get("explanation"),  # its own, if the step has several calls
        "sources": checked.get("sources", {}),
        "repairs": call.decided.get("repairs", []) + checked.get("repairs", []),
        "instead_of": call.decided.get("instead_of"),
        **{name: ruled.get(name) for name in ("verdict", "rule", "would_be", "would_rule")},
        "rule_reason": checked.get("reason"),
        "would_reason": checked.get("would_reason"),
        "asked": asked and {"rule": asked.facts.get("rule"), "reason": asked.body["reason"]},
        "answers": [
            {"answer": e.facts["answer"], "note": None, **e.body, "time": e.time}
            for e in call.answers
        ],
        "retries": [{**e.body, "retry_in": e.facts["retry_in"]} for e in call.retries],
        "status": call.status if call.intent else "pending",
        "question": call.is_question,
        "inferred": "inferred" in facts,
        "stubbed": call.stubbed,
        "replaced": "replaced" in facts,
        "result_recorded": "value" in body,
        "result": body.get("value"),
        "traceback": body.get("traceback"),
        "duration_ms": facts.get("duration_ms"),
    }
