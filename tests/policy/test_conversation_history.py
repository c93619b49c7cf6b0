"""A policy that sees the whole conversation."""

import json
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path
from textwrap import dedent

import pytest
from support.chat import Chat, cancel, lookup, pay, verdicts
from support.governed import ledger, refund
from support.journal import sql

from tellwhy import Agent, Journal, TellwhyError, tool
from tellwhy.testing import ScriptedModel, call

CAP = """
    default: allow
    rules:
      - {name: cap, tool: refund, when: "total('refund.amount') + args.amount > 500", then: block}
"""
WHOLE = "    history: conversation\n"
PENDING = """
    default: allow
    history: conversation
    let:
      order: latest('order_id', args.order_id)
    rules:
      - name: only-pending
        tool: cancel
        when: order == null || order.status != 'pending'
        then: block
"""
ALLOWED = [("allow", None)]


def rule(when, tool="refund"):
    rules = [{"name": "r", "tool": tool, "when": when, "then": "block"}]
    return json.dumps({"default": "allow", "history": "conversation", "rules": rules})


@pytest.mark.parametrize("forgetful", [False, True])
def test_a_cap_holds_over_turns(forgetful, database):
    chat = Chat(CAP + WHOLE, forgetful=forgetful)

    assert verdicts(chat.say("Pay", pay(450))) == ALLOWED
    chat.say("Thanks")
    assert verdicts(chat.say("Again", pay(450), pay(50))) == [("block", "cap"), *ALLOWED]
    assert verdicts(Chat(CAP + WHOLE, name="other").say("Pay", pay(450))) == ALLOWED
    chat.check_record()


@pytest.mark.parametrize(("key", "warnings"), [("", 1), ("    history: run\n", 0)])
def test_a_released_file_sees_one_turn_and_says_so(key, warnings, caplog, tellwhy):
    Path("p.yaml").write_text(dedent(CAP + key))
    agent = Agent(model=ScriptedModel([pay(450), "Paid."]), tools=[refund], policy="p.yaml")
    agent.run("Pay")
    assert not caplog.messages

    for _ in range(2):
        agent.run("Pay", conversation="c")

    assert len(ledger()) == 3 and caplog.text.count("one turn only") == warnings
    assert tellwhy("policy", "check", "p.yaml").stdout.count("history: conversation") == warnings
    assert tellwhy("backtest", "p.yaml").stderr.count("history: conversation") == warnings


@pytest.mark.parametrize("mask", [False, True])
def test_latest_is_the_newest_record_and_why_says_where_it_is_from(mask):
    chat, cancelling = Chat(PENDING, mask=mask), call("cancel", order_id="A-1")
    assert verdicts(chat.say("Cancel", cancelling)) == [("block", "only-pending")]
    chat.say("Look", call("lookup", order_id="A-2"), call("lookup", order_id="A-1"))

    shipped = chat.say("Cancel", call("cancel", order_id="A-2"))
    twice = chat.say("Cancel", cancelling, cancelling)

    assert "order.status was 'shipped', from step 1 of turn 2" in shipped.why()
    assert verdicts(twice) == [*ALLOWED, ("block", "only-pending")]
    assert "order.status was 'cancelled', from step 1 of turn 4" in twice.why()
    chat.check_record()


def test_every_rule_that_matched_is_on_record(tellwhy):
    policy = """
        default: allow
        rules:
          - {name: large, tool: refund, when: args.amount > 100, then: ask}
          - {name: huge, tool: refund, when: args.amount > 400, then: block}
          - {name: small, tool: refund, when: args.amount < 1, then: block}
          - {name: trial, tool: refund, when: "user.id == 'u1'", then: confirm, mode: log}
    """
    run = Chat(policy).say("Pay", pay(450))

    (made,) = json.loads(tellwhy("why", run.id, "--json").stdout)["steps"][0]["calls"]
    assert [one["rule"] for one in made["matched"]] == ["large", "huge", "trial"]
    assert "rule trial (confirm, log only): user.id was 'u1'" in run.why()


