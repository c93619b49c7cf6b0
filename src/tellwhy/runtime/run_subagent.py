"""Run a child for its parent: begin it, or go on with the one that was begun."""

from dataclasses import replace

from tellwhy.events.kinds import RunStarted
from tellwhy.events.pending import is_held_up
from tellwhy.events.state import RunState
from tellwhy.gate.recorder import Recorder
from tellwhy.runtime import resume
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.loop import Loop
from tellwhy.runtime.subagents import Parent
from tellwhy.text.json_text import Json
from tellwhy.threads import off_loop
from tellwhy.tools.context import first_given


async def run_subagent(
    parent: Parent, config: AgentConfig, facts: Json, opening: Json
) -> tuple[RunState, bool]:
    """The child's state, and whether it had anything left to do."""
    store, id = parent.recorder.store, parent.call.child
    assert store and id
    begun = id in parent.recorder.state.children
    if begun:
        recorder = await Recorder.areopen(store, id)
        config = config.instructed_as(recorder.state)
    else:
        context = parent.session.context
        deps = first_given(parent.recorder.deps, config.deps, context.deps)
        config = await config.instructed_for(replace(context, run_id=id, deps=deps))
        facts = {"agent": config.name, **config.versions, **facts}
        body = opening | {"manifest": config.manifest}
        originals = parent.recorder.masker.originals_of(opening)  # in a task, nothing may mark them
        recorder = await off_loop(
            lambda: Recorder.begin(store, RunStarted.of(facts, body), id, originals)
        )
    async with recorder:
        parent.adopt(recorder)
        if not recorder.state.resumable:
            return recorder.state, False
        if begun:  # its changes were checked with those of its parent
            await off_loop(lambda: resume.prepare(recorder, config, {}, {}, accept_changes=True))
        if not is_held_up(recorder.state):
            for above in parent.line():
                above.recorder.wake()
                await above.recorder.save()
        await Loop(config, recorder, parent=parent).run()
    return recorder.state, True
