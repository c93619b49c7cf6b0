"""Find calls that failed and were not retried successfully."""

import re
from collections.abc import Iterator, Sequence

from tellwhy.events.context import tools_in
from tellwhy.events.explanation import Finding, Layer
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings import tool_verbs
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.quote import how_it_went, quoted
from tellwhy.provenance.identifiers import is_identifier
from tellwhy.provenance.normalize import normalize
from tellwhy.text.display import clip
from tellwhy.text.json_text import flatten
from tellwhy.text.tokenize import any_of

_WRONG_TARGET = any_of("not found | no such | there is no | invalid | unknown | 不存在 | 无效")


def recovers(later: Call, failed: Call) -> bool:
    if later.decided.get("instead_of") == failed.tool:
        return True
    if later.step == failed.step or tool_verbs.only_reads(later) != tool_verbs.only_reads(failed):
        return False
    if tool_verbs.only_reads(failed):
        return not {*tool_verbs.words_of(later.tool)}.isdisjoint(tool_verbs.words_of(failed.tool))
    old, new = targets(failed), targets(later)
    same_target = not old or old[0] in new
    if later.tool == failed.tool:
        wrong = failed.status == "invalid" or _WRONG_TARGET.search(
            normalize(failure_of(failed) or "")
        )
        return same_target or bool(wrong)
    shared = _values(failed) & _values(later)
    if tool_verbs.of_tool(later.tool) & tool_verbs.of_tool(failed.tool):
        return same_target or bool(shared - {*old})
    return same_target and len(shared) > 2  # another tool, for the very same things


def targets(call: Call) -> list[str]:
    """The identifiers among its arguments, folded. The first is mostly what it acts on."""
    values = flatten(call.arguments)
    return [
        normalize(str(value)).lstrip("#") for path, value in values if is_identifier(path, value)
    ]


def _values(call: Call) -> set[str]:
    return {normalize(str(value)).lstrip("#") for _, value in flatten(call.arguments)}


_SAME = {
    "missing": any_of("""no such | there is no | not found | unknown | does(?: not|n't) exist | 404
        不存在 | [未没]找到 | 找不到"""),
    "down": any_of("""unavailable | unreachable | offline | outage | 50[023]
        connection ?(?:error|refused) | 不可用 | 宕机 | 故障"""),
    "timeout": any_of("timed? ?out | took longer | 504 | 超时"),
    "throttled": any_of("rate.limit(?:ed)? | too many requests | 429 | 限流 | 频繁"),
    "forbidden": any_of("""unauthori[sz]ed | permission denied | not (?:allowed|permitted) | 40[13]
        无权限? | 权限不足"""),
}
_FILLER = any_of("an? | the | is | are | was | be | to | of | in | or | if | it | than | may | can")


def declared_mode(error: str, modes: Sequence[str]) -> str | None:
    """The mode with most of its words in the error, if that is more than half of them."""
    said = _words(error[:2000])
    shares = {mode: len(words & said) / len(words) for mode in modes if (words := _words(mode))}
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best and shares[best] > 0.5 else None


def _words(text: str) -> set[str]:
    folded = normalize(text)
    for word, spellings in _SAME.items():
        folded = spellings.sub(f" {word} ", folded)
    english = {word[:5] for word in re.findall(r"[a-z\d]+", _FILLER.sub("", folded))}
    return english | set(re.findall(r"[\u4e00-\u9fff]", folded))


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
