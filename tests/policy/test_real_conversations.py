"""What business rules need of a conversation, judged alike live and from its log."""

import json
from pathlib import Path

import pytest
from support.shop import refund

from tellwhy import Agent, Journal
from tellwhy.testing import ScriptedModel, call

REFUND = call("refund", order_id="A-100", amount=5)
GREETING = {"role": "assistant", "content": "Is something broken?"}


def blocking(condition):
    rule = {"name": "r", "when": condition, "then": "block"}
    return {"default": "allow", "history": "conversation", "rules": [rule]}


def talk(policy, *said, history=(), **settings):
    """Try a refund in each turn."""
    model = ScriptedModel.conversation(*([REFUND, "Anything else?"] for _ in said))
    agent = Agent(model=model, tools=[refund], policy=policy, **settings)
    return [agent.run(text, conversation="c", history=history) for text in said]


def verdicts(runs):
    return [one.verdict for run in runs for one in run.calls]


@pytest.mark.parametrize("opening", [[], [GREETING]])
def test_a_rule_reads_all_that_the_user_has_said_so_far_live_and_in_backtests(opening):
    said = ["Hello.", "The lamp is broken.", "Yes."]
    policy = blocking(f"user_messages == {said[:2]}")
    live = talk(policy, *said, history=opening)
    assert verdicts(live) == ["allow", "block", "allow"]
    assert Journal().backtest(policy) == []

    free = talk(None, *said, history=opening, db="free.db")
    assert [one["run_id"] for one in Journal("free.db").backtest(policy)] == [free[1].id]

    messages = [*opening, *(message for run in free for message in run.messages)]
    Path("log.json").write_text(json.dumps({"messages": messages}))
    Journal("logs.db").import_runs("log.json")
    assert [one["step"] for one in Journal("logs.db").backtest(policy)] == [3 + len(opening)]


def test_the_users_messages_include_those_of_a_given_history():
    history = [{"role": "user", "content": "It fell."}, GREETING]
    runs = talk(blocking("user_messages[0] == 'It fell.'"), "Yes.", "Again.", history=history)
    assert verdicts(runs) == ["block", "block"]


def test_the_users_messages_are_read_unmasked():
    policy = blocking("user_messages.exists(m, m.contains('ann@example.com'))")
    assert verdicts(talk(policy, "I am ann@example.com.", "Yes.", mask=True)) == ["block", "block"]


@pytest.mark.parametrize(
    ("condition", "verdict"),
    [
        ("[1, 5].zip([5, args.amount]).exists(pair, pair[0] == pair[1])", "block"),
        ("[5, 1].zip([1, args.amount]).exists(pair, pair[0] == pair[1])", "allow"),
        ("[].zip([]) != []", "allow"),
    ],
)
def test_zip_pairs_items_by_their_place(condition, verdict):
    assert verdicts(talk(blocking(condition), "Hello.")) == [verdict]


def test_zipping_lists_of_different_sizes_blocks_the_call():
    [run] = talk(blocking("[1, 2].zip([args.amount]).exists(pair, false)"), "Hello.")
    assert verdicts([run]) == ["block"]
    assert "the lists differ in size: 2 and 1" in str(run.calls[0].result)
