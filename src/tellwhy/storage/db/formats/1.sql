-- Released. `verify` compares this text with a journal's own, so not even a space may change.

CREATE TABLE events (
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
    );

CREATE INDEX run_starts ON events (coalesce(json_extract(facts, '$.imported_at'), time))
        WHERE kind = 'run_started';

CREATE INDEX judgements ON events (run_id) WHERE kind = 'feedback';

CREATE INDEX corrections ON events (run_id) WHERE kind = 'correction';

CREATE INDEX run_turns ON events (run_id, seq) WHERE (kind = 'queued' OR kind = 'waiting' OR kind = 'resumed' OR kind = 'run_ended');

CREATE INDEX results ON events (run_id, json_extract(facts, '$.call'), seq) WHERE kind = 'result';

CREATE INDEX rechecks ON events (run_id, json_extract(facts, '$.call'), seq) WHERE kind = 'call' AND json_extract(facts, '$.recheck') IS NOT NULL;

CREATE UNIQUE INDEX turns
        ON events (json_extract(facts, '$.conversation'), json_extract(facts, '$.turn'))
        WHERE kind = 'run_started' AND json_extract(facts, '$.conversation') IS NOT NULL;

CREATE INDEX situations ON events (json_extract(facts, '$.situation'), time)
        WHERE kind = 'decision' AND json_extract(facts, '$.situation') IS NOT NULL;

CREATE INDEX recall_events ON events (run_id) WHERE kind = 'recall';

CREATE TABLE memories (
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
    );

CREATE INDEX memories_in_turn ON memories (scope, seq);

CREATE INDEX memory_revisions ON memories (scope, revision);

CREATE INDEX memory_hashes ON memories (scope, content_hash);

CREATE INDEX memory_subjects ON memories (scope, about) WHERE about IS NOT NULL;

CREATE TABLE summaries (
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
    );

CREATE INDEX newest_runs ON summaries (recorded_at, id);

CREATE INDEX changed_runs ON summaries (changed_at);

CREATE INDEX offspring ON summaries (parent_id) WHERE parent_id IS NOT NULL;

CREATE INDEX unsettled_runs ON summaries (id) WHERE unsettled > 0;

CREATE INDEX open_runs ON summaries (status) WHERE status IN ('queued', 'running', 'waiting');

CREATE TABLE tallies (
        hour TEXT NOT NULL,
        agent TEXT NOT NULL,
        measure TEXT NOT NULL,
        subject TEXT NOT NULL,
        outcome TEXT NOT NULL,
        bucket INTEGER NOT NULL,
        times INTEGER NOT NULL,
        total REAL NOT NULL,
        PRIMARY KEY (hour, agent, measure, subject, outcome, bucket)
    ) WITHOUT ROWID;

CREATE TABLE vault (
        run_id TEXT NOT NULL,
        placeholder TEXT NOT NULL,
        sealed BLOB NOT NULL,
        PRIMARY KEY (run_id, placeholder)
    ) WITHOUT ROWID;

CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE spans (
        trace TEXT NOT NULL,
        id TEXT NOT NULL,
        received_at TEXT NOT NULL,
        taken INTEGER NOT NULL,
        span TEXT NOT NULL,
        PRIMARY KEY (trace, id)
    );

CREATE TABLE trace_runs (run_id TEXT PRIMARY KEY, trace TEXT NOT NULL) WITHOUT ROWID;

CREATE INDEX runs_of_traces ON trace_runs (trace);

CREATE TABLE leases (
        run_id TEXT PRIMARY KEY,
        token TEXT NOT NULL,
        holder TEXT NOT NULL,
        expires REAL NOT NULL,
        cancel TEXT
    ) WITHOUT ROWID;

CREATE TABLE wakeups (
        run_id TEXT PRIMARY KEY,
        queue TEXT NOT NULL,
        token TEXT NOT NULL,
        since REAL NOT NULL,
        due REAL
    ) WITHOUT ROWID;

CREATE INDEX due_wakeups ON wakeups (queue, due);

