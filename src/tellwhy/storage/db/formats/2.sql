-- Facts outlast erasure, so they hold a random key in place of a conversation's name.
CREATE TABLE conversation_keys (
        digest TEXT PRIMARY KEY,
        key TEXT NOT NULL UNIQUE,
        secret_id TEXT NOT NULL
    ) WITHOUT ROWID;

CREATE INDEX conversation_secrets ON conversation_keys (secret_id);

-- A conversation's turns and resumptions form one line: only one may follow each.
CREATE UNIQUE INDEX successors ON events (json_extract(facts, '$.follows'))
        WHERE (kind = 'run_started' OR kind = 'resumed')
        AND json_extract(facts, '$.follows') IS NOT NULL;

-- A situation is a digest of what was said, so it is now in the body.
CREATE INDEX routing_choices ON events (json_extract(body, '$.situation'), time)
        WHERE kind = 'decision' AND json_extract(facts, '$.chose') IS NOT NULL;

-- So is a tool's name that a model made up.
CREATE OR REPLACE VIEW decisions AS SELECT
        d.run_id,
        d.step,
        coalesce(json_text(d.body, '$.action'), json_text(d.facts, '$.action')) AS action,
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

CREATE OR REPLACE VIEW tool_calls AS SELECT
        c.run_id,
        c.step,
        json_extract(c.facts, '$.call') AS call_id,
        coalesce(
            CASE json_extract(c.facts, '$.tool') WHEN '(unknown)' THEN json_text(c.body, '$.tool') END,
            json_text(c.facts, '$.tool')) AS tool,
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

-- A run's totals include the tests of causes that it made itself.
CREATE OR REPLACE VIEW runs AS SELECT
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
        (SELECT CASE WHEN count(json_extract(d.facts, '$.input_tokens')) = count(*) THEN sum(json_extract(d.facts, '$.input_tokens')) END FROM events d WHERE d.run_id = s.run_id AND (d.kind IN ('decision', 'vote') OR d.kind = 'cut' AND json_extract(d.facts, '$.model') IS NOT NULL OR d.kind = 'cause' AND json_extract(d.facts, '$.in_run') IS NOT NULL)) AS input_tokens,
        (SELECT CASE WHEN count(json_extract(d.facts, '$.output_tokens')) = count(*) THEN sum(json_extract(d.facts, '$.output_tokens')) END FROM events d WHERE d.run_id = s.run_id AND (d.kind IN ('decision', 'vote') OR d.kind = 'cut' AND json_extract(d.facts, '$.model') IS NOT NULL OR d.kind = 'cause' AND json_extract(d.facts, '$.in_run') IS NOT NULL)) AS output_tokens,
        (SELECT CASE WHEN count(json_extract(d.facts, '$.cost')) = count(*) THEN sum(json_extract(d.facts, '$.cost')) END FROM events d WHERE d.run_id = s.run_id AND (d.kind IN ('decision', 'vote') OR d.kind = 'cut' AND json_extract(d.facts, '$.model') IS NOT NULL OR d.kind = 'cause' AND json_extract(d.facts, '$.in_run') IS NOT NULL)) AS cost
        FROM events s LEFT JOIN events e ON e.run_id = s.run_id AND e.seq = (
            SELECT max(t.seq) FROM events t WHERE t.run_id = s.run_id AND (t.kind = 'queued' OR t.kind = 'waiting' OR t.kind = 'resumed' OR t.kind = 'run_ended'))
        WHERE s.kind = 'run_started';

-- What calls have spent of each limit. `total` runs over a counter's rows, so a sum reads two.
CREATE TABLE limit_charges (
        counter TEXT NOT NULL,
        charged_at REAL NOT NULL,
        amount TEXT NOT NULL,
        total TEXT NOT NULL,
        run_id TEXT NOT NULL,
        call_id TEXT NOT NULL,
        PRIMARY KEY (counter, charged_at)
    ) WITHOUT ROWID;

CREATE INDEX charges_of_calls ON limit_charges (run_id, call_id);

-- A user's runs. It is made from the body, so erasing leaves no name in it. A damaged body is left out.
CREATE INDEX user_runs ON events ((CASE WHEN json_valid(body) THEN substr(coalesce(
        json_extract(body, '$.user_key'), json_extract(body, '$.user.id')), 1, 513) END), time)
        WHERE kind = 'run_started' AND json_extract(facts, '$.parent_step') IS NULL;

-- The runs of format 1 whose user's id is masked, which only the vault can tell apart.
CREATE INDEX masked_users ON events (time)
        WHERE kind = 'run_started' AND json_extract(facts, '$.parent_step') IS NULL
        AND instr(CASE WHEN json_valid(body) THEN substr(coalesce(
        json_extract(body, '$.user_key'), json_extract(body, '$.user.id')), 1, 513) END, '[') > 0;

-- Images and PDFs, by the SHA-256 that events name them with.
CREATE TABLE files (
        digest TEXT PRIMARY KEY,
        data BLOB NOT NULL
    );

CREATE TABLE file_uses (
        run_id TEXT NOT NULL,
        digest TEXT NOT NULL,
        PRIMARY KEY (run_id, digest)
    ) WITHOUT ROWID;

CREATE INDEX uses_of_files ON file_uses (digest);

-- Calls of another framework, by a keyed digest of what it knows of them when it resumes.
CREATE TABLE call_aliases (
        alias TEXT PRIMARY KEY,
        run_id TEXT NOT NULL,
        place TEXT NOT NULL
    ) WITHOUT ROWID;

CREATE INDEX aliases_of_runs ON call_aliases (run_id);

-- A conversation's key, or else the run's own id. It is null until a run of format 1 has been read
-- again, which also puts all its words in place of the few that format 1 kept.
ALTER TABLE summaries ADD COLUMN thread TEXT;

CREATE INDEX threads ON summaries (thread, recorded_at, is_child);

CREATE INDEX flagged_children ON summaries (parent_id, is_child, imported)
        WHERE parent_id IS NOT NULL AND findings != '';

CREATE INDEX evaluations ON events (json_extract(facts, '$.evaluation')) WHERE kind = 'trial';