@pytest.mark.parametrize("mask", [False, True])
def test_user_said_and_agent_said(mask):
    asked = "agent_said.contains('to ann@example.com?') && user_said.startsWith('好')"
    chat = Chat(rule(f"!({asked})"), mask=mask, forgetful=True)

    first = chat.say("好 pay", pay(1), reply="Send it to ann@example.com?")
    second, third = chat.say("好的", pay(1), pay(2)), chat.say("好的", pay(1))

    assert [len(ledger()), first.calls[0].status, third.calls[0].status] == [2, *["blocked"] * 2]
    assert verdicts(second) == ALLOWED * 2
    chat.check_record()


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("forgetful", [False, True])
def test_called_came_from_and_calls_reach_back(mask, forgetful):
    when = """!(came_from(args.to, 'lookup') && called('lookup', {'order_id': 'A-1'})
        && calls[0].result.orders.last().mail == args.to && count('mail') == 0)"""
    chat, send = (
        Chat(rule(when, "mail"), mask=mask, forgetful=forgetful),
        call("mail", to="ann@example.com"),
    )
    chat.say("Look", call("lookup", order_id="A-1"))
    chat.say("Thanks")

    assert verdicts(chat.say("Mail", call("mail", to="bob@example.com"))) == [("block", "r")]
    assert verdicts(chat.say("Mail", send)) == ALLOWED
    assert verdicts(chat.say("Mail", send)) == [("block", "r")]
    chat.check_record()


def test_compaction_hides_nothing_from_the_policy():
    chat = Chat(CAP + WHOLE, context_budget=200, forgetful=True)
    chat.say("Pay", pay(450))
    for _ in range(8):
        chat.say("Tell me more. " * 20)

    assert verdicts(chat.say("Again", pay(100))) == [("block", "cap")]
    assert '"amount": 450' not in chat.last_heard
    chat.check_record()


def test_a_childs_calls_count_in_later_turns():
    clerk = Agent(name="clerk", model=ScriptedModel([pay(450), "Paid."]), tools=[refund])
    chat = Chat(CAP + WHOLE, tools=[clerk], forgetful=True)
    chat.say("Pay", call("clerk", task="Pay"))

    assert verdicts(chat.say("Pay", call("clerk", task="Pay")))[1] == ("block", "cap")
    chat.check_record()


def test_a_conversation_begins_from_the_applications_history():
    function = {"name": "lookup", "arguments": '{"order_id": "A-1"}'}
    history = [
        {"role": "user", "content": "Where is my lamp?"},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": '{"order_id":"A-1","status":"pending"}'},
        {"role": "assistant", "content": "It is pending."},
    ]
    chat = Chat(PENDING, forgetful=True)
    chat.say("Hm.", history=history)

    run = chat.say("Cancel it", call("cancel", order_id="A-1"), history=history)

    assert verdicts(run) == ALLOWED and chat.last_heard.count("Where is my lamp?") == 1
    chat.check_record()
    with pytest.raises(TellwhyError, match="history: the call to lookup has no result"):
        Chat(name="other").say("Hm.", history=history[:2])


def test_a_runs_messages_can_begin_another_conversation():
    first = Chat().say("Look", call("lookup", order_id="A-1"))

    run = Chat(PENDING, name="d").say(
        "Cancel", call("cancel", order_id="A-1"), history=first.messages
    )

    assert verdicts(run) == ALLOWED


def test_a_fork_is_judged_by_the_turns_before_it():
    chat = Chat(CAP + WHOLE)
    chat.say("Pay", pay(450))
    run = chat.say("Again", pay(10))

    assert verdicts(chat.agent([pay(100), "No."]).fork(run.id, 1)) == [("block", "cap")]


def test_a_backtest_takes_a_clock(tellwhy):
    Chat().say("Pay", pay(1))
    Path("p.yaml").write_text(late := rule("now < timestamp('2020-01-01T00:00:00Z')"))

    assert Journal().backtest(late) == []
    assert len(Journal().backtest(late, now=datetime(2019, 1, 1, tzinfo=UTC))) == 1
    assert (
        len(json.loads(tellwhy("backtest", "p.yaml", "--now", "2019-01-01", "--json").stdout)) == 1
    )
    assert "--now is like" in tellwhy("backtest", "p.yaml", "--now", "soon", code=2).stderr


MIXED = f"""{PENDING}
      - {{name: cap, tool: refund, when: "total('refund.amount') + args.amount > 900", then: block}}
      - {{name: daily, tool: refund, limit: {{sum: args.amount, max: 1500}}, then: block}}
      - {{name: once, tool: mail, limit: {{per: [user.id, args.to], max: 2}}, then: block}}
      - {{name: known, tool: mail, when: "!came_from(args.to, 'lookup')", then: block}}
      - {{name: agreed, tool: refund, when: "user_said != 'Yes'", then: block}}
"""


def play(seed, policy, **settings):
    """Hold three made-up conversations at once, and return each call's verdict."""
    pick, found = random.Random(seed).choice, []
    calls = [call(name, order_id=id) for name in ("lookup", "cancel") for id in ("A-1", "A-2")]
    calls += [call("lookup", order_id="A-3"), pay(300), pay(70), call("mail", to="ann@example.com")]
    chats = [Chat(policy, name=f"c{n}", user=f"u{n % 2}", **settings) for n in range(3)]
    for _ in range(30):
        steps = [[pick(calls) for _ in range(pick([1, 1, 2]))] for _ in range(pick([0, 1, 2]))]
        run = pick(chats).say(pick(["Yes", "Yes", "I am bob@example.com"]), *steps)
        found += [(run.id, one.step, one.tool, one.verdict, one.rule) for one in run.calls]
    return chats, found


