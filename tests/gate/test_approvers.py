"""Who may approve, and writes that were cut off by a kill."""

import json
from datetime import datetime
from pathlib import Path
from textwrap import dedent

import pytest
from support.flows import made, written
from support.governed import app, governed, ledger, policy, refund
from support.journal import column, sql
from support.processes import killed_inside
from support.shop import scripted

from tellwhy import Agent, Journal, TellwhyError
from tellwhy.testing import ScriptedModel, call

PAY = call("refund", order_id="A-100", amount=900)
USER = {"id": "Ann-7", "email": "ann@shop.example"}


def asking(demands):
    return f"- {{name: large, tool: refund, then: ask, {demands}}}"


@pytest.mark.parametrize(
    ("demands", "refused", "complaint", "allowed"),
    [
        ("approvers: [lead, 财务]", "clerk", "only these approve: lead, 财务", "财务"),
        ("approvers: '*@finance.example'", "a@finance.example.org", "not one", "a@finance.example"),
        ("not_requester: true", " ａnn-7", "what they requested", "lead"),
        (
            "approvers: '*@shop.example', not_requester: true",
            "ANN@shop.example",
            "requested",
            "b@shop.example",
        ),
    ],
)
def test_a_rule_says_who_may_approve(database, demands, refused, complaint, allowed):
    agent = governed(asking(demands), PAY)
    run = agent.run("Refund it.", user=USER)

    with pytest.raises(TellwhyError, match=complaint):
        Journal().approve(run.approval.id, by=refused)
    assert agent.resume(run.id).approval.id == run.approval.id and not ledger()
    Journal().approve(run.approval.id, by=allowed)

    assert "name typed" in agent.resume(run.id).why() and ledger() == ["A-100 900"]
    assert sql("SELECT answered_by, known_by FROM answers") == [(allowed, "typed")]


@pytest.mark.parametrize(
    ("demands", "complaint"),
    [("verified: true", "nothing vouches"), ("not_requester: true", "does not say who that is")],
)
def test_what_cannot_be_known_is_refused_and_anyone_may_deny(demands, complaint, tellwhy):
    tellwhy("run", app(asking(demands)), "Refund it.", code=3)
    (approval,) = Journal().approvals()

    assert complaint in tellwhy("approve", approval.id, "--by", "lead", code=2).stderr
    assert "Approver" in tellwhy("approvals").stdout
    tellwhy("deny", approval.id, "--by", "anyone")


def test_the_approver_is_put_to_todays_rules_on_resume_and_in_a_replay():
    run = governed(asking("approvers: clerk"), PAY).run("Refund it.")
    Journal().approve(run.approval.id, by="clerk")
    agent = governed(asking("approvers: lead"), PAY)

    again = agent.resume(run.id)

    assert not ledger() and "no longer counts" in again.approval.cause
    Journal().approve(again.approval.id, by="lead")
    assert agent.resume(run.id).status == "done" and ledger() == ["A-100 900"]
    clean = agent.run("Refund it.")
    Journal().approve(clean.approval.id, by="lead")
    assert agent.replay(agent.resume(clean.id).id) is None


def test_a_waiting_call_is_put_to_the_approvers_that_the_policy_now_names():
    run = governed(asking("approvers: leaver"), PAY).run("Refund it.")

    again = governed(asking("approvers: lead"), PAY).resume(run.id)

    with pytest.raises(TellwhyError, match="no longer waits"):
        Journal().approve(run.approval.id, by="leaver")
    Journal().approve(again.approval.id, by="lead")


def test_every_rule_holds_that_matched_here_or_above_and_a_masked_requester_is_known():
    own = policy(asking("approvers: '*@shop.example'"))
    child = Agent(name="payer", model=ScriptedModel([PAY, "Paid."]), tools=[refund], policy=own)
    above = {
        "default": "allow",
        "rules": [{"tool": "refund", "then": "ask", "not_requester": True}],
    }
    agent = scripted(call("payer", task="Pay."), "Done.", tools=[child], policy=above, mask=True)
    run = agent.run("Refund it.", user={"id": "ann@shop.example"})

    for name in ("ann@shop.example", "lead@elsewhere.example"):
        with pytest.raises(TellwhyError, match="The rule"):
            Journal().approve(run.approval.id, by=name)
    Journal().approve(run.approval.id, by="lead@shop.example")

    assert agent.resume(run.id).answer == "Done." and ledger() == ["A-100 900"]


