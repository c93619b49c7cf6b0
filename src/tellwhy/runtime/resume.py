"""Pick a run up again, with today's agent and today's policy."""

from tellwhy.errors import UsageError
from tellwhy.events.context import tools_in
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import RunResumed
from tellwhy.events.pending import Approval, all_pending
from tellwhy.events.state import RunState
from tellwhy.gate.recorder import Recorder
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.conversations import resumed_turn
from tellwhy.runtime.subagents import AgentTool
from tellwhy.text.json_text import Json
from tellwhy.text.recorded import english


def prepare(
    recorder: Recorder, config: AgentConfig, launch: Json, facts: Json, *, accept_changes: bool
) -> None:
    """Check that this agent may go on with the run, and have the resumption recorded."""
    state = recorder.state
    check_owner(state, config)
    if recorder.store and {*recorder.store.vault.placeholders(state.id)} - state.originals.keys():
        raise UsageError(
            english(
                "error",
                "The masked values of run {id} cannot be read. Set TELLWHY_VAULT_KEY as it was.",
                id=state.id,
            )
        )
    if recorder.store:
        facts = facts | resumed_turn(recorder, config)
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
    """Refuse a change deep in a team before anything goes on, as one at its top is."""
    for call in state.last_calls:
        child, tool = state.children.get(call.child or ""), config.all_tools.get(call.tool)
        if child and call.in_flight and isinstance(tool, AgentTool):
            _changes(child, below := tool.config_under(config), accepted=accept_changes)
            _check_children(child, below, accept_changes=accept_changes)


def question_of(run: RunState) -> Approval:
    """Return the first of what a run waits for that takes a reply, or else just the first."""
    if not (asked := [*all_pending(run)]):
        raise UsageError(
            english(
                "error",
                "Run {id} is {status:status}, with no open question to reply to.",
                id=run.id,
                status=run.status,
            )
        )
    return next((one for one in asked if one.kind in ("question", "confirmation")), asked[0])


def check_owner(state: RunState, config: AgentConfig) -> None:
    check_not_imported(state)
    if state.start.agent != config.name:
        raise UsageError(
            english(
                "error",
                "Run {id} belongs to the agent {agent}, not {name}. Use its own.",
                id=state.id,
                agent=state.start.agent,
                name=config.name,
            )
        )


def check_not_a_child(state: RunState) -> None:
    if state.works_for:
        raise UsageError(
            english(
                "error",
                "Run {id} worked for run {works_for}, under its policy and budget. Name that "
                "run, at step {parent_step}.",
                id=state.id,
                works_for=state.works_for,
                parent_step=state.start.parent_step,
            )
        )


def check_not_imported(state: RunState) -> None:
    if framework := state.start.framework:
        raise UsageError(
            english(
                "error",
                "Run {id} is of an agent that runs elsewhere ({framework}), and only that can "
                "carry it on. Resume it in its own way. why, check, diff and backtest work "
                "on it.",
                id=state.id,
                framework=framework,
            )
        )
    if state.imported:
        raise UsageError(
            english(
                "error",
                "Run {id} was imported, so tellwhy has no agent to go on with it. why, check, "
                "diff, backtest and reflect work on it, and so does cause with --model.",
                id=state.id,
            )
        )


def _changes(state: RunState, config: AgentConfig, *, accepted: bool) -> list[str]:
    changed = _changed_tools(state, config.manifest)
    for key, what in (("attributes", "the agent's attributes"), ("workflow", "the workflow")):
        if state.manifest.get(key) != config.manifest.get(key):
            changed.append(what)
    if changed and not accepted:
        raise UsageError(
            english(
                "error",
                "Changed since run {id} left off: {changed}. Check that its pending calls "
                "still mean the same, then resume with --accept-changes (in Python, "
                "accept_changes=True).",
                id=state.id,
                changed=", ".join(changed),
            )
        )
    return changed


def _changed_tools(state: RunState, manifest: Json) -> list[str]:
    """Name the tools of pending calls whose parameters or effect have changed."""

    def shapes(of: Json) -> Json:
        return {entry["name"]: (entry["parameters"], entry["effect"]) for entry in tools_in(of)}

    then, now = shapes(state.manifest), shapes(manifest)
    pending = dict.fromkeys(call.tool for call in state.calls.values() if not call.settled)
    return [name for name in pending if then.get(name) != now.get(name)]
