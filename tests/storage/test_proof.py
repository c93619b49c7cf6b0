"""What an auditor can show: totals, and that the record is as it was written."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.governed import ASK_LARGE, app, governed, ledger
from support.journal import column, events_of

from tellwhy import Journal, TellwhyError
from tellwhy.storage import hash_chain
from tellwhy.storage.hash_chain import HashChain
from tellwhy.testing import call
from tellwhy.text.json_text import dumps

BLOCK_LARGE = ASK_LARGE.replace("ask", "block")


def refunding(amount, rules=BLOCK_LARGE, **settings):
    return governed(rules, call("refund", order_id="A-100", amount=amount), **settings)


def tamper(script):
    with closing(sqlite3.connect("tellwhy.db")) as connection:
        connection.executescript(script)


@pytest.fixture
def run(tellwhy):
    """Its events: started, request, decision, call, result, request, decision, ended."""
    refunding(1).run("Another")
    made = refunding(80).run("Go")
    Path("receipt.json").write_text(tellwhy("receipt").stdout, "utf-16")  # as PowerShell does
    return made


@pytest.mark.parametrize(
    ("change", "seq", "chain_alone"),
    [
        ("UPDATE events SET body = replace(body, ':80', ':8') WHERE {} AND seq >= 4", 4, True),
        ("UPDATE events SET facts = replace(facts, 'refund', 'x') WHERE {} AND seq = 4", 4, True),
        ("DELETE FROM events WHERE {} AND seq = 5", 5, True),
        ("DELETE FROM events WHERE {} AND seq = 1", 1, True),
        ("DELETE FROM events WHERE {} AND seq > 3", 4, False),
        ("DELETE FROM events WHERE {}", 1, False),
    ],
    ids=["argument", "tool name", "gap", "head", "cut tail", "deleted run"],
)
def test_verify_names_the_first_damaged_event(run, tellwhy, change, seq, chain_alone):
    assert "Intact" in tellwhy("verify", "--against", "receipt.json").stdout

    tamper(change.format(f"run_id = '{run.id}'"))

    found = json.loads(tellwhy("verify", "--against", "receipt.json", "--json", code=1).stdout)
    assert [(damage["run_id"], damage["seq"]) for damage in found["damage"]] == [(run.id, seq)]
    assert Journal().verify().ok != chain_alone


@pytest.mark.parametrize("name", hash_chain.Row._fields)
@pytest.mark.parametrize("change", ["{0} || '1'", "CAST({0} AS BLOB) || x'ff'", "zeroblob(16)"])
def test_any_change_to_any_column_is_caught(name, change):
    refunding(80).run("Go")

    tamper(f"UPDATE events SET {name} = {change.format(name)} WHERE seq = 8")

    assert not Journal().verify().ok


def test_a_chain_that_was_rebuilt_is_caught_by_the_receipt_alone(run):
    events, head = events_of(run.id), hash_chain.START
    events[3].body["arguments"]["amount"] = 8
    with closing(sqlite3.connect("tellwhy.db")) as connection, connection:
        for event in events:
            row = HashChain(head).seal(event, dumps(event.body))
            connection.execute(f"REPLACE INTO events VALUES ({', '.join('?' * len(row))})", row)
            head = row.hash

    assert Journal().verify().ok
    assert "was rewritten" in Journal().verify(against="receipt.json").damage[0].message


@pytest.mark.parametrize(
    "change",
    [
        "DROP VIEW flight_events; CREATE VIEW flight_events AS SELECT 'ALLOWED' AS policy_verdict",
        "CREATE TRIGGER quiet BEFORE INSERT ON events BEGIN SELECT RAISE(IGNORE); END",
        "DROP TABLE events",
    ],
)
def test_a_view_or_table_that_was_tampered_with_is_caught(run, tellwhy, change):
    tamper(change)

    assert "Damaged" in tellwhy("verify", code=1).stdout


def test_a_file_that_was_cut_short_is_damage(tellwhy):
    tellwhy("run", app(""), "Go")
    Path("tellwhy.db").write_bytes(Path("tellwhy.db").read_bytes()[:-5000])

    assert "Damaged" in tellwhy("verify", code=1).stdout


def test_work_after_a_receipt_is_no_damage():
    agent = refunding(900, ASK_LARGE)
    asked, receipt = agent.run("Go").approval, Journal().receipt()
    Journal().approve(asked.id, by="finance")
    agent.resume(asked.run_id)
    agent.run("Again")

    found = Journal().verify(against=receipt)

    assert found.ok and 0 < found.covered < found.events


@pytest.mark.parametrize("text", ["", "null", "{}", "[1]", '{"runs": {"a": {"seq": 1}}}', '{"form'])
def test_a_receipt_that_is_not_one_never_passes(run, text):
    Path("receipt.json").write_text(text)

    with pytest.raises(TellwhyError, match="receipt"):
        Journal().verify(against="receipt.json")


def test_an_approved_call_that_was_edited_does_not_run(tellwhy):
    agent = refunding(900, ASK_LARGE)
    run = Journal().approve(agent.run("Go").approval.id, by="finance")
    tamper("UPDATE events SET body = replace(body, '900', '9000')")

    with pytest.raises(TellwhyError, match="is damaged"):
        agent.resume(run.id)
    assert ledger() == [] and "is damaged" in tellwhy("why", code=2).stderr


def test_stats_make_a_spike_after_a_change_of_prompt_obvious(tellwhy):
    for amount in [80] * 9 + [900]:
        refunding(amount, instructions="Be careful.").run("Go")
    for amount in [80] * 2 + [900] * 8:
        refunding(amount, instructions="Be generous.").run("Go")

    figures = json.loads(tellwhy("stats", "--json", "--by", "month").stdout)

    assert (figures["allow"], figures["block"], figures["runs"]) == (11, 9, {"done": 20})
    assert sum(row["block"] for row in figures["over_time"]) == 9
    assert [row["blocked_ratio"] for row in figures["by_version"]] == [0.1, 0.8]
    assert "rose from 10% to 80% when its instructions changed" in tellwhy("stats").stdout
    assert "0 calls" in tellwhy("stats", "--since", "2999-01-01").stdout


def test_a_call_counts_under_the_policy_that_last_judged_it():
    agent = governed(ASK_LARGE, *(call("refund", order_id="A", amount=n) for n in (1, 900)))
    run = agent.run("Go")
    refunding(0)  # writes the stricter policy

    agent.resume(run.id)

    assert len(set(column("SELECT policy_version FROM tool_calls"))) == 2
    assert [row["changed"] for row in Journal().stats()["by_version"]] == [[], ["policy"]]
