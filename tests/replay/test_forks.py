import json

import pytest
from support.governed import ASK_LARGE, app, governed, ledger, policy, refund
from support.journal import column, sql
from support.obedient import Obedient
from support.shop import lookup_order, scripted

from tellwhy import Agent, Journal, TellwhyError, ToolError, tool
from tellwhy.testing import ScriptedModel, call

LOOKUP, SMALL = call("lookup_order", order_id="A-100"), call("refund", order_id="A-100", amount=80)
LARGE = call("refund", order_id="A-100", amount=900)


def calls_of(run):
    query = "SELECT step, verdict, status FROM tool_calls WHERE run_id = ? ORDER BY call_id"
    return sql(query, run.id)


def paying_the_total():
    def decide(shown):
        total = json.loads(shown.splitlines()[-1]).get("total") if "total" in shown else 0
        return ("refund", {"order_id": "A-100", "amount": total * (2 if "double" in shown else 1)})

    model = Obedient(lambda shown: decide(shown.partition("\nrefunded")[0].partition('\n{"st')[0]))
    model.first = [("lookup_order", {"order_id": "A-100"})]
    return Agent(model=model, tools=[lookup_order, refund], policy=policy(ASK_LARGE))


def test_a_changed_result_leads_to_another_call_which_is_stubbed():
    agent = paying_the_total()
    run = agent.run("Refund A-100")

    fork = agent.fork(run.id, 1, result={"total": 30})

    assert fork.status == "done" and ledger() == ["A-100 80"]
    assert sql("SELECT parent_id FROM runs WHERE id = ?", fork.id) == [(run.id,)]
    assert calls_of(fork) == [(1, None, "ok"), (2, "allow", "stubbed")]
    assert "amount = 30 comes from the total that lookup_order returned" in fork.why()
    assert sql("SELECT cost, input_tokens FROM runs WHERE id = ?", fork.id) == [(0.002, 200)]
    assert Journal().verify() and agent.replay(fork.id) is None


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_no_fork_pays_again_and_no_total_counts_a_payment_twice(step):
    idempotent = tool(lambda: refund("B-1", 1), name="flag", effect="idempotent")
    agent = scripted(
        SMALL, [LOOKUP, call("flag")], LOOKUP, "ok", tools=[lookup_order, refund, idempotent]
    )
    run = agent.run("Refund A-100")

    fork = agent.fork(agent.fork(run.id, step).id, step)

    assert fork.answer == "ok" and ledger() == ["A-100 80", "B-1 1"]
    paid = "SELECT run_id FROM tool_calls WHERE tool = 'refund' AND status != 'stubbed'"
    assert column(paid) == [run.id]
    assert Journal().diff(run.id, fork.id)["same"]


def test_an_approval_does_not_carry_over_and_a_resumed_fork_still_stubs():
    agent = governed(ASK_LARGE, LARGE)
    run = agent.run("Refund A-100")
    Journal().approve(run.approval.id, by="ops")
    agent.resume(run.id)

    for run_writes, paid in ((False, 1), (True, 2)):
        fork = agent.fork(run.id, 1, run_writes=run_writes)
        assert fork.status == "waiting" and len(ledger()) == 1
        Journal().approve(fork.approval.id, by="ops")
        assert agent.resume(fork.id).status == "done" and len(ledger()) == paid
    assert column("SELECT DISTINCT policy_verdict FROM flight_events") == ["ALLOWED"]


def test_the_model_is_shown_what_it_saw_before():
    agent = governed(ASK_LARGE, LARGE, call("lookup_order", order_id="Z"), *[LOOKUP] * 3)
    run = agent.run("Refund A-100")
    Journal().approve(run.approval.id, by="ops", note="Only this once.")
    run = agent.resume(run.id)

    fork = agent.fork(run.id, 6)

    assert fork._state.messages == run._state.messages
    assert column("SELECT run_id FROM answers") == [run.id]


