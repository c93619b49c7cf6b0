"""Running totals, added to as runs are written, so that metrics and charts read no events.

Each is kept by the hour and for all time. They hold nothing that anyone said, and outlast erasure.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tellwhy.core.events import Event
from tellwhy.core.facts import UNKNOWN_TOOL
from tellwhy.core.manifest import tool_names
from tellwhy.core.state import RunState
from tellwhy.core.steps import Step

BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)  # seconds
UNTIMED = -1
ADD = """INSERT INTO tallies VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (hour, agent, measure, subject, outcome, bucket)
    DO UPDATE SET times = tallies.times + excluded.times, total = tallies.total + excluded.total"""


class Tally(NamedTuple):
    hour: str  # in UTC, such as 2026-03-01T14, and empty for all time
    agent: str
    measure: str
    subject: str  # a tool, a model or a kind of finding
    outcome: str
    bucket: int  # of a duration, among BOUNDS
    times: int
    total: float  # seconds, tokens or dollars


_Count = tuple[str, str, str, int, float]


def tallies(run: RunState, events: Iterable[Event]) -> list[Tally]:
    sums: dict[tuple[str, str, str, str, int], list[Any]] = defaultdict(lambda: [0, 0.0])
    for event in events:
        if event.kind != "request" and "inherited" not in event.facts:
            for measure, subject, outcome, bucket, amount in _counts(run, event):
                both = sums[event.time[:13], measure, subject, outcome, bucket]
                both[0] += 1
                both[1] += amount
    agent = run.start.facts["agent"]
    return merged(
        Tally(span, agent, measure, subject, outcome, bucket, times, total)
        for (hour, measure, subject, outcome, bucket), (times, total) in sums.items()
        for span in ("", hour)
    )


def merged(some: Iterable[Tally]) -> list[Tally]:
    """Sorted, so that two writers never wait for each other's rows."""
    sums: dict[tuple[object, ...], Tally] = {}
    for one in some:
        if other := sums.get(key := one[:6]):
            one = Tally._make((*key, one.times + other.times, one.total + other.total))
        sums[key] = one
    return sorted(sums.values())


def seconds_of(step: Step) -> float | None:
    """Its decision and its calls, without any wait for a person."""
    made = [step.decision, *(call.result for call in step.calls)]
    known = [e.facts["duration_ms"] for e in made if e and "duration_ms" in e.facts]
    return sum(known) / 1000 if known else None


def _counts(run: RunState, event: Event) -> Iterator[_Count]:
    facts, kind = event.facts, event.kind
    if model := facts.get("model"):
        for way in ("input", "output"):
            if tokens := facts.get(f"{way}_tokens"):
                yield "tokens", model, way, UNTIMED, tokens
        if facts.get("cost"):
            yield "cost", model, "", UNTIMED, facts["cost"]
    match kind:
        case "run_started":
            yield "start", "", "", UNTIMED, 0
        case "decision" if not run.steps[event.step - 1].calls:
            yield _timed("step", "", "", seconds_of(run.steps[event.step - 1]))
        case "call" if "verdict" in facts and (facts["verdict"], facts.get("started")) != _AGAIN:
            yield "verdict", facts["tool"], facts["verdict"], UNTIMED, 0
        case "result" if not run.calls[facts["call"]].inherited:
            yield from _of_result(run, event)
        case "recall":
            yield _timed("recall", "", "hit" if facts["hits"] else "miss", _seconds(event))
        case "run_ended":
            untimed = "untimed" in run.start.facts
            yield _timed("run", "", facts["status"], None if untimed else run.seconds_worked)
            yield from (("finding", one, "", UNTIMED, 0) for one in facts.get("findings", ()))


_AGAIN = ("ask", True)  # a call that was approved is judged once more as it starts


def _of_result(run: RunState, event: Event) -> Iterator[_Count]:
    call, step = run.calls[event.facts["call"]], run.steps[event.step - 1]
    tool, status = call.listed_tool, event.facts["status"]
    if not call.ran and tool not in tool_names(step.manifest):  # format 1 kept any name as a fact
        tool = UNKNOWN_TOOL
    if "stubbed" in event.facts:
        status = "stubbed"
    elif status == "unknown" and run.imported:
        status = "unrecorded"
    yield _timed("call", tool, status, _seconds(event))
    if all(one.result and one.result.seq <= event.seq for one in reversed(step.calls)):
        yield _timed("step", "", "", seconds_of(step))


def _seconds(event: Event) -> float | None:
    return event.facts["duration_ms"] / 1000 if "duration_ms" in event.facts else None


def _timed(measure: str, subject: str, outcome: str, seconds: float | None) -> _Count:
    bucket = UNTIMED if seconds is None else bisect_left(BOUNDS, seconds)
    return measure, subject, outcome, bucket, seconds or 0
