"""Report a run as plain data: what `why --json` prints, and what `why` puts into words."""

from collections.abc import Sequence
from dataclasses import asdict

from tellwhy.events.event import without_empty
from tellwhy.events.kinds import (
    CallChecked,
    CallResult,
    CatalogueChanged,
    Decision,
    Feedback,
    MemoriesSaved,
    Reflection,
    RunEnded,
    Spending,
    Tombstone,
)
from tellwhy.events.memories import DEFAULT_SCOPE
from tellwhy.events.pending import all_pending
from tellwhy.events.state import RunState, total
from tellwhy.events.steps import Call, Step
from tellwhy.explain.summary import summarise
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.registry import findings
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.models.reasoning import reasoning_in
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json

_MEASURES = ("input_tokens", "output_tokens", "cost")
_OF_THE_CACHE = ("cached_tokens", "cache_saving")
_OF_ANSWERS = ("note", "private_note", "arguments")
_OF_WORKFLOWS = ("state", "via", "cached_from")
_DECISION_FACTS = (
    *("model", "confidence", "confidence_method", "duration_ms"),
    *_MEASURES,
    *_OF_THE_CACHE,
    *_OF_WORKFLOWS,
)
_EXPLANATION = (
    "reason",
    "reason_method",
    "reason_parts",
    "alternatives",
    "alternatives_method",
    "understanding",
    "plan",
)


def run_report(state: RunState, step: int | None = None) -> Json:
    """Report a run. Every key is present, null if not recorded. Totals include its children."""
    if step is not None:
        state.step(step)
    report = _whole_run(state)
    report["summary"] = summarise([report])
    if step is not None:
        report["findings"] = [one for one in report["findings"] if one["step"] == step]
        report["steps"] = [report["steps"][step - 1]]
    return report


def conversation_report(turns: Sequence[RunState]) -> Json:
    """Report a conversation's turns, the first one first."""
    reports, numbers = [*map(run_report, turns)], {one.id: one.start.turn for one in turns}
    for test in (step["tested"] for one in reports for step in one["steps"] if step["tested"]):
        test["causes"] = [
            cause | without_empty(turn=numbers.get(cause.get("run"))) for cause in test["causes"]
        ]
    name = next((one["conversation"] for one in reports if one["conversation"]), None)
    return {"conversation": name, "summary": summarise(reports), "turns": reports}


def spending_of(turns: Sequence[Json]) -> Json:
    """Sum the time, tokens and cost in the reports of a conversation's turns."""
    spent = {name: total([turn[name] for turn in turns]) for name in ("duration_ms", *_MEASURES)}
    return spent | {name: sum(turn[name] or 0 for turn in turns) or None for name in _OF_THE_CACHE}


def _whole_run(state: RunState) -> Json:
    tests = state.tested_causes()
    steps = [_step(one, state) | {"tested": tests.get(one.number)} for one in state.steps]
    reflections = state.noted(Reflection)
    approvals, timed = [*map(asdict, all_pending(state))], not state.start.untimed
    team = [one for run in state.team() for one in run.steps]
    spent: list[Spending] = [e for one in team for e in (*one.votes, one.decision, one.test) if e]
    spent += (cut for one in team for cut in one.cuts if cut.model)
    spent += (e for one in team for e in one.failures if e.input_tokens is not None)
    return {
        "id": state.id,
        "agent": state.start.agent,
        "status": state.status,
        "prompt": state.start.prompt,
        "files": state.start.files,
        "answer": state.answer,
        "cause": state.cause,
        "cause_code": state.cause_code,
        "cause_params": state.cause_params,
        "answer_sources": state.turn.sources if isinstance(state.turn, RunEnded) else {},
        "findings": [*map(asdict, findings(state))],
        "confidence": state.confidence,
        "weakest_steps": [{"step": n, "confidence": p} for n, p in state.confidences.items()][:3],
        "feedback": [
            {"step": e.step or None, "good": e.good, "note": None, **e.body, "time": e.time}
            for e in state.noted(Feedback)
        ],
        "reflection": reflections[-1].report if reflections else None,
        "conversation": state.start.conversation,
        "turn": state.start.turn,
        "earlier_messages": state.start.earlier_messages or state.opening,
        "scope": (state.start.scope or DEFAULT_SCOPE) if "memory" in state.manifest else None,
        "lost": _lost(state.lost) if state.lost else None,
        "remembered": [one for e in state.noted(MemoriesSaved) for one in e.memories],
        "forgotten": [id for event in state.noted(MemoriesSaved) for id in event.forgotten],
        "parent_id": state.start.parent_id,
        "parent_step": state.start.parent_step,
        "workflow": state.is_workflow,
        "fork": _fork(state.fork) if "step" in state.fork else None,
        "imported": state.imported,
        "origin": state.start.origin,
        "framework": state.start.framework,
        "external_id": state.start.external_id,
        "started_at": state.start.time if timed else None,
        "duration_ms": round(state.seconds_worked * 1000, 2) if timed else None,
        "explain": state.manifest.get("explain"),
        "expired": bool(state.awaited and state.awaited.question and not approvals),
        "instructions_version": state.versions.instructions_version,
        "policy_version": state.versions.policy_version,
        "approval": approvals[0] if approvals else None,
        "other_approvals": approvals[1:],
        "models": list(dict.fromkeys(event.model for event in spent if event.model)),
        **{name: total([getattr(e, name) for e in spent]) if spent else None for name in _MEASURES},
        **{
            name: sum(getattr(event, name) or 0 for event in spent) or None
            for name in _OF_THE_CACHE
        },
        "step_count": len(steps),
        "steps": steps,
    }


