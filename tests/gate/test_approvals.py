"""A run waits for a person, for as long as it takes, and their word is used once."""

import json
import os
import pty
import select
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator
from support.governed import ASK_LARGE, app, governed, ledger, policy, refund, verdicts
from support.journal import column, errors, sql
from support.provider import chat, function

from tellwhy import Agent, Journal, RunNotDone, TellwhyError
from tellwhy.events import pending
from tellwhy.events.event import timestamp
from tellwhy.testing import call

pytestmark = pytest.mark.usefixtures("database")

LARGE = call("refund", order_id="A-100", amount=900)


def later(monkeypatch, **span):
    moment = datetime.now(UTC) + timedelta(**span)
    monkeypatch.setattr(pending, "timestamp", lambda given=None: timestamp(given or moment))


def at_once(*commands):
    started = [
        subprocess.Popen([sys.executable, "-m", "tellwhy", *command], stdin=subprocess.DEVNULL)
        for command in commands
    ]
    return [process.wait(120) for process in started]


def test_a_run_waits_and_is_approved_and_resumed_by_other_processes(tellwhy):
    run = json.loads(tellwhy("run", app(), "Refund A-100", "--json", code=3).stdout)
    (asked,) = json.loads(tellwhy("approvals", "--json").stdout)

    assert (run["status"], run["answer"], ledger()) == ("waiting", None, [])
    assert (asked["run_id"], asked["arguments"]) == (
        run["id"],
        {"order_id": "A-100", "amount": 900},
    )
    assert sql("SELECT policy_verdict FROM flight_events") == [("PENDING",)]
    shown = tellwhy("approvals").stdout
    assert "Too large." in shown and "The lamp broke." in shown and "900 has no source" in shown

    tellwhy("approve", asked["id"], "--by", "财务", "--note", "Checked.")
    assert ledger() == [] and tellwhy("approvals", "--json").stdout == "[]\n"
    db = os.environ.get("TELLWHY_DB", "../tellwhy.db")
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    assert tellwhy("resume", run["id"], "--db", db).stdout == "Finished.\n"
    os.chdir("..")

    assert ledger() == ["A-100 900"] and verdicts() == [("ask", "large", "ok")]
    assert sql("SELECT answer, answered_by, note FROM answers") == [
        ("approved", "财务", "Checked.")
    ]
    assert sql("SELECT policy_verdict FROM flight_events") == [("ALLOWED",)]
    assert "Approved   by 财务: “Checked.”" in tellwhy("why").stdout


def test_four_approvals_and_four_resumes_at_once_run_the_call_once(tellwhy):
    tellwhy("run", app(), "Go", code=3)
    asked = Journal().approvals()[0]

    approving = at_once(*(["approve", asked.id, "--by", f"clerk {n}"] for n in range(4)))
    resuming = at_once(*[["resume", asked.run_id]] * 4)

    assert sorted(approving) == [0, 2, 2, 2] and 0 in resuming and set(resuming) <= {0, 1}
    assert ledger() == ["A-100 900"] and Journal().verify().ok


def test_approvals_denials_and_resumes_that_all_race_agree_on_one_outcome(tellwhy):
    tellwhy("run", app(), "Go", code=3)
    asked = Journal().approvals()[0]
    answers = [[verb, asked.id, "--by", "clerk"] for verb in ("approve", "deny") * 2]

    codes = at_once(*answers, *[["resume", asked.run_id]] * 4)
    tellwhy("resume", asked.run_id)

    (answer,) = column("SELECT answer FROM answers")
    assert sorted(codes[:4]) == [0, 2, 2, 2] and Journal().verify().ok
    assert ledger() == ["A-100 900"] * (answer == "approved")


@pytest.mark.parametrize(("verb", "paid"), [("approve", ["A 900"]), ("deny", [])])
def test_the_model_receives_the_note(provider, verb, paid):
    provider.will(chat(None, function("refund", {"order_id": "A", "amount": 900})))
    agent = Agent(model="openai:m", tools=[refund], policy=policy(ASK_LARGE))
    run = agent.run("Go")
    with pytest.raises(RunNotDone, match="needs approval"):
        _ = run.answer

    getattr(Journal(), verb)(run.approval.id, by="finance", note="下次先问我")

    assert agent.resume(run.id).answer == "done" and ledger() == paid
    assert "下次先问我" in provider.requests[1]["messages"][-1]["content"]
    assert len(provider.requests) == 2


