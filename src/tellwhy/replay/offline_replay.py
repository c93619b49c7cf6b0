"""Replay a run with today's agent and policy. No tool runs, and nothing is recorded."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import Any

from tellwhy.errors import ModelError
from tellwhy.events.approvers import Signer
from tellwhy.events.causes import Cause
from tellwhy.events.kinds import Answer, Decision, Halt, RunResumed, RunStarted, Spending
from tellwhy.events.messages import Message, attachments
from tellwhy.events.model_protocol import Reply, Request
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Outcome, Step, failure, interrupted, stub
from tellwhy.explain.diff import in_ending, in_prompt, in_step
from tellwhy.gate import call_events
from tellwhy.gate.conversation import Conversation
from tellwhy.gate.outcomes import Allowed
from tellwhy.gate.recorder import Recorder
from tellwhy.replay import forks
from tellwhy.runtime.compaction import RecordedOverflow
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.loop import Loop, Stop
from tellwhy.runtime.recall import Question, as_recorded
from tellwhy.runtime.subagents import AgentTool, Parent, outcome_of, overspent
from tellwhy.runtime.toolset import with_served
from tellwhy.runtime.votes import Candidate
from tellwhy.storage.records import After, Records
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.placeholders import alike
from tellwhy.tools.context import Context
from tellwhy.tools.tool import Tool

UNRECORDED = failure("error", "unrecorded", "The recording has no result for this call.")
_KEY = re.compile(r"\\\[KEY_[0-9a-f]{8}\\\]")  # as `re.escape` writes one
_RESOLUTIONS = ("happened", "not_happened")  # of a write of unknown outcome
_ENDS_HERE = Cause("record_ends")


class Replay:
    """Plays the recorded replies up to the first difference: later ones answered something else."""

    def __init__(
        self,
        record: RunState,
        config: AgentConfig,
        records: Records,
        *,
        ignore_prompt: bool,
        parent: Parent | None = None,
    ) -> None:
        limits = replace(config.limits, max_seconds=None)
        self._config = replace(config.instructed_as(record), limits=limits)
        self._record = record
        self._ignore_prompt = ignore_prompt
        self._parent = parent
        self._child_difference: Json | None = None
        opening = record.start.body | {"manifest": self._config.manifest}
        self._records = records
        records.add_kept_by(record.annotations)
        start = RunStarted.of(record.start.facts, opening)
        self._after = records.before([record.start])
        earlier = earlier_turns(records, self._after, self._config)
        self._recorder = Recorder.begin(None, start, record.id, record.originals, earlier)
        self._recorder.replayed, self.state = record, self._recorder.state
        if parent:
            parent.adopt(self._recorder)

    async def play(self) -> Json | None:
        """Replay the run, and return the first difference: its step, what, before and after."""
        for step in self._record.steps:
            if step.decision and step.decision.inherited:
                forks.inherit(self._recorder, step, [c for c in step.calls if c.inherited])
        self.state.children |= forks.inherited_children(self._record)
        while True:
            decided = len(self.state.decisions)
            await Loop(self._config, self._recorder, self, self._parent).run()
            self._recorder.resuming(RunResumed())
            answered = [*map(self._answer_as_recorded, self.state.all_awaited)]
            if not (any(answered) or self._was_resumed_after_failure(decided)):
                break
            self._take_in_later_turns()
        differences = map(self._difference, range(1, self.state.next_step + 1))
        return next(filter(None, differences), None) or self._in_ending()

    def _take_in_later_turns(self) -> None:
        """Where turns overtook the recorded run while it waited, judge by those too, as it did."""
        answers = [one.seq for call in self._record.calls.values() for one in call.answers]
        given = sum(len(call.answers) for call in self.state.calls.values())
        until = sorted(answers)[given] if given < len(answers) else self._record.last.seq
        steps = len(self.state.steps)
        resumed = [one for one in self._record.launches if one.seq < until and one.step <= steps]
        if (after := self._records.before(resumed)) != self._after:
            self._after = after
            self._recorder.continue_from(earlier_turns(self._records, after, self._config))

    def approach(self, step: int) -> None:
        self._stop_if_different(step - 1)
        decided = len(self._record.decisions)
        if step > (decided if _cut_short(self._record) else decided + 1):
            raise Stop(_ENDS_HERE)

    def budgets(self, above: Sequence[Parent]) -> AbstractAsyncContextManager[Cause | None]:
        """What ran side by side spent a budget in an order that only the record knows."""
        side_by_side = any(one.recorder.state.steps[-1].is_parallel for one in above)
        if not (side_by_side and all(map(_has_its_recorded_budget, above))):
            return nullcontext(overspent(above))
        end, is_last = self._record.turn, self.state.next_step == self._record.next_step
        if is_last and isinstance(end, Halt) and end.cause_code == "shared_budget":
            return nullcontext(Cause("shared_budget", **end.cause_params))
        return nullcontext()

    async def route(self, step: int, request: Request, models: Sequence[str]) -> tuple[Reply, Json]:
        made = self._decision(step)
        if not made or not (made.chose or made.model):  # a reply that chose nothing was paid for
            raise ModelError("it gave no choice in the recorded run")
        said = {"state": made.chose or "", "confidence": made.confidence}
        spent = {key: value for key, value in made.facts.items() if key in Spending.fields}
        return Reply(dumps(said | made.explanation)), spent

    async def cached(self, step: int, situation: str, seconds: float) -> Decision | None:
        made = self._decision(step)
        return made if made and made.chose and made.cached_from else None

    async def pause(self, seconds: float) -> None:
        return None

    async def decide(self, request: Request) -> Candidate:
        self._stop_if_different(request.step - 1, request.step)
        steps = self._record.steps[request.step - 1 : request.step]
        so_far = sum(len(step.overflows) for step in self.state.steps[request.step - 1 :])
        if steps and request.may_be_cut and len(steps[0].overflows) > so_far:
            raise RecordedOverflow(steps[0].overflows[so_far].budget)
        if steps and (made := steps[0].decision):
            reply = Reply(made.text, finish=made.finish or "stop")
            return Candidate(reply, Decision.of(made.facts, made.body))
        if self._record.status == "failed":
            raise ModelError(str(self._record.cause))
        raise Stop(_ENDS_HERE)

    async def catalogue(
        self, step: int, config: AgentConfig, context: Context
    ) -> tuple[AgentConfig, list[str] | None]:
        """The application's filter is not asked: its answers are on record."""
        if not (old := self._record.steps[step - 1 : step]):
            return config, self.state.offered
        served = [entry for entry in old[0].manifest.get("tools", ()) if "server" in entry]
        if served != config.served_entries and any(one.catalogue for one in self._record.steps):
            self._config = config = with_served(config, served)
        return config, old[0].offered if old[0].decision else self._record.offered

    async def delegate(self, allowed: Allowed, tool: AgentTool, parent: Parent) -> Outcome:
        if old := self.recorded(allowed.call):
            if child := self._record.children.get(old.child or ""):
                return await self._replay_child(child, tool, parent)
            if old.ran and _cut_short(self._record):
                raise Stop(_ENDS_HERE)
        return await self.perform(allowed, parent.session.context)

    async def perform(self, allowed: Allowed, context: Context) -> Outcome:
        call, tool = allowed.call, allowed.tool
        old = self.recorded(call)
        if not (old and old.ran):
            return stub(tool.name, call.arguments, ()) if tool.effect != "read" else UNRECORDED
        if self._next_answer(call) in _RESOLUTIONS:
            return interrupted(tool.name, "write", "crash", "had no known outcome")
        if not old.result or old.result.again:
            return call_events.NEVER_BEGAN
        return Outcome(
            old.result.status,
            old.result.value,
            sure=not old.result.unsure,
            files=attachments(old.result.files),
        )

    async def reconcile(self, tool: Tool, call: Call, context: Context) -> tuple[bool | None, Any]:
        return None, None  # what it found is on record as an answer

    async def recall(
        self, context: Context, step: int, question: Question
    ) -> tuple[Json, list[Json]]:
        return as_recorded(self._record, step, question)

    async def summarise(
        self, step: int, before: str | None, messages: Sequence[Message], tokens: int
    ) -> tuple[str | None, str | None, Json]:
        return self._summary(step, None)

    async def summarise_result(
        self, step: int, call: Call, text: str, tokens: int
    ) -> tuple[str | None, str | None, Json]:
        return self._summary(step, call.id)

    async def test_cause(self, step: Step, affordable: Callable[[Json], bool]) -> None:
        """No model is asked. What the recorded test spent counts towards the limits again."""
        for old in self._record.steps[step.number - 1 : step.number]:
            if old.test:
                self._recorder.record(step.number, old.test.of(old.test.facts, old.test.body))

    def _summary(self, step: int, call: str | None) -> tuple[str | None, str | None, Json]:
        cuts = (cut for old in self._record.steps[step - 1 : step] for cut in old.cuts)
        cut = next((cut for cut in cuts if cut.model and cut.call == call), None)
        return (cut.summary, None, dict(cut.facts)) if cut else (None, None, {})

    async def _replay_child(self, child: RunState, tool: AgentTool, parent: Parent) -> Outcome:
        config = tool.config_under(parent.config)
        replay = Replay(
            child, config, self._records, ignore_prompt=self._ignore_prompt, parent=parent
        )
        if found := await replay.play():
            what = f"{found['what']} (step {found['step']} of {config.name})"
            found |= {"step": parent.call.step, "what": what}
            self._child_difference = self._child_difference or found  # of several, side by side
            raise Stop(Cause("left_record", difference=described(self._child_difference)))
        if _cut_short(child) and not self._record.calls[parent.call.id].settled:
            raise Stop(_ENDS_HERE)
        return outcome_of(child if _cut_short(child) else replay.state)

    def _stop_if_different(self, *steps: int) -> None:
        if found := next(filter(None, map(self._difference, steps)), None):
            raise Stop(Cause("left_record", step=found["step"], difference=described(found)))

    def _decision(self, step: int) -> Decision | None:
        return next((old.decision for old in self._record.steps[step - 1 : step]), None)

    def recorded(self, call: Call) -> Call | None:
        old = self._record.calls.get(call.id)
        return old if old and old.tool == call.tool else None

    def _next_answer(self, call: Call) -> Answer | None:
        old = self.recorded(call)
        left = old.answers[len(call.answers) :] if old else []
        return left[0].answer if left else None

    def _answer_as_recorded(self, call: Call) -> bool:
        """Give a waiting call the answer that it had then, if it had one."""
        recorder = self._recorder
        if not (call.question and (old := self.recorded(call))):
            return False
        word, unknown = self._next_answer(call), call.status == "unknown"
        if word and unknown == (word in _RESOLUTIONS):
            said = old.answers[len(call.answers)]
            by, note = Signer(said.by or "", said.known_by), said.note or ""
            if unknown:
                value = old.result.value if old.result else None
                call_events.settle(recorder, call, word == "happened", value, by, "")
                return True
            if word == "replied":
                call_events.reply(recorder, call, note, by)
                return True
            call_events.answer(recorder, call, word, by, note, arguments=said.arguments)
        if old.result and old.status == "denied":  # by a person, or by expiry
            call_events.finish(recorder, call, Outcome("denied", old.result.value))
        return not call.question

    def _was_resumed_after_failure(self, before: int) -> bool:
        """Tell whether the record goes on from a failure, as after a refusal."""
        played = len(self.state.decisions)
        return self.state.status == "failed" and before < played < len(self._record.decisions)

    def _difference(self, number: int) -> Json | None:
        if not 1 <= number <= len(self._record.steps):
            return None
        if self._child_difference and self._child_difference["step"] == number:
            return self._child_difference
        old = self._record.steps[number - 1]
        # A step that changed its tools and was never decided still has the manifest from before.
        is_unfinished = old.catalogue and not old.decision
        found: list[Json] = []
        if not (self._ignore_prompt or is_unfinished):
            found += self._in_prompt(old.manifest, number)
        if number < self.state.next_step:
            found += in_step(old, self.state.steps[number - 1], self.state.originals)
        return {"step": number, **found[0]} if found else None

    def _in_prompt(self, manifest: Json, number: int) -> Iterator[Json]:
        """Yield what has changed, which leaves out what an earlier release masked otherwise."""
        decided = number < self.state.next_step
        played = self.state.steps[number - 1].manifest if decided else self.state.manifest
        for found in in_prompt(manifest, played):
            before, after = found["before"] or "", found["after"] or ""
            is_same = alike(before, after, self.state.originals)
            if not (is_same or _differ_only_in_false_keys(before, after)):
                yield found

    def _in_ending(self) -> Json | None:
        record, played = self._record, self.state
        if len(played.decisions) == len(record.decisions) and _cut_short(record):
            return None
        found = next(in_ending(record, played, played.originals), None)
        if not found and record.status == "stopped" and not _same_cause(record, played):
            found = {"what": "ending", "before": record.cause, "after": played.cause}
        return {"step": len(played.steps), **found} if found else None


