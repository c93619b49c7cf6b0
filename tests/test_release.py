"""Journals that the first release wrote, on each database, and what it printed about them.

Never make them again with today's code. `cases/release/make.py` made them, with the `src` of
commit 36b4a06 and `tests` on PYTHONPATH, and PostgreSQL 18 with pgvector on the PATH.
"""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import servers
from support.journal import column
from support.provider import chat
from test_formats import alike, rows

from tellwhy import Journal

RELEASE = Path(__file__).absolute().parent / "cases/release"
OPENING = re.compile(r"^(?:Changed|May have run) .*?\n(?=\n)", re.MULTILINE | re.DOTALL)


def unzipped(name):
    return gzip.decompress((RELEASE / name).read_bytes())


@pytest.fixture
def released(database, provider, monkeypatch):
    """Restore the journal beside its agents' code, and return what the release said of it."""
    if database == "sqlite":
        Path("tellwhy.db").write_bytes(unzipped("sqlite.db.gz"))
    else:
        servers.restore(unzipped("postgres.sql.gz"), os.environ["TELLWHY_DB"])
    shutil.copytree(RELEASE / "old_shop", "old_shop")
    monkeypatch.setenv("TZ", "UTC")
    monkeypatch.setenv("COLUMNS", "100")  # importing readline may have set it to 80
    return json.loads(unzipped(f"{database}.json.gz"))


def run_commands(*lines):
    command = [sys.executable, RELEASE / "commands.py"]
    # Left to itself, a child inherits the COLUMNS that readline sets behind os.environ.
    printed = subprocess.check_output(command, input=json.dumps(lines).encode(), env=os.environ)
    return json.loads(printed)


def without_blame(said):
    """Leave out an unrecovered error's layer and sentences: the release blamed every tool."""
    if isinstance(said, str):
        finding = r"(unrecovered_error) \(\w+\)[^│]*(│.*\n) +Try: .*\n(?: {14}\S.*\n)*"
        return re.sub(finding, r"\1 \2", said)
    if isinstance(said, dict):
        changed = ("layer", "message", "advice") if said.get("kind") == "unrecovered_error" else ()
        return {key: without_blame(item) for key, item in said.items() if key not in changed}
    return [*map(without_blame, said)] if isinstance(said, list) else said


def without_new_keys(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_new_keys(now[key], then[key]) for key in now if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [without_new_keys(*pair) for pair in zip(now, then, strict=True)]
    return now


def test_it_verifies_and_its_views_have_the_same_rows(released):
    assert Journal().verify(against=released["receipt"]).damage == []
    for view, then in released["views"].items():
        expected = sorted(([*map(alike, row)] for row in then["rows"]), key=repr)
        assert rows(view, then["columns"]) == expected, view


def test_why_check_and_replay_print_what_the_release_printed(released, provider):
    printed = run_commands(*released["commands"])
    accounts = [line for line in released["commands"] if re.fullmatch(r"why \w+", line)]
    unfolded = run_commands(*(f"{line} --all" for line in accounts))

    assert accounts
    for line, then in released["commands"].items():
        now = printed[line]
        if line in accounts:  # it has gained its opening lines, and no longer names free text
            text, found = OPENING.subn("", unfolded[f"{line} --all"]["printed"], count=1)
            assert found, line
            now = now | {"printed": text}
            then = then | {"printed": re.sub(r".* is free text\n", "", then["printed"])}
        if line == "approvals --json":  # it now also lists the write whose process was killed
            killed, *others = now["printed"]
            assert (killed["agent"], killed["kind"]) == ("crashing", "unknown_outcome")
            now = now | {"printed": others}
        assert without_blame(without_new_keys(now, then)) == without_blame(then), line
    errors = [one for one in Journal().check() if one.kind == "unrecovered_error"]
    blamed = {one.params["tool"]: one.layer for one in errors}
    assert blamed == {"lookup_order": "decision", "ask_courier": "tool"}
    assert {printed[f"replay {id}"]["code"] for id in released["runs"].values()} == {0}
    assert not provider.requests and not Path("refunds.txt").exists()


def test_its_open_runs_resume_by_their_import_paths(released, provider, tellwhy):
    journal, runs = Journal(), released["runs"]
    provider.will(chat("Refunded."))
    answers = {
        "waiting": "Paid.",
        "example": "Refunded.",
        "masked": "Paid to buyer@example.com.",
        "team": "Settled.",
    }

    for name, answer in answers.items():
        journal.approve(journal.run(runs[name]).approval.id, by="finance")
        assert tellwhy("resume", runs[name]).stdout.strip() == answer

    paid = Path("refunds.txt").read_text().splitlines()
    assert paid == ["A-300 128", "A-300 128 buyer@example.com", "A-300 128"]
    assert "R-1" in provider.requests[0]["messages"][-1]["content"]
    assert journal.verify(against=released["receipt"]).damage == []


def test_its_write_in_flight_waits_for_a_person_and_is_not_made_again(released, tellwhy):
    journal, id = Journal(), released["runs"]["crashed"]

    tellwhy("resume", id, code=3)
    question = journal.run(id).approval
    journal.resolve(question.id, happened=True, by="finance")

    assert question.kind == "unknown_outcome"
    assert tellwhy("resume", id).stdout.strip() == "Paid." and not Path("refunds.txt").exists()


def test_its_conversation_goes_on(released, provider, tellwhy):
    options = ["--conversation", "teapot", "--model", "openai:gpt-5"]

    tellwhy("run", "old_shop.agents:talker", "And its price?", *options)

    messages = provider.requests[0]["messages"]
    asked = [message["content"] for message in messages if message["role"] == "user"]
    assert asked == ["What is order A-300?", "订单 A-300 是什么？", "And its price?"]
    assert column("SELECT status FROM runs WHERE agent = 'talker'") == ["done"] * 3


def test_the_test_that_it_generated_passes():
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)

    done = subprocess.run(
        [sys.executable, "-m", "pytest", "generated.py"],
        env=os.environ | {"TELLWHY_LIVE": "1"},  # the agent's own model is a script
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout


def test_its_runs_are_found_by_user_and_by_conversation(released):
    (waiting,) = Journal().runs(user="u1")
    turns = Journal().runs(conversation="teapot")

    assert waiting.status == "waiting"
    assert [run.messages[0]["content"][:4] for run in turns] == ["订单 A", "What"]
