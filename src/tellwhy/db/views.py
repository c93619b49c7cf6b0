"""The public views. `json_text` gives a string as text, and anything else as JSON."""

from collections.abc import Callable


def _fact(event: str, name: str) -> str:
    return f"json_extract({event}.facts, '$.{name}')"


def _name(event: str, name: str) -> str:
    """A fact that a model may have made up."""
    return f"json_text({event}.facts, '$.{name}')"


def _body(event: str, path: str) -> str:
    return f"json_text({event}.body, '$.{path}')"


def _time(event: str) -> str:
    """An imported record may not say when something happened."""
    return f"CASE WHEN {_fact(event, 'untimed')} IS NULL THEN {event}.time END"


def spending(event: str) -> str:
    """The events that stand for a model's reply. A cut does if it has a summary."""
    summary = f"{event}kind = 'cut' AND json_extract({event}facts, '$.model') IS NOT NULL"
    return f"({event}kind IN ('decision', 'vote') OR {summary})"


def _total(name: str) -> str:
    """The sum over a run's replies, or null if any of them is unknown."""
    value = _fact("d", name)
    return (
        f"(SELECT CASE WHEN count({value}) = count(*) THEN sum({value}) END"
        f" FROM events d WHERE d.run_id = s.run_id AND {spending('d.')})"
    )


def among(event: str, *kinds: str) -> str:
    """SQLite uses a partial index only for a condition that is spelt as the index's is."""
    return "(" + " OR ".join(f"{event}kind = '{kind}'" for kind in kinds) + ")"


TURNS = ("queued", "waiting", "resumed", "run_ended")


def results(event: str) -> str:
    return f"{event}kind = 'result'"


def rechecks(event: str) -> str:
    """A call's first check needs no index, which saves most commits a page."""
    return f"{event}kind = 'call' AND json_extract({event}facts, '$.recheck') IS NOT NULL"


def _latest(condition: Callable[[str], str]) -> str:
    """The seq of the last such event that follows `c` and is about the same call."""
    return (
        "(SELECT max(l.seq) FROM events l WHERE l.run_id = c.run_id AND l.seq > c.seq"
        f" AND {condition('l.')} AND {_fact('l', 'call')} = {_fact('c', 'call')})"
    )


def _version(name: str) -> str:
    """As it stood at call `c`: a run may be resumed under a newer one."""
    return (
        f"(SELECT {_fact('v', name)} FROM events v WHERE v.run_id = c.run_id AND v.seq = coalesce("
        f"(SELECT max(t.seq) FROM events t WHERE t.run_id = c.run_id AND t.seq < c.seq"
        f" AND {among('t.', *TURNS)} AND t.kind = 'resumed'), 1))"
    )


_WITH_FINDINGS = f"""{among("e.", *TURNS)} AND {_fact("e", "findings")} IS NOT NULL AND e.seq = (
    SELECT max(t.seq) FROM events t WHERE t.run_id = e.run_id AND {among("t.", *TURNS)})"""