def test_a_rule_that_only_logs_restricts_nobody():
    rules = f"{asking('approvers: lead, mode: log')}\n- {{tool: refund, then: ask}}"

    Journal().approve(governed(rules, PAY).run("Refund it.").approval.id, by="clerk")

    assert column("SELECT answer FROM answers") == ["approved"]


def test_only_an_approver_can_have_an_approved_write_made_again():
    def refund(order_id: str, amount: float):
        raise TimeoutError

    agent = governed(asking("approvers: lead"), PAY, tools=[refund])
    run = agent.run("Refund it.")
    Journal().approve(run.approval.id, by="lead")
    unknown = agent.resume(run.id).approval

    with pytest.raises(TellwhyError, match="only these approve"):
        Journal().resolve(unknown.id, happened=False, by="clerk")
    Journal().resolve(unknown.id, happened=True, by="clerk")


def test_a_scenario_stands_for_whoever_may_approve(tellwhy):
    scenario = {
        "name": "paid",
        "turns": ["Refund it."],
        "approvals": "approve",
        "answer": "Finished",
    }
    Path("tries.yaml").write_text(json.dumps({"scenarios": [scenario]}))

    tellwhy("eval", app(asking("verified: true")), "tries.yaml", "--trials", "1")

    assert column("SELECT known_by FROM answers") == ["simulated"]


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ("then: block, approvers: lead", "needs `then: ask`"),
        ("then: confirm, not_requester: true", "needs `then: ask`"),
        ("then: ask, approvers: []", "approvers is empty"),
        ("then: ask, approvers: 'a, b'", "as a list"),
        ("then: ask, approvers: [{role: lead}]", "one value"),
        ("then: ask, verified: maybe", "cannot be maybe"),
        ("then: ask, approver: lead", "Did you mean approvers"),
    ],
)
def test_a_rule_that_could_not_work_is_refused_on_loading(rule, complaint):
    with pytest.raises(TellwhyError, match=f"line 3: .*{complaint}"):
        governed(f"- {{{rule}}}", PAY)


@pytest.mark.parametrize("resumed_first", [False, True])
def test_a_killed_write_is_listed_at_once_with_its_time_and_key(database, resumed_first, tellwhy):
    killed_inside(
        "pay", "run", written("start: a\nstates: {a: {tool: pay, next: b}, b: {end: paid}}"), "Go"
    )
    [(called_at,)], key = (
        sql("SELECT called_at FROM tool_calls"),
        Path("ledger").read_text().split()[1],
    )

    (killed,) = Journal().approvals()

    assert (killed.kind, killed.started_at, killed.idempotency_key) == (
        "unknown_outcome",
        called_at,
        key,
    )
    with pytest.raises(TellwhyError, match="may already have run"):
        Journal().approve(killed.id, by="ops")
    if resumed_first:
        tellwhy("resume", killed.run_id, code=3)
        assert Journal().approvals()[0].started_at == called_at
    Journal().resolve(killed.id, happened=True, by="ops")
    with pytest.raises(TellwhyError, match="already resolved"):
        Journal().resolve(killed.id, happened=False, by="ops")
    state = Journal().run(killed.run_id)._state
    assert state.status == "waiting" and not Journal().approvals()
    worked = datetime.fromisoformat(called_at) - datetime.fromisoformat(state.start.time)
    assert resumed_first or state.seconds == worked.total_seconds()  # not the time since its death
    assert "paid" in tellwhy("resume", killed.run_id).stdout and made() == ["pay"]
    tellwhy("replay", killed.run_id)


def test_a_write_at_work_is_not_listed():
    def pay():
        return len(Journal().approvals())

    assert scripted(call("pay"), "Done.", tools=[pay]).run("Pay.").calls[0].result == 0


def test_a_confirmation_that_an_approval_overrules_is_not_passed_off_as_given(tellwhy):
    rules = """
    - {name: own, tool: refund, then: confirm}
    - {name: large, tool: refund, when: args.amount > 100, then: ask, verified: true}
    """
    file = policy(dedent(rules))
    large, small = (
        scripted(call("refund", order_id="A", amount=amount), "Paid.", policy=file).run("Go.")
        for amount in (900, 9)
    )
    Journal().approve(small.approval.id, by="u1")

    assert "the user was not asked" in large.why() and "tellwhy approve" not in large.why()
    assert "Confirmed  by u1" in (told := Journal().run(small.id).why())
    assert "approved and not yet run" in told
    assert "ask beats confirm" in " ".join(tellwhy("policy", "check", str(file)).stdout.split())
