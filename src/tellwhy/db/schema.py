"""The tables and the public views. A change to either is a new entry in `MIGRATIONS`."""

APPLICATION_ID = 0x54574859  # "TWHY", which marks a SQLite file as ours


def _fact(event: str, name: str) -> str:
    return f"json_extract({event}.facts, '$.{name}')"


def _body(event: str, path: str) -> str:
    return _field(f"{event}.body", path)


def _field(json: str, path: str) -> str:
    """A string as text, and a structure as JSON.

    Decoded, half a surrogate pair is invalid UTF-8 and NUL ends the text, so both stay escaped.
    """
    unambiguous = rf"replace({json}, '\\', '\u005c')"
    escaped = rf"replace(replace({unambiguous}, '\ud', '\\ud'), '\u0000', '\\u0000')"
    return (
        f"CASE json_type({json}, '$.{path}')"
        f" WHEN 'text' THEN json_extract({escaped}, '$.{path}')"
        " WHEN 'true' THEN 'true' WHEN 'false' THEN 'false'"
        f" ELSE CAST(json_extract({json}, '$.{path}') AS TEXT) END"
    )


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


def _among(event: str, *kinds: str) -> str:
    """SQLite uses a partial index only for a condition that is spelt as the index's is."""
    return "(" + " OR ".join(f"{event}kind = '{kind}'" for kind in kinds) + ")"


_TURNS = ("waiting", "resumed", "run_ended")
_OF_CALLS = ("call", "result")


def _latest(kind: str) -> str:
    """The seq of the last event of a kind that follows `c` and is about the same call."""
    return (
        f"(SELECT max(l.seq) FROM events l WHERE l.run_id = c.run_id AND l.seq > c.seq"
        f" AND {_among('l.', *_OF_CALLS)} AND l.kind = '{kind}'"
        f" AND {_fact('l', 'call')} = {_fact('c', 'call')})"
    )


