import hashlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.journal import column, events_of, sql
from support.provider import chat, function
from support.shop import lookup_order, scripted

from tellwhy import Agent, Journal, TellwhyError
from tellwhy.events.kinds import RequestSent
from tellwhy.events.state import RunState
from tellwhy.storage.request_diffs import difference, requests
from tellwhy.testing import call

LOOKUP = call("lookup_order", order_id="A-100")


def change(statement, db="tellwhy.db"):
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(statement)


def damaged():
    """The events that fail the check given in docs/journal.md."""
    found, previous = [], None
    for *envelope, body, salt, digest, link in sql("SELECT * FROM events ORDER BY run_id, seq"):
        previous = bytes(32) if envelope[1] == 1 else previous
        chained = hashlib.sha256(previous + digest + "\n".join(map(str, envelope)).encode())
        if chained.digest() != link or hashlib.sha256(salt + body.encode()).digest() != digest:
            found.append(envelope[1])
        previous = link
    return found


@pytest.mark.parametrize(
    ("statement", "first"),
    [
        ("UPDATE events SET time = '2020' WHERE seq = 1", 1),
        ("UPDATE events SET body = replace(body, 'A-100', 'A-200') WHERE kind = 'call'", 4),
        ("UPDATE events SET facts = replace(facts, 'lookup', 'delete') WHERE kind = 'call'", 4),
        ("DELETE FROM events WHERE seq = 5", 6),
    ],
)
def test_the_chain_covers_every_event_from_the_first(statement, first):
    scripted(LOOKUP, "Found.").run("Find A-100")
    assert damaged() == []
    change(statement)
    assert damaged() == [first]


@given(st.text(st.sampled_from("\0\ud83d\\u\"'d0\n退😀") | st.characters()))
def test_any_text_survives_and_any_client_can_read_the_views(text):
    def echo(text: str):
        return text

    text = f"«{text}»"
    explained = call("echo", text=text, _why={"reason": text})
    run = scripted(explained, text, tools=[echo]).run(text)

    state = RunState.fold(events_of(run.id))
    assert state == run._state
    assert (state.answer, state.messages[2].value) == (text, text)
    shown = text.encode(errors="backslashreplace").decode().replace("\0", r"\u0000")
    assert sql(
        "SELECT prompt, answer, reason, result FROM runs JOIN decisions ON run_id = id"
        " JOIN tool_calls USING (run_id, step) WHERE id = ?",
        run.id,
    ) == [(shown,) * 4]
    arguments = column("SELECT arguments FROM tool_calls WHERE run_id = ?", run.id)
    assert json.loads(arguments[0]) == {"text": text}


VALUES = st.integers(2, 4) | st.text("ab") | st.lists(st.text("ab", max_size=1))


@given(st.lists(st.dictionaries(st.sampled_from("xyz"), VALUES)))
def test_every_request_can_be_rebuilt_from_the_differences(sent):
    changes = map(difference, [{}, *sent], sent)
    events = [RequestSent.of({"model": "m"}, change) for change in changes]
    assert [request for _, request in requests(events)] == sent


def test_a_long_run_stores_no_more_a_step_than_a_short_one(provider):
    orders = [{"order_id": f"B-{number}"} for number in range(100, 160)]
    provider.will(*(chat(None, function("lookup_order", order)) for order in orders))
    Agent(model="openai:m", tools=[lookup_order], max_steps=60).run("Go")
    sizes = column("SELECT sum(length(body)) FROM events WHERE step IN (10, 59) GROUP BY step")
    assert sizes[1] < sizes[0] * 1.02


def test_a_killed_process_leaves_its_intent_and_all_before_it():
    program = """
import os
from tellwhy import Agent
from tellwhy.testing import ScriptedModel, call
def pay(last: bool):
    last and os.kill(os.getpid(), 9)
Agent(model=ScriptedModel([call("pay", last=False), call("pay", last=True)]), tools=[pay]).run("Go")
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert column("SELECT status FROM tool_calls") == ["ok", "running"]
    assert damaged() == []


def test_processes_may_create_and_write_one_journal_at_once():
    program = """
from tellwhy import Agent
from tellwhy.testing import ScriptedModel
agent = Agent(model=ScriptedModel(["Hi."]))
for _ in range(20):
    agent.run("Go")
"""
    writers = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(8)]
    assert [writer.wait() for writer in writers] == [0] * 8
    assert (column("SELECT count(*) FROM runs WHERE status = 'done'"), damaged()) == ([160], [])


def foreign_database(path):
    change("CREATE TABLE events (id)", path)


def newer_journal(path):
    scripted("Hi.", db=path).run("Go")
    change("PRAGMA user_version = 999", path)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (foreign_database, "not a tellwhy journal"),
        (lambda path: path.write_text("my notes\n" * 100), "not a tellwhy journal"),
        (lambda path: path.write_text("\n"), "not a tellwhy journal"),
        (newer_journal, "Upgrade tellwhy"),
    ],
)
def test_a_file_that_is_not_ours_is_refused_untouched(make, advice, tmp_path):
    path = tmp_path / "other.db"
    make(path)
    before = path.read_bytes()
    with pytest.raises(TellwhyError, match=advice):
        scripted("Hi.", db=path).run("Go")
    assert path.read_bytes() == before


def test_no_tool_runs_when_its_intent_cannot_be_stored():
    paid = []

    def pay():
        paid.append(1)

    scripted("Hi.").run("Go")
    change(
        "CREATE TRIGGER full BEFORE INSERT ON events WHEN new.kind = 'call'"
        " BEGIN SELECT raise(FAIL, 'no room'); END"
    )
    with pytest.raises(TellwhyError, match=r"Cannot use the journal.*no room"):
        scripted(call("pay"), "Paid.", tools=[pay]).run("Go")
    assert (paid, damaged()) == ([], [])
    assert column("SELECT status FROM runs ORDER BY started_at") == ["done", "running"]


def test_the_path_comes_from_the_environment_and_may_hold_anything(monkeypatch):
    monkeypatch.setenv("TELLWHY_DB", "新 folder/a?b#c%20.db")
    scripted("Hi.").run("Go")
    assert sql("SELECT status FROM runs", db=os.environ["TELLWHY_DB"]) == [("done",)]


def test_a_wrong_confidence_is_refused_before_a_model_reviews_any_run(provider):
    scripted(LOOKUP, "Found.", instructions="Always look the order up first.").run("Find A-100")
    provider.will(chat("{}"))

    with pytest.raises(TellwhyError, match="A confidence is from 0 to 1, not 80"):
        Journal().check(below=80, model="openai:m")

    assert not provider.requests
