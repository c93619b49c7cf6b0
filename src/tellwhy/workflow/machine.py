"""Decide a workflow's next step, from where its recorded steps say that it stands."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tellwhy.cel.parser import ConditionError, sentence
from tellwhy.errors import ModelError
from tellwhy.events.causes import Cause
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import Decision
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.gate.recorder import Recorder
from tellwhy.runtime.config import Router
from tellwhy.runtime.loop import Stop
from tellwhy.runtime.subagents import QUESTION
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, as_text, plain
from tellwhy.threads import backoff
from tellwhy.workflow.definition import (
    Choice,
    ErrorKind,
    State,
    WorkflowDefinition,
    kind_of,
    last_of,
)
from tellwhy.workflow.router import Move, choose

_BETTER = 0.01  # of the value before
_SAME_VISIT = ("retry", "person")


class WorkflowProgress:
    def __init__(self, chart: WorkflowDefinition, run: RunState) -> None:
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

    def add_step(self, step: Step) -> None:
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


_FREE = {"model": None, "input_tokens": 0, "output_tokens": 0, "cost": 0}
_REPLIES = {
    **dict.fromkeys(("retry", "again", "重试"), "again"),
    **dict.fromkeys(("skip", "跳过"), "skip"),
    **dict.fromkeys(("end", "stop", "结束"), "end"),
}
_LONGEST_WAIT = 300  # seconds


class Machine:
    def __init__(self, chart: WorkflowDefinition, recorder: Recorder, environment: Router) -> None:
        self._chart = chart
        self._run = recorder.state
        self._hide = recorder.masker.mask
        self._environment = environment
        self._tally = WorkflowProgress(chart, recorder.state)
        self._taken_in = 0  # steps
        self._choices = 0

    async def decide(self, number: int) -> Decision:
        """Decide on one call, or on the answer."""
        facts, body = await self._decide(number)
        if "situation" in facts:  # a digest of what was said, so it is content
            body["situation"] = facts.pop("situation")
        return Decision.of(facts, body)

    async def _decide(self, number: int) -> tuple[Json, Json]:
        steps = self._run.steps
        for step in steps[self._taken_in : number - 1]:
            self._tally.add_step(step)
            self._choices += bool(step.decision and step.decision.facts["model"])
        self._taken_in = number - 1
        last = steps[number - 2].decision if number > 1 else None
        if not last:
            return self._entering(Move(self._chart.start, "start", "It is the start."), number)
        if not (state := self._chart.states.get(last.facts["state"])):
            raise Stop(Cause("state_removed", state=last.state))
        if last.facts["via"] == "person":
            move = await self._as_told(state, number)
        elif failed := self._tally.failed:
            move = await self._handled(state, kind_of(failed), number)
        else:
            move = await self._onward(state, number)
        return self._entering(self._guarded(state, move), number)

    async def _onward(self, state: State, number: int, *, skipping: bool = False) -> Move:
        """Rules first, and a model only where none has matched."""
        scope, problem = self._tally.scope, "none of its routes matches"
        for route in state.routes:
            try:
                if route.when and not route.when.run(scope):
                    continue
                if isinstance(route, Choice):
                    return await self._chosen(state, route, number)
            except ConditionError as error:
                if skipping:  # there is no result to ask about
                    continue
                problem = f"its route could not be decided: {error}"
                break
            if route.when:
                return Move(route.to, "rule", f"After {state.name}, {route.when.text}.")
            others = "no other route matched" if len(state.routes) > 1 else f"{route.to} is next"
            return Move(
                route.to,
                "rule" if len(state.routes) > 1 else "next",
                f"After {state.name}, {others}.",
            )
        self._tally.fail(state, "logic", problem)
        if skipping:
            raise self._summary()
        return await self._handled(state, "logic", number)

    async def _chosen(self, state: State, route: Choice, number: int) -> Move:
        scope = self._tally.scope
        usual = {"input": scope["input"], "state": state.name, "result": scope["result"]}
        situation = self._hide(route.given(scope) if route.given else usual)
        key = {
            "of": [
                self._chart.name,
                state.name,
                self._run.manifest["models"],
                self._hide(scope["user"]),
            ]
        }
        return await choose(self._environment, number, self._choices + 1, route, situation, key)

    async def _handled(self, state: State, kind: ErrorKind, number: int) -> Move:
        tally, handling = self._tally, self._chart.handling(state, kind)
        unsure = bool(
            tally.failed and tally.failed.result and "unsure" in tally.failed.result.facts
        )
        if tally.retries < handling.retries:
            wait = backoff(tally.retries + 1, handling.wait, _LONGEST_WAIT)
            await self._environment.pause(wait)
            reason = (
                f"{self._what_failed()} This is retry {tally.retries + 1} of {handling.retries}."
            )
            return Move(state.name, "retry", reason, {"waited": wait, "error": kind})
        # What may have had its effect is not done another way too, unless a person says so.
        spent: ErrorKind = "person" if unsure else "degradable"
        way = handling.then or self._chart.handling(state, spent).then or "end"
        if way == "escape" and way not in self._chart.states:
            escape = self._chart.escape
            way = escape if escape and escape != state.name else "end"
        if way in self._chart.states:
            return Move(way, "error", self._what_failed(), {"error": kind})
        if way == "ask":
            return Move(state.name, "person", self._what_failed(), {"error": kind})
        if way == "skip":
            return await self._skipping(state, number, {"error": kind})
        if self._run.status == "failed" and tally.failed and not unsure:
            return Move(state.name, "again", "The run was resumed after it had failed here.")
        raise self._summary()

    async def _as_told(self, state: State, number: int) -> Move:
        call = self._run.steps[number - 2].calls[0]
        said = call.result.body["value"] if call.result and call.status == "ok" else "end"
        word = _REPLIES.get(str(said).strip(" \n.。!！").lower())
        if word == "again":
            return Move(state.name, "again", "A person said to try again.")
        if word == "skip":
            return await self._skipping(state, number, {})
        if word and self._run.status != "failed":
            raise self._summary()
        return Move(state.name, "person", self._what_failed())

    async def _skipping(self, state: State, number: int, facts: Json) -> Move:
        reason = f"{self._what_failed()} It was skipped."
        move = await self._onward(state, number, skipping=True)
        kept = {key: value for key, value in move.facts.items() if key != "situation"}
        return replace(move, via="skip", reason=reason, facts=kept | facts)

    def _guarded(self, leaving: State, move: Move) -> Move:
        chart, tally = self._chart, self._tally
        if move.via in ("retry", "again", "person"):
            return move
        if not (stuck := tally.stuck(leaving, chart.states[move.to])):
            return move
        guard, why = stuck
        # An escape that only leads back to the same place is no way out.
        if not chart.escape or tally.escapes or move.to == chart.escape:
            raise Stop(Cause("loop", description=why))
        facts = {k: v for k, v in move.facts.items() if "confidence" not in k and k != "situation"}
        return Move(chart.escape, "escape", f"It was stuck: {why}.", facts | {"guard": guard})

    def _entering(self, move: Move, number: int) -> tuple[Json, Json]:
        state, scope = self._chart.states[move.to], self._tally.scope
        why = {"reason": move.reason, "reason_method": "rule"} if move.reason else move.explanation
        facts = _FREE | move.facts | {"state": state.name, "via": move.via, "finish": "stop"}
        call: Json = {"id": f"c{number:05}001", "tool": state.tool and state.tool.name}
        try:
            made = plain(state.make(scope), state.name) if move.via != "person" else None
        except (ConditionError, ValueError) as error:
            if not state.tool:
                self._tally.fail(state, "logic", str(error))
                raise self._summary() from None
            call["problem"] = f"Its arguments could not be worked out: {sentence(error)}"
        else:
            if not state.tool:
                body = {"answer": made, **without_empty(text=as_text(made)), "explanation": why}
                return facts | {"action": "answer"}, body
            call["arguments"] = made
        if move.via == "person":
            question = f"{self._what_failed()} Reply retry, skip or end."
            call |= {"tool": QUESTION.name, "arguments": {"question": question}}
        if move.via in ("retry", "again"):
            call |= without_empty(repeats=self._tally.first_try)
        return facts | {"action": call["tool"]}, {"calls": [call], "explanation": why}

    def _what_failed(self) -> str:
        error = self._hide(self._tally.scope["error"])  # before it is cut short
        return f"{error['state']} failed ({error['kind']}): {sentence(clip(error['message'], 400))}"

    def _summary(self) -> ModelError:
        done = clip(", ".join(self._tally.done), 400) or "nothing"
        return ModelError(f"The state {self._what_failed()} Done before that: {done}.")
