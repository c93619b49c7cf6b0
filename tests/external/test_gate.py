"""A `Gate` beside a loop of one's own."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.journal import column, sql

from tellwhy import Agent, Gate, Journal, TellwhyError, ToolError
from tellwhy.external import gate_core

POLICY = {
    "default": "allow",
    "rules": [
        {"name": "large", "tool": "refund", "when": "args.amount > 100", "then": "ask"},
        {
            "name": "invented",
            "tool": "refund",
            "when": "source.order_id.kind == 'none'",
            "then": "block",
        },
    ],
}


class Till:
    def __init__(self):
        self.paid = []

    def refund(self, order_id: str, amount: float):
        self.paid.append((order_id, amount))
        return {"refunded": amount}


@pytest.fixture
def till():
    return Till()


def gate_of(till, **settings):
    return Gate(name="shop", policy=POLICY, tools=[till.refund], **settings)


def bring(turn, function, amount, order_id="A-1"):
    (proposal,) = turn.decide([("refund", json.dumps({"order_id": order_id, "amount": amount}))])
    return turn.call(proposal, function)


def test_a_turn_is_an_ordinary_run(till, database, tellwhy):
    turn = gate_of(till).turn("Refund 20 of A-1.", user={"id": "u1"})

    results = [bring(turn, till.refund, 20), bring(turn, till.refund, 20, "B-9")]
    run = turn.answer("I have refunded 20.", model="m-1", tokens=(10, 5))

    assert [(one.status, one.ran) for one in results] == [("ok", True), ("blocked", False)]
    assert results[0].value == {"refunded": 20} and till.paid == [("A-1", 20)]
    assert run.status == "done" and "invented" in tellwhy("why", run.id).stdout
    assert Journal().verify().ok


def test_a_turn_goes_on_by_its_id_and_repeats_nothing(till, database):
    def loop():
        turn = gate_of(till).turn("Refund 20 and 450 of A-1.", id="m1")
        bring(turn, till.refund, 20)
        result = bring(turn, till.refund, 450)
        return result.approval or turn.answer("Done.")

    asked = loop()
    assert loop().id == asked.id and till.paid == [("A-1", 20)]
    Journal().approve(asked.id, by="ops")

    assert loop().id == loop().id == asked.run_id
    assert till.paid == [("A-1", 20), ("A-1", 450)]


def test_threads_that_bring_one_call_pay_once(till):
    gate = gate_of(till)

    def pay(_):
        return bring(gate.turn("Refund 20 of A-1.", id="m1"), till.refund, 20).value

    with ThreadPoolExecutor(8) as threads:
        assert [*threads.map(pay, range(8))] == [{"refunded": 20}] * 8
    assert len(till.paid) == 1


def test_async_calls_of_one_reply_run_side_by_side():
    async def main():
        both = asyncio.Barrier(2)

        async def find(name):
            await asyncio.wait_for(both.wait(), 30)
            return name

        turn = Gate(effects={"find": "read"}).turn("Find a and b.")
        proposals = await turn.adecide([("find", {"name": "a"}), ("find", {"name": "b"})])
        results = await asyncio.gather(*(turn.acall(one, find) for one in proposals))
        return [one.value for one in results], await turn.aanswer("Found.")

    values, run = asyncio.run(main())

    assert values == ["a", "b"] and [one.status for one in run.calls] == ["ok", "ok"]


def test_a_write_that_is_cancelled_is_unknown_and_is_not_made_again(till):
    async def main():
        begun = asyncio.Event()

        async def slow(**_):
            begun.set()
            await asyncio.Event().wait()

        turn = gate_of(till).turn("Refund 20 of A-1.", id="m1")
        (proposal,) = await turn.adecide([("refund", {"order_id": "A-1", "amount": 20})])
        paying = asyncio.create_task(turn.acall(proposal, slow))
        await begun.wait()
        paying.cancel()
        await asyncio.wait([paying])

    asyncio.run(main())
    again = bring(gate_of(till).turn("Refund 20 of A-1.", id="m1"), till.refund, 20)

    assert again.status == "unknown" and "tellwhy resolve" in again.text and not till.paid


@pytest.mark.parametrize(
    ("error", "status"), [(ToolError("No."), "error"), (TimeoutError(), "unknown")]
)
def test_an_exception_is_a_result(error, status, till):
    def failing(**_):
        raise error

    result = bring(gate_of(till).turn("Refund 20 of A-1."), failing, 20)

    assert (result.status, result.error) == (status, error)


@pytest.mark.parametrize(
    "call",
    [("refnud", {}), ("refund", "{not json"), ("refund", {"order_id": "A-1", "amount": "x"})],
)
def test_a_call_that_fits_no_tool_does_not_run(call, till):
    turn = gate_of(till).turn("Refund A-1.")

    result = turn.call(turn.decide([call])[0], till.refund)

    assert result.status == "invalid" and not till.paid


def test_earlier_messages_are_sources(till):
    history = [{"role": "user", "content": "It is A-1."}, {"role": "assistant", "content": "Yes."}]

    result = bring(gate_of(till).turn("Refund 20.", history=history), till.refund, 20)

    assert result.status == "ok"


def test_a_cancelled_run_makes_no_more_calls(till):
    turn = gate_of(till).turn("Refund 450 of A-1.")
    Journal().cancel(bring(turn, till.refund, 450).approval.run_id, by="ops")

    with pytest.raises(TellwhyError, match="cancelled"):
        bring(turn, till.refund, 20)
    assert not till.paid


def test_masking_keeps_an_address_out_of_the_journal_and_not_from_the_tool():
    sent = []
    turn = Gate(mask=True).turn("Write to ann@example.com.")

    turn.call(turn.decide([("mail", {"to": "ann@example.com"})])[0], lambda to: sent.append(to))
    turn.answer("I wrote to ann@example.com.")

    assert sent == ["ann@example.com"]
    assert "ann@" not in str(sql("SELECT facts, body FROM events"))


def test_a_webhook_hears_of_a_request(till, hook):
    bring(gate_of(till, notify=hook.url).turn("Refund 450 of A-1."), till.refund, 450)

    assert [one["id"] for one in hook.received] == [Journal().approvals()[0].id]


def test_the_applications_checks_see_a_turn_that_has_ended(till, tellwhy):
    def check_the_reply(run):
        if str(run.calls[0].arguments["amount"]) not in run.answer:
            yield 1, "The reply leaves the amount out."

    gate, runs = gate_of(till, checks=[check_the_reply]), []
    for answer in ("I have refunded 20.", "It is on its way."):
        turn = gate.turn("Refund 20 of A-1.")
        bring(turn, till.refund, 20)
        runs.append(turn.answer(answer))

    assert [[one.kind for one in run.findings] for run in runs] == [[], ["custom"]]
    assert "leaves the amount out" in tellwhy("why", runs[1].id).stdout


def test_a_changed_policy_holds_for_old_turns_and_new(till, monkeypatch):
    monkeypatch.setattr(gate_core, "POLICY_SECONDS", -1)
    Path("policy.yaml").write_text("default: allow")
    gate = Gate(policy="policy.yaml")
    old = gate.turn("Refund 20 of A-1.")
    Path("policy.yaml").write_text("default: block")
    gate.turn("Hello.")
    monkeypatch.setattr(gate_core, "POLICY_SECONDS", 3600)

    results = [bring(turn, till.refund, 20) for turn in (old, gate.turn("Refund 20 of A-1."))]

    assert [one.status for one in results] == ["blocked", "blocked"]


def test_one_turns_instructions_are_no_source_for_another(till):
    gate = gate_of(till)

    told = bring(gate.turn("Refund 20.", instructions="Her order is A-1."), till.refund, 20)
    untold = bring(gate.turn("Refund 20."), till.refund, 20)

    assert (told.status, untold.status) == ("ok", "blocked")


def test_a_gate_is_no_target_and_is_told_so(tellwhy):
    Path("app.py").write_text("from tellwhy import Gate\ngate = Gate()")

    assert "has a Gate" in tellwhy("run", "app.py:gate", "Hello.", code=2).stderr


def test_only_its_own_loop_can_carry_a_run_on(till, tellwhy):
    asked = bring(gate_of(till).turn("Refund 450 of A-1."), till.refund, 450).approval

    assert "tellwhy resume" not in tellwhy("approve", asked.id, "--by", "ops").stdout
    with pytest.raises(TellwhyError, match="runs elsewhere"):
        Agent(name="shop", model="openai:x", tools=[till.refund]).resume(asked.run_id)
    assert column("SELECT status FROM runs") == ["waiting"] and not till.paid


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"effects": {"a": "reads"}}, "reads"),
        ({"policy": "none.yaml"}, "none.yaml"),
        ({"policy": POLICY, "tools": [{"name": "refunds"}]}, "refunds"),
        ({"tools": [{"type": "function"}]}, "has a name"),
    ],
)
def test_wrong_settings_are_refused_at_once(settings, complaint):
    with pytest.raises(TellwhyError, match=complaint):
        Gate(**settings)
    assert not Path("tellwhy.db").exists()