VIEWS = [
    f"""CREATE VIEW runs AS SELECT
        s.run_id AS id,
        {_fact("s", "agent")} AS agent,
        coalesce({_fact("e", "status")},
            CASE WHEN e.seq IS NULL THEN {_fact("s", "status")} END, 'running') AS status,
        {_body("s", "prompt")} AS prompt,
        {_body("e", "answer")} AS answer,
        {_body("e", "cause")} AS cause,
        {_body("s", "external_id")} AS external_id,
        {_fact("s", "parent_id")} AS parent_id,
        {_fact("s", "parent_step")} AS parent_step,
        {_body("s", "conversation")} AS conversation,
        {_time("s")} AS started_at,
        CASE e.kind WHEN 'run_ended' THEN {_time("e")} END AS ended_at,
        coalesce({_fact("s", "imported_at")}, s.time) AS recorded_at,
        {_fact("s", "imported")} AS imported,
        (SELECT min({_fact("d", "confidence")}) FROM events d
            WHERE d.run_id = s.run_id AND d.kind = 'decision') AS confidence,
        (SELECT count(*) FROM json_each(e.facts, '$.findings') k) AS findings,
        (SELECT count(*) FROM events d WHERE d.run_id = s.run_id AND d.kind = 'decision') AS steps,
        {_total("input_tokens")} AS input_tokens,
        {_total("output_tokens")} AS output_tokens,
        {_total("cost")} AS cost
        FROM events s LEFT JOIN events e ON e.run_id = s.run_id AND e.seq = (
            SELECT max(t.seq) FROM events t WHERE t.run_id = s.run_id AND {among("t.", *TURNS)})
        WHERE s.kind = 'run_started'""",
    f"""CREATE VIEW decisions AS SELECT
        d.run_id,
        d.step,
        {_name("d", "action")} AS action,
        {_fact("d", "state")} AS state,
        {_fact("d", "via")} AS via,
        {_body("d", "explanation.reason")} AS reason,
        {_body("d", "explanation.reason_method")} AS reason_method,
        {_fact("d", "confidence")} AS confidence,
        {_fact("d", "confidence_method")} AS confidence_method,
        {_body("d", "explanation.alternatives")} AS alternatives,
        {_body("d", "explanation.alternatives_method")} AS alternatives_method,
        {_body("d", "explanation.understanding")} AS understanding,
        {_body("d", "explanation.plan")} AS plan,
        {_body("d", "text")} AS text,
        {_fact("d", "model")} AS model,
        {_fact("d", "input_tokens")} AS input_tokens,
        {_fact("d", "output_tokens")} AS output_tokens,
        {_fact("d", "cost")} AS cost,
        {_fact("d", "duration_ms")} AS duration_ms,
        {_time("d")} AS decided_at
        FROM events d WHERE d.kind = 'decision'""",
    f"""CREATE VIEW tool_calls AS SELECT
        c.run_id,
        c.step,
        {_fact("c", "call")} AS call_id,
        {_name("c", "tool")} AS tool,
        {_fact("c", "effect")} AS effect,
        json_extract(c.body, '$.arguments') AS arguments,
        json_extract(c.body, '$.sources') AS sources,
        {_fact("c", "verdict")} AS verdict,
        {_fact("c", "rule")} AS rule,
        {_body("c", "reason")} AS rule_reason,
        {_fact("c", "would_be")} AS would_be,
        {_fact("c", "would_rule")} AS would_rule,
        coalesce(CASE WHEN {_fact("r", "stubbed")} = 1 THEN 'stubbed' END, {_fact("r", "status")},
            CASE WHEN {_fact("c", "started")} = 1 THEN 'running' ELSE 'waiting' END) AS status,
        {_body("r", "value")} AS result,
        {_fact("r", "duration_ms")} AS duration_ms,
        {_time("c")} AS called_at,
        coalesce({_fact("c", "started")}, 0) AS started,
        {_version("instructions")} AS instructions_version,
        {_version("policy")} AS policy_version
        FROM events c LEFT JOIN events r
            ON r.run_id = c.run_id AND r.seq = {_latest(results)}
        WHERE c.kind = 'call' AND {_latest(rechecks)} IS NULL""",
    f"""CREATE VIEW answers AS SELECT
        a.run_id,
        a.step,
        {_fact("a", "call")} AS call_id,
        {_name("a", "tool")} AS tool,
        {_fact("a", "answer")} AS answer,
        {_body("a", "by")} AS answered_by,
        {_body("a", "note")} AS note,
        q.time AS asked_at,
        a.time AS answered_at
        FROM events a JOIN events q ON q.run_id = a.run_id AND q.seq = {_fact("a", "to")}
        WHERE a.kind = 'answer'""",
    f"""CREATE VIEW findings AS SELECT
        e.run_id,
        json_extract(f.value, '$.step') AS step,
        json_extract(f.value, '$.kind') AS kind,
        json_extract(f.value, '$.layer') AS layer,
        json_text(f.value, '$.message') AS message,
        json_extract(f.value, '$.evidence') AS evidence,
        json_extract(f.value, '$.advice') AS advice
        FROM events e JOIN json_each(e.body, '$.findings') f ON true WHERE {_WITH_FINDINGS}
        UNION ALL SELECT e.run_id, NULL, k.value, NULL, NULL, NULL, NULL
        FROM events e JOIN json_each(e.facts, '$.findings') k ON true
        WHERE e.body IS NULL AND {_WITH_FINDINGS}""",
    f"""CREATE VIEW feedback AS SELECT
        f.run_id,
        nullif(f.step, 0) AS step,
        {_fact("f", "good")} AS good,
        {_body("f", "by")} AS judged_by,
        {_body("f", "note")} AS note,
        f.time AS judged_at
        FROM events f WHERE f.kind = 'feedback'""",
    f"""CREATE VIEW reflections AS SELECT
        r.run_id,
        {_fact("r", "outcome")} AS outcome,
        {_fact("r", "goal_score")} AS goal_score,
        {_fact("r", "efficiency_score")} AS efficiency_score,
        {_fact("r", "root_step")} AS root_step,
        {_fact("r", "component")} AS component,
        {_body("r", "root_cause.description")} AS root_cause,
        json_extract(r.body, '$.issues') AS issues,
        {_fact("r", "model")} AS model,
        r.time AS reflected_at
        FROM events r WHERE r.kind = 'reflection' AND r.seq = (
            SELECT max(l.seq) FROM events l WHERE l.run_id = r.run_id AND l.kind = 'reflection')""",
    f"""CREATE VIEW recalls AS SELECT
        e.run_id,
        e.step,
        {_body("e", "query")} AS query,
        json_extract(m.value, '$.id') AS memory_id,
        json_text(m.value, '$.text') AS text,
        json_extract(m.value, '$.trust') AS trust,
        json_extract(m.value, '$.score') AS score,
        json_extract(m.value, '$.why') AS why,
        {_fact("e", "duration_ms")} AS duration_ms,
        e.time AS recalled_at
        FROM events e LEFT JOIN json_each(e.body, '$.memories') m ON true
        WHERE e.kind = 'recall'""",
    f"""CREATE VIEW flight_events AS SELECT
        t.run_id || '-' || t.call_id AS id,
        t.called_at AS timestamp,
        {_fact("s", "agent")} AS agent_id,
        t.tool AS tool_name,
        t.arguments,
        CASE WHEN t.verdict IS NULL THEN NULL
            WHEN t.started = 1 OR t.status = 'stubbed' THEN 'ALLOWED'
            WHEN t.status = 'waiting' THEN 'PENDING' ELSE 'BLOCKED' END AS policy_verdict,
        CASE WHEN t.started = 0 AND t.status != 'stubbed' THEN t.rule_reason END
            AS violation_reason,
        t.run_id,
        t.step,
        t.rule,
        t.status
        FROM tool_calls t JOIN events s ON s.run_id = t.run_id AND s.seq = 1""",
]
