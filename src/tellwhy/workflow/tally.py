"""Where a workflow's run stands, read from its steps: results, visits and progress."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from tellwhy.cel.syntax import ConditionError
from tellwhy.core.jsontext import Json
from tellwhy.core.state import RunState
from tellwhy.core.steps import Call, Step
from tellwhy.workflow.chart import Chart, State
from tellwhy.workflow.failures import kind_of, last_of

_BETTER = 0.01  # of the value before
_SAME_VISIT = ("retry", "person")


class Tally:
    def __init__(self, chart: Chart, run: RunState) -> None:
        opening = run.unmasked({k: v for k, v in run.start.body.items() if k != "manifest"})
        self.scope: Json = {
            "input": opening.get("input", opening["prompt"]),
            "user": opening.get("user", {}),
            "result": None,
            "results": dict.fromkeys(chart.states),
            "visits": dict.fromkeys(chart.states, 0),
            "error": None,
        }
        self.failed: Call | None = None  # the present visit's latest try, if that failed
        self.first_try: str | None = None  # the id of that visit's first call
        self.retries = 0
        self.escapes = 0
        self.done: dict[str, None] = {}
        self._chart = chart
        self._unmasked = run.unmasked
        self._lately: dict[str, int] = defaultdict(int)  # visits since a person got it unstuck
        self._progress: dict[str, list[float]] = defaultdict(list)

    def take_in(self, step: Step) -> None:
        assert step.decision
        name, via = step.decision.facts["state"], step.decision.facts["via"]
        if via == "person" or name not in self._chart.states:
            return
        call, state = last_of(step.calls[0]), self._chart.states[name]
        self.retries = self.retries + 1 if via == "retry" else 0
        if via not in (*_SAME_VISIT, "again"):
            self.first_try = step.calls[0].id
            self.scope["visits"][name] += 1
            self._lately[name] += 1
            self.escapes += via == "escape"
        assert call.result
        value = self._unmasked(call.result.body["value"])
        if call.status == "ok":
            self._succeeded(state, value)
        else:
            self.failed = call
            self.fail(state, kind_of(call), value["error"]["message"])
            self.scope["result"] = self.scope["results"][name] = None

    def fail(self, state: State, kind: str, message: str) -> None:
        self.scope["error"] = {"state": state.name, "kind": kind, "message": message}

    def stuck(self, leaving: State | None, entering: State) -> tuple[str, str] | None:
        """The guard that forbids this move, and why."""
        if self._lately[entering.name] >= entering.max_visits:
            return "max_visits", f"{entering.name} has had its {entering.max_visits:,} visits"
        values = self._progress[leaving.name][-3:] if leaving and not self.failed else []
        looping = self._lately[entering.name] and len(values) == 3
        if leaving and looping and not any(map(_is_better, values, values[1:])):
            course = " → ".join(f"{value:g}" for value in values)
            return "progress", f"{leaving.name} has stopped getting better ({course})"
        return None

    def _succeeded(self, state: State, value: Any) -> None:
        self.failed = None
        self.scope["result"] = self.scope["results"][state.name] = value
        self.done[state.name] = None
        if state.progress:
            self._progress[state.name].append(self._measured(state))
        if state.kind == "ask" and state.name == self._chart.escape:
            self._lately.clear()
            self._progress.clear()
            self.escapes = 0

    def _measured(self, state: State) -> float:
        """What cannot be measured is no better."""
        with suppress(ConditionError, OverflowError):
            value = state.progress and state.progress.run(self.scope)
            if isinstance(value, int | float):
                return float(value)
        return float("nan")


def _is_better(before: float, after: float) -> bool:
    return after > before and after - before >= _BETTER * abs(before) - 1e-9
