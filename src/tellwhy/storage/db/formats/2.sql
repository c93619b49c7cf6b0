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
        (SELECT json_extract(v.facts, '$.policy') FROM events v WHERE v.run_id = c.run_id AND v.seq = coalesce((SELECT max(t.seq) FROM events t WHERE t.run_id = c.run_id AND t.seq < c.seq AND (t.kind = 'queued' OR t.kind = 'waiting' OR t.kind = 'resumed' OR t.kind = 'run_ended') AND t.kind = 'resumed'), 1)) AS policy_version,
        CASE WHEN json_extract(c.facts, '$.inherited') IS NULL THEN 0 ELSE 1 END AS inherited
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

-- The memories that are facts, which a later statement may change.
CREATE TABLE memory_facts (
        memory_id TEXT PRIMARY KEY,
        scope TEXT NOT NULL,
        standing INTEGER NOT NULL,
        amended_by TEXT NOT NULL,
        quote TEXT
    ) WITHOUT ROWID;

CREATE INDEX facts_of_scopes ON memory_facts (scope);

INSERT INTO memory_facts SELECT id, scope, 1, '', NULL FROM memories
        WHERE trust = 'high' AND forgotten_at IS NULL AND (kind = 'entity' AND source_run IS NOT NULL
        OR length(text) < 240 AND (text LIKE 'The user is %' OR text LIKE '用户对%'));

-- What memories say of entities. A value whose key is an entity's is a relation.
CREATE TABLE entity_values (
        memory_id TEXT NOT NULL,
        created_at TEXT NOT NULL,
        place INTEGER NOT NULL,
        scope TEXT NOT NULL,
        entity TEXT NOT NULL,
        entity_key TEXT NOT NULL,
        attribute TEXT NOT NULL,
        value TEXT NOT NULL,
        value_key TEXT NOT NULL,
        adds INTEGER NOT NULL,
        trust TEXT NOT NULL,
        source_run TEXT,
        source_step INTEGER,
        PRIMARY KEY (memory_id, created_at, place)
    ) WITHOUT ROWID;

CREATE INDEX values_of_entities ON entity_values (scope, entity_key, created_at);

CREATE INDEX entities_by_value ON entity_values (scope, value_key, created_at);

-- How the name on an answer is known.
CREATE OR REPLACE VIEW answers AS SELECT
        a.run_id,
        a.step,
        json_extract(a.facts, '$.call') AS call_id,
        json_text(a.facts, '$.tool') AS tool,
        json_extract(a.facts, '$.answer') AS answer,
        json_text(a.body, '$.by') AS answered_by,
        json_text(a.body, '$.note') AS note,
        q.time AS asked_at,
        a.time AS answered_at,
        json_extract(a.facts, '$.known_by') AS known_by
        FROM events a JOIN events q ON q.run_id = a.run_id AND q.seq = json_extract(a.facts, '$.to')
        WHERE a.kind = 'answer';

CREATE INDEX latest_answers ON events (time) WHERE kind = 'answer';

-- Format 1 counted a run each time that it ended, and a call for each result. So count anew, as
-- `rollups.standing` does, up to each run's `counted`. The old totals wait under the hour '-'.
DELETE FROM tallies WHERE hour != '' AND measure IN ('run', 'finding', 'step', 'verdict', 'call');

UPDATE tallies SET hour = '-' WHERE measure IN ('run', 'finding', 'step', 'verdict', 'call');

