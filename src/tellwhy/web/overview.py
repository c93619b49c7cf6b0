"""The figures behind the overview's charts, from the tallies."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import itemgetter

from tellwhy.explain.calibration import calibrate
from tellwhy.storage.rollups import BOUNDS, FAILED, RAN, UNTIMED
from tellwhy.storage.store import Store, skip_damaged
from tellwhy.text.json_text import Json

SPANS = {"24h": (24, 1), "7d": (28, 6), "30d": (30, 24), "1y": (52, 168)}  # bars, and hours a bar
_MONDAY = datetime(2024, 1, 1)
_LOOK_BACK = timedelta(days=30)  # for the versions that an agent had before the first bar
_MOST_JUDGED = 1_000
_TALLIES = """SELECT hour, measure, subject, outcome, bucket, sum(times), sum(total) FROM tallies
    WHERE hour >= ? AND agent = coalesce(?, agent) AND measure != 'version'
    GROUP BY 1, 2, 3, 4, 5"""
_VERSIONS = """SELECT agent, hour, subject, outcome FROM tallies
    WHERE hour >= ? AND agent = coalesce(?, agent) AND measure = 'version' AND times > 0
    ORDER BY agent, hour"""
_SLOWEST = """SELECT id, agent, slowest_step, slowest_seconds FROM summaries
    WHERE active_at >= ? AND agent = coalesce(?, agent) AND slowest_seconds IS NOT NULL
    ORDER BY slowest_seconds DESC LIMIT 5"""


def overview(store: Store, span: str, agent: str | None) -> Json:
    starts = _starts(*SPANS[span])
    hours = [*map(_hour, starts)]
    bars: list[Counter[str]] = [Counter() for _ in starts]
    tools: dict[str, Counter[str]] = defaultdict(Counter)
    steps: Counter[int] = Counter()
    since = hours[0]
    for hour, measure, subject, outcome, bucket, times, total in store.select(
        _TALLIES, since, agent
    ):
        bar = bars[bisect_right(hours, hour) - 1]
        amount = total if measure in ("tokens", "cost") else times
        bar.update({measure: amount, f"{measure}:{outcome}": amount})
        if measure == "call" and outcome in RAN:
            ran = {"ran": times, "failed": times if outcome in FAILED else 0}
            tools[subject].update(ran)
            bar.update(ran)
        elif measure == "step" and bucket != UNTIMED and times:
            steps[bucket] += times
    totals: Counter[str] = Counter()
    for bar in bars:
        totals.update(bar)
    used = range(min(steps, default=0), max(steps, default=-1) + 1)
    changes: list[list[Json]] = [[] for _ in starts]
    for change in sorted(_changes(store, starts[0], agent), key=lambda one: one["hour"]):
        changes[bisect_right(hours, change["hour"]) - 1].append(change)
    damaged: list[str] = []
    judged = skip_damaged(store.load, store.judged(agent)[-_MOST_JUDGED:], damaged)
    return {
        "starts": [start.isoformat() for start in starts],
        "bars": bars,
        "changes": changes,
        "totals": totals,
        "tools": sorted(tools.items(), key=lambda one: (-one[1]["failed"], -one[1]["ran"]))[:8],
        "steps": [(BOUNDS[at] if at < len(BOUNDS) else None, steps[at]) for at in used],
        "slowest": store.select(_SLOWEST, since, agent),
        "calibration": calibrate(judged, 0.05)["methods"],
        "damaged": damaged,
    }


def _starts(bars: int, hours: int) -> list[datetime]:
    """Begin days and weeks as the server's time zone does, to the whole hour of UTC."""
    length, now = timedelta(hours=hours), datetime.now()
    # Hours are counted in UTC, where no change of the clocks repeats or skips one.
    last = now.astimezone(UTC) if hours == 1 else now - (now - _MONDAY) % length
    starts = (last - length * before for before in reversed(range(bars)))
    return [one.astimezone(UTC).replace(minute=0, second=0, microsecond=0) for one in starts]


def _changes(store: Store, since: datetime, agent: str | None) -> Iterator[Json]:
    """Yield each hour in which an agent had a version that it lacked in its last hour at work."""
    rows = store.select(_VERSIONS, _hour(since - _LOOK_BACK), agent)
    for name, own in groupby(rows, itemgetter(0)):
        before: dict[str, set[str]] = {}
        for hour, some in groupby(own, itemgetter(1)):
            pairs = [(row[2], row[3]) for row in some]
            now = {"instructions": {one for one, _ in pairs}, "policy": {one for _, one in pairs}}
            for what, versions in now.items():
                is_new = versions - before[what] if before else len(versions) > 1
                if is_new and hour >= _hour(since):
                    yield {"agent": name, "hour": hour, "time": f"{hour}:00Z", "what": what}
            before = now


def _hour(moment: datetime) -> str:
    return moment.isoformat()[:13]
