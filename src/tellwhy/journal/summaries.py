"""One narrow row for each run, so that a list or a search reads no events. It is only an index."""

from itertools import islice
from typing import NamedTuple

from tellwhy.core.jsontext import as_text, encodable
from tellwhy.core.state import RunState
from tellwhy.core.wording import clip
from tellwhy.journal.tallies import seconds_of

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
        failures=sum(map(statuses.count, _FAILED)),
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
