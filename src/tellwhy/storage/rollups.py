"""Summaries and running totals, written with the events, so that lists and metrics read none.

Totals are kept by the hour and for all time. They hold nothing that was said, and outlast erasure.
What cannot be undone, such as spending, is added up from events (`_counts`). What can change, such
as how a run or a call ended, is counted as it stands (`standing`), and so only once.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tellwhy.events.context import tool_names
from tellwhy.events.event import BaseEvent
from tellwhy.events.kinds import (
    UNKNOWN_TOOL,
    CallResult,
    Halt,
    Launch,
    MemoriesRecalled,
    RequestSent,
    RunEnded,
    RunStarted,
    Spending,
)
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.storage.search_words import words_of
from tellwhy.text.display import clip
from tellwhy.text.json_text import encodable

OPEN = "status IN ('queued', 'running', 'waiting')"
FAILED = ("error", "unknown")  # the outcomes of a call that count as its tool's failure
RAN = ("ok", *FAILED)  # and those that a failure rate is a share of
ALL_TIME, CORRECTIONS = "", "-"  # in place of an hour, and before any in order
BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)  # seconds
UNTIMED = -1
_ROUNDING = 1e-9  # of a sum in another order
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


# Never updated, so that their indexes are left alone.
_FIXED = ("id", "agent", "is_child", "recorded_at", "thread")
_CHANGING = [name for name in Summary._fields if name not in _FIXED]
SAVE = f"""INSERT INTO summaries ({", ".join(Summary._fields)}, changed_at)
    VALUES ({"?, " * len(Summary._fields)}?) ON CONFLICT (id) DO UPDATE SET
    {", ".join(f"{name} = excluded.{name}" for name in _CHANGING)},
    changed_at = CASE WHEN summaries.active_at = excluded.active_at
        THEN summaries.changed_at ELSE excluded.changed_at END"""


class Tally(NamedTuple):
    hour: str  # in UTC, such as 2026-03-01T14, or ALL_TIME, or CORRECTIONS
    agent: str
    measure: str
    subject: str  # a tool, a model, a version or a kind of finding
    outcome: str
    bucket: int  # of a duration, among BOUNDS
    times: int
    total: float  # seconds, tokens or dollars


_Row = tuple[str, str, str, int]  # a tally's measure, subject, outcome and bucket
_Count = tuple[_Row, float]
Counts = Mapping[tuple[str, _Row], list[float]]  # the amounts in each row, by the hour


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
        failures=sum(1 for call in calls if _outcome(run, call) in FAILED),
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


def standing(run: RunState) -> Counts:
    """Count a run, its findings, steps and calls as they stand. docs/journal.md defines them.

    The upgrade to format 2 counts an older journal's in the same way.
    """
    return _by_hour(_standing(run))


def tallies(run: RunState, events: Iterable[BaseEvent], now: Counts, before: Counts) -> list[Tally]:
    """Return what these events add to the totals. The run stood at `before`, and does at `now`."""
    # What a fork inherited is counted with its parent.
    own = (one for one in events if not getattr(one, "inherited", False))
    added = _by_hour((one.time, count) for one in own for count in _counts(run, one))
    hourly = merged(
        Tally(hour, run.start.agent, *row, sign * len(each), sign * sum(each, 0.0))
        for sign, counts, other in ((1, added, {}), (1, now, before), (-1, before, now))
        for (hour, row), each in counts.items()
        if each != other.get((hour, row))
    )
    # Only the charts ask which versions were in use, and there may be one for each run.
    ever = (one._replace(hour=ALL_TIME) for one in hourly if one.measure != "version")
    return merged([*hourly, *ever])


def corrections(tallies: Iterable[Tally]) -> list[Tally]:
    """Return a mark for each total of all time that these lower, as no counter may be."""
    return [
        one._replace(hour=CORRECTIONS, times=1, total=0)
        for one in merged(one for one in tallies if one.hour == ALL_TIME)
        if one.times < 0 or one.total < -_ROUNDING
    ]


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
    if isinstance(event, Launch) and event.instructions_version and not run.fork:
        yield ("version", event.instructions_version, event.policy_version or "", UNTIMED), 0
    match event:
        case RunStarted():
            yield ("start", "", "", UNTIMED), 0
        case RequestSent() if not event.purpose:
            prompt = run.start.agent if run.start.is_prompt else ""
            yield ("request", event.model, prompt, UNTIMED), 0
            yield ("instructed", _instructions_at(run, event), "", UNTIMED), 0
        case MemoriesRecalled():
            yield _timed("recall", "", "hit" if event.hits else "miss", _seconds(event))


def _instructions_at(run: RunState, event: BaseEvent) -> str:
    """Name the version of instructions that a request had. A prompt's is that of its template."""
    launches = [run.start] if run.start.is_prompt else reversed(run.launches)
    launch = next(one for one in launches if one.seq < event.seq)
    return "varying" if launch.instructions_vary else launch.instructions_version or ""


def _standing(run: RunState) -> Iterator[tuple[str, _Count]]:
    """Yield each count with its time: when the run began, or when the call was last judged."""
    start, ended = run.start, isinstance(run.turn, RunEnded)
    if ended:
        yield start.time, _timed("run", "", run.status, None if start.untimed else run.seconds)
    for kind in run.finding_kinds:
        yield start.time, (("finding", kind, "", UNTIMED), 0)
    for step in run.steps if ended else run.steps[:-1]:
        if step.decision and not step.decision.inherited:
            yield step.decision.time, _timed("step", "", "", _step_seconds(step))
    for call in run.calls.values():
        if (check := call.intent) and check.verdict:
            yield check.time, (("verdict", call.listed_tool, check.verdict, UNTIMED), 0)
        if check and call.result and (outcome := _outcome(run, call)):
            yield check.time, _timed("call", _tool(run, call), outcome, _seconds(call.result))


def _outcome(run: RunState, call: Call) -> str | None:
    """Return what a call counts as. One that a fork inherited is counted with its parent."""
    if call.inherited:
        return None
    if call.status == "unknown" and run.imported:
        return "unrecorded"
    return "stubbed" if call.stubbed else call.status


def _tool(run: RunState, call: Call) -> str:
    """Format 1 kept any name as a fact, and one that a model made up must not become a series."""
    is_real = call.ran or call.listed_tool in tool_names(run.steps[call.step - 1].manifest)
    return call.listed_tool if is_real else UNKNOWN_TOOL


def _by_hour(counts: Iterable[tuple[str, _Count]]) -> Counts:
    amounts = defaultdict(list)
    for time, (row, amount) in counts:
        amounts[time[:13], row].append(amount)
    return amounts


def _step_seconds(step: Step) -> float | None:
    """Return the time of a step's decision and calls, without any wait for a person."""
    total = step.decision.duration_ms if step.decision else None
    times = [
        took for one in step.calls if one.result and (took := one.result.duration_ms) is not None
    ]
    if times:
        total = (total or 0) + (max(times) if step.is_parallel else sum(times))
    return None if total is None else total / 1000


def _seconds(event: CallResult | MemoriesRecalled) -> float | None:
    return None if event.duration_ms is None else event.duration_ms / 1000


def _timed(measure: str, subject: str, outcome: str, seconds: float | None) -> _Count:
    bucket = UNTIMED if seconds is None else bisect_left(BOUNDS, seconds)
    return (measure, subject, outcome, bucket), seconds or 0
