"""What only one of the frameworks has."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
from support import mcp_server
from support.journal import column, sql
from support.provider import Teller

from tellwhy import Gate, Journal, TellwhyError
from tellwhy.external import open_runs

POLICY = {
    "default": "allow",
    "rules": [{"tool": "refund", "when": "args.amount > 100", "then": "ask"}],
}
SMALL, LARGE = (("refund", {"order_id": "A-1", "amount": amount}) for amount in (20, 450))
SCRIPTS = {
    "Hello.": [],
    "Refund 20.": [[SMALL]],
    "Refund 450.": [[LARGE]],
    "Ask the till for 450.": [[("transfer_to_till", {})], [LARGE]],
    "Refund 20, and sum up.": [[SMALL], [("Summary", {"paid": 20})]],
    "Tidy my notes.": [
        [("transfer_to_notes", {})],
        [("notes.read", {"name": "a"}), ("broken", {}), ("hang", {})],
        [("notes.delete", {"name": "a"})],
    ],
    "Have the till pay.": [[("till", {"input": "Refund 20."})]],
    "Crash.": [[("crash", {})]],
}


@pytest.fixture(autouse=True)
def teller(monkeypatch):
    with Teller(SCRIPTS) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")
        yield server


@pytest.fixture
def it():
    """Imported late, as that takes seconds."""
    from support import frameworks

    return frameworks


def ledger():
    return Path("ledger").read_text().splitlines() if Path("ledger").exists() else []


def sdk_agent(it, name="shop", **settings):
    model = it.agents.OpenAIChatCompletionsModel("shop-1", it.AsyncOpenAI())
    return it.agents.Agent(name, model=model, **settings)


async def approved_and_resumed(it, agent, paused, **settings):
    for one in Journal().approvals():
        Journal().approve(one.id, by="ops")
    state = await it.agents.RunState.from_string(agent, paused.to_state().to_string())
    state.approve(state.get_interruptions()[0])
    return await it.agents.Runner.run(agent, state, **settings)


def test_the_sdks_sessions_and_handoffs_stay_behind_the_gate(it):
    async def main():
        till = sdk_agent(it, "till", tools=[it.agents.function_tool(it.refund)])
        agent = it.govern(sdk_agent(it, handoffs=[till]), Gate(policy=POLICY))
        session = it.agents.SQLiteSession("c1")
        await it.agents.Runner.run(agent, "Hello.", session=session)
        paused = await it.agents.Runner.run(agent, "Ask the till for 450.", session=session)
        assert paused.interruptions and not ledger()
        return await approved_and_resumed(it, agent, paused, session=session)

    assert asyncio.run(main()).final_output == "That is all." and ledger() == ["A-1 450"]
    assert column("SELECT status FROM runs") == ["done", "done"]


def test_a_clone_and_a_handoff_object_stay_behind_the_gate(it):
    till = sdk_agent(it, "till", tools=[it.agents.function_tool(it.refund)])
    agent = it.govern(
        sdk_agent(it, handoffs=[it.agents.handoff(till)]), Gate(policy=POLICY)
    ).clone()

    async def main():
        paused = await it.agents.Runner.run(agent, "Ask the till for 450.")
        assert paused.interruptions and not ledger()
        return await approved_and_resumed(it, agent, paused)

    assert asyncio.run(main()).final_output == "That is all." and ledger() == ["A-1 450"]


def test_a_tools_own_need_for_approval_still_holds_in_the_sdk(it):
    async def main():
        careful = it.agents.function_tool(it.refund, needs_approval=True)
        agent = it.govern(sdk_agent(it, tools=[careful]), Gate(policy=POLICY))
        paused = await it.agents.Runner.run(agent, "Refund 20.")
        assert paused.interruptions and not ledger()
        await approved_and_resumed(it, agent, paused)

    asyncio.run(main())

    assert ledger() == ["A-1 20"]


def notes_server(**settings):
    from agents.mcp import MCPServerStdio

    command = {"command": sys.executable, "args": [mcp_server.__file__]}
    return MCPServerStdio(command, client_session_timeout_seconds=60, **settings)


def test_the_sdks_mcp_tools_are_allowed_blocked_and_asked_about(it, teller):
    rules = [{"tool": "hang", "then": "block"}, {"tool": "notes.delete", "then": "ask"}]
    gate, heard = Gate(policy={"default": "allow", "rules": rules}), []

    async def main():
        async with notes_server(custom_data_extractor=heard.append) as server:
            notes = sdk_agent(it, "notes", mcp_servers=[server])
            agent = it.govern(sdk_agent(it, handoffs=[notes]), gate)
            paused = await it.agents.Runner.run(agent, "Tidy my notes.")
            assert paused.interruptions and len(ledger()) == 2
            return await approved_and_resumed(it, agent, paused)

    assert asyncio.run(main()).final_output == "That is all."
    assert sorted(line.split()[0] for line in ledger()) == ["broken", "notes.delete", "notes.read"]
    calls = Journal().run("last").calls
    assert [one.status for one in calls] == ["ok", "error", "blocked", "ok"]
    assert calls[0].result == "笔记 a" and len(heard) == 3
    assert "The disk is full." in str(teller.results[2])


def test_a_write_in_which_the_sdks_mcp_server_dies_is_unknown(it):
    async def main():
        async with notes_server() as server:
            agent = it.govern(sdk_agent(it, mcp_servers=[server]), Gate())
            with pytest.raises(Exception, match="tellwhy resolve"):
                await it.agents.Runner.run(agent, "Crash.")

    asyncio.run(main())

    assert sql("SELECT tool, status FROM tool_calls") == [("crash", "unknown")]


def test_conversations_side_by_side_keep_their_own_instructions(it):
    from langchain.agents.middleware import dynamic_prompt

    @dynamic_prompt
    def for_the_user(request):
        return f"You serve {request.runtime.context}."

    gate, model = Gate(), it.ChatOpenAI(model="shop-1")
    graph = it.create_agent(model, [], middleware=[for_the_user, it.GateMiddleware(gate)])
    agent = it.govern(sdk_agent(it, instructions=lambda c, _: f"You serve {c.context}."), gate)

    async def main():
        await asyncio.gather(*(graph.ainvoke({"messages": "Hello."}, context=n) for n in "AB"))
        await asyncio.gather(*(it.agents.Runner.run(agent, "Hello.", context=n) for n in "CD"))

    asyncio.run(main())

    starts = column("SELECT body FROM events WHERE seq = 1")
    told = sorted(json.loads(one)["manifest"]["instructions"] for one in starts)
    assert told == [f"You serve {name}." for name in "ABCD"]


def test_an_adapter_refuses_what_is_no_gate(it):
    with pytest.raises(TellwhyError, match="needs a Gate"):
        it.GateMiddleware("policy.yaml")


def test_a_tool_that_cannot_be_gated_is_warned_of_once(it, caplog):
    agent = it.govern(sdk_agent(it, tools=[it.agents.WebSearchTool()]), Gate())

    for _ in range(2):
        asyncio.run(agent.get_all_tools(it.agents.RunContextWrapper(None)))

    assert len(caplog.records) == 1 and "web_search is no function tool" in caplog.text


def test_langchains_structured_output_is_the_answer_and_no_call(it):
    from langchain.agents.structured_output import ToolStrategy
    from pydantic import BaseModel

    class Summary(BaseModel):
        paid: int

    agent = it.create_agent(
        it.ChatOpenAI(model="shop-1"),
        [it.refund],
        response_format=ToolStrategy(Summary),
        middleware=[it.GateMiddleware(Gate(policy=POLICY))],
    )

    state = agent.invoke({"messages": "Refund 20, and sum up."})

    assert state["structured_response"] == Summary(paid=20)
    assert column("SELECT tool FROM tool_calls") == ["refund"]
    assert "20" in Journal().run("last").answer


def test_a_tools_own_interrupt_is_no_unknown_write(it):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import interrupt

    def refund(order_id: str, amount: float):
        """Pay money back."""
        interrupt("Sure?")
        return it.refund(order_id, amount)

    middleware, config = [it.GateMiddleware(Gate())], {"configurable": {"thread_id": "c1"}}
    model = it.ChatOpenAI(model="shop-1")
    agent = it.create_agent(model, [refund], middleware=middleware, checkpointer=InMemorySaver())

    assert "__interrupt__" in agent.invoke({"messages": "Refund 20."}, config)
    agent.invoke(it.Command(resume=True), config)

    assert ledger() == ["A-1 20"] and sql("SELECT status FROM tool_calls") == [("ok",)]


@pytest.mark.parametrize("approved", [False, True])
def test_a_new_message_ends_the_run_whose_interrupt_langgraph_drops(it, approved):
    shop = it.LangChainShop(policy=POLICY)
    assert shop.say("Refund 450.") == it.PAUSED
    (asked,) = Journal().approvals()
    if approved:
        Journal().approve(asked.id, by="ops")

    assert shop.say("Hello.") == "That is all."

    dropped = Journal().run(asked.run_id)
    assert (dropped.status, dropped.calls[0].status) == ("failed", "cancelled")
    assert not Journal().approvals() and Journal().verify().ok
    assert shop.replay() == it.PAUSED and not ledger(), "its old checkpoint asks again"


def test_a_run_goes_on_waiting_beside_another_graph_of_its_thread(it):
    from langgraph.checkpoint.memory import InMemorySaver

    shop = it.LangChainShop(policy=POLICY)
    shop.say("Refund 450.")

    other = shop._agent(InMemorySaver())
    other.invoke({"messages": "Hello."}, {"configurable": {"thread_id": "c1", "user_id": "u1"}})

    Journal().approve(Journal().approvals()[0].id, by="ops")
    assert shop.resume() == "That is all." and ledger() == ["A-1 450"]


@pytest.mark.parametrize("framework", ["langchain", "openai-agents"])
def test_a_sub_agent_in_a_tool_does_not_wait_for_its_caller(it, framework, monkeypatch, caplog):
    monkeypatch.setattr(open_runs, "PATIENCE", 0)
    gate = Gate(policy={"default": "allow", "history": "conversation"})

    def graph(tool):
        model = it.ChatOpenAI(model="shop-1")
        return it.create_agent(model, [tool], middleware=[it.GateMiddleware(gate)])

    def till(input: str):
        """Ask the till."""
        return graph(it.refund).invoke({"messages": input})["messages"][-1].text

    if framework == "langchain":
        graph(till).invoke({"messages": "Have the till pay."}, {"thread_id": "c1"})
    else:
        inner = it.govern(sdk_agent(it, tools=[it.agents.function_tool(it.refund)]), gate)
        agent = it.govern(sdk_agent(it, tools=[inner.as_tool("till", "Ask the till.")]), gate)
        asyncio.run(it.agents.Runner.run(agent, "Have the till pay.", context=it.Visit()))

    assert sorted(sql("SELECT tool, status FROM tool_calls")) == [("refund", "ok"), ("till", "ok")]
    assert column("SELECT status FROM runs") == ["done", "done"] and ledger() == ["A-1 20"]
    assert "outside its caller's conversation" in caplog.text


@pytest.mark.parametrize("kept", [1, 2], ids=["from the request", "from the reply"])
def test_an_approvers_change_holds_when_pydantic_ai_goes_on_from_its_history(it, kept):
    shop = it.PydanticShop(policy=POLICY)
    shop.say("Refund 450.")
    Journal().approve(Journal().approvals()[0].id, by="ops", arguments={"amount": 200})

    assert shop._run(None, it._load("paused")["messages"][:kept]) == "That is all."
    assert ledger() == ["A-1 200"]


def test_pydantic_ais_output_tool_is_the_answer_and_no_call(it):
    from pydantic import BaseModel

    class Summary(BaseModel):
        paid: int

    agent = it.pydantic_ai.Agent(
        "openai-chat:shop-1",
        tools=[it.refund],
        output_type=it.pydantic_ai.ToolOutput(Summary, name="Summary"),
        capabilities=[it.GateCapability(Gate(policy=POLICY))],
    )

    assert asyncio.run(agent.run("Refund 20, and sum up.")).output == Summary(paid=20)
    assert column("SELECT tool FROM tool_calls") == ["refund"]
    assert Journal().run("last").answer == '{"paid":20}'
