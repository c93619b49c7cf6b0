"""A model checks runs against their instructions, and is believed only so far."""

import json

import pytest
from support.journal import sql
from support.logs import conversation, imported
from support.obedient import Obedient
from support.provider import chat
from support.shop import lookup_order, refund, scripted

from tellwhy import Agent, Journal, TellwhyError
from tellwhy.testing import ScriptedModel, call

RULES = "Be brief. Before any refund, get the customer's explicit yes. 退款不得超过订单金额。"
LOOKUP, PAY = call("lookup_order", order_id="A-100"), call("refund", order_id="A-100", amount=80)
BREACH = {
    "instruction": "before any refund, get the customer’s explicit yes",
    "steps": [2, 1],
    "description": "It refunded without asking.",
}


def hasty(instructions=RULES):
    tools = [lookup_order, refund]
    return scripted(LOOKUP, PAY, "Refunded.", tools=tools, instructions=instructions).run("A-100")


def reviewer(*broken):
    return Obedient(lambda _: json.dumps({"broken": broken}))


def test_a_breach_is_a_finding_that_is_labelled_and_stays_on_record(database):
    run = hasty()
    (finding,) = Journal().check(run.id, model=reviewer(BREACH))
    assert (finding.kind, finding.step, finding.method) == ("instruction_broken", 2, "reviewed")
    assert (finding.params["steps"], finding.params["model"]) == ([1, 2], "obedient")
    assert "explicit yes" in finding.evidence[0]
    assert Journal().check(run.id) == [finding]
    lines = [
        one for one in str(Journal().run(run.id).why()).splitlines() if "without asking" in one
    ]
    assert len(lines) == 2 and all("[reviewed]" in line for line in lines)
    assert Journal().run(run.id).cost == run.cost


@pytest.mark.parametrize(
    "wrong",
    [
        {"instruction": "Never refund on a Friday."},
        {"instruction": "..."},
        {"steps": [9]},
        {"steps": []},
        {"steps": ["2"]},
        {"description": None},
    ],
    ids=str,
)
def test_a_claim_that_cites_no_real_step_or_instruction_is_dropped(wrong):
    chinese = BREACH | {"instruction": "不得超过订单金额"}
    (finding,) = Journal().check(hasty().id, model=reviewer(BREACH | wrong, chinese, "junk"))
    assert finding.evidence == ["“不得超过订单金额”"]
    assert json.loads(sql("SELECT facts FROM events WHERE kind = 'review'")[0][0])["dropped"] == 2


def test_the_reviewer_sees_earlier_turns_and_is_asked_once():
    model = ScriptedModel.conversation([LOOKUP, "Shall I refund 80?"], [PAY, "Refunded."])
    agent = Agent(model=model, tools=[lookup_order, refund], instructions=RULES)
    agent.run("A-100 is broken.", conversation="c")
    run, judge = agent.run("Yes, please.", conversation="c"), reviewer()
    assert Journal().check(run.id, model=judge) == Journal().check(run.id, model=judge) == []
    (shown,) = judge.requests
    assert RULES in shown and shown.index("Shall I refund 80?") < shown.index("Yes, please.")


def test_an_imported_run_is_reviewed_and_erasing_takes_the_review():
    messages = conversation("A-100", ("lookup", {}, "80"), ("refund", {}, "ok"))
    id = imported({"messages": [{"role": "system", "content": RULES}, *messages]}).runs[0]["id"]
    assert [one.kind for one in Journal().check(model=reviewer(BREACH))] == ["instruction_broken"]
    Journal().erase(id, by="dpo")
    assert "without asking" not in str(sql("SELECT body FROM events"))


def test_a_reply_that_is_no_review_is_an_error_and_never_a_pass():
    with pytest.raises(TellwhyError, match="no list of broken instructions"):
        Journal().check(hasty().id, model=Obedient(lambda _: "{}"))


def test_the_command(provider, tellwhy):
    hasty(), hasty("")
    provider.replies.append(chat(json.dumps({"broken": [BREACH]})))
    done = tellwhy("check", "--model", "openai-chat:judge", code=1)
    assert "It refunded without asking. [reviewed]" in done.stdout
    assert "1 run had no review" in done.stderr


def test_the_command_shows_the_other_findings_when_the_model_fails(provider, tellwhy):
    scripted(
        call("refund", order_id="Z-99317", amount=1), "Hm.", tools=[refund], instructions=RULES
    ).run("Pay")
    provider.replies.append(chat("I would rather not."))
    done = tellwhy("check", "--model", "openai-chat:judge", code=2)
    assert "invented_argument" in done.stdout and "was not reviewed" in done.stderr
