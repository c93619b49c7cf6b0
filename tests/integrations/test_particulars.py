"""What only one of the frameworks has."""

import asyncio
from pathlib import Path

import pytest
from support.journal import column, sql
from support.provider import Teller

from tellwhy import Gate, Journal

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
