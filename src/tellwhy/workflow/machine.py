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
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english
from tellwhy.threads import backoff
from tellwhy.workflow.definition import (
    Choice,
    ErrorKind,
    State,
    WorkflowDefinition,
    kind_of,
    last_of,
)
from tellwhy.workflow.expressions import Expression
from tellwhy.workflow.router import Move, choose

_LEAST_GAIN = 0.01  # of the value before
_SAME_VISIT = ("retry", "again", "person")

_NO_USAGE = {"model": None, "input_tokens": 0, "output_tokens": 0, "cost": 0}
_REPLIES = {
    **dict.fromkeys(("retry", "again", "重试"), "again"),
    **dict.fromkeys(("skip", "跳过"), "skip"),
    **dict.fromkeys(("end", "stop", "结束"), "end"),
}
_LONGEST_WAIT = 300  # seconds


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
        }
        self.failed: Call | None = None  # the present visit's latest try, if that failed
        self.first_try: str | None = None  # the id of that visit's first call
        self.retries = 0
        self.escaped = False
        self.done: dict[str, None] = {}
        self._definition = definition
        self._unmasked = run.unmasked
        self._visits: dict[str, int] = defaultdict(int)  # visits since a person got it unstuck
        self._scores: dict[str, list[float]] = defaultdict(list)

    def add_step(self, step: Step) -> None:
        assert step.decision
        name, via = step.decision.state or "", step.decision.via
        if via == "person" or name not in self._definition.states:
            return
        call, state = last_of(step.calls[0]), self._definition.states[name]
        self.retries = self.retries + 1 if via == "retry" else 0
        if via not in _SAME_VISIT:
            self.first_try = step.calls[0].id
            self.scope["visits"][name] += 1
            self._visits[name] += 1
        if via == "escape":
            self.escaped = True
        assert call.result
        value = self._unmasked(call.result.value)
        if call.status == "ok":
            self._succeeded(state, value)
        else:
            self.failed = call
            self.fail(state, kind_of(call), value["error"]["message"])
            self.scope["result"] = self.scope["results"][name] = None

    def fail(self, state: State, kind: str, message: str) -> None:
        self.scope["error"] = {"state": state.name, "kind": kind, "message": message}

    def stuck(self, leaving: State | None, entering: State) -> tuple[str, str] | None:
        """Return the guard that forbids this move, and why."""
        if self._visits[entering.name] >= entering.max_visits:
            return "max_visits", english(
                "loop",
                "{state} has had its {max_visits:,} visits",
                state=entering.name,
                max_visits=entering.max_visits,
            )
        values = self._scores[leaving.name][-3:] if leaving and not self.failed else []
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

    def _succeeded(self, state: State, value: Any) -> None:
        self.failed = None
        self.scope["result"] = self.scope["results"][state.name] = value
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