def test_an_approval_is_for_one_call():
    agent = governed(ASK_LARGE, [LARGE, LARGE])
    first = agent.run("Go").approval
    Journal().approve(first.id, by="finance")

    second = agent.resume(first.run_id).approval

    assert ledger() == ["A-100 900"] and second.id != first.id
    with pytest.raises(TellwhyError, match="already approved by finance"):
        Journal().approve(first.id, by="finance")
    with pytest.raises(TellwhyError, match="There is no approval"):
        Journal().approve(first.run_id, by="finance")
    with pytest.raises(TellwhyError, match="Say who decides"):
        Journal().approve(second.id, by=" ")


def test_resuming_an_unanswered_run_changes_nothing():
    agent = governed(ASK_LARGE, LARGE)
    run, before = agent.run("Go"), Journal().receipt()["runs"]
    policy()  # not even a policy that would now allow it

    assert agent.resume(run.id).approval == run.approval
    assert Journal().receipt()["runs"] == before and ledger() == []


def test_the_policy_is_checked_again_before_an_approved_call_runs():
    agent = governed(ASK_LARGE, LARGE)
    run = Journal().approve(agent.run("Go").approval.id, by="finance")
    policy("- {name: freeze, then: block}")

    agent.resume(run.id)

    assert ledger() == [] and verdicts() == [("block", "freeze", "blocked")]


def test_a_question_that_nobody_answers_in_time_is_a_denial(monkeypatch):
    agent = governed(ASK_LARGE, LARGE)
    asked = agent.run("Go").approval
    later(monkeypatch, days=6)
    assert Journal().approvals() == [asked]
    later(monkeypatch, days=8)

    with pytest.raises(TellwhyError, match="expired"):
        Journal().approve(asked.id, by="finance")
    assert agent.resume(asked.run_id).status == "done"
    assert ledger() == [] and errors()[0]["kind"] == "expired"


def test_an_approval_that_has_gone_stale_is_asked_again(monkeypatch):
    agent = governed(ASK_LARGE, LARGE, approval_expiry=timedelta(hours=1))
    first = agent.run("Go").approval
    Journal().approve(first.id, by="finance")
    with monkeypatch.context() as clock:
        later(clock, hours=2)
        agent.resume(first.run_id)

    (second,) = Journal().approvals()
    assert second.id != first.id and ledger() == []


@pytest.mark.parametrize(
    ("why", "status"),
    [({"confidence": 0.8}, "done"), ({"confidence": 0.79}, "waiting"), ({}, "waiting")],
)
def test_a_call_below_min_confidence_or_without_any_waits(why, status):
    small = call("refund", order_id="A-100", amount=1, _why=why)

    run = governed("- {then: allow}", small, min_confidence=0.8).run("Go")

    assert run.status == status and bool(ledger()) == (status == "done")


def test_a_cancelled_run_can_no_longer_be_approved_or_resumed(tellwhy):
    tellwhy("run", app(), "Go", code=3)
    asked = Journal().approvals()[0]

    tellwhy("cancel", "last", "--by", "ops", "--note", "A duplicate.")

    assert "no longer waits" in tellwhy("approve", asked.id, "--by", "x", code=2).stderr
    assert "cancelled by ops: A duplicate." in tellwhy("resume", "last", code=1).stderr
    assert ledger() == [] and verdicts() == [("ask", "large", "cancelled")]


@pytest.mark.parametrize(
    ("typed", "code", "paid"), [(["what", "y", "Fine."], 0, 1), (["n", ""], 0, 0), ([""], 3, 0)]
)
def test_on_a_terminal_run_asks_on_the_spot(typed, code, paid):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tellwhy", "run", app(), "Go"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)  # so that reading fails at once if the process has ended
    for line in typed:
        seen = b""
        while not seen.endswith((b"later: ", b"(optional): ")):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        os.write(ours, f"{line}\n".encode())

    assert process.wait(60) == code and len(ledger()) == paid
    assert len(column("SELECT 1 FROM answers")) == (code == 0)
    os.close(ours)


def test_a_model_cannot_overrule_a_denial_by_sounding_surer():
    tries = [call("refund", order_id="A", amount=1, _why={"confidence": p}) for p in (0.4, 0.99)]
    agent = governed("", *tries, min_confidence=0.8)

    run = agent.resume(Journal().deny(agent.run("Go").approval.id, by="finance").id)

    assert run.approval.rule == "denied_before" and ledger() == []


def test_a_person_approves_what_the_function_will_receive():
    rates = [10]

    def pay(amount: Annotated[float, AfterValidator(lambda n: n * rates[-1])], currency="BTC"): ...

    agent = governed("", call("pay", amount=12), tools=[pay], default="ask")
    run = agent.run("Go")
    assert 'Runs with  currency="BTC", amount=120.0' in run.why()
    Journal().approve(run.approval.id, by="finance")
    rates.append(70)

    assert agent.resume(run.id).approval.received["amount"] == 840
