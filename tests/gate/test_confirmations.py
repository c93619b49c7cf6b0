"""The user confirms a call or answers a question, and an approver changes one."""

import json

import pytest
from support.chat import Chat, pay, verdicts
from support.governed import ledger, refund
from support.journal import column, sql
from support.provider import chat as reply
from support.provider import function

from tellwhy import Agent, Journal, RunHeld, TellwhyError
from tellwhy.testing import call

RULES = """
    default: allow
    history: conversation
    rules:
      - {name: sure, tool: refund, then: confirm}
      - {name: large, tool: refund, when: args.amount > 100, then: ask}
      - {name: odd, tool: refund, when: "args.order_id == 'B-1'", then: ask}
      - {name: cap, tool: refund, when: "total('refund.amount') + args.amount > 500", then: block}
"""
ASK = RULES.replace("then: confirm", "then: allow")


def test_block_beats_ask_beats_confirm(hook):
    runs = [Chat(RULES, name=str(n), notify=hook.url).say("Pay", pay(n)) for n in (5, 200, 900)]

    assert [run.approval and run.approval.kind for run in runs] == [
        "confirmation",
        "approval",
        None,
    ]
    assert [one["kind"] for one in hook.received] == ["approval"] and not ledger()


def test_a_confirmed_call_runs_once(database, tellwhy, site):
    chat = Chat(RULES)
    run = chat.say("Pay", pay(5))
    assert "To confirm" in tellwhy("approvals").stdout and "confirm" in site.get("/approvals").text

    assert chat.approve(run).status == chat.of(run).resume(run.id).status == "done"

    assert ledger() == ["A-1 5"] and column("SELECT verdict FROM tool_calls") == ["confirm"]
    assert Journal().stats()["confirm"] == 1
    assert 'verdict="confirm"} 1.0' in site.get("/metrics").text
    assert chat.say("Again", pay(5)).approval.kind == "confirmation"
    chat.check_record()


def test_words_in_place_of_a_confirmation_decline_it():
    chat = Chat(RULES)
    run = chat.say("Pay", pay(5))

    assert chat.of(run).resume(run.id, reply="No, the other order").status == "done"

    assert not ledger() and "the other order" in chat.last_heard
    chat.check_record()


def test_a_users_yes_does_not_stand_in_for_an_operators():
    chat = Chat(RULES)
    run = chat.say("Pay", pay(5))

    assert chat.approve(run, arguments={"amount": 200}).approval.kind == "approval"
    assert not ledger()


def test_low_confidence_can_go_to_the_user():
    unsure = call("refund", order_id="A-1", amount=5, _why={"confidence": 0.4})
    chat = Chat(min_confidence=0.8, when_unsure="confirm")

    run = chat.say("Pay", unsure)

    assert run.approval.kind == "confirmation" and chat.approve(run).status == "done"


def test_an_agent_asks_its_user_and_the_policy_hears_the_reply():
    when = "user_said != 'A-1' || agent_said != 'Which order?' || source.order_id != 'user'"
    policy = json.dumps(
        {"default": "allow", "rules": [{"tool": "refund", "when": when, "then": "block"}]}
    )
    chat = Chat(policy, ask_user=True)
    run = chat.say("Pay 5", call("ask_user", question="Which order?"), pay(5))
    assert (run.approval.kind, run.approval.cause) == ("question", "Which order?")

    events = [*chat.of(run).stream_resume(run.id, reply="A-1")]

    assert ledger() == ["A-1 5"] and "".join(event.text for event in events) == "Done."
    chat.check_record()


@pytest.mark.parametrize("verb", ["approve", "deny"])
def test_a_private_note_is_on_record_and_reaches_no_model(verb, tellwhy):
    chat = Chat(ASK, reflect=True)
    run = chat.say("Pay", pay(200))
    tellwhy(verb, run.approval.id, "--by", "lead", "--note", "Seen", "--private-note", "fraud?")

    run = chat.of(run).resume(run.id)
    chat.say("Why?")
    chat.of(run).fork(run.id, 2)

    assert "fraud?" in run.why() and "fraud?" not in json.dumps([chat.heard, run.messages])
    assert "Seen" in json.dumps(chat.heard[1])
    assert sql("SELECT kind FROM events WHERE body LIKE ?", "%fraud?%") == [("answer",)]


