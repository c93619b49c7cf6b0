"""Other frameworks. Where one has both APIs, single runs use the sync one."""

import json
from contextlib import asynccontextmanager
from typing import Annotated

from bench.speed.script import NO_LIMIT, adecide, alookup, decide, lookup

NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@asynccontextmanager
async def langgraph(db, concurrent, persist=False, delta=False):
    from langchain.agents import AgentState, create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, HumanMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langchain_core.tools import tool
    from langgraph.channels.delta import DeltaChannel
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    def reply(n):
        calls = [{"name": "lookup", "args": {"n": n}, "id": f"c{n}"}] if n else []
        message = AIMessage("" if n else "done", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **kwargs):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **kwargs):
            return reply(decide())

        async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
            return reply(await adecide())

    def extend(state, writes):
        return [*state, *(message for write in writes for message in write)]

    class DeltaState(AgentState):
        """LangGraph's best case: the opt-in beta channel, with the cheapest reducer."""

        messages: Annotated[list, DeltaChannel(extend)]

    def build(saver):
        agent = create_agent(
            Scripted(),
            [tool("lookup")(alookup if concurrent else lookup)],
            checkpointer=saver,
            state_schema=DeltaState if delta else None,
        )
        options = {"durability": "sync"} if saver else {}

        async def run(run_id):
            start = {"messages": [HumanMessage("go")]}
            config = {
                "recursion_limit": NO_LIMIT,
                "configurable": {"thread_id": run_id},
            }
            if concurrent:
                state = await agent.ainvoke(start, config, **options)
            else:
                state = agent.invoke(start, config, **options)
            return state["messages"][-1].content

        return run

    if not persist:
        yield build(None)
    elif concurrent:
        async with AsyncSqliteSaver.from_conn_string(str(db)) as saver:
            yield build(saver)
    else:
        with SqliteSaver.from_conn_string(str(db)) as saver:
            yield build(saver)


@asynccontextmanager
async def pydantic_ai(db, concurrent):
    from pydantic_ai import Agent, Tool
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage, UsageLimits

    async def model(messages, info):
        n = await adecide()
        part = ToolCallPart("lookup", {"n": n}, f"c{n}") if n else TextPart("done")
        # Without usage, FunctionModel would count the history's tokens on each call.
        usage = RequestUsage(input_tokens=1, output_tokens=1)
        return ModelResponse(parts=[part], usage=usage)

    agent = Agent(FunctionModel(model), tools=[Tool(alookup, name="lookup")])

    async def run(run_id):
        result = await agent.run("go", usage_limits=UsageLimits(request_limit=None))
        return result.output

    yield run


@asynccontextmanager
async def openai_agents(db, concurrent, persist=False):
    import agents
    from openai.types import responses

    agents.set_tracing_disabled(True)

    class Scripted(agents.Model):
        async def get_response(self, *args, **kwargs):
            if n := await adecide():
                item = responses.ResponseFunctionToolCall(
                    type="function_call",
                    call_id=f"c{n}",
                    name="lookup",
                    arguments=json.dumps({"n": n}),
                )
            else:
                text = responses.ResponseOutputText(type="output_text", text="done", annotations=[])
                item = responses.ResponseOutputMessage(
                    type="message",
                    id="m",
                    role="assistant",
                    status="completed",
                    content=[text],
                )
            return agents.ModelResponse([item], agents.Usage(), response_id=None)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    tool = agents.function_tool(alookup, name_override="lookup")
    agent = agents.Agent(name="bench", model=Scripted(), tools=[tool])

    async def run(run_id):
        session = agents.SQLiteSession(run_id, db) if persist else None
        try:
            result = await agents.Runner.run(agent, "go", max_turns=NO_LIMIT, session=session)
        finally:
            if session is not None:
                session.close()
        return result.final_output

    yield run


@asynccontextmanager
async def agno(db, concurrent, persist=False):
    from agno.agent import Agent
    from agno.models.base import Model
    from agno.models.response import ModelResponse
    from agno.tools import tool

    def reply(n):
        if not n:
            return ModelResponse(role="assistant", content="done")
        function = {"name": "lookup", "arguments": json.dumps({"n": n})}
        call = {"id": f"c{n}", "type": "function", "function": function}
        return ModelResponse(role="assistant", tool_calls=[call])

    class Scripted(Model):
        def invoke(self, *args, **kwargs):
            return reply(decide())

        async def ainvoke(self, *args, **kwargs):
            return reply(await adecide())

        def unused(self, *args, **kwargs):
            raise NotImplementedError

        invoke_stream = ainvoke_stream = unused
        _parse_provider_response = _parse_provider_response_delta = unused

    store = None
    if persist:
        from agno.db.sqlite import SqliteDb

        store = SqliteDb(db_file=str(db))
    agent = Agent(
        model=Scripted(id="scripted"),
        tools=[tool(name="lookup")(alookup if concurrent else lookup)],
        db=store,
        # Agno's default saves only when a run ends; this saves after every step.
        checkpoint="tool-batch" if persist else None,
        telemetry=False,
    )

    async def run(run_id):
        if concurrent:
            return (await agent.arun("go", session_id=run_id)).content
        return agent.run("go", session_id=run_id).content

    yield run


@asynccontextmanager
async def smolagents(db, concurrent):
    import smolagents as smol
    from smolagents.models import ChatMessageToolCall, ChatMessageToolCallFunction

    if concurrent:
        raise SystemExit("smolagents has no asyncio API")

    class Scripted(smol.Model):
        def generate(self, messages, **kwargs):
            n = decide()
            name, args = ("lookup", {"n": n}) if n else ("final_answer", {"answer": "done"})
            function = ChatMessageToolCallFunction(name=name, arguments=args)
            call = ChatMessageToolCall(id=f"c{n}", type="function", function=function)
            return smol.ChatMessage(role="assistant", content="", tool_calls=[call])

    agent = smol.ToolCallingAgent(
        [smol.tool(lookup)],
        Scripted(),
        max_steps=NO_LIMIT,
        verbosity_level=smol.LogLevel.OFF,
    )

    async def run(run_id):
        return agent.run("go")

    yield run
