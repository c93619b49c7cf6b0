"""The tables. A change to them or to a view is a new entry in `MIGRATIONS`."""

import re
from collections.abc import Iterator

from tellwhy.db.views import TURNS, VIEWS, among, rechecks, results

_BY_CALL = "run_id, json_extract(facts, '$.call'), seq"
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
    f"CREATE INDEX run_turns ON events (run_id, seq) WHERE {among('', *TURNS)}",
    f"CREATE INDEX results ON events ({_BY_CALL}) WHERE {results('')}",
    f"CREATE INDEX rechecks ON events ({_BY_CALL}) WHERE {rechecks('')}",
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
    """CREATE TABLE wakeups (
        run_id TEXT PRIMARY KEY,
        queue TEXT NOT NULL,
        token TEXT NOT NULL,
        since REAL NOT NULL,
        due REAL
    ) WITHOUT ROWID""",
    "CREATE INDEX due_wakeups ON wakeups (queue, due)",
    *VIEWS,
]

MIGRATIONS = [_FIRST]


def migrations(version: int = 0) -> Iterator[str]:
    """The statements that bring a journal from that version to today's."""
    return (statement for migration in MIGRATIONS[version:] for statement in migration)


def names(kind: str) -> list[str]:
    """Of every TABLE, INDEX or VIEW."""
    found = (re.match(rf"CREATE (?:UNIQUE )?{kind} (\w+)", one) for one in migrations())
    return [*dict.fromkeys(match[1] for match in found if match)]
