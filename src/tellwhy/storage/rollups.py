"""Summaries and running totals, written with the events, so that lists and metrics read none.

Totals are kept by the hour and for all time. They hold nothing that was said, and outlast erasure.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tellwhy.events.context import tool_names
from tellwhy.events.event import BaseEvent
from tellwhy.events.kinds import (
    UNKNOWN_TOOL,
    CallChecked,
    CallResult,
    Decision,
    Halt,
    MemoriesRecalled,
    RunEnded,
    RunStarted,
    Spending,
)
from tellwhy.events.state import RunState
from tellwhy.events.steps import Step
from tellwhy.storage.search_words import words_of
from tellwhy.text.display import clip
from tellwhy.text.json_text import encodable

OPEN = "status IN ('queued', 'running', 'waiting')"
_FAILED = ("error", "invalid", "unknown")
BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)  # seconds
UNTIMED = -1
ADD = """INSERT INTO tallies VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (hour, agent, measure, subject, outcome, bucket)
    DO UPDATE SET times = tallies.times + excluded.times, total = tallies.total + excluded.total"""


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
    words: str  # what a search looks through; empty while it is at work, to keep steps cheap
    thread: str


_FIXED = ("id", "agent", "is_child", "recorded_at", "thread")  # so that their indexes are left alone
_CHANGING = [name for name in Summary._fields if name not in _FIXED]
SAVE = f"""INSERT INTO summaries ({", ".join(Summary._fields)}, changed_at)
    VALUES ({"?, " * len(Summary._fields)}?) ON CONFLICT (id) DO UPDATE SET
    {", ".join(f"{name} = excluded.{name}" for name in _CHANGING)},
    changed_at = CASE WHEN summaries.active_at = excluded.active_at
        THEN summaries.changed_at ELSE excluded.changed_at END"""


class Tally(NamedTuple):
    hour: str  # in UTC, such as 2026-03-01T14, and empty for all time
    agent: str
    measure: str
    subject: str  # a tool, a model or a kind of finding
    outcome: str
    bucket: int  # of a duration, among BOUNDS
    times: int
    total: float  # seconds, tokens or dollars


_Row = tuple[str, str, str, int]  # a tally's measure, subject, outcome and bucket
_Count = tuple[_Row, float]


def summary_of(run: RunState) -> Summary:
    start, calls, judgements = run.start, run.calls.values(), run.judgements
    statuses = [call.status for call in calls]
    timed = [(took, step.number) for step in run.steps if (took := _step_seconds(step)) is not None]
    slowest = max(timed, default=(None, None))
    return Summary(
        id=run.id,
        agent=start.agent,
        status=run.status,
        parent_id=start.parent_id,
        is_child=int(bool(run.works_for)),
        imported=int(bool(run.imported)),
        recorded_at=start.imported_at or start.time,
        active_at=run.active_until,
        counted=run.last.seq,
        steps=len(run.steps),
        blocked=statuses.count("blocked"),
        failures=sum(1 for status in statuses if status in _FAILED),
        unsettled=0 if run.imported else statuses.count("unknown"),
        answered=int(any(call.answers for call in calls)),
        judged=("good" if all(judgements.values()) else "bad") if judgements else None,
        findings=" ".join(run.turn.finding_kinds[:100]) if isinstance(run.turn, Halt) else "",
        fault_step=_fault_step(run),
        seconds=None if start.untimed else run.seconds_worked,
        slowest_step=slowest[1],
        slowest_seconds=slowest[0],
        tokens=run.tokens,
        cost=run.cost,
        lost=run.lost.kind if run.lost else None,
        request=_storable(clip(start.prompt, 200)),
        words="" if run.status == "running" else words_of(run),
        thread=thread_of(run),
    )


def thread_of(run: RunState) -> str:
    """Return what is the same for all turns of a conversation, and for no other run."""
    return run.start.conversation_key or run.id


def tallies(run: RunState, events: Iterable[BaseEvent]) -> list[Tally]:
    """Return what these events of a run add to the totals, by the hour and for all time."""
    totals: dict[tuple[str, _Row], list[float]] = defaultdict(list)
    for event in events:
        if not getattr(event, "inherited", False):  # a fork's parent has counted it
            for row, total in _counts(run, event):
                totals[event.time[:13], row].append(total)
    hourly = [
        Tally(hour, run.start.agent, *row, len(each), sum(each, 0.0))
        for (hour, row), each in totals.items()
    ]
    return merged([*hourly, *(one._replace(hour="") for one in hourly)])


def merged(tallies: Iterable[Tally]) -> list[Tally]:
    """Sum the tallies of each row, and sort them, so that two writers never deadlock."""
    sums: dict[tuple[object, ...], Tally] = {}
    for one in tallies:
        if other := sums.get(key := one[:6]):
            one = Tally._make((*key, one.times + other.times, one.total + other.total))
        sums[key] = one
    return sorted(sums.values())


def _fault_step(run: RunState) -> int | None:
    """Return the first step that a person blamed, or the first finding's, or where it failed."""
    if blamed := [step for step, good in run.judgements.items() if step and not good]:
        return min(blamed)
    if isinstance(run.turn, Halt) and run.turn.finding_kinds:  # which outlast the findings
        return min((one["step"] for one in run.turn.findings), default=len(run.steps))
    if run.status in ("failed", "stopped") or run.judgements.get(0) is False:
        return len(run.steps)
    return None


