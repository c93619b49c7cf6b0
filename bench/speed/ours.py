"""tellwhy, with its journal, chain, sources and a policy on. The tool's argument has no source,
so every way of finding one is tried.
"""

import json
from contextlib import asynccontextmanager

from bench.speed.script import NO_LIMIT, adecide, alookup

POLICY = """default: allow
rules:
  - {name: range, tool: lookup, when: args.n > 100000, then: block}
"""


def agent_with(model, db, effect):
    from tellwhy import Agent, tool

    policy = db.with_name("policy.yaml")
    policy.write_text(POLICY)
    lookup = tool(alookup, name="lookup", effect=effect)
    agent = Agent(model=model, tools=[lookup], policy=policy, db=db, max_steps=NO_LIMIT)

    async def run(run_id):
        return (await agent.arun("go")).answer

    return run


@asynccontextmanager
async def scripted(db, concurrent, effect="read"):
    # Every checkout has these here, wherever it defines them, so `--against` can run this.
    from tellwhy.testing import ProposedCall, Reply, ScriptedModel

    class Scripted(ScriptedModel):
        async def send(self, request, rendered):
            n = await adecide()
            return Reply(calls=[ProposedCall("lookup", {"n": n})]) if n else Reply("done")

    yield agent_with(Scripted([]), db, effect)


@asynccontextmanager
async def through_openai(db, concurrent):
    """The real adapter and SDK. Only the socket is left out, so that no server's work counts."""
    import httpx2

    from tellwhy.models import OpenAIModel

    async def respond(self, request):
        message = {"role": "assistant", "content": "done"}
        if n := await adecide():
            why = {"reason": "The next record is needed.", "confidence": 0.9}
            function = {"name": "lookup", "arguments": json.dumps({"n": n, "_why": why})}
            call = {"id": f"c{n}", "type": "function", "function": function}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if n else "stop"}
        usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
        reply = {"id": "r", "model": "gpt-6.1-terra", "choices": [choice], "usage": usage}
        return httpx2.Response(200, json=reply)

    httpx2.AsyncHTTPTransport.handle_async_request = respond
    yield agent_with(
        OpenAIModel("gpt-6.1-terra", base_url="http://127.0.0.1:9/v1", api_key="none"), db, "read"
    )
