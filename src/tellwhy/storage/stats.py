"""The figures of `tellwhy stats`: verdicts over time and by version, failures and spending.

They count as the totals of `rollups` do, but from the events, so that they can begin at any time.
"""

import json
import re
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, get_args

from tellwhy.events.event import KINDS
from tellwhy.events.kinds import RequestFailed, Spending, Verdict
from tellwhy.events.steps import message_of
from tellwhy.storage.rollups import FAILED, RAN
from tellwhy.storage.store import Store
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json

Period = Literal["minute", "hour", "day", "month"]

_LENGTHS: dict[Period, int] = {"minute": 16, "hour": 13, "day": 10, "month": 7}  # of a time's text
_MAX_PERIODS = 31
_Z_THRESHOLD = 2.0  # standard errors; a smaller rise is as likely to be chance

# The chosen calls. An archived journal's view has no `inherited`, so the events are asked.
_CHOSEN_CALLS = """(
    SELECT json_extract(s.facts, '$.agent') AS agent, coalesce(t.called_at, s.time) AS time,
        CASE WHEN t.status = 'unknown' AND json_extract(s.facts, '$.imported') IS NOT NULL
            THEN 'unrecorded' ELSE t.status END AS outcome, t.*
    FROM tool_calls t JOIN events s ON s.run_id = t.run_id AND s.seq = 1
    WHERE coalesce(t.called_at, s.time) >= ?
        AND json_extract(s.facts, '$.agent') = coalesce(?, json_extract(s.facts, '$.agent'))
        AND (json_extract(s.facts, '$.parent_id') IS NULL OR NOT EXISTS (
            SELECT 1 FROM events c WHERE c.run_id = t.run_id AND c.kind = 'call'
            AND json_extract(c.facts, '$.call') = t.call_id
            AND json_extract(c.facts, '$.inherited') IS NOT NULL))) calls"""
# One pass over them gives every table of verdicts.
_CALLS = f"""
    SELECT agent, instructions_version AS instructions, policy_version AS policy,
        substr(time, 1, 16) AS minute, verdict, rule, would_be, would_rule, outcome AS status,
        min(time) AS first_call, count(*) AS calls
    FROM {_CHOSEN_CALLS} GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9 ORDER BY first_call
"""
_RUNS = """
    SELECT status, count(*) FROM runs
    WHERE coalesce(started_at, recorded_at) >= ? AND agent = coalesce(?, agent)
    GROUP BY 1 ORDER BY 2 DESC
"""
_LISTED = 10
_ERRORS = ("error", "invalid")  # which have a message that may recur
_VARYING = re.compile(r"(?<![\w#.@-])[\w#.@-]*\d[\w.@-]*", re.ASCII)
_CHOSEN = """run_id IN (SELECT id FROM runs
    WHERE coalesce(started_at, recorded_at) >= ? AND agent = coalesce(?, agent))"""

_FINDINGS = f"""SELECT kind, count(*) AS findings, count(DISTINCT run_id) AS runs
    FROM findings WHERE {_CHOSEN} GROUP BY 1 ORDER BY 3 DESC"""
_WEAKEST = f"""SELECT action, confidence_method, count(*) AS steps, avg(confidence) AS mean,
    min(confidence) AS least FROM decisions WHERE {_CHOSEN} AND confidence IS NOT NULL
    GROUP BY 1, 2 ORDER BY mean LIMIT {_LISTED}"""
_RECURRING_CALLS = f"""SELECT tool, outcome, duration_ms, run_id,
    CASE WHEN outcome != 'ok' THEN substr(result, 1, 2000) END
    FROM {_CHOSEN_CALLS} WHERE outcome IN {(*RAN, "invalid")} ORDER BY time"""
_PAID_KINDS = tuple(name for name, kind in KINDS.items() if issubclass(kind, Spending))
_MODELS = f"""SELECT json_extract(facts, '$.model') AS model,
    sum(coalesce(json_extract(facts, '$.requests'), 1)) AS requests,
    sum(json_extract(facts, '$.input_tokens')) AS input_tokens,
    sum(json_extract(facts, '$.output_tokens')) AS output_tokens,
    sum(json_extract(facts, '$.explain_tokens')) AS explain_tokens,
    sum(json_extract(facts, '$.cached_tokens')) AS cached_tokens,
    sum(json_extract(facts, '$.cache_saving')) AS cache_saving,
    sum(json_extract(facts, '$.cost')) AS cost,
    count(*) - count(json_extract(facts, '$.cost')) AS unpriced
    FROM events WHERE time >= ? AND run_id IN (SELECT id FROM runs WHERE agent = coalesce(?, agent))
        AND kind IN {_PAID_KINDS}
        AND (kind = 'decision' OR json_extract(facts, '$.model') IS NOT NULL)
        AND (kind != '{RequestFailed.kind}' OR json_extract(facts, '$.input_tokens') IS NOT NULL)
    GROUP BY 1 ORDER BY 2 DESC"""
_AGENTS = f"""SELECT agent, count(*) AS runs, count(parent_step) AS as_child,
    count(*) FILTER (WHERE status IN ('failed', 'stopped')) AS failures,
    sum(input_tokens + output_tokens) AS tokens, sum(cost) AS cost,
    count(*) FILTER (WHERE parent_step IS NOT NULL AND id IN (
        SELECT u.value FROM events e, json_each(e.facts, '$.used') u
        WHERE e.run_id = parent_id AND e.kind = 'run_ended')) AS used
    FROM (SELECT *, id AS run_id FROM runs) r WHERE {_CHOSEN} GROUP BY 1 ORDER BY 2 DESC"""


