"""A journal of every released format must open in every later release.

When the format changes, add an entry to `MIGRATIONS`, keep the old files, and make new ones with
`python tests/test_formats.py`, which needs PostgreSQL on the PATH.
"""

import gzip
import hashlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
from support import servers
from support.journal import column, restore, sql
from support.needs import program
from support.shop import scripted
from support.showcase import clerk, fill

from tellwhy import Journal, Memory, TellwhyError
from tellwhy.storage.db import migrations
from tellwhy.testing import call

FORMATS = Path(__file__).absolute().parent / "cases/formats"
VIEWS = migrations.names("VIEW")
VERSIONS = range(1, len(migrations.MIGRATIONS) + 1)


def unpacked(version, database):
    restore(FORMATS / str(version), database)
    return json.loads((FORMATS / f"{version}.json").read_bytes())


def views():
    names = {view: column(f"SELECT name FROM pragma_table_info('{view}')") for view in VIEWS}
    return {view: {"columns": one, "rows": rows(view, one)} for view, one in names.items()}


def rows(view, columns):
    found = sql(f"SELECT {', '.join(columns)} FROM {view}")
    return sorted(([*map(alike, row)] for row in found), key=repr)


def alike(value):
    """One database gives 0 where the other gives 0.0."""
    return round(float(value), 9) if isinstance(value, int | float) else value


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_journal_opens_whole_and_its_runs_go_on(version, database):
    then, journal = unpacked(version, database), Journal()

    assert journal.verify(against=then["receipt"]).damage == []
    for view, shown in then["views"].items():
        assert rows(view, shown["columns"]) == shown["rows"], view
    assert all(journal.run(id).why() for id in then["receipt"]["runs"])
    assert (
        Memory(embedder=None).search("lamp refunds")[0].text == "Refunds of lamps go to the card."
    )
    (waiting,) = journal.approvals()
    assert "a@example.com" in waiting.prompt
    journal.approve(waiting.id, by="finance")
    assert clerk("A-300", 128, "Paid.", mask=True).resume(waiting.run_id).answer == "Paid."


def test_the_statements_of_format_1_are_those_that_were_released():
    digest = hashlib.sha256(";".join(migrations.MIGRATIONS[0]).encode()).hexdigest()

    assert digest == "5bc9cd154ce1dd319b913c781ac9de0ecb2cd8c6014cb021d72a7a43be438737"


@pytest.mark.parametrize("read_only", [".", "tellwhy.db"])
def test_an_older_journal_that_cannot_be_written_is_read_as_it_is(read_only):
    Path("receipt.json").write_text(json.dumps(unpacked(1, "sqlite")["receipt"]))
    stored = Path("tellwhy.db").read_bytes()
    Path(read_only).chmod(0o555)
    as_anyone = [program("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

    for arguments in (["verify", "--against", "receipt.json"], ["why"], ["stats"], ["approvals"]):
        line = [*as_anyone, sys.executable, "-m", "tellwhy", *arguments]
        done = subprocess.run(line, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert Path("tellwhy.db").read_bytes() == stored


def test_an_upgrade_keeps_a_users_own_view(database):
    unpacked(1, database)
    sql("CREATE VIEW refunds AS SELECT tool FROM tool_calls WHERE tool = 'refund'")

    assert Journal().verify().ok and column("SELECT tool FROM refunds")


def test_an_older_journal_is_upgraded_whole_or_not_at_all(database):
    scripted(call("lookup_order", order_id="A-100"), "80").run("Go")
    receipt, added = Journal().receipt(), "CREATE TABLE notes (text TEXT NOT NULL)"
    migrations.MIGRATIONS.append([added, "CREATE INDEX broken ON nowhere (text)"])
    try:
        with pytest.raises(TellwhyError, match="nowhere"):
            Journal().run("last")
        migrations.MIGRATIONS[-1] = [added]

        assert Journal().run("last").answer == "80" and Journal().verify(against=receipt).ok
        assert sql("SELECT * FROM notes") == []
    finally:
        migrations.MIGRATIONS.pop()


def save_todays():
    """With a run of each kind: done, in a team, waiting, masked, imported, erased and pruned."""
    Memory(embedder=None).add("Refunds of lamps go to the card.")
    runs, journal = fill(), Journal()
    journal.cancel(runs["waiting"].id, by="support")
    journal.erase(runs["invented"].id, by="support")
    said = [{"role": "user", "content": "你好"}, {"role": "assistant", "content": "Hello."}]
    Path("log.jsonl").write_text(json.dumps({"id": "elsewhere", "messages": said}))
    journal.import_runs("log.jsonl")
    journal.prune(timedelta(0), keep=0, by="support")
    century = timedelta(days=36_500)
    clerk("A-300", 128, "Paid.", mask=True, approval_expiry=century).run("A-300, a@example.com")
    with sqlite3.connect("tellwhy.db") as connection:
        connection.execute("VACUUM INTO 'copy.db'")
    version = len(migrations.MIGRATIONS)
    (FORMATS / f"{version}.db.gz").write_bytes(gzip.compress(Path("copy.db").read_bytes(), mtime=0))
    with servers.Postgres() as server:
        journal.migrate(url := server.database())
        dump = subprocess.check_output([server.programs / "pg_dump", "--no-owner", url])
    (FORMATS / f"{version}.sql.gz").write_bytes(gzip.compress(dump, mtime=0))
    shown = json.dumps({"receipt": journal.receipt(), "views": views()}, ensure_ascii=False)
    (FORMATS / f"{version}.json").write_text(f"{shown}\n", "utf-8")


if __name__ == "__main__":
    from tellwhy.runner import Runner

    Runner.launching = lambda self: {"folder": "."}  # so that it holds no path of whoever made it
    os.chdir(tempfile.mkdtemp())
    save_todays()
