"""Who may take a conversation's next turn, and that no turn's work is done twice."""

from datetime import timedelta

import pytest
from support.governed import ledger, refund
from support.shop import scripted

from tellwhy import Agent, Journal, RunHeld, TellwhyError
from tellwhy.events.causes import Cause
from tellwhy.gate import call_events
from tellwhy.gate.recorder import Recorder
from tellwhy.runtime import conversations
from tellwhy.testing import ScriptedModel, call

ALICE, BOB = {"user": {"id": "alice@example.com"}}, {"user": {"id": "bob"}}
TEAM = {"scope": "team"}
PAY = call("refund", order_id="A-100", amount=80)


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize(
    ("first", "then", "allowed"),
    [
        (ALICE, ALICE, True),
        (ALICE, {}, False),
        (ALICE, {"user": {"role": "admin"}}, False),
        (ALICE, BOB, False),
        (ALICE, {"scope": "alice@example.com"}, False),
        (ALICE, BOB | {"scope": "alice@example.com"}, False),
        (ALICE | TEAM, ALICE | TEAM, True),
        (ALICE | TEAM, BOB | TEAM, True),
        (ALICE | TEAM, TEAM, False),
        ({"user": {"id": 13800138000}}, {"user": {"id": "13800138000"}}, True),
        ({"user": {"id": 0}}, {}, False),
        ({}, {}, True),
        ({}, BOB, False),
        ({}, BOB | {"scope": "default"}, False),
        (TEAM, {}, True),
        (TEAM, BOB | TEAM, True),
        (TEAM, {"scope": "other"}, False),
    ],
)
def test_a_conversation_is_its_users_alone(first, then, allowed, mask):
    agent = scripted("Hi.", mask=mask)
    for _ in range(2):
        agent.run("Hi", conversation="c", **first)
    Journal().prune(timedelta(0), keep=0)

    if allowed:
        assert agent.run("Again", conversation="c", **then)._state.opening == 4
    else:
        for begin in (agent.run, agent.submit):
            with pytest.raises(TellwhyError, match="another scope or user"):
                begin("Again", conversation="c", **then)


def paying():
    return scripted(PAY, "Paid.", tools=[refund])


def failed_turn():
    run = scripted(tools=[refund]).run("Refund", conversation="c")
    assert run.status == "failed"
    return run


def test_a_failed_turn_is_resumed_only_while_it_is_the_latest(database):
    overtaken, latest = failed_turn(), failed_turn()
    assert scripted(tools=[refund]).resume(latest.id).status == "failed"
    assert paying().resume(latest.id).status == "done"

    with pytest.raises(TellwhyError, match=f"gone on in run {latest.id}"):
        paying().resume(overtaken.id)

    assert len(ledger()) == 1 and scripted("Hi.").run("Hi", conversation="c").status == "done"


def test_a_new_turn_that_a_resume_has_just_beaten_does_not_run(database, monkeypatch):
    agent, failed = paying(), failed_turn()
    turn = conversations.next_turn(
        agent._runner.store, agent._runner.config, {"conversation": "c", "prompt": "Refund"}
    )
    paying().resume(failed.id)
    monkeypatch.setattr("tellwhy.runner.next_turn", lambda *_, **__: turn)

    with pytest.raises(RunHeld, match="just taken this turn"):
        agent.run("Refund", conversation="c")
    assert len(ledger()) == 1


def test_a_resume_that_a_new_turn_has_just_beaten_does_not_run(database, monkeypatch):
    agent, failed = paying(), failed_turn()
    with Recorder.reopen(agent._runner.store, failed.id) as recorder:
        facts = conversations.resumed_turn(recorder, agent._runner.config)
    paying().run("Refund", conversation="c")
    monkeypatch.setattr("tellwhy.runtime.resume.resumed_turn", lambda *_: facts)

    with pytest.raises(RunHeld, match="just taken this turn"):
        agent.resume(failed.id)
    assert len(ledger()) == 1 and Journal().run(failed.id).status == "failed"


def test_an_overtaken_turns_unknown_write_is_listed_and_never_made_again():
    def refund(order_id: str, amount: float):
        raise TimeoutError

    run, journal = scripted(PAY, tools=[refund]).run("Refund", conversation="c"), Journal()
    with Recorder.reopen(journal._store, run.id) as recorder:  # as a worker that gives up does
        call_events.end(recorder, "failed", Cause("worker_crashes", times=3))
        recorder.commit(last=True)
    paying().run("Refund", conversation="c")
    (unknown,) = journal.approvals()
    with pytest.raises(TellwhyError, match="unknown outcome"):
        journal.erase(run.id)

    journal.resolve(unknown.id, happened=False, by="me")

    with pytest.raises(TellwhyError, match="has gone on"):
        paying().resume(run.id)
    assert len(ledger()) == 1


def test_naming_an_overtaken_turns_child_does_not_resume_it():
    def boss(child):
        return Agent(model=ScriptedModel([call("refunds", task="Refund")]), tools=[child])

    (child_id,) = boss(scripted(tools=[refund])).run("Refund", conversation="c")._state.children
    paying().run("Refund", conversation="c")

    with pytest.raises(TellwhyError, match="has gone on"):
        boss(paying()).resume(child_id)
    assert len(ledger()) == 1