def stats(store: Store, since: str, agent: str | None, period: Period | None) -> Json:
    """Count calls by verdict: in all, over time, by version and by rule."""
    rows = store.select(_CALLS, since, agent)
    groups: list[Json] = [dict(row) | {"minute": _local_minute(row["minute"])} for row in rows]
    period = period or _default_period([group["minute"] for group in groups])
    over_time, by_version = defaultdict(list), defaultdict(list)
    rules: Counter[tuple[str, str | None, str, bool]] = Counter()
    outcomes: Counter[str] = Counter()
    for group in groups:
        outcomes[group["status"]] += group["calls"]
        if group["verdict"] is None and not group["policy"] and group["status"] != "invalid":
            continue  # it was imported, and says nothing about a policy
        start = group["minute"][: _LENGTHS[period]]
        over_time[f"{start}:00" if period == "hour" else start].append(group)
        by_version[group["agent"], group["instructions"], group["policy"]].append(group)
        if group["verdict"] in ("confirm", "ask", "block"):
            rules[group["agent"], group["rule"], group["verdict"], False] += group["calls"]
        if group["would_be"]:
            rules[group["agent"], group["would_rule"], group["would_be"], True] += group["calls"]
    return {
        "runs": {row[0]: row[1] for row in store.select(_RUNS, since, agent)},
        **_totals(groups),
        "outcomes": dict(outcomes.most_common()),
        "period": period,
        "over_time": [{"period": key, **_totals(some)} for key, some in over_time.items()],
        "by_version": _versions(list(by_version.values())),
        "rules": [
            dict(zip(("agent", "rule", "verdict", "log_only", "calls"), (*key, n), strict=True))
            for key, n in rules.most_common()
        ],
    }


def patterns(store: Store, since: str, agent: str | None) -> Json:
    """Find what keeps happening: by agent, finding, action, tool, error and model."""

    def rows(query: str) -> list[Json]:
        return [dict(row) for row in store.select(query, since, agent)]

    calls = store.select(_RECURRING_CALLS, since, agent)
    return {
        "agents": rows(_AGENTS),
        "findings": rows(_FINDINGS),
        "weakest_actions": rows(_WEAKEST),
        "tools": _tools(calls),
        "recurring_failures": _failures(calls),
        "models": rows(_MODELS),
    }


def _local_minute(minute: str) -> str:
    moment = datetime.fromisoformat(f"{minute}Z")
    with suppress(OverflowError, ValueError):  # an imported time may be at the calendar's end
        moment = moment.astimezone()
    return moment.isoformat(" ")[:16]


def _totals(groups: list[Json]) -> Json:
    """Sum groups of calls. One that never reached the policy is in no ratio."""

    def having(**wanted: str | None) -> int:
        return sum(g["calls"] for g in groups if wanted.items() <= g.items())

    verdicts = {verdict: having(verdict=verdict) for verdict in get_args(Verdict)}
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
    """Tell whether the blocked ratio rose, by a two-proportion z-test."""
    old, new = (row["calls"] - row["not_judged"] for row in (before, after))
    if not old or not new:
        return False
    pooled = (before["block"] + after["block"]) / (old + new)
    error = (pooled * (1 - pooled) * (1 / old + 1 / new)) ** 0.5
    return bool(after["blocked_ratio"] - before["blocked_ratio"] > _Z_THRESHOLD * error)


def _default_period(minutes: list[str]) -> Period:
    """Choose the finest period that keeps the table short."""
    if not minutes:
        return "day"
    span = datetime.fromisoformat(max(minutes)) - datetime.fromisoformat(min(minutes))
    sizes: dict[Period, int] = {"minute": 60, "hour": 3600, "day": 86400}
    fitting = (name for name, size in sizes.items() if span.total_seconds() < size * _MAX_PERIODS)
    return next(fitting, "month")


def _tools(calls: list[Any]) -> list[Json]:
    by_tool = defaultdict(list)
    for tool, status, duration, *_ in calls:
        by_tool[tool].append((status, duration))
    rows = []
    for tool, made in by_tool.items():
        times = sorted(duration for _, duration in made if duration is not None)
        ran = sum(1 for status, _ in made if status in RAN)
        failures = sum(1 for status, _ in made if status in FAILED)
        rows.append(
            {
                "tool": tool,
                "calls": ran,
                "failures": failures,
                "failure_rate": failures / (ran or 1),
                "invalid": len(made) - ran,
                "median_ms": times[(len(times) - 1) // 2] if times else None,
                "p95_ms": times[-(len(times) // 20) - 1] if times else None,
            }
        )
    return sorted(rows, key=lambda row: (-row["failures"], -row["calls"]))


def _failures(calls: list[Any]) -> list[Json]:
    """List the recurring errors. Those that differ only in an id or a number are one."""
    times: Counter[tuple[str, str]] = Counter()
    runs: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    examples = {}
    for tool, status, _, run_id, result in calls:
        if status in _ERRORS:
            message = clip(_message(result or ""), 200)
            key = tool, _VARYING.sub("…", message.lower())
            times[key] += 1
            runs[key][run_id], examples[key] = None, message
    return [
        {
            "tool": key[0],
            "error": examples[key],
            "calls": n,
            "runs": len(runs[key]),
            "run_id": [*runs[key]][-1],
        }
        for key, n in times.most_common(_LISTED)
        if n > 1
    ]


def _message(result: str) -> str:
    try:
        return message_of(json.loads(result))
    except (ValueError, RecursionError):  # a plain text, or one that was cut short
        return result