def _lost(event: Tombstone) -> Json:
    lost = {"how": event.kind, "whole": event.through is not None, "time": event.time}
    return lost | {"by": None, "note": None} | event.body


def _fork(fork: Json) -> Json:
    return {"step": fork["step"], "alone": "alone" in fork, "stubs_writes": "stubs" in fork}


def _step(step: Step, run: RunState) -> Json:
    decision = step.decision or Decision.of({}, {})  # with none, every field reads as its default
    notice = step.notice.text if step.notice else None
    reasoning = decision.reasoning or reasoning_in(decision.raw)
    return {
        "step": step.number,
        "action": decision.action_as_said if step.decision else None,
        **{name: getattr(decision, name) for name in _DECISION_FACTS},
        **{name: decision.explanation.get(name) for name in _EXPLANATION},
        "reasoning": reasoning or None,
        "reasoning_method": "stated" if reasoning else None,
        "text": decision.text or None,
        "repairs": decision.repairs,
        "failed_requests": [
            {"model": e.model, "error": e.error, "retry_in": e.retry_in} for e in step.failures
        ],
        "calls": [_call(call) | _child(call, run) for call in step.calls],
        "parallel": decision.parallel,
        "inherited": decision.inherited,
        "recalls": [{"tool": event.tool, **event.body} for event in step.recalls],
        "cuts": [event.facts | event.body for event in step.cuts],
        "catalogue": _catalogue(step.catalogue) if step.catalogue else None,
        "voters": decision.voters,
        "heard": [{"role": e.role, "text": e.text} for e in step.heard],
        "sent_back": notice if not step.calls else None,
        "warned": notice if step.calls else None,
    }


def _catalogue(change: CatalogueChanged) -> Json:
    served = None if change.served is None else [entry["name"] for entry in change.served]
    return {"offered": change.offered, "served": served}


def _child(call: Call, run: RunState) -> Json:
    child = None if call.inherited else run.children.get(call.child or "")
    return {"child": run_report(child) if child else None}


def _grounds(check: CallChecked) -> Json:
    return {"matched": check.matched, "limits": check.limits, "functions": check.functions}


def _call(call: Call) -> Json:
    check, asked = call.intent or CallChecked.of({}, {}), call.asked
    result = call.result or CallResult.of({}, {})
    return {
        "id": call.id,
        "tool": call.tool,
        "branch": call.branch,
        "arguments": call.arguments,
        "received": call.received,
        "proposed": call.decided.get("arguments", {}) if call.edited else None,
        "explanation": call.decided.get("explanation"),  # its own, if the step has several calls
        "sources": check.sources,
        "repairs": call.decided.get("repairs", []) + check.repairs,
        "instead_of": call.decided.get("instead_of"),
        **{name: getattr(check, name) for name in ("verdict", "rule", "would_be", "would_rule")},
        "rule_reason": check.reason,
        "would_reason": check.would_reason,
        **_grounds(check),
        "asked": {"rule": asked.rule, "reason": asked.reason} if asked else None,
        "asked_on": {"verdict": asked.verdict, **_grounds(asked)} if asked else None,
        "answers": [
            {"answer": e.answer, **dict.fromkeys(_OF_ANSWERS), **e.body, "time": e.time}
            | {"known_by": e.known_by}
            for e in call.answers
        ],
        "retries": [{**e.body, "retry_in": e.retry_in} for e in call.retries],
        "status": call.status if call.intent else "pending",
        "effect": check.effect,
        "reads": only_reads(call),
        "failure": clip(failure_of(call) or "", 400) or None,
        "unsure": result.unsure,
        "inherited": call.inherited,
        "question": call.is_question,
        "inferred": result.inferred,
        "stubbed": call.stubbed,
        "replaced": result.replaced,
        "result_recorded": result.has_value,
        "result": result.value,
        "files": result.files,
        "traceback": result.traceback,
        "duration_ms": result.duration_ms,
    }
