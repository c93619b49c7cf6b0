"""tellwhy, with its journal, chain, sources and a policy on. The tool's argument has no source,
so every way of finding one is tried.
"""

from contextlib import asynccontextmanager

from bench.speed.script import MODEL, NO_LIMIT, adecide, alookup, without_a_socket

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
    from tellwhy.models import OpenAIModel

    why = {"reason": "The next record is needed.", "confidence": 0.9}
    yield agent_with(OpenAIModel(MODEL, **without_a_socket(_why=why)), db, "read")