def earlier_turns(records: Records, after: After, config: AgentConfig) -> Conversation | None:
    return Conversation.load(records, after, config.mask_settings) if after else None


def described(difference: Json) -> str:
    before, after = (clip(difference[side] or "nothing", 300) for side in ("before", "after"))
    return f"The {difference['what']} was “{before}”, and is now “{after}”."


def _same_cause(record: RunState, played: RunState) -> bool:
    then, now = record.turn, played.turn
    if not (isinstance(then, Halt) and isinstance(now, Halt) and then.cause_code):
        return record.cause == played.cause  # format 1 stored only the sentence
    return (then.cause_code, _rounded(then)) == (now.cause_code, _rounded(now))


def _rounded(event: Halt) -> Json:
    """Round a cause's parameters, as a sum of costs depends a little on its order."""
    return {k: round(v, 9) if isinstance(v, float) else v for k, v in event.cause_params.items()}


def _differ_only_in_false_keys(before: str, after: str) -> bool:
    """Tell whether two texts differ only where a slug or a URL's template was taken for a key."""
    pattern = _KEY.sub(
        lambda key: rf"(?:{key[0]}|[\w-]{{20,}}|(?<=:)[^\s@/\[]+(?=@))", re.escape(before)
    )
    return "[KEY_" in before and bool(re.fullmatch(pattern, after))


def _cut_short(record: RunState) -> bool:
    """Tell whether a run ended, or stands, for no reason that lies in the agent."""
    if record.status in ("queued", "running", "cancelled") or record.cause_code == "max_seconds":
        return True
    return any(_was_answered(record, call) for call in record.all_awaited)  # and not resumed


def _was_answered(record: RunState, call: Call) -> bool:
    if child := record.children.get(call.child or ""):
        return child.status != "waiting" or _cut_short(child)
    return not call.question


def _has_its_recorded_budget(parent: Parent) -> bool:
    assert parent.recorder.replayed
    then, now = parent.recorder.replayed.manifest, parent.config.manifest
    return all(then.get(limit) == now.get(limit) for limit in ("max_tokens", "max_cost"))
