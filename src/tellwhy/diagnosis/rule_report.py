"""Report on a run by rules, from its record alone. No model is asked."""

from collections.abc import Iterator
from itertools import pairwise

from tellwhy.diagnosis.slow_calls import Needless, milliseconds_of, needless_calls
from tellwhy.events.kinds import OPEN, CauseTested, Feedback
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.explain.reflection_sentences import statement
from tellwhy.findings.blame import LAYERS, fault_of
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.finding import Finding
from tellwhy.findings.quote import quoted, quoted_with_result
from tellwhy.findings.registry import findings
from tellwhy.findings.sentences import advice_for
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.findings.unrecovered_error import recovers
from tellwhy.provenance.normalize import normalize
from tellwhy.text.display import clip, count, dollars, duration, percent
from tellwhy.text.json_text import Json, as_text, dumps
from tellwhy.text.language import NP_, speaking
from tellwhy.text.recorded import english
from tellwhy.text.tokenize import any_of

_REMEMBERED = 100  # later calls that are searched for a successful retry
_MOST_EVIDENCE = 8
_NO_FAULT = ("low_confidence", "no_content", "untrusted_source")  # the last may have been meant
_OBJECTION = any_of("""that'?s (?:not|wrong|incorrect) | that is (?:not|wrong|incorrect)
    not what i | i did ?n[o']t (?:ask|say|want) | you(?:'re| are) wrong | you made a mistake
    不对 | 错了 | 不是这个 | 我没[有让说要]""")


def report_of(run: RunState) -> Json:
    found = findings(run)
    calls = list(run.calls.values())
    unrecovered = [call for at, call in enumerate(calls) if _stays_failed(calls, at)]
    faults = sorted(_faults(run, found, unrecovered), key=lambda issue: issue["steps"][0])
    judged_bad = False in run.judgements.values()
    needless = [*needless_calls(run)]
    goal, wasted = _goal(run, found, unrecovered), [*_wasted(run, needless)]
    minor = [*_minor_issues(run, found, unrecovered), *(_of_needless(run, n) for n in needless)]
    return {
        **_outcome(run, found, goal),
        "efficiency_score": round(1 - len(wasted) / len(run.steps), 2) if run.steps else None,
        "evidence": [*_evidence(run, unrecovered, wasted), *_spending(run)],
        "issues": sorted([*faults, *minor], key=lambda one: one["steps"][0]),
        "root_cause": _root_cause(run, faults) or (_guess(run) if judged_bad else None),
    }


def _said(code: str, /, **params: object) -> Json:
    return statement("description", code, **params)


def _issue(step: int, said: Json, suggestion: str, component: str, method: str) -> Json:
    advised = {"suggestion": suggestion, "component": component, "method": method}
    return {"steps": [step], **said, **advised}


def _fact(steps: list[int], code: str, /, **params: object) -> Json:
    return {"steps": steps, **statement("text", code, **params), "method": "recorded"}


def _stays_failed(calls: list[Call], at: int) -> bool:
    if not failure_of(call := calls[at]):
        return False
    later = calls[at + 1 : at + 1 + _REMEMBERED]
    return not any(o.result and not failure_of(o) and recovers(o, call) for o in later)


def _goal(run: RunState, found: list[Finding], unrecovered: list[Call]) -> float:
    """Return the share that succeeded, of the changes that it tried and the answer that it owed."""
    invented = {finding.step for finding in found if finding.kind == "invented_argument"}
    met = [call.step not in invented for call in _changes(run)]
    misled = any(finding.kind in ("false_success", "invented_detail") for finding in found)
    tried = len(met) + len({(call.tool, failure_of(call)) for call in unrecovered}) + 1
    return round((sum(met) + (run.status == "done" and not misled)) / tried, 2)


