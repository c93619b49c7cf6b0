"""`limit` rules hold over runs and processes."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from support.chat import Chat, pay, verdicts
from support.governed import ledger, refund
from support.journal import column, sql
from support.processes import until

from tellwhy import Agent, Journal, TellwhyError, ToolError, tool
from tellwhy.testing import ScriptedModel, call

DAILY = "{sum: args.amount, per: user.id, within: 24h, max: 500}"


def limited(limit=DAILY, then="block", more=""):
    rule = f"{{name: cap, tool: refund, limit: {limit}, then: {then}}}"
    return f"default: allow\nrules:\n  - {rule}\n{more}"


def paid(amount, policy=None, user="u1", order_id="A-1", **settings):
    model = ScriptedModel([pay(amount, order_id), "Done."])
    agent = Agent(model=model, policy=policy or limited(), **{"tools": [refund]} | settings)
    return agent.run("Pay", user={"id": user} if user is not None else {})


def status(*arguments, **settings):
    return paid(*arguments, **settings).calls[0].status


def test_a_daily_sum_for_each_customer(database):
    assert [status(450), status(50.01), status(450, user="u2")] == ["ok", "blocked", "ok"]
    assert [status(49.9), status(0.1), status(0.01)] == ["ok", "ok", "blocked"]
    assert "cap: 500 used in the last 24h, and 7 more would pass 500" in paid(7).why()
    assert Journal().backtest(limited()) == []

    sql("UPDATE limit_charges SET charged_at = charged_at - 86401")
    assert [status(500), status(1)] == ["ok", "blocked"]


def test_once_an_order_for_good(database):
    once = limited("{per: args.order_id, max: 1}")

    assert [status(1, once, order_id=id) for id in "ABA"] == ["ok", "ok", "blocked"]
    sql("UPDATE limit_charges SET charged_at = charged_at - 1e9")
    assert status(1, once, user="u2", order_id="B") == "blocked"


def test_a_key_is_the_same_as_text_as_a_number_and_masked():
    assert status(500, user=13800138000) == "ok"
    assert status(1, user="13800138000") == status(1, user=13800138000, mask=True) == "blocked"


@pytest.mark.parametrize(("amount", "user"), [(1, None), (1, " "), (-400, "u1")])
def test_a_missing_key_or_a_negative_amount_blocks(amount, user):
    assert status(amount, user=user) == "blocked" and not ledger()


def test_a_new_maximum_or_window_refills_nothing():
    paid(450)

    assert (
        status(200, limited("{sum: args.amount, per: user.id, within: 2d, max: 600}")) == "blocked"
    )


def test_erasing_leaves_no_name_and_refills_nothing(database):
    Journal().erase(paid(450, user="ann-1234").id)

    assert "ann-1234" not in str(sql("SELECT * FROM limit_charges"))
    assert status(100, user="ann-1234") == "blocked"


def test_a_refusal_spends_nothing_and_an_unknown_outcome_does_until_it_is_resolved(database):
    def failing(error):
        def refund(order_id: str, amount: float):
            raise error

        return [refund]

    assert status(450, tools=failing(ToolError("No."))) == "error"
    unknown = paid(450, tools=failing(TimeoutError()))
    assert [status(20), status(100)] == ["ok", "blocked"]

    Journal().resolve(unknown.approval.id, happened=False, by="lead")

    assert [status(480), status(1)] == ["ok", "blocked"]


def test_a_waiting_call_spends_nothing_and_is_judged_again_as_it_starts(database):
    policy = limited(more="  - {name: large, tool: refund, when: args.amount > 300, then: ask}")
    chats = [Chat(policy, name=name) for name in "ab"]
    runs = [chat.say("Pay", pay(400)) for chat in chats]

    assert verdicts(chats[1].approve(runs[1])) == [("ask", "large")]
    assert verdicts(chats[0].approve(runs[0])) == [("block", "cap")] and len(ledger()) == 1
    for chat in chats:
        chat.check_record()


def test_a_limit_may_ask_and_what_is_approved_counts():
    chat = Chat(limited(then="ask"))
    chat.say("Pay", pay(450))
    run = chat.say("More", pay(100))

    assert run.approval.limits[0]["used"] == 450 and chat.approve(run).status == "done"
    assert chat.say("More", pay(1)).approval.limits[0]["used"] == 550


@pytest.mark.parametrize("on_parent", [False, True])
def test_it_holds_for_a_child_that_is_called_several_times(on_parent):
    script = ScriptedModel([pay(200), "Paid."])
    clerk = Agent(
        name="clerk", model=script, tools=[refund], policy=None if on_parent else limited()
    )
    chat = Chat(limited() if on_parent else None, tools=[clerk])

    chat.say("Pay", *[call("clerk", task=f"Pay {n}") for n in range(3)])

    assert len(ledger()) == 2 and Journal().backtest(limited()) == []
    assert Journal().backtest(limited(), agent="clerk") == []
    chat.check_record()


def test_one_policy_on_a_parent_and_its_child_counts_a_call_once():
    script = ScriptedModel([pay(200), "Paid."])
    clerk = Agent(name="clerk", model=script, tools=[refund], policy=limited())

    Chat(limited(), tools=[clerk]).say("Pay", call("clerk", task="A"), call("clerk", task="B"))

    assert len(ledger()) == 2


def test_reads_of_one_step_are_counted_one_by_one():
    chat = Chat(limited("{max: 2}"), tools=[tool(refund, effect="read")])

    run = chat.say("Go", [pay(1), pay(2), pay(3)])

    assert [one.status for one in run.calls] == ["ok", "ok", "blocked"]


def test_a_stubbed_fork_and_a_replay_spend_nothing():
    chat = Chat(limited())
    run = chat.say("Pay", pay(200))
    chat.of(run).fork(run.id, 1)
    chat.check_record()

    assert status(300) == "ok"


def test_a_backtest_from_a_time_on_counts_what_was_spent_before():
    paid(450)
    since = datetime.now(UTC)
    paid(100), paid(40, "default: allow")

    assert Journal().backtest(limited(), since=since) == []
    assert Journal().backtest(limited(), since=since + timedelta(days=1)) == []
    assert len(Journal().backtest(limited(DAILY.replace("500", "480")), since=since)) == 1


@pytest.mark.parametrize(
    ("limit", "problem"),
    [
        ("{per: user.id}", "no max"),
        ("{max: lots}", "max is a number"),
        ("{max: 1, within: soon}", "within is a time"),
        ("{max: 1, sum: args.order_id}", "sum is a number"),
        ("{max: 1, sum: args.amuont}", "amuont"),
        ("{max: 1, each: user.id}", "each"),
        ("5", "limit"),
    ],
)
def test_a_malformed_limit_is_refused_with_its_line(limit, problem):
    Path("p.yaml").write_text(limited(limit))

    with pytest.raises(TellwhyError, match=rf"p\.yaml\D*3\b.*{problem}"):
        paid(1, "p.yaml")


RACER = """
import os, sys, time
from pathlib import Path
from tellwhy import Agent
from tellwhy.testing import ScriptedModel, call

def refund(order_id: str, amount: float):
    with open("ledger", "a") as ledger:
        print(order_id, amount, file=ledger)
    if sys.argv[1] in "123":
        os.kill(os.getpid(), 9)
    return "paid"

script = ScriptedModel([call("refund", order_id=sys.argv[1], amount=30), "Done."])
agent = Agent(model=script, tools=[refund], policy="p.yaml")
Path(f"ready-{sys.argv[1]}").touch()
while not Path("go").exists():
    time.sleep(0.002)
for _ in range(8):
    agent.run("Pay", user={"id": "u1"})
"""


def test_eight_processes_never_pass_one_limit_even_if_some_are_killed(database):
    Path("p.yaml").write_text(limited())
    racers = [subprocess.Popen([sys.executable, "-c", RACER, str(n)]) for n in range(8)]
    until(lambda: len([*Path().glob("ready-*")]) == 8)
    Path("go").touch()

    assert {racer.wait() for racer in racers} <= {0, -9}
    assert len(ledger()) == len(column("SELECT amount FROM limit_charges")) == 16
    assert Journal().verify().ok
