"""Failures that nothing made good."""

from collections.abc import Iterator

from tellwhy.core.findings import Finding, Layer
from tellwhy.core.manifest import tools_in
from tellwhy.core.state import RunState
from tellwhy.core.steps import Call
from tellwhy.core.wording import clip
from tellwhy.evidence.failure_modes import declared_mode
from tellwhy.evidence.failures import failure_of
from tellwhy.evidence.findings.quoting import how_it_went, quoted
from tellwhy.evidence.recovery import recovers

_ON_PURPOSE = ("blocked", "denied", "cancelled")
_REMEMBERED = 100


def unrecovered_errors(state: RunState) -> Iterator[Finding]:
    """Of several tries at one thing, the last."""
    if state.status in ("queued", "running"):  # it may yet recover
        return
    left: list[tuple[Call, str]] = []
    for call in state.calls.values():
        if not (failure := failure_of(call)) and not left:
            continue
        if call.result and not (failure and call.status in _ON_PURPOSE and not _undecided(call)):
            recent = [one for one in left[-_REMEMBERED:] if not recovers(call, one[0])]
            left[-_REMEMBERED:] = [*recent, (call, failure)] if failure else recent
    for call, failure in (one for one in left if not _has_a_fallback_state(state, one[0])):
        layer, remark, advice = _diagnosis(state, call, failure)
        message = f"{how_it_went(call)}, and no later call made that good. {remark}".strip()
        evidence = [quoted(call, failure)]
        yield Finding(state.id, call.step, "unrecovered_error", layer, message, evidence, advice)
    if state.status == "failed":
        advice = "Put that right" if state.is_workflow else "Check the model and its settings"
        yield Finding(
            state.id,
            len(state.steps),
            "unrecovered_error",
            "decision",
            "The run failed.",
            [clip(state.cause or "", 240)],
            f"{advice}." if state.imported else f"{advice}, then resume it.",
        )


def _has_a_fallback_state(state: RunState, call: Call) -> bool:
    """Its workflow's author foresaw the error. Skipping it makes nothing good."""
    following = (step.decision for step in state.steps[call.step : call.step + 1])
    return any(one and one.facts.get("via") == "error" for one in following)


def _undecided(call: Call) -> bool:
    return bool(call.intent and "undecided" in call.intent.facts)


def _diagnosis(state: RunState, call: Call, failure: str) -> tuple[Layer, str, str]:
    if _undecided(call):
        return "policy", "", "Fix the rule's condition, which failed on this call."
    if call.status == "invalid":
        return "decision", "", "Describe the tool's arguments more clearly."
    if call.status == "unknown":
        return "tool", "", "Find out whether it took effect, and say so with `tellwhy resolve`."
    entries = tools_in(state.manifest)
    modes = [m for e in entries if e["name"] == call.tool for m in e.get("failure_modes", ())]
    if mode := declared_mode(failure, modes):
        return (
            "tool",
            f"It is among its declared failure modes: “{mode}”.",
            "Tell the model what to do in that case, or give the tool retries or a fallback.",
        )
    return (
        "tool",
        "It is not among its declared failure modes." if modes else "It declares no failure modes.",
        "Fix the tool if this is a defect. If it is to be expected, tell the model what to do.",
    )