@pytest.mark.parametrize("seed", range(3))
def test_verdicts_are_the_same_masked_in_another_process_and_in_a_backtest(seed, monkeypatch):
    monkeypatch.setenv("TELLWHY_DB", "live.db")
    chats, live = play(seed, MIXED)
    chats[0].check_record()
    monkeypatch.setenv("TELLWHY_DB", "masked.db")
    chats, masked = play(seed, MIXED, mask=True, forgetful=True)
    chats[1].check_record()
    monkeypatch.setenv("TELLWHY_DB", "ungoverned.db")
    play(seed, None, mask=seed == 1)

    assert [one[1:] for one in masked] == [one[1:] for one in live]
    blocked = [(step, tool, rule) for _, step, tool, verdict, rule in live if verdict == "block"]
    changes = Journal().backtest(dedent(MIXED))
    assert [(one["step"], one["tool"], one["rule"]) for one in changes] == blocked
    assert len({rule for _, _, rule in blocked}) >= 3


def stored_bytes():
    return sql("SELECT sum(length(body) + length(facts)) FROM events")[0][0]


@pytest.mark.parametrize("mask", [False, True])
def test_a_turn_stores_no_copy_of_those_before_it(mask):
    chat, sizes = Chat(PENDING, mask=mask), []
    for _ in range(4):
        for _ in range(10):
            chat.say("Where is it? I am ann@example.com.", call("lookup", order_id="A-1"))
        sizes.append(stored_bytes())

    assert sizes[3] - sizes[2] < 1.05 * (sizes[1] - sizes[0])


@pytest.mark.parametrize("mask", [False, True])
def test_pruning_leaves_a_conversation_able_to_go_on(mask, database, tellwhy):
    chat = Chat(rule("count('refund') > 1 || !came_from('ann@example.com', 'lookup')"), mask=mask)
    chat.say("My first words: 1 for A-1", call("lookup", order_id="A-1"), pay(1))
    for round in range(2):
        chat.say("Hm.")
        last = chat.say(f"Round {round}")
        assert len(Journal().prune(timedelta(0), keep=0)["dropped"]) == 2

    assert "My first words" in tellwhy("why", last.id, "--step", "1", "--sent").stdout
    assert chat.of(last).replay(last.id) is None and Journal().verify().ok
    assert verdicts(chat.say("Pay", pay(1), pay(2))) == [*ALLOWED, ("block", "r")]
    assert chat.last_heard.count("My first words") == 1


def test_a_turn_that_a_busy_one_needs_is_not_pruned():
    def prune():
        return Journal().prune(timedelta(0), keep=0)["dropped"]

    chat = Chat(tools=[tool(prune, effect="read"), lookup, cancel])
    first, _ = chat.say("My first words"), chat.say("Hm.")

    assert chat.say("Go", call("prune")).calls[0].result == [first.id]
    chat.say("And?")
    assert "My first words" in chat.last_heard


@pytest.mark.parametrize("pruned", [False, True])
def test_erasing_a_turn_takes_its_words_from_every_later_one(pruned, database):
    chat = Chat(PENDING)
    runs = [chat.say(said) for said in ("Hello", "My secret words", "Hm.", "Bye")]
    if pruned:
        Journal().prune(timedelta(0), keep=0)

    assert [*Journal().erase(runs[1].id)["runs"]] == [run.id for run in runs[1:]]

    chat.say("Again")
    assert not sql("SELECT 1 FROM events WHERE body LIKE ?", "%secret words%")
    assert "secret words" not in chat.last_heard and Journal().verify().ok


def test_a_prompt_of_a_subclass_of_str_is_a_text_to_a_rule():
    chat = Chat(rule("!user_said.contains('yes')"))

    assert verdicts(chat.say(type("Text", (str,), {})("yes, 1 for A-1"), pay(1))) == ALLOWED


def test_a_let_may_ask_for_an_argument_that_only_another_tool_has():
    def policy(name):
        let = {"whom": f"has(args.{name}) ? args.{name} : 'nobody'"}
        rules = [{"name": "r", "tool": "refund", "when": "whom == 'nobody'", "then": "block"}]
        return json.dumps({"default": "allow", "let": let, "rules": rules})

    assert verdicts(Chat(policy("to")).say("1 for A-1", pay(1))) == [("block", "r")]
    with pytest.raises(ValueError, match="args has no too"):
        Chat(policy("too")).say("1 for A-1", pay(1))
