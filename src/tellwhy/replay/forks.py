"""Begin a run from the middle of another. It inherits what the model saw, and no permission."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.context import READER, tool_names
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import (
    CallChecked,
    ContextCut,
    Decision,
    MessageAdded,
    NamesTool,
    NoticeSent,
    TurnsKept,
)
from tellwhy.events.messages import attachments
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Outcome, Step, notes_in
from tellwhy.gate import call_events
from tellwhy.gate.recorder import Recorder
from tellwhy.runtime.agent_options import text
from tellwhy.runtime.config import AgentConfig
from tellwhy.text.json_text import Json, plain

UNCHANGED: Any = ...  # None is a result too

_INPUTS = ("prompt", "files", "input", "user", "scope", "history", "earlier_calls")
_SPENT = ("duration_ms", "explain_tokens")
_FREE = {"input_tokens": 0, "output_tokens": 0, "cost": 0, "inherited": True}


@dataclass(frozen=True)
class Fork:
    """Where and how a run is forked.

    `call` is the one whose result is replaced, or that runs alone. Without it, `step` is decided
    anew.
    """

    parent: RunState
    step: Step
    call: Call | None
    result: Any
    settings: Json

    @property
    def opening(self) -> Json:
        return inputs_of(self.parent) | {"fork": {"step": self.step.number, **self.settings}}

    def seed(self, recorder: Recorder) -> None:
        recorder.state.children |= self.parent.children  # a policy still counts what they did
        for kept in self.parent.noted(TurnsKept):  # which may be pruned before this run is
            recorder.record(0, TurnsKept(events=kept.events))
        for step in self.parent.steps[: self.step.number - 1]:
            inherit(recorder, step, step.calls)
        if self.call and self.result is UNCHANGED:
            _inherit_decision(recorder, _with_only(self.parent, self.step, self.call))
        elif self.call:
            _inherit_decision(recorder, self.step)
            for one in self.step.calls:
                if one is self.call:
                    _inherit_call(recorder, one, Outcome("ok", self.result), replaced=True)
                elif one.settled and one.status != "cancelled" and one.id in recorder.state.calls:
                    _inherit_call(recorder, one)


def fork(
    parent: RunState,
    number: int,
    result: Any,
    call: int | str | None,
    instructions: str | None,
    *,
    run_writes: bool,
) -> Fork:
    step = parent.step(number)
    if result is UNCHANGED and call is not None:
        raise UsageError("--call says whose result to replace, so give --result too.")
    later = (one for step in parent.steps[number - 1 :] for one in step.calls)
    if instructions is None:
        instructions = parent.fork.get("instructions")
    settings = without_empty(results=parent.fork.get("results"))  # a scenario's
    if instructions is not None:
        settings["instructions"] = text(instructions, "instructions")
    if not run_writes:
        settings["stubs"] = known_results(filter(_writes, later))
    if result is UNCHANGED:
        return Fork(parent, step, None, result, settings)
    return Fork(parent, step, _named(step, call), plain(result, "result"), settings)


def alone(
    parent: RunState, number: int, call: int | str | None, config: AgentConfig, *, run_write: bool
) -> Fork:
    step = parent.step(number)
    chosen = _named(step, call)
    effect = config.tools[chosen.tool].effect if chosen.tool in config.tools else "read"
    if effect != "read" and not run_write:
        again = "again " if chosen.ran else ""
        raise UsageError(
            f"{chosen.tool} changes something, and would do so {again}for real. If you mean that, "
            "add --run-writes (in Python, run_writes=True)."
        )
    stubs: Json = {} if run_write else {"stubs": []}  # should it become a write before a resume
    return Fork(parent, step, chosen, UNCHANGED, {"alone": chosen.id, **stubs})


def inputs_of(run: RunState) -> Json:
    """Copy from a run's first event what another run needs to stand in its place."""
    body = run.start.body
    return {name: body[name] for name in _INPUTS if name in body}


def inherited_children(run: RunState) -> dict[str, RunState]:
    return {id: child for id, child in run.children.items() if child.works_for != run.id}


