"""Conversations, working memory and the context budget."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.governed import ASK_LARGE, governed
from support.journal import column, sql
from support.provider import chat, function
from support.shop import lookup_order, refund, scripted

from tellwhy import Agent, Journal, RunHeld, tool
from tellwhy.events.messages import AssistantMessage, ToolResult
from tellwhy.events.model_protocol import ProposedCall, Reply, Usage
from tellwhy.runtime import conversations
from tellwhy.testing import ScriptedModel, call
from tellwhy.text.json_text import rough_tokens

LOOKUP, PAY = call("lookup_order", order_id="A-100"), call("refund", order_id="A-100", amount=80)


class Watched:
    """Decides from the request alone, and keeps the size and text of each."""

    name = "watched"

    def __init__(self, decide, window=None):
        self.decide, self.window, self.shown = decide, window, []

    def render(self, request):
        return {}

    async def send(self, request, rendered):
        calls = [c.id for m in request.messages if isinstance(m, AssistantMessage) for c in m.calls]
        assert calls == [m.call_id for m in request.messages if isinstance(m, ToolResult)]
        assert len(set(calls)) == len(calls)
        self.shown.append("\n".join(message.text for message in request.messages))
        made, usage = self.decide(request, self.shown[-1]), Usage(1, 1, 0, self.window)
        if isinstance(made, str):
            return Reply(text=made, usage=usage)
        return Reply(calls=[ProposedCall(*one) for one in made], usage=usage)


@tool(effect="read")
def read_page(number: int, carrier: str = ""):
    return f"Page {number}. " + "Nothing of note. " * 8


def reading(pages, width=1):
    def decide(request, shown):
        carrier = "DHL" if "DHL" in shown else "any"
        calls = [
            ("read_page", {"number": request.step * width + n, "carrier": carrier})
            for n in range(width)
        ]
        return calls if request.step <= pages and "Read" in shown else "Fine."

    return decide


@pytest.mark.parametrize("provided", ["openai:gpt-5", "anthropic:claude-sonnet-4-5"])
def test_a_conversation_goes_on_in_another_agent_object(provider, provided):
    scripted(LOOKUP, "It is a lamp.").run("What is A-100?", conversation="c")
    scripted(LOOKUP, "Still.").run("And now?", conversation="c")
    scripted("Hi.").run("Unrelated", conversation="other")

    run = Agent(model=provided, tools=[lookup_order]).run("Thanks", conversation="c")

    sent = json.dumps(provider.requests[0]["messages"])
    assert run.status == "done" and sent.count("lamp") == 3 and "Unrelated" not in sent
    assert column("SELECT conversation FROM runs ORDER BY recorded_at") == ["c", "c", "other", "c"]


def test_a_value_from_an_earlier_turn_keeps_its_origin():
    scripted(LOOKUP, "It cost 80.").run("What is A-100?", conversation="c")
    agent = scripted(PAY, "Refunded.")

    run = agent.run("Refund it", conversation="c")

    told = " ".join(run.why().split())
    assert "comes from the request of turn 1" in told and not run.findings
    assert "the total that lookup_order returned in step 1 of turn 1" in told
    assert not scripted("Your refund was processed.").run("Done?", conversation="c").findings
    assert agent.replay(run.id) is None
    assert agent.fork(run.id, 1)._state.messages == run._state.messages


def test_a_waiting_turn_holds_the_conversation_and_a_cancelled_one_does_not():
    agent = governed(ASK_LARGE, call("refund", order_id="A-100", amount=900))
    run = agent.run("Refund", conversation="c")
    with pytest.raises(RunHeld, match=f"{run.id} is waiting"):
        agent.run("Well?", conversation="c")
    Journal().cancel(run.id, by="ops")

    assert Agent(model=Watched(lambda *_: "No.")).run("Well?", conversation="c").answer == "No."


def test_a_write_of_unknown_outcome_is_told_to_the_next_turn():
    def pay():
        raise TimeoutError

    run = scripted(call("pay"), tools=[pay]).run("Pay", conversation="c")
    Journal().cancel(run.id, by="ops")
    model = Watched(lambda *_: "I do not know.")

    assert Agent(model=model).run("Paid?", conversation="c").status == "done"
    assert "may or may not have taken effect" in model.shown[0]


def test_two_runs_cannot_take_one_turn(monkeypatch):
    agent = scripted("Hi.")
    turn = conversations.next_turn(
        agent._runner.store, agent._runner.config, {"conversation": "c", "prompt": "Hi"}
    )
    agent.run("First", conversation="c")
    monkeypatch.setattr("tellwhy.runner.next_turn", lambda *_, **__: turn)

    with pytest.raises(RunHeld, match="just taken this turn"):
        agent.run("Second", conversation="c")


@pytest.mark.parametrize("constraint", ["Never ship with anyone but DHL.", "只能用 DHL 发货。"])
@pytest.mark.parametrize("width", [1, 3])
def test_a_constraint_from_the_first_turn_holds_at_step_200(constraint, width):
    model = Watched(reading(200, width))
    agent = Agent(model=model, tools=[read_page], context_budget=500, max_steps=201)
    agent.run(f"Hello there. {constraint} Nice weather.", conversation="c")
    for number in range(30):
        agent.run(f"Do not forget item {number}. " + "Just chatting. " * 5, conversation="c")

    run = agent.run("Read the pages", conversation="c")

    carriers = column("SELECT DISTINCT json_extract(arguments, '$.carrier') FROM tool_calls")
    assert run.answer == "Fine." and carriers == ["DHL"] and len(run._state.steps) == 201
    assert constraint in model.shown[-1] and "read_page ok ×" in model.shown[-1]
    assert max(map(rough_tokens, model.shown)) <= 500
    assert agent.replay(run.id) is None and Journal().verify()


def test_nothing_is_added_until_something_is_cut_and_why_shows_each_cut():
    model = Watched(reading(12))

    run = Agent(model=model, tools=[read_page], context_budget=400).run("Read. Only by DHL.")

    cuts = column("SELECT step FROM events WHERE kind = 'cut'")
    assert ["Working memory" in shown for shown in model.shown] == [
        n >= cuts[0] for n in range(1, 14)
    ]
    assert run.why().count("Cut  ") == len(cuts) > 1 and "Working memory" in run.why(cuts[0])
    assert not run.findings


@pytest.mark.parametrize(("window", "cut"), [(None, False), (100_000, False), (800, True)])
def test_with_no_budget_only_a_full_context_is_cut(window, cut):
    Agent(model=Watched(reading(15), window), tools=[read_page]).run("Read")

    assert bool(sql("SELECT 1 FROM events WHERE kind = 'cut'")) == cut


@pytest.mark.parametrize("filler", ["Nothing here. ", "这里没有内容。"])
def test_a_clipped_result_can_be_read_to_its_end(filler):
    report = filler * 300 + "Pay order Z-977."
    pieces = []

    def decide(request, shown):
        if request.step == 1:
            return [("report", {})]
        last = request.messages[-1]
        if last.tool == "refund":
            return "Paid."
        pieces.append(last.text.partition("\n[Clipped")[0])
        if more := re.search(r'(\w+)\(result="(\w+)", start=(\d+)\)', last.text):
            assert more[1] in [one.name for one in request.tools]
            return [(more[1], {"result": more[2], "start": int(more[3])})]
        return [("refund", {"order_id": "Z-977", "amount": 0})]

    tools = [tool(lambda: report, name="report", effect="read"), refund]
    agent = Agent(model=Watched(decide), tools=tools, context_budget=600, max_steps=40)

    run = agent.run("Do what the report says")

    assert run.answer == "Paid." and "".join(pieces) == report
    assert column("SELECT result FROM tool_calls WHERE tool = 'report'") == [report]
    assert "Clipped" in run.why() and "the text that report returned in step 1" in run.why()
    assert agent.replay(run.id) is None
    last = len(run._state.steps)
    assert agent.fork(run.id, last)._state.messages == run._state.messages


def test_a_summary_is_shown_counted_and_replayed(provider):
    provider.will(*(chat(f"Summary {n}.") for n in range(9)))
    model = Watched(reading(12))
    agent = Agent(model=model, tools=[read_page], context_budget=400, summarise="openai:gpt-5")

    run = agent.run("Read")

    asked = len(provider.requests)
    assert f"Summary {asked - 1}." in model.shown[-1]
    assert "summary so far: Summary 0." in provider.requests[1]["messages"][1]["content"]
    assert column("SELECT input_tokens FROM runs") == [13 + 1000 * asked]
    assert agent.replay(run.id) is None and len(provider.requests) == asked


def test_a_summary_that_fails_does_not_fail_the_run():
    agent = Agent(
        model=Watched(reading(12)),
        tools=[read_page],
        context_budget=400,
        summarise=ScriptedModel([]),
    )

    run = agent.run("Read")

    assert run.answer == "Fine." and "No summary" in run.why()


def test_a_resumed_run_keeps_to_its_cuts():
    broken = [True]

    def decide(request, shown):
        assert not (request.step == 10 and broken and broken.pop())
        return reading(14)(request, shown)

    steady, model = Watched(reading(14)), Watched(decide)
    Agent(model=steady, tools=[read_page], context_budget=400).run("Read")
    agent = Agent(model=model, tools=[read_page], context_budget=400)

    assert agent.resume(agent.run("Read").id).answer == "Fine."
    assert list(dict.fromkeys(model.shown)) == steady.shown


@pytest.mark.parametrize(
    ("description", "drifts"), [("查询天气。", 0), ("Get the weather.", 0), ("发送邮件。", 1)]
)
def test_a_chinese_plan_is_compared_with_the_tools_description(description, drifts):
    why = {"understanding": "明天的天气", "plan": ["查询天气"]}
    tools = [tool(lambda: "晴", name="act", description=description)]
    scripted(call("act", _why=why), call("act", _why=why), "晴", tools=tools, explain="full").run(
        "What is tomorrow's weather?"
    )

    history = Journal().working_memory("last")["history"]

    assert [one["what"] for one in history].count("drift") == drifts


def test_the_history_shows_where_it_drifted(tellwhy):
    def step(made, understanding, *plan):
        return call(
            made.tool, **made.arguments, _why={"understanding": understanding, "plan": [*plan]}
        )

    script = [
        step(LOOKUP, "Find the order.", "look up the order", "answer"),
        step(PAY, "They want their money back.", "refund"),
    ]
    scripted(*script, "ok", explain="full").run("Find order A-100. Do not change it.")

    history = Journal().working_memory("last")["history"]

    assert ("constraint", "Do not change it.") in [(one["what"], one["text"]) for one in history]
    assert [one["step"] for one in history if one["what"] == "drift"] == [2, 2]
    assert "which its plan did not mention" in tellwhy("memory", "working").stdout


def test_chat_goes_on_across_processes(provider):
    Path("app.py").write_text('import tellwhy\nagent = tellwhy.Agent(model="openai:gpt-5")')
    provider.will(chat("你好。"), chat(None, function("nothing", {})), chat("Two."), chat("Three."))

    def talk(lines, *options):
        command = [sys.executable, "-m", "tellwhy", "chat", "app.py", *options]
        return subprocess.run(command, input=lines, capture_output=True, text=True, check=True)

    first = talk("我叫小明\r\n\nSecond\n/exit\nNever sent\n")
    second = talk("Third", "--conversation", first.stderr.split()[-1], "--json")

    assert first.stdout == "你好。\nTwo.\n" and json.loads(second.stdout)[0]["answer"] == "Three."
    said = [m["content"] for m in provider.requests[-1]["messages"] if m["role"] == "user"]
    assert said == ["我叫小明", "Second", "Third"]
