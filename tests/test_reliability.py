"""A disk that fails, input past a limit, and properties that hold for any run."""

import asyncio
import os
import resource
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.governed import ASK_LARGE, governed, ledger
from support.journal import column, events_of, sql
from support.needs import program
from support.provider import chat
from support.shop import scripted

from tellwhy import Agent, Journal, TellwhyError, Workflow
from tellwhy.events.event import LONGEST_TEXT
from tellwhy.events.kinds import RunStarted
from tellwhy.events.state import RunState
from tellwhy.gate.recorder import Recorder
from tellwhy.storage.db.connection import Duplicate
from tellwhy.storage.hash_chain import Row
from tellwhy.testing import ScriptedModel, call

PAYER = """
import os
from tellwhy import Agent
from tellwhy.testing import ScriptedModel, call

def pay(n: int) -> str:
    with open("ledger", "a") as ledger:
        print(n, file=ledger)
    return os.urandom(10_000).hex()

script = ScriptedModel([*(call("pay", n=n) for n in range(60)), "Paid."])
agent = Agent(model=script, tools=[pay], max_steps=99)
"""


def command(*arguments, before=(), **options):
    line = [*before, sys.executable, "-m", "tellwhy", *arguments]
    return subprocess.run(line, capture_output=True, text=True, **options)


def test_a_disk_that_fills_up_stops_the_run_and_loses_nothing():
    Path("app.py").write_text(PAYER)

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    done = command("run", "app.py", "Go", preexec_fn=little_room)

    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "may be full" in done.stderr
    assert 0 < len(ledger()) == column("SELECT count(*) FROM tool_calls WHERE started")[0] < 60
    assert Journal().verify().ok
    for _ in range(2):  # if the last result found no room, a person says what happened
        for unknown in Journal().approvals():
            Journal().resolve(unknown.id, happened=True, by="ops")
        command("resume", "last")
    assert ledger() == [str(n) for n in range(60)] and Journal().run("last").answer == "Paid."


