"""Pick a run up again, with today's agent and today's policy."""

import asyncio
import time

from tellwhy.errors import RunHeld, UsageError
from tellwhy.events.context import tools_in
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import RunResumed
from tellwhy.events.pending import pending
from tellwhy.events.state import RunState
from tellwhy.gate.recorder import Recorder
from tellwhy.gate.subagents import AgentTool
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.conversations import resumed_turn
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json
from tellwhy.threads import off_loop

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
    recorder: Recorder, config: AgentConfig, launch: Json, facts: Json, *, accept_changes: bool
) -> None:
    state = recorder.state
    check_owner(state, config)
    if recorder.store and {*recorder.store.vault.placeholders(state.id)} - state.originals.keys():
        raise UsageError(
            f"The masked values of run {state.id} cannot be read. Set TELLWHY_VAULT_KEY as it was."
        )
    if recorder.store:
        facts = facts | resumed_turn(recorder.store, state)
    changed = _changes(state, config, accepted=accept_changes)
    recorder.mask_as(config.manifest)
    body = without_empty(
        manifest=config.manifest if config.manifest != state.manifest else None,
        launch=launch if launch != state.launch else None,
        accepted_changes=changed,
    )
    _check_children(state, config, accept_changes=accept_changes)
    recorder.resuming(RunResumed.of(config.versions | facts, body))


def _check_children(state: RunState, config: AgentConfig, *, accept_changes: bool) -> None:
    """Before anything goes on, so that a change deep in a team is refused as one at its top is."""
    for call in state.steps[-1].calls if state.steps else ():
        child, tool = state.children.get(call.child or ""), config.all_tools.get(call.tool)
        if child and call.in_flight and isinstance(tool, AgentTool):
            _changes(child, below := tool.config_under(config), accepted=accept_changes)
            _check_children(child, below, accept_changes=accept_changes)


def question_of(run: RunState) -> str:
    if not (approval := pending(run)):
        raise UsageError(f"Run {run.id} is {run.status}, with no open question to reply to.")
    return approval.id


def check_owner(state: RunState, config: AgentConfig) -> None:
    check_not_imported(state)
    if state.start.facts["agent"] != config.name:
        raise UsageError(
            f"Run {state.id} belongs to the agent {state.start.facts['agent']}, not {config.name}. "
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


def _changes(state: RunState, config: AgentConfig, *, accepted: bool) -> list[str]:
    changed = _changed_tools(state, config.manifest)
    for key, what in (("attributes", "the agent's attributes"), ("workflow", "the workflow")):
        changed += [what] * (state.manifest.get(key) != config.manifest.get(key))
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
