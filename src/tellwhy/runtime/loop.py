"""The one loop. Sync, async, streamed and resumed runs are all views of it.

ask a model -> record its decision -> check the calls -> commit intent -> run -> commit results

It keeps no place of its own. What comes next follows from the recorded state, so a run that is
resumed simply goes on.
"""

import asyncio

from tellwhy.core.approvals import question_id
from tellwhy.core.errors import ModelError
from tellwhy.core.model import Request
from tellwhy.core.state import Call, Step
from tellwhy.core.wording import call_text, clip
from tellwhy.evidence.loops import STOP_AT, WARN_AT, LoopWatch
from tellwhy.runtime import entries
from tellwhy.runtime.answers import NoAnswer, read_answer
from tellwhy.runtime.asking import Asker
from tellwhy.runtime.calls import Caller
from tellwhy.runtime.decisions import read_decision
from tellwhy.runtime.gate import Gate
from tellwhy.runtime.recorder import Recorder
from tellwhy.runtime.setup import Setup

_CORRECTIONS = 2  # how often in a row a model is asked to repair its answer


class _Stop(Exception):
    """A limit or a loop ends the run."""


class Loop:
    def __init__(self, setup: Setup, recorder: Recorder) -> None:
        self._setup = setup
        self._recorder = recorder
        self._state = recorder.state
        self._gate = Gate(setup, recorder)
        self._asker = Asker(setup.models, recorder)
        self._caller = Caller(setup, recorder, self._gate)
        self._watch = LoopWatch()
        self._reviewed = 0  # steps

    async def run(self) -> None:
        """Go on until the run ends or waits. Only the journal, or the caller's cancel, raises."""
        recorder, limits, loop = self._recorder, self._setup.limits, asyncio.get_running_loop()
        work = asyncio.create_task(self._steps())
        recorder.lease.alarm = lambda: loop.call_soon_threadsafe(work.cancel)
        deadline = asyncio.timeout(
            limits.max_seconds and limits.max_seconds - self._state.seconds_worked
        )
        try:
            async with deadline:
                await work
        except ModelError as error:
            entries.end(recorder, "failed", {"cause": str(error)})
        except _Stop as stop:
            entries.end(recorder, "stopped", {"cause": str(stop)})
        except TimeoutError:
            if not _finished(work):
                entries.end(recorder, "stopped", {"cause": limits.out_of_time})
        except asyncio.CancelledError:
            if recorder.lease.cancel and not _finished(work):
                entries.end_cancelled(recorder, recorder.lease.cancel)
            elif not _finished(work):
                entries.end(recorder, "cancelled", {"cause": "It was interrupted."})
            if not recorder.lease.cancel or (
                (task := asyncio.current_task()) and task.cancelling()
            ):
                raise

    async def _steps(self) -> None:
        state, began = self._state, asyncio.get_running_loop().time() - self._state.seconds_worked
        limits = self._setup.limits
        while True:
            self._review()
            if state.steps and not state.steps[-1].settled:
                if call := await self._caller.run(state.steps[-1]):
                    return self._wait(call)
            elif cause := limits.reached(state, asyncio.get_running_loop().time() - began):
                raise _Stop(cause)
            elif await self._decide(state.next_step):
                return None

    async def _decide(self, number: int) -> bool:
        """Whether the model gave its answer."""
        setup = self._setup
        request = Request(
            step=number,
            instructions=setup.instructions,
            tools=setup.specs,
            messages=self._state.messages,
            explain=setup.explain,
            output=setup.output_schema,
            trace=self._gate.evidence.trace,
            on_text=self._recorder.text_listener(number),
        )
        reply, measures = await self._asker.ask(request)
        facts, body = read_decision(reply, number, setup)
        self._recorder.record("decision", number, facts | measures, body)
        if reply.finish == "refused":
            raise ModelError(f"{measures['model']} refused to answer. {reply.text}".strip())
        if self._state.steps[-1].calls or reply.finish == "paused":
            return False
        try:
            entries.end(self._recorder, "done", {"answer": read_answer(reply, setup.output)})
        except NoAnswer as problem:
            self._send_back(number, problem)
            return False
        return True

    def _send_back(self, number: int, problem: NoAnswer) -> None:
        earlier = self._state.steps[-_CORRECTIONS - 1 : -1]
        if sum(bool(step.notice and not step.calls) for step in earlier) == _CORRECTIONS:
            raise ModelError(f"The model gave no usable answer in three tries. {problem}")
        text = f"{problem} {problem.advice}"
        self._recorder.record("notice", number, {"about": "answer"}, {"text": text})

    def _review(self) -> None:
        """Take in each step that is over. After a resume, that is all the earlier ones."""
        steps = self._state.steps
        for step in steps[self._reviewed :]:
            if step.decision and step.settled:
                self._reviewed += 1
                self._gate.take_in(step)
                if (loop := self._watch.see(step.calls)) and step is steps[-1]:
                    self._break_out(step, loop.times, loop.description.rstrip("."))

    def _break_out(self, step: Step, times: int, description: str) -> None:
        if times >= STOP_AT:
            raise _Stop(f"It was in a loop: {description}.")
        if times >= WARN_AT and not step.notice:
            text = (
                f"You are in a loop: {description}. Do something different, or tell the user "
                "what is in the way. If you keep repeating it, the run will be stopped."
            )
            self._recorder.record("notice", step.number, {"about": "loop"}, {"text": text})

    def _wait(self, call: Call) -> None:
        assert call.question
        if self._state.awaited is not call:
            what = "The outcome of {} is unknown" if call.result else "{} needs approval"
            cause = what.format(clip(call_text(call.tool, call.arguments, 40), 160))
            facts = {"status": "waiting", "call": call.id}
            body = {"cause": f"{cause} ({question_id(call.question)})."}
            self._recorder.record("waiting", call.step, facts, body)
        self._recorder.proceed(durable=True)
        self._recorder.commit(last=True)


def _finished(work: asyncio.Task[None]) -> bool:
    """A cancel may come just after the last event."""
    return work.done() and not work.cancelled() and not work.exception()
