"""What follows from the declarations of the event kinds stays in step with them."""

import hashlib
import runpy
from itertools import islice
from pathlib import Path

from tellwhy.events.event import KINDS
from tellwhy.events.kinds import SQL_TYPES
from tellwhy.storage.db import postgres_dialect, sqlite

ROOT = Path(__file__).parents[2]


def digest(statements):
    return hashlib.sha256(";".join(statements).encode()).hexdigest()


def test_format_1_is_translated_for_sqlite_as_it_was_released():
    """`verify` compares a journal's definitions with these, so a change looks like damage."""
    released = "2aafe9415950d3a197fffaf80973618d89ab4e634a224cea6bf149e5b09ecd3a"

    assert digest(sqlite.statements(0, 1)) == released


def test_format_1_is_translated_for_a_server_as_it_was_released():
    """The release always used pgvector, which is now tried after these statements."""
    released = "01634caa7adc67776fbc5f08dd4771bf14919cafc005b4db2a952c4add67875b"
    ours = islice(postgres_dialect.statements(), 44)
    with_pgvector = [one.replace("vector bytea", "vector halfvec") for one in ours]

    assert digest(["CREATE EXTENSION IF NOT EXISTS vector", *with_pgvector]) == released


def test_a_key_has_one_sql_type_in_all_kinds():
    for kind in KINDS.values():
        for field in kind.fields.values():
            assert field.sql.items() <= SQL_TYPES.items(), (kind, field.key)


def test_it_is_settled_for_each_kind_whether_its_words_may_stay_in_an_erasures_note():
    """A new kind with PII belongs in `retention.signatures._said`, or else in the second set."""
    read = {"run_started", "decision", "notice", "message", "recall", "call", "result", "run_ended"}
    unread = {"resumed", "waiting", "announced", "request_failed", "vote", "cut", "retry", "answer"}
    unread |= {"feedback", "cause", "reflection", "correction", "erased", "pruned"}
    unread |= {"review", "trial", "remembered"}

    masked = {name for name, kind in KINDS.items() if any(f.masked for f in kind.fields.values())}

    assert masked == read | unread


def test_the_table_of_kinds_in_the_docs_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/event_table.py"))
    page = script["PAGE"].read_text("utf-8")

    assert script["updated"](page) == page, "Run: make docs"