CREATE VIEW runs AS SELECT
        s.run_id AS id,
        json_extract(s.facts, '$.agent') AS agent,
        coalesce(json_extract(e.facts, '$.status'),
            CASE WHEN e.seq IS NULL THEN json_extract(s.facts, '$.status') END, 'running') AS status,
        json_text(s.body, '$.prompt') AS prompt,
        json_text(e.body, '$.answer') AS answer,
        json_text(e.body, '$.cause') AS cause,
        json_text(s.body, '$.external_id') AS external_id,
        json_extract(s.facts, '$.parent_id') AS parent_id,
        json_extract(s.facts, '$.parent_step') AS parent_step,
        json_text(s.body, '$.conversation') AS conversation,
        CASE WHEN json_extract(s.facts, '$.untimed') IS NULL THEN s.time END AS started_at,
        CASE e.kind WHEN 'run_ended' THEN CASE WHEN json_extract(e.facts, '$.untimed') IS NULL THEN e.time END END AS ended_at,
        coalesce(json_extract(s.facts, '$.imported_at'), s.time) AS recorded_at,
        json_extract(s.facts, '$.imported') AS imported,
        (SELECT min(json_extract(d.facts, '$.confidence')) FROM events d
            WHERE d.run_id = s.run_id AND d.kind = 'decision') AS confidence,
        (SELECT count(*) FROM json_each(e.facts, '$.findings') k) AS findings,
        (SELECT count(*) FROM events d WHERE d.run_id = s.run_id AND d.kind = 'decision') AS steps,
        (SELECT CASE WHEN count(json_extract(d.facts, '$.input_tokens')) = count(*) THEN sum(json_extract(d.facts, '$.input_tokens')) END FROM events d WHERE d.run_id = s.run_id AND (d.kind IN ('decision', 'vote') OR d.kind = 'cut' AND json_extract(d.facts, '$.model') IS NOT NULL)) AS input_tokens,
        (SELECT CASE WHEN count(json_extract(d.facts, '$.output_tokens')) = count(*) THEN sum(json_extract(d.facts, '$.output_tokens')) END FROM events d WHERE d.run_id = s.run_id AND (d.kind IN ('decision', 'vote') OR d.kind = 'cut' AND json_extract(d.facts, '$.model') IS NOT NULL)) AS output_tokens,
        (SELECT CASE WHEN count(json_extract(d.facts, '$.cost')) = count(*) THEN sum(json_extract(d.facts, '$.cost')) END FROM events d WHERE d.run_id = s.run_id AND (d.kind IN ('decision', 'vote') OR d.kind = 'cut' AND json_extract(d.facts, '$.model') IS NOT NULL)) AS cost
        FROM events s LEFT JOIN events e ON e.run_id = s.run_id AND e.seq = (
            SELECT max(t.seq) FROM events t WHERE t.run_id = s.run_id AND (t.kind = 'queued' OR t.kind = 'waiting' OR t.kind = 'resumed' OR t.kind = 'run_ended'))
        WHERE s.kind = 'run_started';

CREATE VIEW decisions AS SELECT
        d.run_id,
        d.step,
        json_text(d.facts, '$.action') AS action,
        json_extract(d.facts, '$.state') AS state,
        json_extract(d.facts, '$.via') AS via,
        json_text(d.body, '$.explanation.reason') AS reason,
        json_text(d.body, '$.explanation.reason_method') AS reason_method,
        json_extract(d.facts, '$.confidence') AS confidence,
        json_extract(d.facts, '$.confidence_method') AS confidence_method,
        json_text(d.body, '$.explanation.alternatives') AS alternatives,
        json_text(d.body, '$.explanation.alternatives_method') AS alternatives_method,
        json_text(d.body, '$.explanation.understanding') AS understanding,
        json_text(d.body, '$.explanation.plan') AS plan,
        json_text(d.body, '$.text') AS text,
        json_extract(d.facts, '$.model') AS model,
        json_extract(d.facts, '$.input_tokens') AS input_tokens,
        json_extract(d.facts, '$.output_tokens') AS output_tokens,
        json_extract(d.facts, '$.cost') AS cost,
        json_extract(d.facts, '$.duration_ms') AS duration_ms,
        CASE WHEN json_extract(d.facts, '$.untimed') IS NULL THEN d.time END AS decided_at
        FROM events d WHERE d.kind = 'decision';

CREATE VIEW tool_calls AS SELECT
        c.run_id,
        c.step,
        json_extract(c.facts, '$.call') AS call_id,
        json_text(c.facts, '$.tool') AS tool,
        json_extract(c.facts, '$.effect') AS effect,
        json_extract(c.body, '$.arguments') AS arguments,
        json_extract(c.body, '$.sources') AS sources,
        json_extract(c.facts, '$.verdict') AS verdict,
        json_extract(c.facts, '$.rule') AS rule,
        json_text(c.body, '$.reason') AS rule_reason,
        json_extract(c.facts, '$.would_be') AS would_be,
        json_extract(c.facts, '$.would_rule') AS would_rule,
        coalesce(CASE WHEN json_extract(r.facts, '$.stubbed') = 1 THEN 'stubbed' END, json_extract(r.facts, '$.status'),
            CASE WHEN json_extract(c.facts, '$.started') = 1 THEN 'running' ELSE 'waiting' END) AS status,
        json_text(r.body, '$.value') AS result,
        json_extract(r.facts, '$.duration_ms') AS duration_ms,
        CASE WHEN json_extract(c.facts, '$.untimed') IS NULL THEN c.time END AS called_at,
        coalesce(json_extract(c.facts, '$.started'), 0) AS started,
        (SELECT json_extract(v.facts, '$.instructions') FROM events v WHERE v.run_id = c.run_id AND v.seq = coalesce((SELECT max(t.seq) FROM events t WHERE t.run_id = c.run_id AND t.seq < c.seq AND (t.kind = 'queued' OR t.kind = 'waiting' OR t.kind = 'resumed' OR t.kind = 'run_ended') AND t.kind = 'resumed'), 1)) AS instructions_version,
        (SELECT json_extract(v.facts, '$.policy') FROM events v WHERE v.run_id = c.run_id AND v.seq = coalesce((SELECT max(t.seq) FROM events t WHERE t.run_id = c.run_id AND t.seq < c.seq AND (t.kind = 'queued' OR t.kind = 'waiting' OR t.kind = 'resumed' OR t.kind = 'run_ended') AND t.kind = 'resumed'), 1)) AS policy_version
        FROM events c LEFT JOIN events r
            ON r.run_id = c.run_id AND r.seq = (SELECT max(l.seq) FROM events l WHERE l.run_id = c.run_id AND l.seq > c.seq AND l.kind = 'result' AND json_extract(l.facts, '$.call') = json_extract(c.facts, '$.call'))
        WHERE c.kind = 'call' AND (SELECT max(l.seq) FROM events l WHERE l.run_id = c.run_id AND l.seq > c.seq AND l.kind = 'call' AND json_extract(l.facts, '$.recheck') IS NOT NULL AND json_extract(l.facts, '$.call') = json_extract(c.facts, '$.call')) IS NULL;

