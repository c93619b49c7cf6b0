"""Signs that a run was struggling: loops, doubt and a full context. And gaps in its record."""

from collections.abc import Iterator
from itertools import pairwise

from tellwhy.events.explanation import Finding
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.quote import quoted
from tellwhy.findings.repetition import Repetition, RepetitionDetector
from tellwhy.text.display import clip, count, percent
from tellwhy.text.json_text import as_text

_NEARLY_FULL = 0.9
_SHRUNK = 0.7


def loops(state: RunState) -> Iterator[Finding]:
    """One for each stretch of repeats, at the step where it became a loop."""
    watch, began = RepetitionDetector(), None
    stretches: dict[int, tuple[Repetition, Call]] = {}
    for step in state.steps:
        if step.calls and step.settled and (loop := watch.see(step.calls)):
            began = began or step.number
            stretches[began] = loop, step.calls[0]
        if step.heard:  # a user may well ask for the same again
            watch = RepetitionDetector()
        began = None if watch.progressing else began
    for number, (loop, call) in stretches.items():
        refused = call.status in ("blocked", "denied")
        result = failure_of(call) or as_text(call.result and call.result.body.get("value"))
        yield Finding(
            state.id,
            number,
            "loop",
            "policy" if refused else "decision",
            f"It went in a loop: {loop.description.rstrip('.')}.",
            [quoted(call, result)],
            "Make the rule's reason say what to do instead."
            if refused
            else "Tell the model what to do when this result does not change.",
        )


def escapes(state: RunState) -> Iterator[Finding]:
    """Where a workflow's guard broke a loop."""
    stuck = [
        (e.step, e.body["explanation"]["reason"]) for e in state.decisions if "guard" in e.facts
    ]
    if state.cause_code == "loop":
        stuck.append((len(state.steps), state.cause))
    for step, message in stuck:
        advice = "See why that state keeps coming back, or give it more visits."
        yield Finding(state.id, step, "loop", "decision", message, [], advice)


def doubts(state: RunState, below: float) -> Iterator[Finding]:
    for event in state.decisions:
        facts, why = event.facts, event.body.get("explanation", {})
        if facts.get("confidence", 1) < below:
            others = ", ".join(other["action"] for other in why.get("alternatives", ()))
            chosen = facts.get("state", facts["action"])
            said = (why.get("reason"), others and f"Weighed: {others}")
            yield Finding(
                state.id,
                event.step,
                "low_confidence",
                "decision",
                f"It chose {chosen} with a confidence of {percent(facts['confidence'])} "
                f"({facts['confidence_method']}), under {percent(below)}.",
                [clip(text, 240) for text in said if text],
                "Check this step. min_confidence sends such calls to a person.",
            )


def context_limits(state: RunState) -> Iterator[Finding]:
    def finding(step: int, message: str, evidence: str, advice: str = "") -> Finding:
        advice = advice or "Make tool results shorter, or use a model with a larger context."
        quotes = [evidence] if evidence else []
        return Finding(state.id, step, "context_limit", "memory", message, quotes, advice)

    for event in state.decisions:
        if event.facts.get("finish") == "length":
            message, tail = "The reply was cut off at the token limit.", event.body.get("text", "")
            yield finding(event.step, message, tail[-120:], "Allow the model more output tokens.")
    for event in state.decisions:
        used, window = event.facts.get("input_tokens", 0), event.facts.get("context_window")
        if window and used >= _NEARLY_FULL * window:
            message = f"The context was {percent(used / window)} full."
            yield finding(event.step, message, f"{used:,} of {window:,} tokens")
            break
    for step in state.steps:
        if lost := next((cut.body.get("lost_constraints") for cut in step.cuts[-1:]), None):
            message = f"Working memory had no room for {count(len(lost), 'constraint')}."
            yield finding(step.number, message, clip(lost[0], 240), "Raise context_budget.")
            break
    # Unless we cut them, requests only grow. A server that counts far fewer has dropped some.
    for before, event in pairwise([] if state.imported or state.is_workflow else state.decisions):
        old, new = before.facts.get("input_tokens", 0), event.facts.get("input_tokens")
        alike = before.facts["model"] == event.facts["model"] and not state.step(event.step).cuts
        if alike and new and 500 < new < _SHRUNK * old:
            message = "The request grew but the server counted fewer tokens, so it may have cut it."
            yield finding(event.step, message, f"{old:,}, then {new:,} tokens")
            break


def gaps(state: RunState) -> Iterator[Finding]:
    blind = [event.step for event in state.decisions if "withheld" in event.facts]
    if blind or (state.imported and not state.steps):
        where = f"{len(blind)} of {count(len(state.steps), 'step')}" if blind else "this run"
        yield Finding(
            state.id,
            blind[0] if blind else 0,
            "no_content",
            "record",
            f"The record lacks what the model saw or said in {where}, which could not be judged.",
            [],
            "Turn on content capture where the trace is made (for OpenTelemetry, with "
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT), and import a new one."
            if state.imported == "otlp"
            else "Log each message and result whole, and import a new record.",
        )
