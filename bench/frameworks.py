"""What the gate adds to a step's CPU in each framework: `python -m bench.frameworks`.

Each runs through its own OpenAI client against a loopback model in another process, with and
without the gate in turns. A step is one request and one call, and every second call is a write.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from support.provider import Teller

from tellwhy import Gate, Journal

POLICY = {
    "history": "conversation",
    "default": "allow",
    "rules": [
        {"tool": "refund", "when": "args.amount > 100", "then": "ask"},
        {"tool": "refund", "when": "count('lookup_order') == 0", "then": "block"},
        {"tool": "refund", "when": "source.order_id.kind == 'none'", "then": "block"},
    ],
}
PROMPT = "Refund each order, from A-0 on."


def lookup_order(order_id: str) -> str:
    """Find an order."""
    following = f"A-{int(order_id[2:]) + 1}"
    return json.dumps({"order_id": order_id, "total": 20, "status": "paid", "next": following})


def refund(order_id: str, amount: float) -> str:
    """Pay money back."""
    return f"Refunded {amount:g} for {order_id}."


def langchain(gate, otherwise=()):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    from tellwhy.integrations.langchain import GateMiddleware

    middleware = [GateMiddleware(gate)] if gate else otherwise
    model, tools = ChatOpenAI(model="m"), [lookup_order, refund]
    agent = create_agent(model, tools, middleware=middleware, checkpointer=InMemorySaver())
    return lambda number: agent.ainvoke({"messages": PROMPT}, {"thread_id": str(number)})


def hooked_langchain(gate):
    """LangChain hands each hook of any middleware to a thread. This leaves that cost out."""
    from langchain.agents.middleware import AgentMiddleware

    class Idle(AgentMiddleware):
        async def awrap_model_call(self, request, handler):
            return await handler(request)

        awrap_tool_call = awrap_model_call

    return langchain(gate, [Idle()])


def pydantic_ai(gate):
    from pydantic_ai import Agent, UsageLimits

    from tellwhy.integrations.pydantic_ai import GateCapability

    capabilities = [GateCapability(gate)] if gate else []
    agent = Agent("openai-chat:m", tools=[lookup_order, refund], capabilities=capabilities)
    return lambda number: agent.run(PROMPT, usage_limits=UsageLimits(request_limit=None))


def openai_agents(gate):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    from tellwhy.integrations.openai_agents import govern

    tools = [function_tool(lookup_order), function_tool(refund)]
    agent = Agent("shop", model=OpenAIChatCompletionsModel("m", AsyncOpenAI()), tools=tools)
    agent = govern(agent, gate) if gate else agent
    return lambda number: Runner.run(agent, PROMPT, max_turns=None)


def script(steps):
    for step in range(steps):
        order = {"order_id": f"A-{step // 2}"}
        yield [("refund", order | {"amount": 20}) if step % 2 else ("lookup_order", order)]


def serve(steps, addresses):
    with Teller({PROMPT: [*script(steps)]}) as teller:
        addresses.put(teller.url)
        time.sleep(3600)


async def measure(framework, steps, rounds, db):
    gate = Gate(policy=POLICY, effects={"lookup_*": "read"}, db=db)
    runs, spent = [framework(None), framework(gate)], [[], []]
    for number in range(rounds + 1):
        for run, seconds in zip(runs, spent, strict=True):
            began = time.process_time()
            await run(number)
            seconds.append(time.process_time() - began)
    calls = Journal(db).run("last").calls
    assert [one.status for one in calls] == ["ok"] * steps
    alone, gated = (statistics.median(one[1:]) / (steps + 1) for one in spent)
    # A shared machine changes its pace, so each run is compared with the one just before it.
    added = [ours / theirs - 1 for theirs, ours in zip(*spent, strict=True)][1:]
    return {
        "framework": framework.__name__,
        "alone_ms": round(alone * 1000, 2),
        "gated_ms": round(gated * 1000, 2),
        "added_quartiles": [round(one, 2) for one in statistics.quantiles(added)],
    }


async def measure_alone(steps, rounds, db):
    """The same calls with no framework or model between them."""
    tools = {one.__name__: one for one in (lookup_order, refund)}
    gate = Gate(policy=POLICY, effects={"lookup_*": "read"}, tools=tools.values(), db=db)

    async def run(name, /, **arguments):
        return tools[name](**arguments)

    spent = []
    for _ in range(rounds + 1):
        began, turn = time.process_time(), gate.turn(PROMPT)
        for calls in script(steps):
            (proposal,) = await turn.adecide(calls)
            assert (await turn.acall(proposal, partial(run, proposal.tool))).status == "ok"
        await turn.aanswer("That is all.")
        spent.append(time.process_time() - began)
    return {
        "framework": None,
        "gated_ms": round(statistics.median(spent[1:]) / (steps + 1) * 1000, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    addresses = multiprocessing.Queue()
    multiprocessing.Process(target=serve, args=(options.steps, addresses), daemon=True).start()
    os.environ.update(
        OPENAI_BASE_URL=f"{addresses.get()}/v1",
        OPENAI_API_KEY="none",
        LANGSMITH_TRACING="false",
        OPENAI_AGENTS_DISABLE_TRACING="1",
        PYDANTIC_AI_NO_BANNER="1",
    )
    with tempfile.TemporaryDirectory() as folder:
        for framework in (langchain, hooked_langchain, pydantic_ai, openai_agents):
            db = Path(folder, f"{framework.__name__}.db")
            print(json.dumps(asyncio.run(measure(framework, options.steps, options.rounds, db))))
        db = Path(folder, "alone.db")
        print(json.dumps(asyncio.run(measure_alone(options.steps, options.rounds, db))))


if __name__ == "__main__":
    main()