INSERT INTO tallies WITH
    bounds (seconds) AS (VALUES (0.005), (0.025), (0.1), (0.25), (0.5), (1), (2.5), (5), (10), (30),
        (60), (120), (300), (900)),
    starts AS (SELECT s.*, e.time, e.facts FROM summaries s
        JOIN events e ON e.run_id = s.id AND e.seq = 1),
    calls AS (SELECT s.id, s.agent, s.imported, c.step, c.time, c.facts, r.facts AS result
        FROM summaries s JOIN events c ON c.run_id = s.id AND c.kind = 'call' AND c.seq <= s.counted
        LEFT JOIN events r ON r.run_id = s.id AND r.seq = (SELECT max(l.seq) FROM events l
            WHERE l.run_id = s.id AND l.seq > c.seq AND l.seq <= s.counted AND l.kind = 'result'
            AND json_extract(l.facts, '$.call') = json_extract(c.facts, '$.call'))
        WHERE json_extract(c.facts, '$.inherited') IS NULL AND (SELECT max(l.seq) FROM events l
            WHERE l.run_id = s.id AND l.seq > c.seq AND l.seq <= s.counted AND l.kind = 'call'
            AND json_extract(l.facts, '$.recheck') IS NOT NULL
            AND json_extract(l.facts, '$.call') = json_extract(c.facts, '$.call')) IS NULL),
    steps AS (SELECT s.id, s.agent, d.step, d.time, json_extract(d.facts, '$.duration_ms') AS took
        FROM summaries s JOIN events d ON d.run_id = s.id AND d.kind = 'decision'
        WHERE d.seq <= s.counted AND json_extract(d.facts, '$.inherited') IS NULL
            AND (d.step < s.steps OR s.status NOT IN ('queued', 'running', 'waiting'))
        UNION ALL SELECT id, agent, step, NULL, json_extract(result, '$.duration_ms') FROM calls),
    counts (time, agent, measure, subject, outcome, seconds) AS (
        SELECT time, agent, 'run', '', status, seconds FROM starts
            WHERE status NOT IN ('queued', 'running', 'waiting')
        UNION ALL SELECT s.time, s.agent, 'finding', k.value, '', NULL FROM starts s
            JOIN events e ON e.run_id = s.id AND e.seq = (SELECT max(t.seq) FROM events t
                WHERE t.run_id = s.id AND t.seq <= s.counted AND (t.kind = 'queued' OR t.kind = 'waiting' OR t.kind = 'resumed' OR t.kind = 'run_ended'))
            JOIN json_each(e.facts, '$.findings') k ON true
        UNION ALL SELECT max(time), agent, 'step', '', '', sum(took) / 1000.0 FROM steps
            GROUP BY id, agent, step HAVING max(time) IS NOT NULL
        UNION ALL SELECT time, agent, 'verdict', json_text(facts, '$.tool'),
            json_extract(facts, '$.verdict'), NULL FROM calls
            WHERE json_extract(facts, '$.verdict') IS NOT NULL
        UNION ALL SELECT time, agent, 'call',
            coalesce((SELECT min(subject) FROM tallies t WHERE t.hour = '-' AND t.agent = calls.agent
                AND t.measure = 'call' AND t.subject = json_text(facts, '$.tool')), '(unknown)'),
            CASE WHEN json_extract(result, '$.status') = 'unknown' AND imported = 1 THEN 'unrecorded'
                WHEN json_extract(result, '$.stubbed') = 1 THEN 'stubbed'
                ELSE json_extract(result, '$.status') END,
            json_extract(result, '$.duration_ms') / 1000.0 FROM calls WHERE result IS NOT NULL
        UNION ALL SELECT e.time, s.agent, 'version', json_extract(e.facts, '$.instructions'),
            coalesce(json_extract(e.facts, '$.policy'), ''), NULL
            FROM summaries s JOIN events e ON e.run_id = s.id AND e.seq <= s.counted
            WHERE e.kind IN ('run_started', 'resumed') AND (s.parent_id IS NULL OR s.is_child = 1)
                AND json_extract(e.facts, '$.instructions') IS NOT NULL)
    SELECT hour, agent, measure, subject, outcome, bucket, count(*), coalesce(sum(seconds), 0)
    FROM (SELECT substr(time, 1, 13) AS hour, agent, measure, subject, outcome, seconds,
        CASE WHEN seconds IS NULL THEN -1
            ELSE (SELECT count(*) FROM bounds b WHERE b.seconds < counts.seconds) END AS bucket
        FROM counts) placed
    GROUP BY 1, 2, 3, 4, 5, 6;

INSERT INTO tallies SELECT '', agent, measure, subject, outcome, bucket, sum(times), sum(total)
    FROM tallies WHERE hour > '-' AND measure IN ('run', 'finding', 'step', 'verdict', 'call')
    GROUP BY 2, 3, 4, 5, 6;

-- What is left under '-' has been lowered once, which is what that hour stands for from now on.
DELETE FROM tallies WHERE hour = '-' AND times <= (SELECT n.times FROM tallies n
    WHERE n.hour = '' AND n.agent = tallies.agent AND n.measure = tallies.measure
    AND n.subject = tallies.subject AND n.outcome = tallies.outcome AND n.bucket = tallies.bucket);

UPDATE tallies SET times = 1, total = 0 WHERE hour = '-';

UPDATE summaries SET failures = (SELECT count(*) FROM tool_calls t WHERE t.run_id = summaries.id
        AND t.inherited = 0 AND (t.status = 'error' OR t.status = 'unknown' AND imported = 0))
    WHERE failures > 0;

-- A conversation's key, or else the run's own id. It is null until a run of format 1 has been read
-- again, which also puts all its words in place of the few that format 1 kept.
ALTER TABLE summaries ADD COLUMN thread TEXT;

CREATE INDEX threads ON summaries (thread, recorded_at, is_child);

CREATE INDEX flagged_children ON summaries (parent_id, is_child, imported)
        WHERE parent_id IS NOT NULL AND findings != '';

CREATE INDEX evaluations ON events (json_extract(facts, '$.evaluation')) WHERE kind = 'trial';
