"""Find calls that failed and were not retried successfully."""

from collections.abc import Iterator

from tellwhy.events.context import tools_in
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings import tool_verbs
from tellwhy.findings.blame import LAYERS, fault_of
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.failure_modes import declared_mode
from tellwhy.findings.finding import Finding, Layer, make_finding
from tellwhy.findings.quote import failure_status, quoted
from tellwhy.findings.word_lists import word_lists
from tellwhy.provenance.identifiers import is_identifier
from tellwhy.provenance.normalize import normalize
from tellwhy.text.display import clip
from tellwhy.text.json_text import flatten

_ON_PURPOSE = ("blocked", "denied", "cancelled")
_REMEMBERED = 100  # failures that a later call is compared with
_WORDS = word_lists("unrecovered_error")


def unrecovered_errors(state: RunState) -> Iterator[Finding]:
    """Find the failures that stayed. Of several tries at one thing, only the last counts."""
    if state.status in ("queued", "running"):  # it may yet recover
        return
    unrecovered: list[tuple[Call, str]] = []
    for call in state.calls.values():
        failure = failure_of(call)
        on_purpose = failure and call.status in _ON_PURPOSE and not _undecided(call)
        if not call.result or on_purpose:
            continue
        recent = unrecovered[-_REMEMBERED:]
        unrecovered[-_REMEMBERED:] = [one for one in recent if not recovers(call, one[0])]
        if failure:
            unrecovered.append((call, failure))
    for call, failure in unrecovered:
        if not _has_a_fallback_state(state, call):
            yield _finding(state, call, failure)
    if state.status == "failed":
        case = "workflow_failed" if state.is_workflow else "run_failed"
        code, evidence = f"unrecovered_error.{case}", [clip(state.cause or "", 240)]
        yield make_finding(state, len(state.steps), code, "decision", evidence)


def recovers(later: Call, failed: Call) -> bool:
    """Tell whether a later call does what a failed one was meant to do."""
    if later.decided.get("instead_of") == failed.tool:
        return True
    if later.step == failed.step or tool_verbs.only_reads(later) != tool_verbs.only_reads(failed):
        return False
    if tool_verbs.only_reads(failed):
        return not {*tool_verbs.words_of(later.tool)}.isdisjoint(tool_verbs.words_of(failed.tool))
    old, new = targets(failed), targets(later)
    same_target = not old or old[0] in new
    if later.tool == failed.tool:
        wrong = failed.status == "invalid" or _WORDS["wrong_target"].search(
            normalize(failure_of(failed) or "")
        )
        return same_target or bool(wrong)
    shared = _values(failed) & _values(later)
    if tool_verbs.of_tool(later.tool) & tool_verbs.of_tool(failed.tool):
        return same_target or bool(shared - {*old})
    return same_target and len(shared) > 2  # another tool, for the very same things


def targets(call: Call) -> list[str]:
    """List the identifiers in its arguments, normalized. It mostly acts on the first."""
    values = flatten(call.arguments)
    return [
        normalize(str(value)).lstrip("#") for path, value in values if is_identifier(path, value)
    ]


def _values(call: Call) -> set[str]:
    return {normalize(str(value)).lstrip("#") for _, value in flatten(call.arguments)}


def _has_a_fallback_state(state: RunState, call: Call) -> bool:
    """Tell whether its workflow went on to a state for that error. Skipping does not count."""
    following = state.steps[call.step].decision if call.step < len(state.steps) else None
    return following is not None and following.via == "error"


def _undecided(call: Call) -> bool:
    return call.intent is not None and call.intent.undecided


def _finding(state: RunState, call: Call, failure: str) -> Finding:
    def finding(case: str, layer: Layer, **params: str | None) -> Finding:
        params = {"tool": call.tool, "status": failure_status(call), **params}
        code, evidence = f"unrecovered_error.{case}", [quoted(call, failure)]
        return make_finding(state, call.step, code, layer, evidence, **params)

    if _undecided(call):
        return finding("broken_rule", "policy")
    if call.status == "invalid":
        return finding("invalid_call", "decision")
    if call.status == "unknown":
        return finding("unknown_outcome", "tool")
    entries = tools_in(state.manifest)
    modes = [m for e in entries if e["name"] == call.tool for m in e.get("failure_modes", ())]
    fault = fault_of(call, failure)
    declared = {"mode": declared_mode(failure, modes)} if modes else {}
    return finding(fault, LAYERS[fault], **declared)
