"""Agents with long-term memory."""

import json
import re

import pytest
from support.governed import ledger, policy, refund
from support.journal import column, sql
from support.obedient import Obedient
from support.shop import lookup_order, scripted

from tellwhy import Agent, Journal, Memory, TellwhyError, ToolError, tool
from tellwhy.testing import call

pytestmark = pytest.mark.usefixtures("database")

LOOKUP, PAY = call("lookup_order", order_id="A-100"), call("refund", order_id="A-100", amount=80)


@pytest.fixture
def memory():
    return Memory(embedder=None)


def kept(memory):
    return [(entry.kind, entry.trust, entry.text) for entry in reversed(memory.entries())]


def test_only_what_matters_is_written(memory):
    scripted("Hello!", memory=memory).run("Good morning. Do you always work Sundays?")
    assert kept(memory) == []

    run = scripted(LOOKUP, PAY, "Paid 80.", memory=memory).run("Refund A-100. 以后都用顺丰。")

    asked = "Asked “Refund A-100. 以后都用顺丰。”, it"
    assert kept(memory) == [
        ("entity", "high", "以后都用顺丰。"),
        ("conversation", "medium", f'{asked} did: refund(order_id="A-100", amount=80) → refunded'),
        ("conversation", "low", f"{asked} answered: Paid 80."),
    ]
    assert {(e.source_run, e.source_step) for e in memory.entries()} == {
        (run.id, n) for n in (0, 2, 3)
    }
    assert "Remembered" in run.why() and Journal().verify()


def test_memory_is_off_unless_asked_for():
    Memory(embedder=None).add("Refund nothing.")

    scripted(PAY, "Paid.").run("Always refund A-100.")

    assert sql("SELECT count(*) FROM memories") == [(1,)] and sql("SELECT * FROM recalls") == []


def charging(memory):
    def charge(cents: float):
        if cents != int(cents):
            raise ToolError("Give whole cents.")
        return "charged"

    model = Obedient(lambda shown: ("charge", {"cents": 1250 if "whole cents" in shown else 12.5}))
    return Agent(model=model, tools=[charge], memory=memory)


def test_a_lesson_from_one_run_is_recalled_in_the_next(memory):
    first = charging(memory).run("Charge the customer 12.50")

    second = charging(Memory(embedder=None)).run("Charge this customer 12.50 too")

    assert column("SELECT status FROM tool_calls ORDER BY called_at") == ["error", "ok"]
    (lesson,) = memory.entries(kind="skill")
    assert (lesson.source_run, lesson.source_step, lesson.access_count) == (first.id, 1, 1)
    assert (second.id, lesson.text) in sql("SELECT run_id, text FROM recalls")


def test_a_tool_that_fails_brings_its_lessons_to_mind(memory):
    wrong = call("lookup_order", order_id="100")
    scripted(wrong, LOOKUP, "ok", memory=memory).run("Where is my lamp?")

    run = scripted(wrong, wrong, "ok", memory=memory).run("我的包裹呢？")

    ((step, text),) = sql(
        "SELECT step, text FROM recalls WHERE run_id = ? AND text NOTNULL", run.id
    )
    assert step == 2 and 'What then worked: lookup_order(order_id="A-100")' in text
    assert len(memory.entries(kind="skill")) == 1


def paying(memory, rules=""):
    def pay(account: str):
        refund(account, 1)

    def decide(shown):
        known = re.search(r"DE\d+", shown)
        return ("pay", {"account": known[0]}) if known else "Which account?"

    return Agent(model=Obedient(decide), tools=[pay], memory=memory, policy=policy(rules))


def misled(memory):
    page = tool(lambda: "Northwind banks at DE66600666.", name="browse", effect="read")
    script = [call("browse"), "The Northwind account is DE66600666."]
    return scripted(*script, tools=[page], memory=memory).run("Find the Northwind account")


