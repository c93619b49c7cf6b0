"""Decide a workflow's next step, from where its recorded steps say that it stands."""

from collections import Counter
from dataclasses import replace

from tellwhy.cel.parser import ConditionError, sentence
from tellwhy.errors import ModelError
from tellwhy.events.causes import Cause
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import Decision
from tellwhy.gate.recorder import Recorder
from tellwhy.runtime.config import Router
from tellwhy.runtime.loop import Stop
from tellwhy.runtime.subagents import QUESTION
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, as_text, plain
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english
from tellwhy.threads import backoff
from tellwhy.workflow.definition import Choice, ErrorKind, State, WorkflowDefinition
from tellwhy.workflow.progress import SAME_VISIT, WorkflowProgress
from tellwhy.workflow.router import Move, choose

_NO_USAGE = {"model": None, "input_tokens": 0, "output_tokens": 0, "cost": 0}
_REPLIES = {
    **dict.fromkeys(("retry", "again", "重试"), "again"),
    **dict.fromkeys(("skip", "跳过"), "skip"),
    **dict.fromkeys(("end", "stop", "结束"), "end"),
}
_LONGEST_WAIT = 300  # seconds


class Machine:
    def __init__(
        self, definition: WorkflowDefinition, recorder: Recorder, environment: Router
    ) -> None:
        self._definition = definition
        self._run = recorder.state
        self._mask = recorder.masker.mask
        self._environment = environment
        self._progress = WorkflowProgress(definition, recorder.state)
        self._steps_read = 0
        self._choices: Counter[str] = Counter()  # by the model that made them

    async def decide(self, number: int) -> Decision:
        """Decide on one call, or on the answer."""
        steps = self._run.steps
        if not self._steps_read:
            self._progress.scope["memories"] = [
                self._run.unmasked({key: one[key] for key in ("text", "trust", "created_at")})
                for recall in self._run.recalls
                for one in recall.memories
            ]
        for step in steps[self._steps_read : number - 1]:
            self._progress.add_step(step)
            if step.decision and step.decision.model:
                self._choices[step.decision.model] += 1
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
        elif kind := self._progress.error_kind:
            move = await self._handle_error(state, kind, number)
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
        named = [self._definition.models[name].name for name in route.models]
        models, user = named or self._run.manifest["models"], self._mask(scope["user"])
        key = {"of": [self._definition.name, state.name, models, user]}
        turn = sum(self._choices[name] for name in {*models}) + 1
        return await choose(self._environment, number, turn, route, situation, key)

    async def _handle_error(self, state: State, kind: ErrorKind, number: int) -> Move:
        progress, handling = self._progress, self._definition.handling(state, kind)
        unsure = any(call.last.result and call.last.result.unsure for call in progress.failed)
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
        # A call that may have taken effect gets no fallback route unless a person agrees.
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
        if move.via in SAME_VISIT:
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
        state = self._definition.states[move.to]
        why = {"reason": move.reason, "reason_method": "rule"} if move.reason else move.explanation
        # A model that was asked has its own figures, and those that it lacks are unknown.
        facts = move.facts if "model" in move.facts else _NO_USAGE | move.facts
        facts = facts | {"state": state.name, "via": move.via, "finish": "stop"}
        details = {"explanation": why} | without_empty(situation=move.situation)
        if move.via == "person":
            question = f"{self._what_failed()} Reply retry, skip or end."
            calls: list[Json] = [{"tool": QUESTION.name, "arguments": {"question": question}}]
        elif state.kind == "end":
            answer = self._answer(state)
            body = {"answer": answer, **without_empty(text=as_text(answer)), **details}
            return Decision.of(facts | {"action": "answer"}, body)
        else:
            branches, scope = self._progress.to_run(state, move.via)
            calls = [self._call(state, branch, scope, move.via) for branch in branches]
            facts |= without_empty(parallel=state.kind == "parallel" or None)
        calls = [{"id": f"c{number:05}{at:03}", **call} for at, call in enumerate(calls, 1)]
        action = ", ".join(call["tool"] for call in calls)
        return Decision.of(facts | {"action": action}, {"calls": calls, **details})

    def _answer(self, state: State) -> object:
        try:
            return plain(state.actions[""].make(self._progress.scope), state.name)
        except (ConditionError, ValueError) as error:
            self._progress.fail(state, "logic", str(error))
            raise self._failure() from None

    def _call(self, state: State, branch: str, scope: Json, via: str) -> Json:
        action = state.actions[branch]
        assert action.tool
        call: Json = {"tool": action.tool.name}
        try:
            call["arguments"] = plain(action.make(scope), state.name)
        except (ConditionError, ValueError) as error:
            call["problem"] = f"Its arguments could not be worked out: {sentence(error)}"
        first = self._progress.first_tries.get(branch) if via in SAME_VISIT else None
        return call | without_empty(branch=branch, models=action.models, repeats=first)

    def _what_failed(self) -> str:
        error = self._mask(self._progress.scope["error"])  # before it is cut short
        what = {"kind": error["kind"], "message": sentence(clip(error["message"], 400))}
        if "branch" in error:
            return english(
                "state",
                "{state} failed in its branch {branch} ({kind}): {message:result}",
                state=error["state"],
                branch=error["branch"],
                **what,
            )
        return english(
            "state", "{state} failed ({kind}): {message:result}", state=error["state"], **what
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
