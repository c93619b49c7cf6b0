"""Pick a run up again, with today's agent and today's policy."""

import asyncio
import time

from tellwhy.core.approvals import pending
from tellwhy.core.errors import RunHeld, UsageError
from tellwhy.core.events import present
from tellwhy.core.jsontext import Json
from tellwhy.core.manifest import tools_in
from tellwhy.core.state import RunState
from tellwhy.core.threads import off_loop
from tellwhy.journal.store import Store
from tellwhy.runtime.conversations import resumed_turn
from tellwhy.runtime.recorder import Recorder
from tellwhy.runtime.setup import Setup
from tellwhy.runtime.team import Delegate

_PATIENCE = 1.0  # seconds: whoever is recording an answer holds the run for a moment


async def reopen(store: Store, run_id: str) -> Recorder:
    deadline = time.monotonic() + _PATIENCE
    while True:
        opening = off_loop(lambda: Recorder.reopen(store, run_id))
        try:
            return await opening
        except asyncio.CancelledError:
            if not opening.exception():
                await opening.result().__aexit__()
            raise
        except RunHeld:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.05)


def prepare(
    recorder: Recorder, setup: Setup, launch: Json, facts: Json, *, accept_changes: bool
) -> None:
    state = recorder.state
    check_owner(state, setup)
    if recorder.store and {*recorder.store.vault.placeholders(state.id)} - state.originals.keys():
        raise UsageError(
            f"The masked values of run {state.id} cannot be read. Set TELLWHY_VAULT_KEY as it was."
        )
    if recorder.store:
        facts = facts | resumed_turn(recorder.store, state)
    changed = _changes(state, setup, accepted=accept_changes)
    recorder.mask_as(setup.manifest)
    body = present(
        manifest=setup.manifest if setup.manifest != state.manifest else None,
        launch=launch if launch != state.launch else None,
        accepted_changes=changed,
    )
    _check_children(state, setup, accept_changes=accept_changes)
    recorder.resuming(setup.versions | facts, body)


def _check_children(state: RunState, setup: Setup, *, accept_changes: bool) -> None:
    """Before anything goes on, so that a change deep in a team is refused as one at its top is."""
    for call in state.steps[-1].calls if state.steps else ():
        child, tool = state.children.get(call.child or ""), setup.all_tools.get(call.tool)
        if child and call.in_flight and isinstance(tool, Delegate):
            _changes(child, below := tool.setup_under(setup), accepted=accept_changes)
            _check_children(child, below, accept_changes=accept_changes)


def question_of(run: RunState) -> str:
    if not (approval := pending(run)):
        raise UsageError(f"Run {run.id} is {run.status}, with no open question to reply to.")
    return approval.id


def check_owner(state: RunState, setup: Setup) -> None:
    check_not_imported(state)
    if state.start.facts["agent"] != setup.name:
        raise UsageError(
            f"Run {state.id} belongs to the agent {state.start.facts['agent']}, not {setup.name}. "
            "Use its own."
        )


def check_not_a_child(state: RunState) -> None:
    if state.works_for:
        raise UsageError(
            f"Run {state.id} worked for run {state.works_for}, under its policy and budget. "
            f"Name that run, at step {state.start.facts['parent_step']}."
        )


def check_not_imported(state: RunState) -> None:
    if state.imported:
        raise UsageError(
            f"Run {state.id} was imported, so tellwhy has no agent to go on with it. "
            "why, check, diff, backtest and reflect work on it, and so does cause with --model."
        )


def _changes(state: RunState, setup: Setup, *, accepted: bool) -> list[str]:
    changed = _changed_tools(state, setup.manifest)
    for key, what in (("attributes", "the agent's attributes"), ("workflow", "the workflow")):
        changed += [what] * (state.manifest.get(key) != setup.manifest.get(key))
    if changed and not accepted:
        raise UsageError(
            f"Changed since run {state.id} left off: {', '.join(changed)}. Check that its "
            "pending calls still mean the same, then resume with --accept-changes "
            "(in Python, accept_changes=True)."
        )
    return changed


def _changed_tools(state: RunState, manifest: Json) -> list[str]:
    """Those with a call that has yet to run, whose parameters or effect are not as they were."""

    def shapes(of: Json) -> Json:
        return {entry["name"]: (entry["parameters"], entry["effect"]) for entry in tools_in(of)}

    then, now = shapes(state.manifest), shapes(manifest)
    pending = dict.fromkeys(call.tool for call in state.calls.values() if not call.settled)
    return [name for name in pending if then.get(name) != now.get(name)]
