"""Today's agent and policy in a recorded world. No tool runs, and the journal gains nothing."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from tellwhy.core.errors import ModelError
from tellwhy.core.events import present
from tellwhy.core.jsontext import Json
from tellwhy.core.messages import Message
from tellwhy.core.model import Reply, Request
from tellwhy.core.outcome import Outcome, failure, interrupted, stub
from tellwhy.core.state import Call, RunState
from tellwhy.core.wording import clip
from tellwhy.explain.differences import in_ending, in_prompt, in_step
from tellwhy.replay import forks
from tellwhy.runtime import entries
from tellwhy.runtime.gate import Admitted
from tellwhy.runtime.limits import Limits
from tellwhy.runtime.loop import Loop, Stop
from tellwhy.runtime.recorder import Recorder
from tellwhy.runtime.setup import Setup
from tellwhy.runtime.voting import Ballot
from tellwhy.runtime.world import Live
from tellwhy.tools.tool import Tool


class Playback:
    """The recorded replies, up to the first difference. Later ones answered something else."""

    def __init__(self, record: RunState, setup: Setup, *, ignore_prompt: bool) -> None:
        limits = replace(setup.limits, max_seconds=None)
        self._setup = replace(forks.adapted(setup, record.fork), limits=limits)
        self._record = record
        self._ignore_prompt = ignore_prompt
        opening = record.start.body | {"manifest": self._setup.manifest}
        self._recorder = Recorder.begin(None, record.start.facts, opening)
        self.state = self._recorder.state

    async def play(self) -> Json | None:
        """The first difference: its step, what differs, and what that was before and is after."""
        for step in self._record.steps:
            if step.decision and "inherited" in step.decision.facts:
                forks.inherit(self._recorder, step, [c for c in step.calls if c.inherited])
        await Loop(self._setup, self._recorder, self).run()
        while self._answered() or self._failed_before_the_end():
            self._recorder.resuming({}, {})
            await Loop(self._setup, self._recorder, self).run()
        differences = map(self._difference, range(1, self.state.next_step + 1))
        return next(filter(None, differences), None) or self._in_ending()

    async def decide(self, request: Request) -> Ballot:
        if found := self._difference(request.step - 1) or self._difference(request.step):
            raise Stop(f"It left the record in step {found['step']}. {described(found)}")
        steps = self._record.steps[request.step - 1 : request.step]
        if steps and (made := steps[0].decision):
            reply = Reply(made.body.get("text", ""), finish=made.facts["finish"])
            return Ballot(reply, made.facts, made.body)
        if self._record.status == "failed":
            raise ModelError(str(self._record.cause))
        raise Stop("It would now go on, but the record ends here.")

    async def perform(self, admitted: Admitted) -> Outcome:
        call, tool = admitted.call, admitted.tool
        old = self._recorded(call)
        if not (old and old.ran):
            return stub(tool.name, call.arguments, ()) if tool.effect != "read" else _UNRECORDED
        if self._next_answer(call) in ("happened", "not_happened"):
            return interrupted(tool.name, "write", "crash", "had no known outcome")
        if not old.result or "again" in old.result.facts:
            return entries.NEVER_BEGAN
        facts = old.result.facts
        return Outcome(facts["status"], old.result.body["value"], sure="unsure" not in facts)

    async def reconcile(self, tool: Tool, call: Call) -> tuple[bool | None, Any]:
        return None, None  # what it found is on record as an answer

    async def recall(self, step: int, query: str, tool: str | None) -> tuple[Json, Json]:
        return _recalled(self._record, tool)

    async def summarise(
        self, step: int, before: str | None, messages: Sequence[Message], tokens: int
    ) -> tuple[str | None, str | None, Json]:
        cuts = (cut for old in self._record.steps[step - 1 : step] for cut in old.cuts)
        cut = next((cut for cut in cuts if "model" in cut.facts), None)
        return (cut.body.get("summary"), None, dict(cut.facts)) if cut else (None, None, {})

    def now(self, call: Call) -> datetime:
        old = self._recorded(call)
        return datetime.fromisoformat(old.intent.time) if old and old.intent else datetime.now(UTC)

    def _recorded(self, call: Call) -> Call | None:
        old = self._record.calls.get(call.id)
        return old if old and old.tool == call.tool else None

    def _next_answer(self, call: Call) -> str | None:
        old = self._recorded(call)
        left = old.answers[len(call.answers) :] if old else []
        return str(left[0].facts["answer"]) if left else None

    def _answered(self) -> bool:
        """Give the waiting call the answer that it had then, if it had one."""
        call, recorder = self.state.awaited, self._recorder
        if not (call and call.question and (old := self._recorded(call))):
            return False
        word, unknown = self._next_answer(call), call.status == "unknown"
        if word and unknown == word.endswith("happened"):
            said = old.answers[len(call.answers)].body
            if unknown:
                value = old.result and old.result.body["value"]
                entries.settle(recorder, call, word == "happened", value, said["by"], "")
                return True
            entries.answer(recorder, call, word, said["by"], said.get("note", ""))
        if old.result and old.status == "denied":  # by a person, or by expiry
            entries.finish(recorder, call, Outcome("denied", old.result.body["value"]))
        return not call.question

    def _failed_before_the_end(self) -> bool:
        """As a run does that a model refused, and that was then resumed."""
        played = self.state.decisions
        refused = self.state.status == "failed" and played and played[-1].step == len(played)
        return bool(refused) and len(played) < len(self._record.decisions)

    def _difference(self, number: int) -> Json | None:
        if not 1 <= number <= len(self._record.steps):
            return None
        old = self._record.steps[number - 1]
        found = [] if self._ignore_prompt else [*in_prompt(old.manifest, self._setup.manifest)]
        if number < self.state.next_step:
            found += in_step(old, self.state.steps[number - 1])
        return {"step": number, **found[0]} if found else None

    def _in_ending(self) -> Json | None:
        record, played = self._record, self.state
        if len(played.decisions) == len(record.decisions) and _cut_short(record):
            return None
        found = next(in_ending(record, played), None)
        if not found and (record.status, record.cause) == ("stopped", played.cause):
            return None
        if not found and record.status == "stopped":  # both stopped, but not alike
            found = {"what": "ending", "before": record.cause, "after": played.cause}
        return found and {"step": len(played.steps), **found}


class Rehearsal(Live):
    """A live model among recorded results. A call is known by its arguments, at any step."""

    def __init__(self, record: RunState, setup: Setup) -> None:
        setup = forks.adapted(setup, record.fork)
        opening = forks.circumstances(record.start.body) | {"manifest": setup.manifest}
        super().__init__(setup, Recorder.begin(None, {"agent": setup.name}, opening))
        self._record = record
        self._known = forks.known_results(record.calls.values(), writes_only=False)

    async def play(self) -> RunState:
        state = self._recorder.state
        await Loop(self._setup, self._recorder, self).run()
        while (call := state.awaited) and self._was_approved(call):
            entries.answer(self._recorder, call, "approved", "the recording")
            self._recorder.resuming({}, {})
            await Loop(self._setup, self._recorder, self).run()
        return state

    async def perform(self, admitted: Admitted) -> Outcome:
        call = admitted.call
        same = [
            k for k in self._known if (k["tool"], k["arguments"]) == (call.tool, call.arguments)
        ]
        if len(same) > 1:  # a call that was repeated gets its results in turn
            self._known.remove(same[0])
        if admitted.tool.effect == "read" and not same:
            return _UNRECORDED
        return stub(call.tool, call.arguments, same)

    async def recall(self, step: int, query: str, tool: str | None) -> tuple[Json, Json]:
        return _recalled(self._record, tool)

    def _was_approved(self, call: Call) -> bool:
        return any(
            (old.tool, old.arguments) == (call.tool, call.arguments) and old.asked and old.ran
            for old in self._record.calls.values()
        )


_UNRECORDED = failure("error", "unrecorded", "The recording has no result for this call.")


def _recalled(record: RunState, tool: str | None) -> tuple[Json, Json]:
    """A run recalls once for its request, and once for each tool that fails."""
    same = (event for event in record.recalls if event.facts.get("tool") == tool)
    return present(tool=tool), {"memories": next((e.body["memories"] for e in same), [])}


def described(difference: Json) -> str:
    before, after = (clip(difference[side] or "nothing", 300) for side in ("before", "after"))
    return f"The {difference['what']} was “{before}”, and is now “{after}”."


def _cut_short(record: RunState) -> bool:
    """It ended, or stands, where it does for no reason that lies in the agent."""
    seconds = record.manifest.get("max_seconds")
    timed_out = seconds and record.cause == Limits(1, None, None, seconds).out_of_time
    answered = record.awaited and not record.awaited.question
    return bool(record.status in ("running", "cancelled") or timed_out or answered)
