"""Find loops, ill-typed results, low confidence, a full context, and gaps in the record."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.finding import Finding, make_finding
from tellwhy.findings.quote import quoted, quoted_with_result
from tellwhy.findings.repetition import MAX_REPEATS, Repetition, RepetitionDetector
from tellwhy.text.display import clip, percent
from tellwhy.text.json_text import Json
from tellwhy.text.recorded import english

_NEARLY_FULL = 0.9
_SHRUNK = 0.7


def loops(state: RunState) -> Iterator[Finding]:
    """Find each stretch of repeated calls, at the step where it became a loop."""
    limit = state.manifest.get("max_repeats", MAX_REPEATS)
    detector, began = RepetitionDetector(limit), None
    stretches: dict[int, tuple[Repetition, Call]] = {}
    for step in state.steps:
        if step.calls and step.settled and (loop := detector.see(step.calls)):
            began = began or step.number
            stretches[began] = loop, step.calls[0]
        if step.heard:  # a user may well ask for the same again
            detector = RepetitionDetector(limit)
        if detector.progressing:
            began = None
    for number, (loop, call) in stretches.items():
        refused = call.status in ("blocked", "denied")
        code = f"loop.refused_{loop.form}" if refused else f"loop.{loop.form}"
        evidence, params = [quoted_with_result(call)], loop.params | {"times": loop.times}
        yield make_finding(
            state, number, code, "policy" if refused else "decision", evidence, **params
        )


def workflow_loops(state: RunState) -> Iterator[Finding]:
    """Find where a workflow's guard broke a loop."""
    stuck = [(one.step, one.explanation["reason"]) for one in state.decisions if one.guard]
    if state.cause_code == "loop":
        stuck.append((len(state.steps), state.cause))
    for step, reason in stuck:
        yield make_finding(state, step, "loop.workflow", "decision", [], reason=reason)


def wrong_result_types(state: RunState) -> Iterator[Finding]:
    """Find each tool's first result that broke its declared type."""
    reported = set()
    for call in state.calls.values():
        if call.result and call.result.type_error and call.tool not in reported:
            reported.add(call.tool)
            code, evidence = "wrong_result_type.returned", [quoted_with_result(call)]
            params = {"tool": call.tool, "problem": call.result.type_error}
            yield make_finding(state, call.step, code, "tool", evidence, **params)


def low_confidence(state: RunState, below: float) -> Iterator[Finding]:
    for decision in state.decisions:
        if decision.confidence is None or decision.confidence >= below:
            continue
        why = decision.explanation
        evidence = [why["reason"]] if why.get("reason") else []
        if others := ", ".join(other["action"] for other in why.get("alternatives", ())):
            evidence.append(english("evidence", "Weighed: {actions}", actions=others))
        yield make_finding(
            state,
            decision.step,
            "low_confidence.step",
            "decision",
            [clip(text, 240) for text in evidence],
            action=decision.state or decision.action,
            confidence=percent(decision.confidence),
            method=decision.confidence_method,
            threshold=percent(below),
            **({"why": _derived(why)} if "reason_parts" in why else {}),
        )


def _derived(why: Json) -> Json:
    """Return what it takes to word the local model's evidence in another language."""
    return {key: why.get(key) for key in ("reason", "reason_parts", "alternatives")}


def context_limits(state: RunState) -> Iterator[Finding]:
    """Find each reply that was cut off, and the first of each other sign of a full context."""

    def finding(step: int, case: str, quote: str, **params: Any) -> Finding:
        evidence = [quote] if quote else []
        return make_finding(state, step, f"context_limit.{case}", "memory", evidence, **params)

    for decision in state.decisions:
        if decision.finish == "length":
            yield finding(decision.step, "reply_cut_off", decision.text[-120:])
    for decision in state.decisions:
        used, window = decision.input_tokens or 0, decision.context_window
        if window and used >= _NEARLY_FULL * window:
            quote = english("evidence", "{used:,} of {window:,} tokens", used=used, window=window)
            yield finding(decision.step, "nearly_full", quote, share=percent(used / window))
            break
    for step in state.steps:
        if step.cuts and (lost := step.cuts[-1].lost_constraints):
            yield finding(step.number, "constraints_lost", clip(lost[0], 240), count=len(lost))
            break
    if state.imported or state.is_workflow:
        return
    for decision in state.decisions:
        if missing := decision.uncounted_tokens:
            counted = decision.input_tokens or 0
            quote = english(
                "evidence",
                "about {sent:,} tokens sent, and {counted:,} counted",
                sent=counted + missing,
                counted=counted,
            )
            yield finding(decision.step, "uncounted", quote)
            return
    # Unless we cut them, requests only grow. A server that counts far fewer has dropped some.
    for before, decision in pairwise(state.decisions):
        old, new = before.input_tokens or 0, decision.input_tokens or 0
        comparable = before.model == decision.model and not state.step(decision.step).cuts
        if comparable and 500 < new < _SHRUNK * old:
            yield finding(
                decision.step,
                "cut_by_server",
                english("evidence", "{old:,}, then {new:,} tokens", old=old, new=new),
            )
            break


def missing_content(state: RunState) -> Iterator[Finding]:
    """Find that an import lacks what the model saw or said, or was not all understood."""
    if not state.imported:
        return
    is_trace = state.imported in ("otlp", "jaeger")
    steps = [decision.step for decision in state.decisions if decision.withheld]
    # The last step's calls were merely still open when the record was made.
    unanswered = [c for step in state.steps[:-1] for c in step.calls if c.status == "unknown"]
    if state.start.unread:
        step, parts = min(steps, default=0), ", ".join(state.start.unread)
        yield make_finding(state, step, "no_content.unread", "record", [], parts=parts)
    elif steps:
        code = "no_content.trace_steps" if is_trace else "no_content.steps"
        params = {"missing": len(steps), "count": len(state.steps)}
        yield make_finding(state, steps[0], code, "record", [], **params)
    elif not state.steps:
        code = "no_content.trace_run" if is_trace else "no_content.run"
        yield make_finding(state, 0, code, "record", [])
    elif unanswered:
        step, evidence = unanswered[0].step, [*map(quoted, unanswered[:3])]
        count = len(unanswered)
        yield make_finding(state, step, "no_content.result", "record", evidence, count=count)