class Machine:
    def __init__(
        self, definition: WorkflowDefinition, recorder: Recorder, environment: Router
    ) -> None:
        self._definition = definition
        self._run = recorder.state
        self._mask = recorder.masker.mask
        self._environment = environment
        self._progress = WorkflowProgress(definition, recorder.state)
        self._steps_read = 0  # steps
        self._choices = 0

    async def decide(self, number: int) -> Decision:
        """Decide on one call, or on the answer."""
        steps = self._run.steps
        for step in steps[self._steps_read : number - 1]:
            self._progress.add_step(step)
            if step.decision and step.decision.model:
                self._choices += 1
        self._steps_read = number - 1
        last = steps[number - 2].decision if number > 1 else None
        if not last:
            return self._enter(
                Move(self._definition.start, "start", NP_("move", "It is the start.")), number
            )
        if not (state := self._definition.states.get(last.state or "")):
            raise Stop(Cause("state_removed", state=last.state))
        if last.via == "person":
            move = await self._follow_reply(state, number)
        elif failed := self._progress.failed:
            move = await self._handle_error(state, kind_of(failed), number)
        else:
            move = await self._next_move(state, number)
        return self._enter(self._check_stuck(state, move), number)

    async def _next_move(self, state: State, number: int, *, skipping: bool = False) -> Move:
        """Follow the first route that matches, which may be a model's choice."""
        scope, problem = self._progress.scope, "none of its routes matches"
        for route in state.routes:
            try:
                if route.when and not route.when.run(scope):
                    continue
                if isinstance(route, Choice):
                    return await self._model_choice(state, route, number)
            except ConditionError as error:
                if skipping:  # there is no result to ask about
                    continue
                problem = f"its route could not be decided: {error}"
                break
            if route.when:
                return Move(
                    route.to,
                    "rule",
                    english(
                        "move",
                        "After {state}, {condition}.",
                        state=state.name,
                        condition=route.when.text,
                    ),
                )
            if len(state.routes) > 1:
                return Move(
                    route.to,
                    "rule",
                    english("move", "After {state}, no other route matched.", state=state.name),
                )
            return Move(
                route.to,
                "next",
                english("move", "After {state}, {to} is next.", state=state.name, to=route.to),
            )
        self._progress.fail(state, "logic", problem)
        if skipping:
            raise self._failure()
        return await self._handle_error(state, "logic", number)

    async def _model_choice(self, state: State, route: Choice, number: int) -> Move:
        scope = self._progress.scope
        usual = {"input": scope["input"], "state": state.name, "result": scope["result"]}
        situation = self._mask(route.given(scope) if route.given else usual)
        models, user = self._run.manifest["models"], self._mask(scope["user"])
        key = {"of": [self._definition.name, state.name, models, user]}
        return await choose(self._environment, number, self._choices + 1, route, situation, key)

    async def _handle_error(self, state: State, kind: ErrorKind, number: int) -> Move:
        progress, handling = self._progress, self._definition.handling(state, kind)
        unsure = bool(progress.failed and progress.failed.result and progress.failed.result.unsure)
        if progress.retries < handling.retries:
            wait = backoff(progress.retries + 1, handling.wait, _LONGEST_WAIT)
            await self._environment.pause(wait)
            reason = english(
                "move",
                "{failure:state} This is retry {retry:d} of {retries}.",
                failure=self._what_failed(),
                retry=progress.retries + 1,
                retries=handling.retries,
            )
            return Move(state.name, "retry", reason, {"waited": wait, "error": kind})
        # What may have had its effect is not done another way too, unless a person says so.
        spent: ErrorKind = "person" if unsure else "degradable"
        way = handling.then or self._definition.handling(state, spent).then or "end"
        if way == "escape" and way not in self._definition.states:
            escape = self._definition.escape
            way = escape if escape and escape != state.name else "end"
        if way in self._definition.states:
            return Move(way, "error", self._what_failed(), {"error": kind})
        if way == "ask":
            return Move(state.name, "person", self._what_failed(), {"error": kind})
        if way == "skip":
            return await self._skip(state, number, {"error": kind})
        if self._run.status == "failed" and progress.failed and not unsure:
            return Move(
                state.name, "again", NP_("move", "The run was resumed after it had failed here.")
            )
        raise self._failure()

    async def _follow_reply(self, state: State, number: int) -> Move:
        call = self._run.steps[number - 2].calls[0]
        said = call.result.value if call.result and call.status == "ok" else "end"
        word = _REPLIES.get(str(said).strip(" \n.。!！").lower())
        if word == "again":
            return Move(state.name, "again", NP_("move", "A person said to try again."))
        if word == "skip":
            return await self._skip(state, number, {})
        if word and self._run.status != "failed":
            raise self._failure()
        return Move(state.name, "person", self._what_failed())

    async def _skip(self, state: State, number: int, facts: Json) -> Move:
        reason = english("move", "{failure:state} It was skipped.", failure=self._what_failed())
        move = await self._next_move(state, number, skipping=True)
        return replace(move, via="skip", reason=reason, facts=move.facts | facts, situation=None)

    def _check_stuck(self, leaving: State, move: Move) -> Move:
        definition, progress = self._definition, self._progress
        if move.via in _SAME_VISIT:
            return move
        if not (stuck := progress.stuck(leaving, definition.states[move.to])):
            return move
        guard, why = stuck
        # An escape that only leads back to the same place is no way out.
        if not definition.escape or progress.escaped or move.to == definition.escape:
            raise Stop(Cause("loop", description=why))
        facts = {k: v for k, v in move.facts.items() if "confidence" not in k}
        return Move(
            definition.escape,
            "escape",
            english("move", "It was stuck: {why:loop}.", why=why),
            facts | {"guard": guard},
        )

    def _enter(self, move: Move, number: int) -> Decision:
        state, scope = self._definition.states[move.to], self._progress.scope
        why = {"reason": move.reason, "reason_method": "rule"} if move.reason else move.explanation
        facts = _NO_USAGE | move.facts | {"state": state.name, "via": move.via, "finish": "stop"}
        details = {"explanation": why} | without_empty(situation=move.situation)
        call: Json = {"id": f"c{number:05}001", "tool": state.tool.name if state.tool else None}
        try:
            made = plain(state.make(scope), state.name) if move.via != "person" else None
        except (ConditionError, ValueError) as error:
            if not state.tool:
                self._progress.fail(state, "logic", str(error))
                raise self._failure() from None
            call["problem"] = f"Its arguments could not be worked out: {sentence(error)}"
        else:
            if not state.tool:
                body = {"answer": made, **without_empty(text=as_text(made)), **details}
                return Decision.of(facts | {"action": "answer"}, body)
            call["arguments"] = made
        if move.via == "person":
            question = f"{self._what_failed()} Reply retry, skip or end."
            call |= {"tool": QUESTION.name, "arguments": {"question": question}}
        if move.via in ("retry", "again"):
            call |= without_empty(repeats=self._progress.first_try)
        return Decision.of(facts | {"action": call["tool"]}, {"calls": [call], **details})

    def _what_failed(self) -> str:
        error = self._mask(self._progress.scope["error"])  # before it is cut short
        return english(
            "state",
            "{state} failed ({kind}): {message:result}",
            state=error["state"],
            kind=error["kind"],
            message=sentence(clip(error["message"], 400)),
        )

    def _failure(self) -> ModelError:
        done = clip(", ".join(self._progress.done), 400) or "nothing"
        return ModelError(
            english(
                "failure",
                "The state {failure:state} Done before that: {done}.",
                failure=self._what_failed(),
                done=done,
            )
        )
