"""Find the slow reads that a run could have done without."""

from collections.abc import Iterator
from typing import NamedTuple

from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.text.json_repair import as_data
from tellwhy.text.json_text import flatten
from tellwhy.text.tokenize import keywords

_SLOW = 1_000  # milliseconds
_SHARE = 0.2  # of the run's time
_MORE_THAN_A_VERDICT = 5  # words. A check's "ok" is used without being repeated
_LONGEST = 100_000  # characters that are read of one value


class Needless(NamedTuple):
    call: Call
    milliseconds: float
    share: float
    was_known: bool  # else it was new, and left no trace


def milliseconds_of(run: RunState) -> float:
    """Return the time that its models and tools took, one after another."""
    events = [*run.decisions, *(call.result for call in run.calls.values())]
    return sum(event.duration_ms or 0 for event in events if event)


def needless_calls(run: RunState) -> Iterator[Needless]:
    """Yield each slow read that told only what was known, or of which nothing was used."""
    total = milliseconds_of(run)
    for call in run.calls.values():
        took = (call.result and call.result.duration_ms) or 0
        if took < max(_SLOW, _SHARE * total) or not only_reads(call) or failure_of(call):
            continue
        assert call.result
        result = as_data(call.result.value)
        if not (told := _words(result)):
            continue  # that there is nothing may be just what was needed
        before = map(_words_shown, run.steps[: call.step - 1])
        new = told - _words(run.start.prompt).union(*before)
        after = map(_words_written, run.steps[call.step :])
        is_unused = len(new) >= _MORE_THAN_A_VERDICT and all(map(new.isdisjoint, after))
        is_verdict = any(isinstance(value, bool) for _, value in flatten(result))
        if (not new and not is_verdict) or (is_unused and run.status == "done"):
            yield Needless(call, took, took / total, not new)


def _words_shown(step: Step) -> set[str]:
    results = [as_data(call.result.value) for call in step.calls if call.result]
    return _words([*results, *(message.text for message in step.heard)])


def _words_written(step: Step) -> set[str]:
    return _words([step.decision and step.decision.text, *(c.arguments for c in step.calls)])


def _words(value: object) -> set[str]:
    texts = (str(one) for _, one in flatten(value) if one is not None and type(one) is not bool)
    return keywords(" ".join(texts)[:_LONGEST])
