"""Summaries and running totals, written with the events, so that lists and metrics read none.

Totals are kept by the hour and for all time. They hold nothing that was said, and outlast erasure.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from tellwhy.events.context import tool_names
from tellwhy.events.event import BaseEvent
from tellwhy.events.kinds import UNKNOWN_TOOL
from tellwhy.events.state import RunState
from tellwhy.events.steps import Step
from tellwhy.text.display import clip
from tellwhy.text.json_text import as_text, encodable

OPEN = "status IN ('queued', 'running', 'waiting')"
_FAILED = ("error", "invalid", "unknown")


class Summary(NamedTuple):
    id: str
    agent: str
    status: str
    parent_id: str | None
    is_child: int
    imported: int
    recorded_at: str
    active_at: str
    counted: int  # the seq up to which its events are in the tallies
    steps: int
    blocked: int
    failures: int
    unsettled: int  # writes of unknown outcome
    answered: int  # a person has approved, denied or resolved something in it
    judged: str | None  # good or bad
    findings: str  # their kinds, with spaces between
    fault_step: int | None
    seconds: float | None
    slowest_step: int | None
    slowest_seconds: float | None
    tokens: int | None
    cost: float | None
    lost: str | None  # erased or pruned
    request: str
    words: str  # what a search looks through


_CHANGING = [name for name in Summary._fields[2:] if name != "recorded_at"]
SAVE = f"""INSERT INTO summaries ({", ".join(Summary._fields)}, changed_at)
    VALUES ({"?, " * len(Summary._fields)}?) ON CONFLICT (id) DO UPDATE SET
    {", ".join(f"{name} = excluded.{name}" for name in _CHANGING)},
    changed_at = CASE WHEN summaries.active_at = excluded.active_at
        THEN summaries.changed_at ELSE excluded.changed_at END"""


def summary_of(run: RunState) -> Summary:
    opening, calls, judgements = run.start.facts, run.calls.values(), run.judgements
    statuses = [call.status for call in calls]
    timed = [(took, step.number) for step in run.steps if (took := seconds_of(step)) is not None]
    slowest = max(timed, default=(None, None))
    return Summary(
        id=run.id,
        agent=opening["agent"],
        status=run.status,
        parent_id=opening.get("parent_id"),
        is_child=int(bool(run.works_for)),
        imported=int(bool(run.imported)),
        recorded_at=opening.get("imported_at", run.start.time),
        active_at=run.active_until,
        counted=run.last.seq,
        steps=len(run.steps),
        blocked=statuses.count("blocked"),
        failures=sum(status in _FAILED for status in statuses),
        unsettled=0 if run.imported else statuses.count("unknown"),
        answered=int(any(call.answers for call in calls)),
        judged=("good" if all(judgements.values()) else "bad") if judgements else None,
        findings=" ".join(run.turn.facts.get("findings", ())[:100]),
        fault_step=_fault(run),
        seconds=None if "untimed" in opening else run.seconds_worked,
        slowest_step=slowest[1],
        slowest_seconds=slowest[0],
        tokens=run.tokens,
        cost=run.cost,
        lost=run.lost.kind if run.lost else None,
        request=_storable(clip(run.start.body["prompt"], 200)),
        words=_storable(_words(run)).casefold(),
    )


def _fault(run: RunState) -> int | None:
    """The first step that a person blamed, or else the first finding's, or else where it ended."""
    blamed = [step for step, good in run.judgements.items() if step and not good]
    found = [one["step"] for one in run.turn.body.get("findings", ())]
    at_fault = run.status in ("failed", "stopped") or run.judgements.get(0) is False
    at_fault = at_fault or "findings" in run.turn.facts
    return min(blamed or found or [len(run.steps)] * at_fault, default=None)


def _words(run: RunState) -> str:
    tools = " ".join(dict.fromkeys(call.tool for call in run.calls.values()))
    values = (as_text(v)[:60] for c in islice(run.calls.values(), 10) for v in c.arguments.values())
    names = (run.start.body.get(key, "") for key in ("conversation", "external_id"))
    said = as_text(run.answer or run.cause or "")
    parts = [
        *names,
        tools[:200],
        run.start.body["prompt"][:400],
        said[:300],
        " ".join(values)[:200],
    ]
    return "\n".join(filter(None, parts))


def _storable(text: str) -> str:
    return encodable(text).replace("\0", " ")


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


def tallies(run: RunState, events: Iterable[BaseEvent]) -> list[Tally]:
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


def _counts(run: RunState, event: BaseEvent) -> Iterator[_Count]:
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


def _of_result(run: RunState, event: BaseEvent) -> Iterator[_Count]:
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


def _seconds(event: BaseEvent) -> float | None:
    return event.facts["duration_ms"] / 1000 if "duration_ms" in event.facts else None


def _timed(measure: str, subject: str, outcome: str, seconds: float | None) -> _Count:
    bucket = UNTIMED if seconds is None else bisect_left(BOUNDS, seconds)
    return measure, subject, outcome, bucket, seconds or 0