def test_a_journal_in_a_read_only_folder_can_be_read_and_runs_no_tool(tellwhy):
    Path("app.py").write_text(PAYER)
    tellwhy("run", "app.py", "Go", "--db", "kept/journal.db")
    stored = Path("kept/journal.db").read_bytes()
    Path("kept").chmod(0o555)
    as_anyone = [program("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

    proved = command("verify", "--db", "kept/journal.db", before=as_anyone)
    refused = command("run", "app.py", "Go", "--db", "kept/journal.db", before=as_anyone)

    assert proved.returncode == 0 and "Intact" in proved.stdout
    assert refused.returncode == 2 and "folder are writable" in refused.stderr
    assert len(ledger()) == 60 and Path("kept/journal.db").read_bytes() == stored


def test_runs_that_share_a_commit_do_not_share_a_failure():
    async def pay(account: str) -> str:
        if account == "lost":
            sql("UPDATE leases SET token = 'x' WHERE run_id = ?", column(whose, "lost")[0])
        await asyncio.sleep(0)
        return "paid"

    whose = "SELECT id FROM runs WHERE prompt = ?"
    names = ["first", "lost", "third"]
    agent = scripted(call("pay", account="kept"), call("pay", account="lost"), "Paid.", tools=[pay])

    async def together():
        return await asyncio.gather(*map(agent.arun, names), return_exceptions=True)

    first, lost, third = asyncio.run(together())

    assert (first.answer, third.answer) == ("Paid.", "Paid.") and "taken over" in str(lost)
    assert Journal().verify().ok


def test_a_cancel_that_comes_after_the_answer_does_not_end_the_run_again(monkeypatch):
    async def wait() -> None:
        await asyncio.sleep(60)

    agent, record = scripted(call("wait"), "Done.", tools=[wait]), Recorder.record
    quick = Agent(model=ScriptedModel(["Done."]))
    quick._runner.store = agent._runner.store

    async def both():
        slow, late = asyncio.create_task(agent.arun("Wait")), asyncio.create_task(quick.arun("Go"))

        def then_cancel(recorder, step, event):
            record(recorder, step, event)
            if event.kind == "run_ended":  # twice, so that it comes while the commit is awaited
                loop.call_soon(loop.call_soon, late.cancel)

        loop = asyncio.get_running_loop()
        monkeypatch.setattr(Recorder, "record", then_cancel)
        await asyncio.wait([late])
        slow.cancel()
        await asyncio.wait([slow])
        return late.cancelled()

    assert asyncio.run(both())
    assert sql("SELECT status, answer FROM runs WHERE prompt = 'Go'") == [("done", "Done.")]
    assert column("SELECT count(*) FROM events WHERE kind = 'run_ended'") == [2]
    assert not sql("SELECT * FROM leases")


def test_a_taken_id_is_no_taken_turn_whatever_the_journal_is_called():
    run, store = scripted("Hello.", db="returns.db").run("Hi"), Journal("returns.db")._store

    with pytest.raises(Duplicate):
        Recorder.begin(store, RunStarted(agent="a", manifest={}, prompt=""), run.id).commit()


def test_past_a_limit_a_prompt_or_a_reply_is_refused():
    with pytest.raises(TellwhyError, match="at most 32,000,000 characters"):
        scripted("Hi.").run("x" * (LONGEST_TEXT + 1))

    run = governed("", [call("refund", order_id="A-100", amount=1)] * 1000).run("Go")

    assert run.status == "failed" and "1,000 calls at once" in run.why() and not ledger()


def test_a_token_count_that_cannot_be_true_is_unknown(provider):
    reply = chat("Hi.")
    reply["json"]["usage"] = {"prompt_tokens": 2**70, "completion_tokens": 1}
    provider.will(reply)

    assert Agent(model="openai:m").run("Go").answer == "Hi."
    assert sql("SELECT input_tokens, output_tokens FROM decisions") == [(None, 1)]


@pytest.mark.parametrize(
    ("states", "advice"),
    [
        ('{a: {end: "{{ input }}"}}', r"Write `\$\{\{ input"),
        ("{a: {end: ${{ input }}}}", "in quotes"),
        (f"{{a: {{end: ok}}}}\nuses: {'x' * 300}.py", "There is no file"),
    ],
)
def test_a_slip_in_a_workflow_is_named(states, advice):
    Path("flow.yaml").write_text(f"start: a\nstates: {states}\n")

    with pytest.raises(TellwhyError, match=advice):
        Workflow.load("flow.yaml")


def nested(depth):
    value = "core"
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("make", "recorded"),
    [
        (lambda: "x" * (LONGEST_TEXT + 1), "had 32,000,001 characters"),
        (lambda: ["x" * LONGEST_TEXT], "The rest is lost"),
        (lambda: nested(600), '[["core"]]'),
    ],
)
def test_a_result_past_a_limit_is_still_a_success(make, recorded):
    def fetch():
        return make()

    run = scripted(call("fetch"), call("fetch"), "A-100", tools=[fetch], mask=True).run("Go")

    (status, result), _ = sql("SELECT status, result FROM tool_calls")
    assert (run.answer, status) == ("A-100", "ok") and recorded in result and run.why()


CALLS = st.sampled_from(
    [
        call("lookup_order", order_id="A-100"),
        call("lookup_order", order_id="none"),
        call("refund", order_id="A-100", amount=5),
        call("refund", order_id="A-100", amount=900),
        call("refund", amount="much"),
        call("nothing"),
    ]
)


def outline(state):
    """Everything that the loop goes on from, as text, since the state itself goes on changing."""
    calls = [(c.id, c.intent, c.result, c.asked, c.answers, c.ran) for c in state.calls.values()]
    return repr((state.status, state.next_step, state.messages, calls, state.tokens, state.last))


@settings(max_examples=30)
@given(st.lists(st.lists(CALLS, min_size=1, max_size=3), max_size=5), st.booleans())
def test_the_fold_after_any_crash_point_is_the_live_state(steps, approve):
    committed, seen = Recorder.committed, []

    def compare(recorder, append):
        committed(recorder, append)
        seen.append((outline(RunState.fold(events_of(recorder.state.id))), outline(recorder.state)))

    agent = governed(ASK_LARGE, *steps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recorder, "committed", compare)
        run = agent.run("Go")
        while run.status == "waiting":
            (Journal().approve if approve else Journal().deny)(run.approval.id, by="ops")
            run = agent.resume(run.id)

    assert seen and all(stored == live for stored, live in seen)


@pytest.fixture
def receipt():
    governed(ASK_LARGE, call("lookup_order", order_id="A-100")).run("退款")
    return Journal().receipt()


@given(st.integers(1, 8), st.sampled_from(Row._fields), st.integers(0, 999), st.integers(0, 6))
def test_any_single_change_fails_verify(receipt, seq, field, place, bit):
    row, old = sql(f"SELECT rowid, {field} FROM events WHERE seq = ?", seq)[0]
    if isinstance(old, int):
        new = old + 100 + place
    else:
        units = [*map(ord, old)] if isinstance(old, str) else [*old]
        units[place % len(units)] ^= 1 << bit
        new = "".join(map(chr, units)) if isinstance(old, str) else bytes(units)
    change = f"UPDATE events SET {field} = ? WHERE rowid = ?"

    try:
        sql(change, new, row)
    except sqlite3.OperationalError as error:  # an index reads those facts
        assert "malformed JSON" in str(error)
        return
    caught = not Journal().verify(against=receipt).ok
    sql(change, old, row)

    assert caught and Journal().verify(against=receipt).ok