def _storable(text: str) -> str:
    return encodable(text).replace("\0", " ")


def _counts(run: RunState, event: BaseEvent) -> Iterator[_Count]:
    if isinstance(event, Spending) and event.model:
        for direction, tokens in (("input", event.input_tokens), ("output", event.output_tokens)):
            if tokens:
                yield ("tokens", event.model, direction, UNTIMED), tokens
        if event.cost:
            yield ("cost", event.model, "", UNTIMED), event.cost
    match event:
        case RunStarted():
            yield ("start", "", "", UNTIMED), 0
        case Decision() if not run.steps[event.step - 1].calls:
            yield _timed("step", "", "", _step_seconds(run.steps[event.step - 1]))
        # A call that was approved is judged once more as it starts.
        case CallChecked() if event.verdict and (event.verdict == "allow" or not event.started):
            yield ("verdict", event.tool or UNKNOWN_TOOL, event.verdict, UNTIMED), 0
        case CallResult() if not run.calls[event.call].inherited:
            yield from _result_counts(run, event)
        case MemoriesRecalled():
            yield _timed("recall", "", "hit" if event.hits else "miss", _seconds(event))
        case RunEnded():
            yield _timed("run", "", event.status, None if run.start.untimed else run.seconds_worked)
            yield from ((("finding", kind, "", UNTIMED), 0) for kind in event.finding_kinds)


def _result_counts(run: RunState, event: CallResult) -> Iterator[_Count]:
    call, step = run.calls[event.call], run.steps[event.step - 1]
    tool = call.listed_tool
    if not call.ran and tool not in tool_names(step.manifest):  # format 1 kept any name as a fact
        tool = UNKNOWN_TOOL
    outcome = "unrecorded" if event.status == "unknown" and run.imported else event.status
    yield _timed("call", tool, "stubbed" if event.stubbed else outcome, _seconds(event))
    if all(one.result and one.result.seq <= event.seq for one in reversed(step.calls)):
        yield _timed("step", "", "", _step_seconds(step))


def _step_seconds(step: Step) -> float | None:
    """Return the time of a step's decision and calls, without any wait for a person."""
    total = step.decision.duration_ms if step.decision else None
    for call in step.calls:
        if call.result and call.result.duration_ms is not None:
            total = (total or 0) + call.result.duration_ms
    return None if total is None else total / 1000


def _seconds(event: CallResult | MemoriesRecalled) -> float | None:
    return None if event.duration_ms is None else event.duration_ms / 1000


def _timed(measure: str, subject: str, outcome: str, seconds: float | None) -> _Count:
    bucket = UNTIMED if seconds is None else bisect_left(BOUNDS, seconds)
    return (measure, subject, outcome, bucket), seconds or 0
