"""A live model among recorded results. A call is known by its arguments, at any step."""

from tellwhy.events.approvers import Signer
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import RunResumed, RunStarted
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Outcome, stub
from tellwhy.gate import call_events
from tellwhy.gate.outcomes import Allowed
from tellwhy.gate.recorder import Recorder
from tellwhy.replay import forks
from tellwhy.replay.offline_replay import UNRECORDED, earlier_turns
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.environment import LiveEnvironment
from tellwhy.runtime.loop import Loop
from tellwhy.runtime.recall import Question, as_recorded
from tellwhy.runtime.subagents import AgentTool, Parent, outcome_of
from tellwhy.storage.records import Records
from tellwhy.text.json_text import Json
from tellwhy.tools.context import Context

_RECORDING = Signer("the recording", "simulated")


class LiveReplay(LiveEnvironment):
    """Runs a live model, and its sub-agents, on the results of the whole recorded team."""

    def __init__(
        self,
        record: RunState,
        config: AgentConfig,
        records: Records,
        parent: Parent | None = None,
        opening: tuple[Json, Json] | None = None,
    ) -> None:
        alike = (run for run in record.team() if run.start.agent == config.name)
        self._alike = next(alike, record)  # the recorded run of this agent
        config = config.instructed_as(self._alike)
        own = without_empty(after=record.start.after, turn=record.start.turn)
        facts, body = opening or (own, forks.inputs_of(record))
        start = RunStarted.of(facts | {"agent": config.name}, body | {"manifest": config.manifest})
        id = parent.call.child if parent else None
        earlier = earlier_turns(records, start.after, config)
        super().__init__(config, Recorder.begin(None, start, id, None, earlier))
        self._records = records
        self._record = record
        self._parent = parent
        self._calls = [call for run in record.team() for call in run.calls.values()]
        self._known = forks.known_results(self._calls)
        self._replies = [c for c in self._calls if c.is_question and c.status == "ok"]
        if parent:
            parent.adopt(self._recorder)

    async def play(self) -> RunState:
        state = self._recorder.state
        await Loop(self._config, self._recorder, self, self._parent).run()
        while any(map(self._answer_as_recorded, state.all_awaited)):
            self._recorder.resuming(RunResumed())
            await Loop(self._config, self._recorder, self, self._parent).run()
        return state

    async def delegate(self, allowed: Allowed, tool: AgentTool, parent: Parent) -> Outcome:
        opening, config = tool.opening(parent, allowed.keywords), tool.config_under(parent.config)
        return outcome_of(
            await LiveReplay(self._record, config, self._records, parent, opening).play()
        )

    async def perform(self, allowed: Allowed, context: Context) -> Outcome:
        call, tool = allowed.call, allowed.tool
        same = [
            k for k in self._known if (k["tool"], k["arguments"]) == (call.tool, call.arguments)
        ]
        if len(same) > 1:  # a call that was repeated gets its results in turn
            self._known.remove(same[0])
        if tool.effect == "read" and not same:
            return UNRECORDED
        return stub(call.tool, call.arguments, same)

    async def recall(
        self, context: Context, step: int, question: Question
    ) -> tuple[Json, list[Json]]:
        return as_recorded(self._alike, step, question)

    async def pause(self, seconds: float) -> None:
        return None

    def _answer_as_recorded(self, call: Call) -> bool:
        if call.is_question and call.question and self._replies:
            call_events.reply(self._recorder, call, self._replies.pop(0).shown.value, _RECORDING)
            return True
        approved = call.question and any(
            (old.tool, old.arguments) == (call.tool, call.arguments) and old.asked and old.ran
            for old in self._calls
        )
        if approved:
            call_events.answer(self._recorder, call, "approved", _RECORDING)
        return bool(approved)