@pytest.mark.parametrize("mask", [False, True])
def test_an_approver_changes_the_arguments(mask, tellwhy):
    chat = Chat(ASK, mask=mask)
    run = chat.say("Pay", pay(400))
    changes = ("--set", "amount=150", "--set", "order_id=13800138000")
    tellwhy("approve", run.approval.id, "--by", "lead", *changes)

    run = chat.of(run).resume(run.id)

    assert ledger() == ["13800138000 150"] and "amount from 400 to 150" in run.why()
    assert "changed the arguments" in chat.last_heard and not run.findings
    assert verdicts(chat.say("More", pay(100), pay(100), pay(100)))[-1] == ("allow", "sure")
    chat.check_record()


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [({"amount": 900}, ("block", "cap")), ({"order_id": "B-1"}, ("ask", "large"))],
)
def test_changed_arguments_are_judged_again(changes, verdict):
    chat = Chat(ASK)

    run = chat.approve(chat.say("Pay", pay(400)), arguments=changes)

    assert verdicts(run) == [verdict] and not ledger()
    if run.approval:  # for the rule that the change brought in
        assert chat.approve(run).status == "done" and ledger() == ["B-1 400"]
    chat.check_record()


@pytest.mark.parametrize("changes", [{"amuont": 5}, {"amount": "much"}])
def test_a_change_that_does_not_fit_answers_nothing(changes):
    run = Chat(ASK).say("Pay", pay(400))

    with pytest.raises(TellwhyError, match="amount"):
        Journal().approve(run.approval.id, by="lead", arguments=changes)
    assert Journal().approvals()


def test_by_default_a_waiting_turn_holds_its_conversation():
    chat = Chat(ASK)
    chat.say("Pay", pay(400))

    with pytest.raises(RunHeld):
        chat.say("Hello?")


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("forgetful", [False, True])
def test_the_customer_talks_on_while_a_supervisor_is_asked(forgetful, mask, database):
    chat = Chat(ASK, talk_while_waiting=True, forgetful=forgetful, mask=mask)
    waiting = chat.say("Pay ann@example.com", pay(400), reply="It is paid.")

    again = chat.say("Hello?", pay(400), pay(50))
    assert verdicts(again) == [("block", "already_waiting"), ("allow", "sure")]
    assert "waits for a person" in chat.last_heard

    assert chat.approve(waiting).answer == "It is paid." and ledger() == ["A-1 50", "A-1 400"]
    assert verdicts(chat.say("More", pay(51), pay(50))) == [("block", "cap"), ("allow", "sure")]
    assert chat.last_heard.index("Hello?") < chat.last_heard.index("It is paid.")
    chat.check_record()


def test_an_overtaken_call_is_judged_by_what_was_done_meanwhile():
    chat = Chat(ASK, talk_while_waiting=True)
    waiting = chat.say("Pay", pay(450))
    later = chat.say("And this", pay(100))

    assert verdicts(chat.approve(waiting)) == [("block", "cap")]
    chat.check_record()
    assert waiting.id in Journal().erase(later.id)["runs"]


def test_a_cancelled_wait_is_over_for_later_turns():
    chat = Chat(ASK, talk_while_waiting=True)
    waiting = chat.say("Pay", pay(400))
    chat.say("Hello?")
    Journal().cancel(waiting.id, by="lead")

    assert chat.say("Pay", pay(400)).approval.rule == "large"


def test_providers_accept_the_history_around_an_overtaken_turn(provider, tellwhy):
    policy = {"default": "ask"}
    agent = Agent(model="openai:x", tools=[refund], policy=policy, talk_while_waiting=True)
    provider.will(reply("One moment.", function("refund", {"order_id": "A", "amount": 5})))
    provider.replies.insert(0, reply("Hello."))
    agent.run("Hi", conversation="c")
    waiting = agent.run("Pay", conversation="c")
    agent.run("Hello?", conversation="c")
    Journal().approve(waiting.approval.id, by="lead")
    agent.resume(waiting.id)

    assert agent.run("And?", conversation="c").status == "done" and not provider.faults
    assert provider.requests[-1]["messages"][:6] == provider.requests[2]["messages"][:6]
    shown = tellwhy("why", "last", "--step", "1", "--sent").stdout
    assert json.loads(shown)["messages"] == provider.requests[-1]["messages"]
    assert len(sql("SELECT 1 FROM events WHERE kind = 'request' AND body LIKE '%\"Hi\"%'")) == 1