CREATE VIEW answers AS SELECT
        a.run_id,
        a.step,
        json_extract(a.facts, '$.call') AS call_id,
        json_text(a.facts, '$.tool') AS tool,
        json_extract(a.facts, '$.answer') AS answer,
        json_text(a.body, '$.by') AS answered_by,
        json_text(a.body, '$.note') AS note,
        q.time AS asked_at,
        a.time AS answered_at
        FROM events a JOIN events q ON q.run_id = a.run_id AND q.seq = json_extract(a.facts, '$.to')
        WHERE a.kind = 'answer';

CREATE VIEW findings AS SELECT
        e.run_id,
        json_extract(f.value, '$.step') AS step,
        json_extract(f.value, '$.kind') AS kind,
        json_extract(f.value, '$.layer') AS layer,
        json_text(f.value, '$.message') AS message,
        json_extract(f.value, '$.evidence') AS evidence,
        json_extract(f.value, '$.advice') AS advice
        FROM events e JOIN json_each(e.body, '$.findings') f ON true WHERE (e.kind = 'queued' OR e.kind = 'waiting' OR e.kind = 'resumed' OR e.kind = 'run_ended') AND json_extract(e.facts, '$.findings') IS NOT NULL AND e.seq = (
    SELECT max(t.seq) FROM events t WHERE t.run_id = e.run_id AND (t.kind = 'queued' OR t.kind = 'waiting' OR t.kind = 'resumed' OR t.kind = 'run_ended'))
        UNION ALL SELECT e.run_id, NULL, k.value, NULL, NULL, NULL, NULL
        FROM events e JOIN json_each(e.facts, '$.findings') k ON true
        WHERE e.body IS NULL AND (e.kind = 'queued' OR e.kind = 'waiting' OR e.kind = 'resumed' OR e.kind = 'run_ended') AND json_extract(e.facts, '$.findings') IS NOT NULL AND e.seq = (
    SELECT max(t.seq) FROM events t WHERE t.run_id = e.run_id AND (t.kind = 'queued' OR t.kind = 'waiting' OR t.kind = 'resumed' OR t.kind = 'run_ended'));

CREATE VIEW feedback AS SELECT
        f.run_id,
        nullif(f.step, 0) AS step,
        json_extract(f.facts, '$.good') AS good,
        json_text(f.body, '$.by') AS judged_by,
        json_text(f.body, '$.note') AS note,
        f.time AS judged_at
        FROM events f WHERE f.kind = 'feedback';

CREATE VIEW reflections AS SELECT
        r.run_id,
        json_extract(r.facts, '$.outcome') AS outcome,
        json_extract(r.facts, '$.goal_score') AS goal_score,
        json_extract(r.facts, '$.efficiency_score') AS efficiency_score,
        json_extract(r.facts, '$.root_step') AS root_step,
        json_extract(r.facts, '$.component') AS component,
        json_text(r.body, '$.root_cause.description') AS root_cause,
        json_extract(r.body, '$.issues') AS issues,
        json_extract(r.facts, '$.model') AS model,
        r.time AS reflected_at
        FROM events r WHERE r.kind = 'reflection' AND r.seq = (
            SELECT max(l.seq) FROM events l WHERE l.run_id = r.run_id AND l.kind = 'reflection');

CREATE VIEW recalls AS SELECT
        e.run_id,
        e.step,
        json_text(e.body, '$.query') AS query,
        json_extract(m.value, '$.id') AS memory_id,
        json_text(m.value, '$.text') AS text,
        json_extract(m.value, '$.trust') AS trust,
        json_extract(m.value, '$.score') AS score,
        json_extract(m.value, '$.why') AS why,
        json_extract(e.facts, '$.duration_ms') AS duration_ms,
        e.time AS recalled_at
        FROM events e LEFT JOIN json_each(e.body, '$.memories') m ON true
        WHERE e.kind = 'recall';

CREATE VIEW flight_events AS SELECT
        t.run_id || '-' || t.call_id AS id,
        t.called_at AS timestamp,
        json_extract(s.facts, '$.agent') AS agent_id,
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
        FROM tool_calls t JOIN events s ON s.run_id = t.run_id AND s.seq = 1;
