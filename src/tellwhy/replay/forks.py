"""Begin a run from the middle of another. It inherits what the model saw, and no permission."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.context import READER, tool_names
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import Decision, MessageAdded, NamesTool, NoticeSent
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Outcome, Step, notes_in
from tellwhy.gate import call_events
from tellwhy.gate.recorder import Recorder
from tellwhy.runtime.agent_options import text
from tellwhy.runtime.config import AgentConfig
from tellwhy.text.json_text import Json, plain

UNCHANGED: Any = ...  # None is a result too

_SPENT = ("duration_ms", "explain_tokens")
_FREE = {"input_tokens": 0, "output_tokens": 0, "cost": 0, "inherited": True}


@dataclass(frozen=True)
class Fork:
    """`call` is the one whose result is replaced, or that runs alone. Without it, `step` is decided
    anew.
    """

    parent: RunState
    step: Step
    call: Call | None
    result: Any
    settings: Json

    @property
    def opening(self) -> Json:
        body = self.parent.start.body
        fork = {"step": self.step.number, **self.settings}
        return circumstances(body) | {"fork": fork}

    def seed(self, recorder: Recorder) -> None:
        recorder.state.children |= self.parent.children  # a policy still counts what they did
        for step in self.parent.steps[: self.step.number - 1]:
            inherit(recorder, step, step.calls)
        if not (call := self.call):
            return None
        if self.result is UNCHANGED:
            return _inherit_decision(recorder, _with_only(self.parent, self.step, call))
        _inherit_decision(recorder, self.step)
        for one in self.step.calls:
            if one is call:
                _inherit_call(recorder, one, Outcome("ok", self.result), replaced=True)
            elif one.settled and one.status != "cancelled" and one.id in recorder.state.calls:
                _inherit_call(recorder, one)
        return None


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
    settings: Json = (
        {} if instructions is None else {"instructions": text(instructions, "instructions")}
    )
    settings |= {} if run_writes else {"stubs": known_results(later, writes_only=True)}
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
        again = "again " * chosen.ran
        raise UsageError(
            f"{chosen.tool} changes something, and would do so {again}for real. If you mean that, "
            "add --run-writes (in Python, run_writes=True)."
        )
    stubs: Json = {} if run_write else {"stubs": []}  # should it become a write before a resume
    return Fork(parent, step, chosen, UNCHANGED, {"alone": chosen.id, **stubs})


def circumstances(opening: Json) -> Json:
    """Of a run's first event, what another run needs to stand in its place."""
    names = ("prompt", "input", "user", "scope", "history", "earlier_calls")
    return {name: opening[name] for name in names if name in opening}


def adapted(config: AgentConfig, fork: Json) -> AgentConfig:
    """A fork keeps its own instructions, also when it is resumed or replayed."""
    return replace(config, instructions=fork["instructions"]) if "instructions" in fork else config


def inherited_children(run: RunState) -> dict[str, RunState]:
    return {id: child for id, child in run.children.items() if child.works_for != run.id}


def known_results(calls: Iterable[Call], *, writes_only: bool) -> list[Json]:
    return [
        {"tool": call.tool, "arguments": call.arguments, "status": call.status, "value": value}
        for call in calls
        if call.result and call.status in ("ok", "error") and (_writes(call) or not writes_only)
        for value in [call.result.body["value"]]
    ]


def inherit(recorder: Recorder, step: Step, calls: Iterable[Call]) -> None:
    _inherit_decision(recorder, step)
    for call in calls:
        _inherit_call(recorder, call)
    # An approver's note was part of what the model saw. Their approval stays behind.
    for note in [*(heard.body["text"] for heard in step.heard), *notes_in(step)]:
        recorder.record(step.number, MessageAdded.of({"role": "approver"}, {"text": note}))
    if step.notice:
        recorder.record(step.number, NoticeSent.of(step.notice.facts, step.notice.body))


def _inherit_decision(recorder: Recorder, step: Step) -> None:
    assert step.decision
    tools = {*tool_names(step.manifest), READER.name}  # format 1 kept any name as a fact
    for event in sorted((*step.recalls, *step.cuts), key=lambda event: event.seq):
        facts = {key: value for key, value in event.facts.items() if key not in _SPENT}
        facts |= _FREE if "model" in facts else {"inherited": True}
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
    """Neither judged nor started in this run, so that no total counts it twice."""
    call = recorder.state.calls[old.id]
    ruled, details = (old.intent.facts, old.intent.body) if old.intent else ({}, {})
    kept = {key: details.get(key) for key in ("judged", "sources", "repairs", "reason")}
    marks = without_empty(
        **{key: ruled.get(key) for key in ("effect", "rule", "child")}, inherited=True
    )
    call_events.check(recorder, call, marks, old.arguments, **kept)
    if not outcome:
        assert old.result
        outcome = Outcome(old.result.facts["status"], old.result.body["value"])
        facts = {key: old.result.facts.get(key) for key in ("fallback", "unsure", "replaced")}
    stubbed = _writes(old) and outcome.status in ("ok", "error")
    call_events.finish(recorder, call, outcome, stubbed=stubbed or None, **facts)


def _writes(call: Call) -> bool:
    return not call.intent or call.intent.facts.get("effect") != "read"


def _with_only(parent: RunState, step: Step, call: Call) -> Step:
    assert step.decision
    why = parent.explanation_of(call)
    rated: Json = {key: why[key] for key in ("confidence", "confidence_method") if key in why}
    told = {key: value for key, value in why.items() if key not in step.decision.facts | rated}
    facts = {"action": call.tool, "model": step.decision.facts["model"], **rated}
    body = without_empty(calls=[call.decided], explanation=told)
    return replace(step, decision=step.decision.replace(facts, body))


def _named(step: Step, name: int | str | None) -> Call:
    """By its tool, or by its place in the step."""
    calls = [call for call in step.calls if "instead_of" not in call.decided]
    if not calls:
        raise UsageError(f"Step {step.number} made no call. Name a step that did.")
    fitting = [c for at, c in enumerate(calls, 1) if name is None or str(name) in (str(at), c.tool)]
    if len(fitting) != 1:
        listed = ", ".join(f"{at} ({call.tool})" for at, call in enumerate(calls, 1))
        raise UsageError(f"Say which call of step {step.number}, with --call: {listed}.")
    return fitting[0]
