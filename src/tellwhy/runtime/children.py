"""Run a child for its parent: begin it, or go on with the one that was begun."""

from tellwhy.core.approvals import pending
from tellwhy.core.jsontext import Json
from tellwhy.core.state import RunState
from tellwhy.core.threads import off_loop
from tellwhy.runtime import resuming
from tellwhy.runtime.loop import Loop
from tellwhy.runtime.recorder import Recorder
from tellwhy.runtime.setup import Setup
from tellwhy.runtime.team import Parent


async def work_for(
    parent: Parent, setup: Setup, facts: Json, opening: Json
) -> tuple[RunState, bool]:
    """The child's state, and whether it had anything left to do."""
    store, id = parent.recorder.store, parent.call.child
    assert store and id
    begun = id in parent.recorder.state.children
    if begun:
        recorder = await resuming.reopen(store, id)
    else:
        facts = {"agent": setup.name, **setup.versions, **facts}
        body = opening | {"manifest": setup.manifest}
        originals = parent.recorder.veil.originals_of(opening)  # in a task, nothing may mark them
        recorder = await off_loop(lambda: Recorder.begin(store, facts, body, id, originals))
    async with recorder:
        parent.adopt(recorder)
        if not recorder.state.resumable:
            return recorder.state, False
        if begun:  # its changes were checked with those of its parent
            await off_loop(lambda: resuming.prepare(recorder, setup, {}, {}, accept_changes=True))
        if not pending(recorder.state):
            for above in parent.line():
                above.recorder.wake()
                await above.recorder.save()
        await Loop(setup, recorder, parent=parent).run()
    return recorder.state, True