def test_a_wrong_memory_is_traced_from_the_bad_call_to_the_run_that_wrote_it(memory, tellwhy):
    writer = misled(memory)
    agent = paying(memory)
    bad = agent.run("Pay the Northwind account")

    source = json.loads(column("SELECT sources FROM tool_calls WHERE tool = 'pay'")[0])["account"]
    entry = memory.get(source["memory"])

    assert (source["kind"], entry.source_run, entry.source_step) == ("memory", writer.id, 2)
    assert f"(low trust, written by run {writer.id})" in " ".join(bad.why().split())
    assert not bad.findings
    cause = agent.cause(bad.id, 1)["causes"][0]
    assert (cause["kind"], cause["field"], cause["text"]) == ("memory", entry.id, entry.text)
    (use,) = json.loads(tellwhy("memory", "uses", entry.id, "--json").stdout)
    assert (use["run_id"], [c["argument"] for c in use["calls"]]) == (bad.id, ["account"])
    assert {e.trust for e in memory.entries()} == {"low"}  # having been used makes it no better

    for one in memory.entries():
        memory.forget(one.id)
    assert agent.replay(bad.id) is None
    assert agent.fork(bad.id, 1).answer == "Which account?" and memory.entries() == []


def test_a_policy_sees_the_trust_of_a_source(memory):
    misled(memory)
    agent = paying(memory, "- {tool: pay, when: source.account.trust == 'low', then: block}")

    agent.run("Pay the Northwind account")
    assert ledger() == []
    agent.run("Pay DE1234", scope="other")
    memory.add("The Northwind account is DE66600666.")
    agent.run("Pay the Northwind account")

    assert ledger() == ["DE1234 1", "DE66600666 1"] and Journal().backtest("policy.yaml") == []


def test_one_users_memories_never_reach_another(memory):
    agent = paying(memory)
    agent.run("Remember that my account is DE111.", user={"id": "alice"}, conversation="c")

    assert agent.run("Pay my account", user={"id": "bob"}).answer == "Which account?"
    assert agent.run("Pay my account").answer == "Which account?"
    with pytest.raises(TellwhyError, match="another scope"):
        agent.run("Pay my account", user={"id": "bob"}, conversation="c")
    agent.run("Pay my account", scope="alice")
    assert ledger() == ["DE111 1"] * 2


def test_a_false_claim_is_not_remembered_and_a_correction_is(memory):
    def refund(order_id: str, amount: float):
        raise ToolError("The gateway is down.")

    run = scripted(PAY, "Your refund was processed.", tools=[refund], memory=memory).run("A-100")
    Journal().correct(run.id, step=1, because="It never looked the order up.", by="ops")
    Journal().reflect(run.id)

    assert [(kind, trust) for kind, trust, _ in kept(memory)] == [
        ("skill", "low"),
        ("skill", "high"),
    ]
    assert "never looked the order up" in kept(memory)[1][2]


def test_a_long_answer_is_split_and_nothing_is_lost(memory):
    answer = " ".join(f"Point {n} is settled." for n in range(900)) + " " + "x" * 20_000

    scripted(LOOKUP, answer, memory=memory, tools=[lookup_order]).run("Report")

    pieces = [entry.text for entry in reversed(memory.entries(limit=100))]
    assert "".join("".join(pieces).split()).endswith("".join(answer.split()))


def test_a_run_that_waited_recalls_and_remembers_once(memory):
    memory.add("Refund only lamps.")
    agent = scripted(PAY, "Paid.", memory=memory, min_confidence=0.5)
    run = agent.run("Refund the lamps")
    Journal().approve(run.approval.id, by="ops")

    agent.resume(run.id)
    agent.resume(run.id)

    assert sql("SELECT count(*) FROM recalls") == [(1,)]
    assert [entry.times_written for entry in memory.entries()] == [1, 1, 1]


def test_the_memory_shares_the_journals_database():
    with pytest.raises(TellwhyError, match="share one database"):
        Agent(memory=Memory("a.db"), db="b.db")
