"""Other frameworks through their own adapters for Chat Completions, and OpenAI's SDK."""

from contextlib import asynccontextmanager

from bench.speed.script import MODEL, NO_LIMIT, alookup, without_a_socket


@asynccontextmanager
async def langgraph(db, concurrent):
    import httpx2
    from langchain.agents import create_agent
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    client = {**without_a_socket(), "http_async_client": httpx2.AsyncClient()}
    model = ChatOpenAI(model=MODEL, use_responses_api=False, **client)
    agent = create_agent(model, [tool("lookup")(alookup)])

    async def run(run_id):
        state = await agent.ainvoke({"messages": [("user", "go")]}, {"recursion_limit": NO_LIMIT})
        return state["messages"][-1].content

    yield run


@asynccontextmanager
async def pydantic_ai(db, concurrent):
    from openai import AsyncOpenAI
    from pydantic_ai import Agent, Tool
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.usage import UsageLimits

    provider = OpenAIProvider(openai_client=AsyncOpenAI(**without_a_socket()))
    model = OpenAIChatModel(MODEL, provider=provider, settings={"thinking": False})
    agent = Agent(model, tools=[Tool(alookup, name="lookup")])

    async def run(run_id):
        return (await agent.run("go", usage_limits=UsageLimits(request_limit=None))).output

    yield run


@asynccontextmanager
async def openai_agents(db, concurrent):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(**without_a_socket()))
    tool = agents.function_tool(alookup, name_override="lookup")
    agent = agents.Agent(name="bench", model=model, tools=[tool])

    async def run(run_id):
        return (await agents.Runner.run(agent, "go", max_turns=NO_LIMIT)).final_output

    yield run
