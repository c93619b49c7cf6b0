"""The one loop. Sync, async and streamed runs are all views of it.

ask a model -> record its decision -> check the calls -> commit intent -> run -> commit results
"""

import asyncio
from typing import Any

from tellwhy.core.errors import ModelError
from tellwhy.core.events import Status, present
from tellwhy.core.model import Request
from tellwhy.core.wording import count
from tellwhy.evidence.sources import Evidence
from tellwhy.runtime.answers import NoAnswer, read_answer
from tellwhy.runtime.asking import Asker
from tellwhy.runtime.calls import Caller
from tellwhy.runtime.decisions import read_decision
from tellwhy.runtime.recorder import Recorder
from tellwhy.runtime.setup import Setup

_CORRECTIONS = 2  # how often in a row a model is asked to repair its answer


class Loop:
    def __init__(self, setup: Setup, recorder: Recorder) -> None:
        self._setup = setup
        self._recorder = recorder
        self._state = recorder.state
        self._evidence = Evidence(setup.instructions)
        self._evidence.heard(self._state.start.body["prompt"])
        self._asker = Asker(setup.models, recorder)
        self._caller = Caller(setup.tools, recorder, self._evidence)

    async def run(self) -> None:
        """Take steps until the run has ended. Only a cancellation or the journal can raise."""
        try:
            while not self._state.end:
                if len(self._state.steps) < self._setup.max_steps:
                    await self._step(len(self._state.steps) + 1)
                else:
                    limit = count(self._setup.max_steps, "step")
                    self._end("stopped", cause=f"It reached max_steps ({limit}) with no answer.")
        except ModelError as error:
            self._end("failed", cause=str(error))
        except asyncio.CancelledError:
            self._caller.abandon()
            self._end("cancelled", cause="It was interrupted.")
            raise

    async def _step(self, number: int) -> None:
        setup = self._setup
        request = Request(
            step=number,
            instructions=setup.instructions,
            tools=setup.specs,
            messages=self._state.messages,
            explain=setup.explain,
            output=setup.output_schema,
            trace=self._evidence.trace,
            on_text=self._recorder.text_listener(number),
        )
        reply, measures = await self._asker.ask(request)
        facts, body = read_decision(reply, number, setup)
        self._recorder.record("decision", number, facts | measures, body)
        step = self._state.steps[-1]
        if reply.finish == "refused":
            raise ModelError(f"{measures['model']} refused to answer. {reply.text}".strip())
        if step.calls:
            await self._caller.run(step.calls)
        elif reply.finish != "paused":
            try:
                self._end("done", answer=read_answer(reply, setup.output))
            except NoAnswer as problem:
                self._send_back(number, problem)

    def _send_back(self, number: int, problem: NoAnswer) -> None:
        earlier = self._state.steps[-_CORRECTIONS - 1 : -1]
        if sum(step.notice is not None for step in earlier) == _CORRECTIONS:
            self._end("failed", cause=f"The model gave no usable answer in three tries. {problem}")
        else:
            self._recorder.record("notice", number, {}, {"text": f"{problem} {problem.advice}"})

    def _end(self, status: Status, *, answer: Any = None, cause: str | None = None) -> None:
        body = {"answer": answer} if status == "done" else present(cause=cause)
        self._recorder.record("run_ended", len(self._state.steps), {"status": status}, body)
        self._recorder.commit()
