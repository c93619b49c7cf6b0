"""Decide a workflow's next step. As the loop does, it keeps no place of its own."""

from dataclasses import replace

from tellwhy.cel.syntax import ConditionError, sentence
from tellwhy.core.errors import ModelError
from tellwhy.core.events import present
from tellwhy.core.facts import content_in_body
from tellwhy.core.jsontext import Json, as_text, plain
from tellwhy.core.wording import clip
from tellwhy.evidence.loops import IN_A_LOOP
from tellwhy.runtime.backoff import backoff
from tellwhy.runtime.loop import Stop
from tellwhy.runtime.recorder import Recorder
from tellwhy.runtime.team import QUESTION
from tellwhy.runtime.world import World
from tellwhy.workflow.chart import Chart, Choice, ErrorKind, State
from tellwhy.workflow.failures import kind_of
from tellwhy.workflow.router import Move, choose
from tellwhy.workflow.tally import Tally

_FREE = {"model": None, "input_tokens": 0, "output_tokens": 0, "cost": 0}
_REPLIES = {
    **dict.fromkeys(("retry", "again", "重试"), "again"),
    **dict.fromkeys(("skip", "跳过"), "skip"),
    **dict.fromkeys(("end", "stop", "结束"), "end"),
}
_LONGEST_WAIT = 300  # seconds


class Machine:
    def __init__(self, chart: Chart, recorder: Recorder, world: World) -> None:
        self._chart = chart
        self._run = recorder.state
        self._hide = recorder.veil.hide
        self._world = world
        self._tally = Tally(chart, recorder.state)
        self._taken_in = 0  # steps
        self._choices = 0

    async def decide(self, number: int) -> tuple[Json, Json]:
        """A decision's facts and body: one call, or the answer."""
        return content_in_body(*await self._decide(number), ())

    async def _decide(self, number: int) -> tuple[Json, Json]:
        steps = self._run.steps
        for step in steps[self._taken_in : number - 1]:
            self._tally.take_in(step)
            self._choices += bool(step.decision and step.decision.facts["model"])
        self._taken_in = number - 1
        last = steps[number - 2].decision if number > 1 else None
        if not last:
            return self._entering(Move(self._chart.start, "start", "It is the start."), number)
        if not (state := self._chart.states.get(last.facts["state"])):
            raise Stop(f"The workflow no longer has the state {last.facts['state']}.")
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
        return await choose(self._world, number, self._choices + 1, route, situation, key)

    async def _handled(self, state: State, kind: ErrorKind, number: int) -> Move:
        tally, handling = self._tally, self._chart.handling(state, kind)
        unsure = bool(
            tally.failed and tally.failed.result and "unsure" in tally.failed.result.facts
        )
        if tally.retries < handling.retries:
            wait = backoff(tally.retries + 1, handling.wait, _LONGEST_WAIT)
            await self._world.pause(wait)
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
            raise Stop(f"{IN_A_LOOP}: {why}.")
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
                body = {"answer": made, **present(text=as_text(made)), "explanation": why}
                return facts | {"action": "answer"}, body
            call["arguments"] = made
        if move.via == "person":
            question = f"{self._what_failed()} Reply retry, skip or end."
            call |= {"tool": QUESTION.name, "arguments": {"question": question}}
        if move.via in ("retry", "again"):
            call |= present(repeats=self._tally.first_try)
        return facts | {"action": call["tool"]}, {"calls": [call], "explanation": why}

    def _what_failed(self) -> str:
        error = self._hide(self._tally.scope["error"])  # before it is cut short
        return f"{error['state']} failed ({error['kind']}): {sentence(clip(error['message'], 400))}"

    def _summary(self) -> ModelError:
        done = clip(", ".join(self._tally.done), 400) or "nothing"
        return ModelError(f"The state {self._what_failed()} Done before that: {done}.")