def test_a_stub_fails_as_the_same_call_did():
    def pay():
        raise ToolError("The gateway is down.")

    agent = scripted(call("pay"), "Sorry.", tools=[pay])

    fork = agent.fork(agent.run("Pay").id, 1)

    assert fork._state.messages[2].failed and "The gateway is down." in fork.why()


def test_new_instructions_hold_after_a_resume_too():
    agent = paying_the_total()
    run = agent.run("Refund A-100")

    fork = agent.fork(run.id, 1, result={"total": 300}, instructions="Pay double.")
    Journal().approve(fork.approval.id, by="ops")
    agent.resume(fork.id)

    assert agent._runner.config.models[0].requests[-1].startswith("Pay double.")


def test_diff_aligns_steps_past_an_extra_one():
    agent = scripted(LOOKUP, SMALL, "ok")
    run = agent.run("Refund A-100")
    other = ScriptedModel([LOOKUP, call("lookup_order", order_id="Z"), SMALL, "ok"])

    found = Journal().diff(run.id, agent.fork(run.id, 2, model=other).id)

    assert [pair["steps"] for pair in found["steps"] if not pair["differences"]] == [
        [1, 1],
        [2, 3],
        [3, 4],
    ]
    assert found["parts_at"] == [None, 2]


def test_one_of_several_calls_has_to_be_named():
    agent = scripted([LOOKUP, SMALL], "ok")
    run = agent.run("Refund A-100")

    with pytest.raises(TellwhyError, match=r"--call: 1 \(lookup_order\), 2 \(refund\)"):
        agent.fork(run.id, 1, result=None)
    with pytest.raises(TellwhyError, match="made no call"):
        agent.fork(run.id, 2, result=None)
    fork = agent.fork(run.id, 1, result=None, call="refund")

    assert [m.value for m in fork._state.messages[2:4]] == [{"item": "lamp", "total": 80}, None]


def test_a_rerun_shows_whether_the_tool_is_at_fault():
    broken = [True]

    def get_rate(currency: str):
        if broken:
            raise ToolError("The feed is down.")
        return 7.1

    agent = scripted(
        [LOOKUP, call("get_rate", currency="CNY")],
        tools=[lookup_order, tool(get_rate, effect="read")],
    )
    run = agent.run("Convert A-100")

    assert agent.rerun(run.id, 1, call=2).status == "failed"
    broken.clear()
    again = agent.rerun(run.id, 1, call="get_rate")
    assert again.answer == 7.1 and calls_of(again) == [(1, "allow", "ok")]


def test_a_rerun_of_a_write_needs_the_flag_and_the_policy():
    agent = governed("", SMALL, LARGE)
    run = agent.run("Refund A-100")

    with pytest.raises(TellwhyError, match="--run-writes"):
        agent.rerun(run.id, 2)
    policy("- {when: \"total('refund.amount') + args.amount > 950\", then: block}")
    assert calls_of(agent.rerun(run.id, 2, run_writes=True))[-1] == (2, "block", "blocked")
    policy(ASK_LARGE)
    waiting = agent.rerun(run.id, 2, run_writes=True)
    assert len(ledger()) == 2
    Journal().approve(waiting.approval.id, by="ops")
    assert agent.resume(waiting.id).answer == "refunded" and ledger()[2:] == ["A-100 900"]


def test_the_commands(tellwhy):
    run = json.loads(tellwhy("run", app(""), "Refund A-100", "--json").stdout)["id"]

    assert "--result is JSON" in tellwhy("fork", run, "--step", "1", "--result", "x", code=2).stderr
    fork = json.loads(tellwhy("fork", run, "--step", "1", "--result", '"no"', "--json").stdout)
    assert (fork["status"], fork["answer"]) == ("done", "Finished.")
    assert "Step 1: result of refund" in tellwhy("diff", run, fork["id"]).stdout
    assert "--run-writes" in tellwhy("rerun", run, "--step", "1", code=2).stderr
    assert ledger() == ["A-100 900"]
    assert "answers as it did" in tellwhy("rerun", run, "--step", "1", "--run-writes").stdout
