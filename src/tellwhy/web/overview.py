"""The figures behind the overview's charts, from the tallies."""

from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

from tellwhy.explain.calibration import calibrate
from tellwhy.storage.rollups import BOUNDS, UNTIMED
from tellwhy.storage.store import Store, skip_damaged
from tellwhy.text.json_text import Json

SPANS = {"24h": (24, 1), "7d": (28, 6), "30d": (30, 24), "1y": (52, 168)}  # bars, and hours a bar
_MOST_JUDGED = 1_000
_TALLIES = """SELECT hour, measure, subject, outcome, bucket, sum(times), sum(total) FROM tallies
    WHERE hour >= ? AND agent = coalesce(?, agent) GROUP BY 1, 2, 3, 4, 5"""
_SLOWEST = """SELECT id, agent, slowest_step, slowest_seconds FROM summaries
    WHERE active_at >= ? AND agent = coalesce(?, agent) AND slowest_seconds IS NOT NULL
    ORDER BY slowest_seconds DESC LIMIT 5"""


def overview(store: Store, span: str, agent: str | None) -> Json:
    length, hours = SPANS[span]
    end = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) + timedelta(hours=1)
    starts = [end - timedelta(hours=hours * (length - at)) for at in range(length)]
    bars: list[Counter[str]] = [Counter() for _ in starts]
    tools: dict[str, Counter[str]] = defaultdict(Counter)
    steps: Counter[int] = Counter()
    since = starts[0].isoformat()[:13]
    for hour, measure, subject, outcome, bucket, times, total in store.select(
        _TALLIES, since, agent
    ):
        at = (datetime.fromisoformat(f"{hour}:00Z") - starts[0]) // timedelta(hours=hours)
        bar, amount = bars[min(at, length - 1)], total if measure in ("tokens", "cost") else times
        bar.update({measure: amount, f"{measure}:{outcome}": amount})
        if measure == "call" and outcome in ("ok", "error", "unknown"):
            ran = {"ran": times, "failed": times * (outcome != "ok")}
            tools[subject].update(ran)
            bar.update(ran)
        elif measure == "step" and bucket != UNTIMED:
            steps[bucket] += times
    totals: Counter[str] = Counter()
    for bar in bars:
        totals.update(bar)
    used = range(min(steps, default=0), max(steps, default=-1) + 1)
    damaged: list[str] = []
    judged = skip_damaged(store.load, store.judged(agent)[-_MOST_JUDGED:], damaged)
    return {
        "starts": [start.isoformat() for start in starts],
        "bars": bars,
        "totals": totals,
        "tools": sorted(tools.items(), key=lambda one: (-one[1]["failed"], -one[1]["ran"]))[:8],
        "steps": [(BOUNDS[at] if at < len(BOUNDS) else None, steps[at]) for at in used],
        "slowest": store.select(_SLOWEST, since, agent),
        "calibration": calibrate(judged, 0.05)["methods"],
        "damaged": damaged,
    }
