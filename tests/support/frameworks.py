"""One shop in each framework, as its own docs would build it, with its saved state in files."""

import asyncio
import json
import os
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import agents
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command
from openai import AsyncOpenAI
from pydantic_ai.messages import ModelMessagesTypeAdapter

from tellwhy import Gate
from tellwhy.integrations.langchain import GateMiddleware
from tellwhy.integrations.openai_agents import govern
from tellwhy.integrations.pydantic_ai import GateCapability

PAUSED = "(paused)"
INSTRUCTIONS = "You work in a shop. The usual order is Z-99."


def lookup_order(order_id: str) -> str:
    """Find an order."""
    if order_id == "A-0":
        raise LookupError("The shelf fell over.")
    return json.dumps({"order_id": order_id, "total": 450, "mail": "ann@example.com"})


def refund(order_id: str, amount: float) -> str:
    """Pay money back."""
    with Path("ledger").open("a") as ledger:
        print(f"{order_id} {amount:g}", file=ledger)
    while Path("hold").exists():
        time.sleep(0.01)
    return f"Refunded {amount:g}."


def send_mail(to: str) -> str:
    """Write to somebody."""
    Path("mailed").touch()
    return "Sent."


TOOLS = [lookup_order, refund, send_mail]


@dataclass
class Visit:
    user_id: str = "u1"
    conversation: str = "c1"


class Shop:
    """`way` is sync, async or streamed. A pause is saved, and can be resumed again and again."""

    def __init__(self, way="sync", **settings):
        self.way = way
        settings = {"policy": "policy.yaml", "effects": {"lookup_*": "read"}, **settings}
        self.gate = Gate(name="shop", **settings)

    def replay(self):
        return self.resume()


class LangChainShop(Shop):
    def say(self, text):
        return self._invoke({"messages": [{"role": "user", "content": text}]})

    def resume(self):
        return self._invoke(Command(resume=dict.fromkeys(_load("paused")["interrupts"], True)))

    def replay(self):
        """Go back to the checkpoint from before the tools."""
        return self._invoke(None, checkpoint_id=_load("paused")["checkpoint"])

    def _agent(self, checkpointer):
        return create_agent(
            ChatOpenAI(model="shop-1", max_retries=0),
            TOOLS,
            system_prompt=INSTRUCTIONS,
            middleware=[GateMiddleware(self.gate)],
            checkpointer=checkpointer,
        )

    def _invoke(self, given, **more):
        config = {"configurable": {"thread_id": "c1", "user_id": "u1", **more}}

        async def invoke():
            async with AsyncSqliteSaver.from_conn_string("graph.db") as saver:
                if self.way == "async":
                    return await self._agent(saver).ainvoke(given, config)
                modes = ["messages", "values"]
                seen = self._agent(saver).astream(given, config, stream_mode=modes)
                return [one async for mode, one in seen if mode == "values"][-1]

        with closing(
            sqlite3.connect("graph.db", timeout=30, check_same_thread=False)
        ) as connection:
            agent = self._agent(SqliteSaver(connection))
            state = agent.invoke(given, config) if self.way == "sync" else asyncio.run(invoke())
            if "__interrupt__" not in state:
                return state["messages"][-1].text
            now = agent.get_state({"configurable": {"thread_id": "c1"}})
        checkpoint = now.config["configurable"]["checkpoint_id"]
        _save(
            "paused", {"interrupts": [one.id for one in now.interrupts], "checkpoint": checkpoint}
        )
        return PAUSED


class PydanticShop(Shop):
    def say(self, text):
        return self._run(text, _load("messages", []))

    def resume(self):
        paused = _load("paused")
        approved = pydantic_ai.DeferredToolResults(approvals=dict.fromkeys(paused["calls"], True))
        return self._run(None, paused["messages"], deferred_tool_results=approved)

    def _run(self, text, messages, **more):
        agent = pydantic_ai.Agent(
            "openai-chat:shop-1",
            tools=TOOLS,
            instructions=INSTRUCTIONS,
            output_type=[str, pydantic_ai.DeferredToolRequests],
            capabilities=[GateCapability(self.gate)],
        )
        history = ModelMessagesTypeAdapter.validate_python(messages)
        more |= {"message_history": history, "conversation_id": "c1", "deps": Visit()}

        async def streamed():
            async with agent.run_stream(text, **more) as result:
                return await result.get_output(), result.all_messages_json()

        if self.way == "streamed":
            output, messages = asyncio.run(streamed())
        else:
            is_sync = self.way == "sync"
            result = (
                agent.run_sync(text, **more) if is_sync else asyncio.run(agent.run(text, **more))
            )
            output, messages = result.output, result.all_messages_json()
        if isinstance(output, str):
            _save("messages", json.loads(messages))
            return output
        calls = [one.tool_call_id for one in output.approvals]
        _save("paused", {"calls": calls, "messages": json.loads(messages)})
        return PAUSED


class OpenAIShop(Shop):
    def say(self, text):
        return self._run(self._agent(), [*_load("messages", []), {"role": "user", "content": text}])

    def resume(self):
        agent = self._agent()
        state = asyncio.run(agents.RunState.from_string(agent, _load("paused")))
        for one in state.get_interruptions():
            state.approve(one)
        return self._run(agent, state)

    def _agent(self):
        model = agents.OpenAIChatCompletionsModel("shop-1", AsyncOpenAI(max_retries=0))
        tools = [*map(agents.function_tool, TOOLS)]
        return govern(
            agents.Agent("shop", instructions=INSTRUCTIONS, model=model, tools=tools), self.gate
        )

    def _run(self, agent, given):
        more = {} if isinstance(given, agents.RunState) else {"context": vars(Visit())}

        async def streamed():
            result = agents.Runner.run_streamed(agent, given, **more)
            assert [one async for one in result.stream_events()]
            return result

        if self.way == "sync":
            result = agents.Runner.run_sync(agent, given, **more)
        else:
            is_async = self.way == "async"
            result = asyncio.run(
                agents.Runner.run(agent, given, **more) if is_async else streamed()
            )
        if result.interruptions:
            _save("paused", result.to_state().to_string())
            return PAUSED
        _save("messages", result.to_input_list())
        return result.final_output


SHOPS = {"langchain": LangChainShop, "pydantic-ai": PydanticShop, "openai-agents": OpenAIShop}


def in_a_process(folder, environment, framework, method, *arguments):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    Path(f"answer-{os.getpid()}").write_text(getattr(SHOPS[framework](), method)(*arguments))


def _save(name, value):
    Path(f"{name}.{os.getpid()}").write_text(json.dumps(value))
    Path(f"{name}.{os.getpid()}").replace(name)


def _load(name, otherwise=None):
    return json.loads(Path(name).read_text()) if Path(name).exists() else otherwise
