"""Bring long-term memories into a run: for its request, and for a tool that has just failed."""

from tellwhy.core.facts import as_said, content_in_body
from tellwhy.core.manifest import tool_names
from tellwhy.core.state import RunState
from tellwhy.evidence.failures import failure_of
from tellwhy.runtime.recorder import Recorder
from tellwhy.runtime.world import World


async def recall(recorder: Recorder, world: World, step: int) -> None:
    """A search that finds nothing is recorded too. It is as much a reason as one that does."""
    state = recorder.state
    done = [event.body["query"] for event in state.recalls if event.step == step]
    for query, tool in _questions(state, step):
        if query not in done:
            facts, body = await world.recall(step, query, tool)
            seen = {one["id"] for event in state.recalls for one in event.body["memories"]}
            memories = [one for one in body["memories"] if one["id"] not in seen]
            facts, body = content_in_body(facts, body, tool_names(state.manifest))
            facts["hits"] = len(memories)
            recorder.record("recall", step, facts, body | {"query": query, "memories": memories})


def _questions(state: RunState, step: int) -> list[tuple[str, str | None]]:
    if step == 1:
        return [(state.start.body["prompt"], None)]
    failed = {call.tool: why for call in state.steps[step - 2].calls if (why := failure_of(call))}
    asked = {as_said(event, "tool") for event in state.recalls if event.step < step}
    return [(f"{tool}: {why[:500]}", tool) for tool, why in failed.items() if tool not in asked]