def _version(name: str) -> str:
    """As it stood at call `c`: a run may be resumed under a newer one."""
    return (
        f"(SELECT {_fact('v', name)} FROM events v WHERE v.run_id = c.run_id AND v.seq = coalesce("
        f"(SELECT max(t.seq) FROM events t WHERE t.run_id = c.run_id AND t.seq < c.seq"
        f" AND {_among('t.', *_TURNS)} AND t.kind = 'resumed'), 1))"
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
    """CREATE INDEX run_starts ON events (coalesce(json_extract(facts, '$.imported_at'), time))
        WHERE kind = 'run_started'""",
    "CREATE INDEX judgements ON events (run_id) WHERE kind = 'feedback'",
    "CREATE INDEX corrections ON events (run_id) WHERE kind = 'correction'",
    f"CREATE INDEX run_turns ON events (run_id, seq) WHERE {_among('', *_TURNS)}",
    f"""CREATE INDEX call_events ON events (run_id, json_extract(facts, '$.call'), seq)
        WHERE {_among("", *_OF_CALLS)}""",
    """CREATE UNIQUE INDEX turns
        ON events (json_extract(facts, '$.conversation'), json_extract(facts, '$.turn'))
        WHERE kind = 'run_started' AND json_extract(facts, '$.conversation') IS NOT NULL""",
    """CREATE INDEX situations ON events (json_extract(facts, '$.situation'), time)
        WHERE kind = 'decision' AND json_extract(facts, '$.situation') IS NOT NULL""",
    "CREATE INDEX recall_events ON events (run_id) WHERE kind = 'recall'",
    """CREATE TABLE memories (
        seq INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        scope TEXT NOT NULL,
        revision INTEGER NOT NULL,
        kind TEXT NOT NULL,
        trust TEXT NOT NULL,
        superseded_by TEXT,
        forgotten_at TEXT,
        conversation TEXT,
        about TEXT,
        source_run TEXT,
        source_step INTEGER,
        created_at TEXT NOT NULL,
        content_hash TEXT NOT NULL,
        times_written INTEGER NOT NULL DEFAULT 1,
        access_count INTEGER NOT NULL DEFAULT 0,
        metadata TEXT NOT NULL,
        entities TEXT NOT NULL,
        summary TEXT NOT NULL,
        text TEXT NOT NULL,
        terms BLOB NOT NULL,
        embedder TEXT,
        vector BLOB
    )""",
    "CREATE INDEX memories_in_turn ON memories (scope, seq)",
    "CREATE INDEX memory_revisions ON memories (scope, revision)",
    "CREATE INDEX memory_hashes ON memories (scope, content_hash)",
    "CREATE INDEX memory_subjects ON memories (scope, about) WHERE about IS NOT NULL",
    """CREATE TABLE summaries (
        id TEXT PRIMARY KEY,
        agent TEXT NOT NULL,
        status TEXT NOT NULL,
        parent_id TEXT,
        is_child INTEGER NOT NULL,
        imported INTEGER NOT NULL,
        recorded_at TEXT NOT NULL,
        active_at TEXT NOT NULL,
        changed_at TEXT NOT NULL,
        counted INTEGER NOT NULL,
        steps INTEGER NOT NULL,
        blocked INTEGER NOT NULL,
        failures INTEGER NOT NULL,
        unsettled INTEGER NOT NULL,
        answered INTEGER NOT NULL,
        judged TEXT,
        findings TEXT NOT NULL,
        fault_step INTEGER,
        seconds REAL,
        slowest_step INTEGER,
        slowest_seconds REAL,
        tokens INTEGER,
        cost REAL,
        lost TEXT,
        request TEXT NOT NULL,
        words TEXT NOT NULL
    )""",
    "CREATE INDEX newest_runs ON summaries (recorded_at, id)",
    "CREATE INDEX changed_runs ON summaries (changed_at)",
    "CREATE INDEX offspring ON summaries (parent_id) WHERE parent_id IS NOT NULL",
    "CREATE INDEX unsettled_runs ON summaries (id) WHERE unsettled > 0",
    "CREATE INDEX open_runs ON summaries (status) WHERE status IN ('queued', 'running', 'waiting')",
    """CREATE TABLE tallies (
        hour TEXT NOT NULL,
        agent TEXT NOT NULL,
        measure TEXT NOT NULL,
        subject TEXT NOT NULL,
        outcome TEXT NOT NULL,
        bucket INTEGER NOT NULL,
        times INTEGER NOT NULL,
        total REAL NOT NULL,
        PRIMARY KEY (hour, agent, measure, subject, outcome, bucket)
    ) WITHOUT ROWID""",
    """CREATE TABLE vault (
        run_id TEXT NOT NULL,
        placeholder TEXT NOT NULL,
        sealed BLOB NOT NULL,
        PRIMARY KEY (run_id, placeholder)
    ) WITHOUT ROWID""",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
    """CREATE TABLE spans (
        trace TEXT NOT NULL,
        id TEXT NOT NULL,
        received_at TEXT NOT NULL,
        taken INTEGER NOT NULL,
        span TEXT NOT NULL,
        PRIMARY KEY (trace, id)
    )""",
    "CREATE TABLE trace_runs (run_id TEXT PRIMARY KEY, trace TEXT NOT NULL) WITHOUT ROWID",
    "CREATE INDEX runs_of_traces ON trace_runs (trace)",
    """CREATE TABLE leases (
        run_id TEXT PRIMARY KEY,
        token TEXT NOT NULL,
        holder TEXT NOT NULL,
        expires REAL NOT NULL,
        cancel TEXT
    ) WITHOUT ROWID""",
    f"""CREATE VIEW runs AS SELECT
        s.run_id AS id,
        {_fact("s", "agent")} AS agent,
        coalesce({_fact("e", "status")}, 'running') AS status,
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
        coalesce(json_array_length(e.facts, '$.findings'), 0) AS findings,
        (SELECT count(*) FROM events d WHERE d.run_id = s.run_id AND d.kind = 'decision') AS steps,
        {_total("input_tokens")} AS input_tokens,
        {_total("output_tokens")} AS output_tokens,
        {_total("cost")} AS cost
        FROM events s LEFT JOIN events e ON e.run_id = s.run_id AND e.seq = (
            SELECT max(t.seq) FROM events t WHERE t.run_id = s.run_id AND {_among("t.", *_TURNS)})
        WHERE s.kind = 'run_started'""",
    f"""CREATE VIEW decisions AS SELECT
        d.run_id,
        d.step,
        {_fact("d", "action")} AS action,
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
        {_fact("c", "tool")} AS tool,
        {_fact("c", "effect")} AS effect,
        json_extract(c.body, '$.arguments') AS arguments,
        json_extract(c.body, '$.sources') AS sources,
        {_fact("c", "verdict")} AS verdict,
        {_fact("c", "rule")} AS rule,
        {_body("c", "reason")} AS rule_reason,
        {_fact("c", "would_be")} AS would_be,
        {_fact("c", "would_rule")} AS would_rule,
        coalesce(CASE WHEN {_fact("r", "stubbed")} THEN 'stubbed' END, {_fact("r", "status")},
            CASE WHEN {_fact("c", "started")} THEN 'running' ELSE 'waiting' END) AS status,
        {_body("r", "value")} AS result,
        {_fact("r", "duration_ms")} AS duration_ms,
        {_time("c")} AS called_at,
        coalesce({_fact("c", "started")}, 0) AS started,
        {_version("instructions")} AS instructions_version,
        {_version("policy")} AS policy_version
        FROM events c LEFT JOIN events r
            ON r.run_id = c.run_id AND r.seq = {_latest("result")}
        WHERE c.kind = 'call' AND {_latest("call")} IS NULL""",
    f"""CREATE VIEW answers AS SELECT
        a.run_id,
        a.step,
        {_fact("a", "call")} AS call_id,
        {_fact("a", "tool")} AS tool,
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
        k.value AS kind,
        json_extract(f.value, '$.layer') AS layer,
        {_field("f.value", "message")} AS message,
        json_extract(f.value, '$.evidence') AS evidence,
        json_extract(f.value, '$.advice') AS advice
        FROM events e JOIN json_each(e.facts, '$.findings') k
            LEFT JOIN json_each(e.body, '$.findings') f ON f.key = k.key
        WHERE {_among("e.", *_TURNS)} AND {_fact("e", "findings")} IS NOT NULL AND e.seq = (
            SELECT max(t.seq) FROM events t
            WHERE t.run_id = e.run_id AND {_among("t.", *_TURNS)})""",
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
        {_field("m.value", "text")} AS text,
        json_extract(m.value, '$.trust') AS trust,
        json_extract(m.value, '$.score') AS score,
        json_extract(m.value, '$.why') AS why,
        {_fact("e", "duration_ms")} AS duration_ms,
        e.time AS recalled_at
        FROM events e LEFT JOIN json_each(e.body, '$.memories') m WHERE e.kind = 'recall'""",
    f"""CREATE VIEW flight_events AS SELECT
        t.run_id || '-' || t.call_id AS id,
        t.called_at AS timestamp,
        {_fact("s", "agent")} AS agent_id,
        t.tool AS tool_name,
        t.arguments,
        CASE WHEN t.verdict IS NULL THEN NULL
            WHEN t.started OR t.status = 'stubbed' THEN 'ALLOWED'
            WHEN t.status = 'waiting' THEN 'PENDING' ELSE 'BLOCKED' END AS policy_verdict,
        CASE WHEN NOT t.started AND t.status != 'stubbed' THEN t.rule_reason END
            AS violation_reason,
        t.run_id,
        t.step,
        t.rule,
        t.status
        FROM tool_calls t JOIN events s ON s.run_id = t.run_id AND s.seq = 1""",
]

MIGRATIONS = [_FIRST]
