"""A session governs a hand-written loop: it needs no model, and none of our runtime."""

import asyncio

import pytest
from support.governed import ledger, policy, refund
from support.journal import column, sql
from support.shop import scripted

from tellwhy import Journal, tool
from tellwhy.events.kinds import Decision, RunStarted
from tellwhy.events.steps import Outcome
from tellwhy.gate import outcomes
from tellwhy.gate.recorder import Recorder
from tellwhy.gate.session import Session
from tellwhy.gate.settings import GateConfig
from tellwhy.policy.loader import PolicySource
from tellwhy.testing import call

RULES = """
- {name: large, tool: refund, when: args.amount > 500, then: ask}
- {name: cap, tool: refund, when: "total('refund.amount') + args.amount > 1000", then: block}
"""


@pytest.fixture
def config():
    tools, rules = {"refund": tool(refund)}, PolicySource(policy(RULES), None, None)
    return GateConfig(
        name="own",
        attributes={"name": "own"},
        tools=tools,
        all_tools=tools,
        policy=rules.current(),
        approval_expiry=60,
    )


def begin():
    return Recorder.begin(Journal()._store, RunStarted(agent="own", prompt="Go", manifest={}))


def check(session, made):
    return asyncio.run(session.check(made))


def propose(recorder, name="refund", **arguments):
    step = recorder.state.next_step
    made = {"id": f"c{step}", "tool": name, "arguments": {"order_id": "A-100", **arguments}}
    recorder.record(step, Decision(action=name, calls=[made]))
    return recorder.state.last_calls[0]


@pytest.mark.parametrize(
    ("proposed", "outcome", "status"),
    [
        ({"amount": 5}, outcomes.Allowed, "running"),
        ({"amount": 900}, outcomes.NeedsApproval, "waiting"),
        ({"amount": 2000}, outcomes.Blocked, "blocked"),
        ({"amount": float("nan")}, outcomes.Blocked, "blocked"),
        ({"amount": "much"}, outcomes.Invalid, "invalid"),
        ({"name": "nothing"}, outcomes.Invalid, "invalid"),
    ],
)
def test_each_check_has_a_typed_outcome_and_is_on_record(config, proposed, outcome, status):
    with begin() as recorder:
        made = propose(recorder, **proposed)

        assert type(check(Session(config, recorder), made)) is outcome
        recorder.commit()

    assert column("SELECT status FROM tool_calls") == [status] and Journal().verify().ok


def test_a_call_is_allowed_once_and_counts_against_later_ones(config):
    with begin() as recorder:
        session = Session(config, recorder)
        for _ in range(2):
            allowed = check(session, made := propose(recorder, amount=400))
            asyncio.run(session.start([allowed]))
            session.finish(allowed, Outcome("ok", allowed.tool.function(**allowed.keywords)), 1)
            assert check(session, made) == outcomes.AlreadyDone(made)
            session.add_step(recorder.state.steps[-1])

        assert type(check(session, propose(recorder, amount=400))) is outcomes.Blocked

    assert ledger() == ["A-100 400"] * 2


def test_a_write_that_began_under_another_session_is_unknown(config):
    with begin() as recorder:
        session = Session(config, recorder)
        asyncio.run(session.start([check(session, propose(recorder, amount=5))]))

    with Recorder.reopen(recorder.store, recorder.state.id) as again:
        session, (made,) = Session(config, again), again.state.last_calls

        assert check(session, made) == check(session, made) == outcomes.OutcomeUnknown(made)


@pytest.mark.parametrize(
    ("settings", "code", "params"),
    [
        ({"max_steps": 1}, "max_steps", '{"limit":1}'),
        ({"min_confidence": 0.9}, "approval", '"call":"refund(order_id='),
    ],
)
def test_a_cause_is_stored_with_its_code_and_parameters(settings, code, params):
    run = scripted(call("refund", order_id="A", amount=1), tools=[refund], **settings).run("Go")

    ((facts, body),) = sql("SELECT facts, body FROM events WHERE seq = ?", run._state.turn.seq)
    assert f'"cause_code":"{code}"' in facts and params in body
