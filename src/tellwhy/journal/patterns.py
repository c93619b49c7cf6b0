"""What keeps happening across runs: weak actions, failures, slow tools and spending."""

import json
import re
from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from tellwhy.core.jsontext import Json
from tellwhy.core.outcome import message_of
from tellwhy.core.wording import clip
from tellwhy.journal.store import Store

_LISTED = 10
_VARYING = re.compile(r"(?<![\w#.@-])[\w#.@-]*\d[\w.@-]*", re.ASCII)
_CHOSEN = """run_id IN (SELECT id FROM runs
    WHERE coalesce(started_at, recorded_at) >= ? AND agent = coalesce(?, agent))"""

_FINDINGS = f"""SELECT kind, count(*) AS findings, count(DISTINCT run_id) AS runs
    FROM findings WHERE {_CHOSEN} GROUP BY 1 ORDER BY 3 DESC"""
_WEAKEST = f"""SELECT action, confidence_method, count(*) AS steps, avg(confidence) AS mean,
    min(confidence) AS least FROM decisions WHERE {_CHOSEN} AND confidence IS NOT NULL
    GROUP BY 1, 2 ORDER BY mean LIMIT {_LISTED}"""
_CALLS = f"""SELECT tool, status, duration_ms, run_id,
    CASE WHEN status != 'ok' THEN substr(result, 1, 2000) END
    FROM tool_calls WHERE {_CHOSEN} AND (started = 1 OR status = 'invalid') ORDER BY called_at"""
_MODELS = f"""SELECT json_extract(facts, '$.model') AS model, count(*) AS requests,
    sum(json_extract(facts, '$.input_tokens')) AS input_tokens,
    sum(json_extract(facts, '$.output_tokens')) AS output_tokens,
    sum(json_extract(facts, '$.explain_tokens')) AS explain_tokens,
    sum(json_extract(facts, '$.cost')) AS cost,
    count(*) - count(json_extract(facts, '$.cost')) AS unpriced
    FROM events WHERE {_CHOSEN} AND (kind IN ('decision', 'vote')
        OR kind = 'cut' AND json_extract(facts, '$.model') IS NOT NULL)
    GROUP BY 1 ORDER BY 2 DESC"""
_AGENTS = f"""SELECT agent, count(*) AS runs, count(parent_step) AS as_child,
    count(*) FILTER (WHERE status IN ('failed', 'stopped')) AS failures,
    sum(input_tokens + output_tokens) AS tokens, sum(cost) AS cost,
    count(*) FILTER (WHERE parent_step IS NOT NULL AND id IN (
        SELECT u.value FROM events e, json_each(e.facts, '$.used') u
        WHERE e.run_id = parent_id AND e.kind = 'run_ended')) AS used
    FROM (SELECT *, id AS run_id FROM runs) r WHERE {_CHOSEN} GROUP BY 1 ORDER BY 2 DESC"""


def patterns(store: Store, since: str, agent: str | None) -> Json:
    def rows(query: str) -> list[Json]:
        return [dict(row) for row in store.select(query, since, agent)]

    calls = store.select(_CALLS, since, agent)
    return {
        "agents": rows(_AGENTS),
        "findings": rows(_FINDINGS),
        "weakest_actions": rows(_WEAKEST),
        "tools": _tools(calls),
        "recurring_failures": _failures(calls),
        "models": rows(_MODELS),
    }


def _tools(calls: list[Any]) -> list[Json]:
    by_tool = defaultdict(list)
    for tool, status, duration, *_ in calls:
        by_tool[tool].append((status in ("error", "invalid"), duration))
    rows = []
    for tool, made in by_tool.items():
        times = sorted(duration for _, duration in made if duration is not None)
        rows.append(
            {
                "tool": tool,
                "calls": len(made),
                "failures": sum(failed for failed, _ in made),
                "failure_rate": fmean(failed for failed, _ in made),
                "median_ms": times[(len(times) - 1) // 2] if times else None,
                "p95_ms": times[-(len(times) // 20) - 1] if times else None,
            }
        )
    return sorted(rows, key=lambda row: (-row["failures"], -row["calls"]))


def _failures(calls: list[Any]) -> list[Json]:
    """Errors that differ only in an id or a number are one."""
    times: Counter[tuple[str, str]] = Counter()
    runs: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    examples = {}
    for tool, status, _, run_id, result in calls:
        if status in ("error", "invalid"):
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