def _outcome(run: RunState, found: list[Finding], goal: float) -> Json:
    if (good := run.judgements.get(0)) is not None:
        outcome = "succeeded" if good else "failed"
        return {"outcome": outcome, "outcome_method": "person", "goal_score": float(good)}
    if run.status in OPEN:
        outcome = "unfinished"
    elif run.status != "done" or any(finding.kind == "false_success" for finding in found):
        outcome = "failed"
    else:  # only a person or a reviewer can say that it succeeded
        outcome = "partial" if goal < 1 or False in run.judgements.values() else "answered"
    return {"outcome": outcome, "outcome_method": "recorded", "goal_score": goal}


def _changes(run: RunState) -> list[Call]:
    return [c for c in run.calls.values() if c.result and not (only_reads(c) or failure_of(c))]


def _wasted(run: RunState, needless: list[Needless]) -> Iterator[int]:
    """Yield the steps with only a reply that was sent back, or only calls that brought nothing."""
    seen: set[str] = set()
    in_vain = {one.call.id for one in needless}
    for step in run.steps:
        made = {dumps([c.tool, c.arguments, c.result and c.result.body]): c for c in step.calls}
        new = [call for key, call in made.items() if key not in seen]
        useful = any(not failure_of(call) and call.id not in in_vain for call in new)
        seen.update(made)
        if (step.calls and not useful) or (not step.calls and (step.notice or not step.decision)):
            yield step.number


def _evidence(run: RunState, unrecovered: list[Call], wasted: list[int]) -> Iterator[Json]:
    notable = [*unrecovered, *_changes(run)] or [call for call in run.calls.values() if call.result]
    for call in sorted(notable[:_MOST_EVIDENCE], key=lambda call: call.step):
        code = "stubbed_call" if call.stubbed else "call"
        yield _fact([call.step], code, call=quoted_with_result(call))
    if wasted:
        yield _fact(wasted, "wasted", wasted=len(wasted), steps=count(len(run.steps), "step"))
    if run.steps and run.status == "done":
        yield _fact([run.answered_in], "answered", answer=clip(as_text(run.answer), 200))
    elif run.steps and run.cause:
        yield _fact([len(run.steps)], "cause", cause=clip(run.cause, 240))


def _spending(run: RunState) -> Iterator[Json]:
    """Say where the time and the money went, unless there was next to none."""
    results = [(call.result, call.tool) for call in run.calls.values() if call.result]
    timed = [(one.duration_ms or 0, one.step, name) for one, name in results]
    timed += [(one.duration_ms or 0, one.step, "") for one in run.decisions]
    if (total := milliseconds_of(run)) >= 1000:
        took, step, name = max(timed)
        code, tool = ("waited_for_tool", {"tool": name}) if name else ("waited_for_model", {})
        yield _fact([step], code, total=duration(total), took=duration(took), **tool)
    if run.cost and run.decisions:
        cost, step = max((one.cost or 0, one.step) for one in run.decisions)
        yield _fact([step], "cost", total=dollars(run.cost), dearest=dollars(cost))


def _of_needless(run: RunState, needless: Needless) -> Json:
    call, took, share, was_known = needless
    code = "known_result" if was_known else "unused_result"
    description = _said(code, call=quoted(call), took=duration(took), share=percent(share))
    guidance = {one["name"]: one.get("avoid_when") for one in run.manifest.get("tools", ())}
    if avoid := guidance.get(call.tool):
        suggestion = english(
            "advice",
            "Its tool says to avoid it when “{avoid}”. See whether that held.",
            avoid=clip(avoid, 200),
        )
    else:
        suggestion = NP_(
            "advice", "If it was not needed, say when to skip it in the tool's avoid_when."
        )
    method = "recorded" if was_known else "guessed"  # a model may heed what it does not repeat
    return _issue(call.step, description, suggestion, "decision", method)


def _faults(run: RunState, found: list[Finding], unrecovered: list[Call]) -> Iterator[Json]:
    for finding in found:
        if finding.step and finding.kind not in _NO_FAULT:
            yield _of_finding(finding)
    flagged = {finding.step for finding in found if finding.kind in ("unrecovered_error", "loop")}
    for call in unrecovered:
        if call.status in ("blocked", "denied") and call.step not in flagged:
            description = _said(call.status, tool=call.tool, call=quoted(call, failure_of(call)))
            suggestion = NP_(
                "advice",
                "If the call was wrong, put the rule in the instructions, so that the "
                "model does not try it. If it was right, change the policy and backtest "
                "it.",
            )
            yield _issue(call.step, description, suggestion, "decision", "recorded")
    if run.status == "stopped" and run.steps and not any(one.kind == "loop" for one in found):
        suggestion = NP_(
            "advice", "Raise the limit if the job needs more, or give the model more direct tools."
        )
        yield _issue(
            len(run.steps), _said("cause", cause=str(run.cause)), suggestion, "decision", "recorded"
        )


