"""Where a workflow stands. It follows from its recorded steps alone, so a resumed run has it."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from tellwhy.cel.parser import ConditionError
from tellwhy.events.event import LONGEST_TEXT, without_empty
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.recorded import english
from tellwhy.workflow.definition import ErrorKind, State, WorkflowDefinition, kind_of, most_severe
from tellwhy.workflow.expressions import Expression

SAME_VISIT = ("retry", "again", "person")

_LEAST_GAIN = 0.01  # of the value before


class WorkflowProgress:
    def __init__(self, definition: WorkflowDefinition, run: RunState) -> None:
        start = run.start
        self.scope: Json = {
            "input": run.unmasked(start.input if start.has_input else start.prompt),
            "user": run.unmasked(start.user),
            "result": None,
            "results": dict.fromkeys(definition.states),
            "visits": dict.fromkeys(definition.states, 0),
            "error": None,
            "kept": dict.fromkeys(definition.kept),
        }
        self.error_kind: ErrorKind | None = None  # if the present visit's latest try failed
        self.failed: list[Call] = []  # in that try
        self.first_tries: dict[str, str] = {}  # the ids of that visit's first calls, by branch
        self.retries = 0
        self.escaped = False
        self.done: dict[str, None] = {}
        self._definition = definition
        self._unmasked = run.unmasked
        self._visits: dict[str, int] = defaultdict(int)  # visits since a person got it unstuck
        self._scores: dict[str, list[float]] = defaultdict(list)
        self._succeeded: Json = {}  # the present state's results, by branch
        self._on_entering: Json = {}  # the scope, if that state is parallel

    def add_step(self, step: Step) -> None:
        assert step.decision
        name, via = step.decision.state or "", step.decision.via
        if via == "person" or name not in self._definition.states:
            return
        state = self._definition.states[name]
        calls = [call for call in step.calls if "instead_of" not in call.decided]
        if not self._retries_branches(state, via):
            self._succeeded = {}
            if state.kind == "parallel":
                changing = {key: {**self.scope[key]} for key in ("results", "visits", "kept")}
                self._on_entering = self.scope | changing
        self.retries = self.retries + 1 if via == "retry" else 0
        if via not in SAME_VISIT:
            self.first_tries = {call.branch or "": call.id for call in calls}
            self.scope["visits"][name] += 1
            self._visits[name] += 1
        if via == "escape":
            self.escaped = True
        self._take_results(state, calls)

    def to_run(self, state: State, via: str) -> tuple[list[str], Json]:
        """Return the branches that a move to this state runs, and the scope of their arguments."""
        left = [branch for branch in state.actions if branch not in self._succeeded]
        if left and self._retries_branches(state, via):
            return left, self._on_entering
        return [*state.actions], self.scope

    def fail(self, state: State, kind: str, message: str, branch: str | None = None) -> None:
        error = {"state": state.name, "kind": kind, "message": message}
        self.scope["error"] = error | without_empty(branch=branch)

    def stuck(self, leaving: State | None, entering: State) -> tuple[str, str] | None:
        """Return the guard that forbids this move, and why."""
        if self._visits[entering.name] >= entering.max_visits:
            return "max_visits", english(
                "loop",
                "{state} has had its {max_visits:,} visits",
                state=entering.name,
                max_visits=entering.max_visits,
            )
        values = self._scores[leaving.name][-3:] if leaving and not self.error_kind else []
        looping = self._visits[entering.name] and len(values) == 3
        if leaving and looping and not any(map(_is_better, values, values[1:])):
            course = " → ".join(f"{value:g}" for value in values)
            return "progress", english(
                "loop",
                "{state} has stopped getting better ({course})",
                state=leaving.name,
                course=course,
            )
        return None

    def _retries_branches(self, state: State, via: str | None) -> bool:
        """Tell whether a move tries a parallel state's failed branches again, and no others."""
        if state.kind != "parallel" or not self.failed:
            return False
        return via in SAME_VISIT or (via == "error" and self.scope["error"]["state"] == state.name)

    def _take_results(self, state: State, calls: list[Call]) -> None:
        self.failed = [call for call in calls if call.last.status != "ok"]
        for call in calls:
            if call.last.status == "ok":
                self._succeeded[call.branch or ""] = self._value(call)
        result = self._succeeded.get("")
        if calls[0].branch:
            result = {branch: self._succeeded.get(branch) for branch in state.actions}
        self.scope["result"] = self.scope["results"][state.name] = result
        if self.failed:
            call = most_severe(self.failed)
            self.error_kind = kind_of(call.last)
            self.fail(state, self.error_kind, self._value(call)["error"]["message"], call.branch)
        elif problem := self._keep(state):
            self.error_kind = "logic"
            self.fail(state, "logic", problem)
        else:
            self.error_kind = None
            self._finished(state)

    def _value(self, call: Call) -> Any:
        assert call.last.result
        return self._unmasked(call.last.result.value)

    def _keep(self, state: State) -> str | None:
        """Set all of a state's named values, or else none, and say why not."""
        values = {}
        for name, make in state.keep.items():
            try:
                values[name] = make(self.scope)
                if len(dumps(values[name])) > LONGEST_TEXT:  # as one that doubles in a loop gets
                    return f"it could not keep {name}, which has over {LONGEST_TEXT:,} characters"
            except (ConditionError, ValueError, RecursionError) as error:
                return f"it could not keep {name}: {error}"
        self.scope["kept"] |= values
        return None

    def _finished(self, state: State) -> None:
        self.done[state.name] = None
        if state.progress:
            self._scores[state.name].append(self._measure(state.progress))
        if state.kind == "ask" and state.name == self._definition.escape:
            self._visits.clear()
            self._scores.clear()
            self.escaped = False

    def _measure(self, progress: Expression) -> float:
        """Evaluate a state's progress. What cannot be measured is NaN, and so no better."""
        with suppress(ConditionError, OverflowError):
            value = progress.run(self.scope)
            if isinstance(value, int | float):
                return float(value)
        return float("nan")


def _is_better(before: float, after: float) -> bool:
    return after > before and after - before >= _LEAST_GAIN * abs(before) - 1e-9
