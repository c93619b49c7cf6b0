"""How often the policy stepped in: in all, over time, and under each version of an agent."""

from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Literal

from tellwhy.core.jsontext import Json
from tellwhy.journal.store import Store

Period = Literal["minute", "hour", "day", "month"]

_LENGTHS: dict[Period, int] = {"minute": 16, "hour": 13, "day": 10, "month": 7}  # of a time's text
_MOST_PERIODS = 31
_SURPRISE = 2.0  # standard errors; a smaller rise is as likely to be chance

# One pass over the calls gives every table.
_CALLS = """
    SELECT json_extract(s.facts, '$.agent') AS agent, t.instructions_version AS instructions,
        t.policy_version AS policy,
        substr(coalesce(t.called_at, s.time), 1, 16) AS minute,
        t.verdict, t.rule, t.would_be, t.would_rule, t.status,
        min(coalesce(t.called_at, s.time)) AS first_call, count(*) AS calls
    FROM tool_calls t JOIN events s ON s.run_id = t.run_id AND s.seq = 1
    WHERE coalesce(t.called_at, s.time) >= ?
        AND json_extract(s.facts, '$.agent') = coalesce(?, json_extract(s.facts, '$.agent'))
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9 ORDER BY first_call
"""
_RUNS = """
    SELECT status, count(*) FROM runs
    WHERE coalesce(started_at, recorded_at) >= ? AND agent = coalesce(?, agent)
    GROUP BY 1 ORDER BY 2 DESC
"""


def stats(store: Store, since: str, agent: str | None, period: Period | None) -> Json:
    rows = store.select(_CALLS, since, agent)
    groups: list[Json] = [dict(row) | {"minute": _local(row["minute"])} for row in rows]
    period = period or _fitting([group["minute"] for group in groups])
    over_time, by_version = defaultdict(list), defaultdict(list)
    rules: Counter[tuple[str, str | None, str, bool]] = Counter()
    for group in groups:
        if group["verdict"] is None and not group["policy"] and group["status"] != "invalid":
            continue  # it was imported, and says nothing about a policy
        over_time[group["minute"][: _LENGTHS[period]] + ":00" * (period == "hour")].append(group)
        by_version[group["agent"], group["instructions"], group["policy"]].append(group)
        if group["verdict"] in ("ask", "block"):
            rules[group["agent"], group["rule"], group["verdict"], False] += group["calls"]
        if group["would_be"]:
            rules[group["agent"], group["would_rule"], group["would_be"], True] += group["calls"]
    return {
        "runs": {row[0]: row[1] for row in store.select(_RUNS, since, agent)},
        **_totals(groups),
        "period": period,
        "over_time": [{"period": key, **_totals(some)} for key, some in over_time.items()],
        "by_version": _versions(list(by_version.values())),
        "rules": [
            dict(zip(("agent", "rule", "verdict", "log_only", "calls"), (*key, n), strict=True))
            for key, n in rules.most_common()
        ],
    }


def _local(minute: str) -> str:
    moment = datetime.fromisoformat(f"{minute}Z")
    with suppress(OverflowError, ValueError):  # an imported time may be at the calendar's end
        moment = moment.astimezone()
    return moment.isoformat(" ")[:16]


def _totals(groups: list[Json]) -> Json:
    """An imported or invalid call never reached the policy, and is in no ratio."""

    def having(**wanted: str | None) -> int:
        return sum(g["calls"] for g in groups if wanted.items() <= g.items())

    verdicts = {verdict: having(verdict=verdict) for verdict in ("allow", "ask", "block")}
    judged = sum(verdicts.values())
    return {
        "calls": having(),
        **verdicts,
        "not_judged": having(verdict=None),
        "denied": having(status="denied"),
        "unknown": having(status="unknown"),
        "would_block": having(would_be="block"),
        "blocked_ratio": verdicts["block"] / judged if judged else None,
    }


def _versions(versions: list[list[Json]]) -> list[Json]:
    rows: list[Json] = []
    latest: dict[str, Json] = {}
    for groups in versions:
        row = {key: groups[0][key] for key in ("agent", "instructions", "policy", "first_call")}
        row |= _totals(groups)
        before = latest.get(row["agent"])
        row["changed"] = [k for k in ("instructions", "policy") if before and before[k] != row[k]]
        row["rose_from"] = before["blocked_ratio"] if before and _rose(before, row) else None
        latest[row["agent"]] = row
        rows.append(row)
    return sorted(rows, key=lambda row: row["agent"])


def _rose(before: Json, after: Json) -> bool:
    """A two-proportion z-test."""
    old, new = (row["calls"] - row["not_judged"] for row in (before, after))
    if not old or not new:
        return False
    pooled = (before["block"] + after["block"]) / (old + new)
    error = (pooled * (1 - pooled) * (1 / old + 1 / new)) ** 0.5
    return bool(after["blocked_ratio"] - before["blocked_ratio"] > _SURPRISE * error)


def _fitting(minutes: list[str]) -> Period:
    """The finest period that keeps the table short."""
    if not minutes:
        return "day"
    span = datetime.fromisoformat(max(minutes)) - datetime.fromisoformat(min(minutes))
    sizes: dict[Period, int] = {"minute": 60, "hour": 3600, "day": 86400}
    fitting = (name for name, size in sizes.items() if span.total_seconds() < size * _MOST_PERIODS)
    return next(fitting, "month")