def _minor_issues(run: RunState, found: list[Finding], unrecovered: list[Call]) -> Iterator[Json]:
    """Yield the issues that the run got past."""
    yield from (_of_finding(one) for one in found if one.step and one.kind in _NO_FAULT)
    left = {call.id for call in unrecovered}
    for call in run.calls.values():
        if call.id not in left and (failure := failure_of(call)):
            description = _said("made_up_for", call=quoted(call, failure))
            fault = fault_of(call, failure) if call.ran else "refused"
            with speaking("en"):
                suggestion = advice_for(f"unrecovered_error.{fault}", {}, imported=False)
            yield _issue(call.step, description, suggestion, LAYERS[fault], "recorded")
    for step in run.steps:
        if (cause := _strongest_cause(run, step.number)) and cause["agrees"] is False:
            description = _said("other_cause", text=cause["text"])
            suggestion = NP_("advice", "Check that this text should have such a say.")
            yield _issue(step.number, description, suggestion, _component_of(cause), "tested")


def _of_finding(finding: Finding) -> Json:
    said = {"description": finding.message, "code": finding.code, "params": finding.params}
    return _issue(finding.step, said, finding.advice, finding.layer, finding.method)


def _root_cause(run: RunState, faults: list[Json]) -> Json | None:
    """Return the first step that a person found bad, or else the first fault."""
    marked = [e for e in run.noted(Feedback) if e.step and run.judgements[e.step] is False]
    if first := min(reversed(marked), key=lambda event: event.step, default=None):
        description = _said("judged_bad", by=first.by)
        if first.note:
            description = _said("judged_bad_with_note", by=first.by, note=first.note)
        root = _issue(first.step, description, "", "decision", "person")
    elif not (root := next((f for f in faults if not run.judgements.get(f["steps"][0])), {})):
        return None
    step = root["steps"][0]
    found = {key: root[key] for key in ("description", "code", "params", "component", "method")}
    if cause := _strongest_cause(run, step):
        fault = {key: root[key] for key in ("code", "params")}
        found = _said("decided_by", text=cause["text"], fault=fault)
        found |= {"component": _component_of(cause), "method": "tested"}
    return {"step": step, **found}


def _guess(run: RunState) -> Json | None:
    """Guess where to look first in a bad run whose record shows no fault."""

    def guess(step: int, code: str, **params: object) -> Json:
        return {"step": step, **_said(code, **params), "component": "decision", "method": "guessed"}

    for before, step in pairwise([None, *run.steps]):
        if step and (objection := _objection(step)):
            acted = before if before and not all(map(only_reads, before.calls)) else step
            return guess(acted.number, "objection", text=clip(objection, 160))
    if changes := _changes(run):
        return guess(changes[0].step, "first_change", call=quoted(changes[0]))
    if not run.steps:
        return None
    return guess(run.answered_in, "no_change")


def _objection(step: Step) -> str | None:
    said = (event.text for event in step.heard if event.role == "user")
    return next((text for text in said if _OBJECTION.search(normalize(text))), None)


def _strongest_cause(run: RunState, step: int) -> Json | None:
    tests = [event for event in run.noted(CauseTested) if event.step == step]
    if not tests or not tests[-1].causes:
        return None
    strongest: Json = tests[-1].causes[0]
    return strongest | {"text": clip(strongest["text"], 200), "agrees": tests[-1].agrees}


def _component_of(cause: Json) -> str:
    components = {"instructions": "prompt", "user": "user", "tool": "tool", "memory": "memory"}
    return components.get(cause["kind"], "decision")
