"""The tables and the public views. A change to either is a new entry in `MIGRATIONS`."""

APPLICATION_ID = 0x54574859  # "TWHY", which marks a SQLite file as ours


def _fact(event: str, name: str) -> str:
    return f"json_extract({event}.facts, '$.{name}')"


def _body(event: str, path: str) -> str:
    """A body's field: a string as text, and a structure as JSON.

    Decoded, half a surrogate pair is invalid UTF-8 and NUL ends the text, so both stay escaped.
    """
    unambiguous = rf"replace({event}.body, '\\', '\u005c')"
    escaped = rf"replace(replace({unambiguous}, '\ud', '\\ud'), '\u0000', '\\u0000')"
    return (
        f"CASE json_type({event}.body, '$.{path}')"
        f" WHEN 'text' THEN json_extract({escaped}, '$.{path}')"
        " WHEN 'true' THEN 'true' WHEN 'false' THEN 'false'"
        f" ELSE CAST(json_extract({event}.body, '$.{path}') AS TEXT) END"
    )


def _total(name: str) -> str:
    """The sum over a run's decisions, or null if any of them is unknown."""
    value = _fact("d", name)
    return (
        f"(SELECT CASE WHEN count({value}) = count(*) THEN sum({value}) END"
        " FROM events d WHERE d.run_id = s.run_id AND d.kind = 'decision')"
    )


_FIRST = [
    """CREATE TABLE events (
        run_id TEXT NOT NULL,
        seq INTEGER NOT NULL,
        kind TEXT NOT NULL,
        version INTEGER NOT NULL,
        time TEXT NOT NULL,
        step INTEGER NOT NULL,
        facts TEXT NOT NULL,
        body TEXT,
        salt BLOB,
        digest BLOB NOT NULL,
        hash BLOB NOT NULL,
        PRIMARY KEY (run_id, seq)
    )""",
    "CREATE INDEX run_starts ON events (time) WHERE kind = 'run_started'",
    "CREATE INDEX run_ends ON events (run_id) WHERE kind = 'run_ended'",
    """CREATE INDEX call_results ON events (run_id, json_extract(facts, '$.call'))
        WHERE kind = 'result'""",
    f"""CREATE VIEW runs AS SELECT
        s.run_id AS id,
        {_fact("s", "agent")} AS agent,
        coalesce({_fact("e", "status")}, 'running') AS status,
        {_body("s", "prompt")} AS prompt,
        {_body("e", "answer")} AS answer,
        {_body("e", "cause")} AS cause,
        {_fact("s", "external_id")} AS external_id,
        {_fact("s", "parent_id")} AS parent_id,
        s.time AS started_at,
        e.time AS ended_at,
        (SELECT count(*) FROM events d WHERE d.run_id = s.run_id AND d.kind = 'decision') AS steps,
        {_total("input_tokens")} AS input_tokens,
        {_total("output_tokens")} AS output_tokens,
        {_total("cost")} AS cost
        FROM events s LEFT JOIN events e ON e.run_id = s.run_id AND e.kind = 'run_ended'
        WHERE s.kind = 'run_started'""",
    f"""CREATE VIEW decisions AS SELECT
        d.run_id,
        d.step,
        {_fact("d", "action")} AS action,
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
        d.time AS decided_at
        FROM events d WHERE d.kind = 'decision'""",
    f"""CREATE VIEW tool_calls AS SELECT
        c.run_id,
        c.step,
        {_fact("c", "call")} AS call_id,
        {_fact("c", "tool")} AS tool,
        {_fact("c", "effect")} AS effect,
        json_extract(c.body, '$.arguments') AS arguments,
        json_extract(c.body, '$.sources') AS sources,
        {_fact("c", "verdict")} AS verdict,
        {_fact("c", "rule")} AS rule,
        coalesce({_fact("r", "status")}, 'running') AS status,
        {_body("r", "value")} AS result,
        {_fact("r", "duration_ms")} AS duration_ms,
        c.time AS called_at
        FROM events c LEFT JOIN events r
            ON r.run_id = c.run_id AND r.kind = 'result'
            AND {_fact("r", "call")} = {_fact("c", "call")}
        WHERE c.kind = 'call'""",
]

MIGRATIONS = [_FIRST]