def known_results(calls: Iterable[Call]) -> list[Json]:
    return [
        {"tool": c.tool, "arguments": c.arguments, "status": c.status, "value": c.result.value}
        for c in calls
        if c.result and c.status in ("ok", "error")
    ]


def inherit(recorder: Recorder, step: Step, calls: Iterable[Call]) -> None:
    _inherit_decision(recorder, step)
    for call in calls:
        _inherit_call(recorder, call)
    # An approver's note was part of what the model saw. Their approval stays behind.
    for note in [*(heard.text for heard in step.heard), *notes_in(step)]:
        recorder.record(step.number, MessageAdded(role="approver", text=note))
    if step.notice:
        recorder.record(step.number, NoticeSent(about=step.notice.about, text=step.notice.text))


def _inherit_decision(recorder: Recorder, step: Step) -> None:
    assert step.decision
    tools = {*tool_names(step.manifest), READER.name}  # format 1 kept any name as a fact
    if change := step.catalogue:
        recorder.record(step.number, change.of(change.facts, change.body))
    for event in sorted((*step.recalls, *step.cuts), key=lambda event: event.seq):
        facts = {key: value for key, value in event.facts.items() if key not in _SPENT}
        facts |= _FREE if isinstance(event, ContextCut) and event.model else {"inherited": True}
        copy = event.of(facts, event.body)
        recorder.record(step.number, copy.among(tools) if isinstance(copy, NamesTool) else copy)
    facts = {key: value for key, value in step.decision.facts.items() if key not in _SPENT}
    body = {key: value for key, value in step.decision.body.items() if key != "raw"}
    if "situation" in facts:  # where format 1 kept it
        body["situation"] = facts.pop("situation")
    recorder.record(step.number, Decision.of(facts | _FREE, body).among(tools))


def _inherit_call(
    recorder: Recorder, old: Call, outcome: Outcome | None = None, **facts: object
) -> None:
    """Copy a call as neither judged nor started in this run, so that no total counts it twice."""
    call = recorder.state.calls[old.id]
    check = old.intent or CallChecked.of({}, {})
    marks = without_empty(effect=check.effect, rule=check.rule, child=check.child, inherited=True)
    kept = {"judged": check.judged, "sources": check.sources, "repairs": check.repairs}
    call_events.check(recorder, call, marks, old.arguments, **kept, reason=check.reason)
    if not outcome:
        result = old.result
        assert result
        outcome = Outcome(result.status, result.value, files=attachments(result.files))
        unsure, replaced = result.unsure or None, result.replaced or None
        facts = {"fallback": result.fallback, "unsure": unsure, "replaced": replaced}
    stubbed = _writes(old) and outcome.status in ("ok", "error")
    call_events.finish(recorder, call, outcome, stubbed=stubbed or None, **facts)


def _writes(call: Call) -> bool:
    return not call.intent or call.intent.effect != "read"


def _with_only(parent: RunState, step: Step, call: Call) -> Step:
    assert step.decision
    why = parent.explanation_of(call)
    rated: Json = {key: why[key] for key in ("confidence", "confidence_method") if key in why}
    told = {key: value for key, value in why.items() if key not in step.decision.facts | rated}
    facts = {"action": call.tool, "model": step.decision.model, **rated}
    body = without_empty(calls=[call.decided], explanation=told)
    return replace(step, decision=step.decision.replace(facts, body))


def _named(step: Step, name: int | str | None) -> Call:
    """Find a step's call by its branch, by its tool, or by its place in the step."""
    calls = [call for call in step.calls if "instead_of" not in call.decided]
    if not calls:
        raise UsageError(f"Step {step.number} made no call. Name a step that did.")
    fitting = [c for at, c in enumerate(calls, 1) if name is None or str(name) in (str(at), c.tool)]
    fitting = [call for call in calls if call.branch and call.branch == name] or fitting
    if len(fitting) != 1:
        listed = ", ".join(f"{at} ({c.branch or c.tool})" for at, c in enumerate(calls, 1))
        raise UsageError(f"Say which call of step {step.number}, with --call: {listed}.")
    return fitting[0]
