"""What running an agent gives back: a `Run`, or a `Stream` that leads to one."""

import asyncio
import queue
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tellwhy.errors import RunNotDone, UsageError
from tellwhy.events.kinds import Status
from tellwhy.events.pending import Approval, pending_unmasked
from tellwhy.events.state import RunState
from tellwhy.explain.report import run_report
from tellwhy.findings.finding import Finding
from tellwhy.findings.registry import findings
from tellwhy.gate.recorder import Listener
from tellwhy.text.json_text import Json, dumps
from tellwhy.threads import BackgroundTask

if TYPE_CHECKING:
    from pydantic import BaseModel


@dataclass(slots=True)
class Event:
    """One thing that happened in a run.

    `facts` are names, statuses and numbers. Whatever a person or a model wrote is in `body`.
    """

    run_id: str
    seq: int
    kind: str
    time: str
    step: int
    facts: Json
    body: Json

    @property
    def text(self) -> str:
        """The new piece of text in a stream's `text` event; empty for every other kind."""
        return str(self.body["text"]) if self.kind == "text" else ""


class Run:
    """One run of an agent, as its journal tells it."""

    def __init__(
        self,
        state: RunState,
        output: "type[BaseModel] | None" = None,
        *,
        for_its_caller: bool = False,
    ) -> None:
        self._state = state
        self._answer = state.unmasked(state.answer) if for_its_caller else state.answer
        self._output = output

    @property
    def id(self) -> str:
        return self._state.id

    @property
    def status(self) -> Status:
        return self._state.status

    @cached_property
    def answer(self) -> Any:
        """The text, or an instance of the agent's `output`. Raises unless the run is done."""
        if self.status != "done":
            cause = self._state.cause or "It has not ended."
            raise RunNotDone(f"Run {self.id} has no answer ({self.status}). {cause}")
        answer = self._answer
        return self._output.model_validate_json(dumps(answer)) if self._output else answer

    @property
    def approval(self) -> Approval | None:
        """What a waiting run needs from a person, until that is answered."""
        return pending_unmasked(self._state)

    @property
    def findings(self) -> list[Finding]:
        """What looks wrong, also in its children. An empty list does not show that it was right."""
        return [finding for run in self._state.team() for finding in findings(run)]

    @property
    def confidence(self) -> float | None:
        """That of its weakest step, among those that have one."""
        return self._state.confidence

    def why(self, step: int | None = None) -> str:
        """The account that `tellwhy why` prints, as plain text. One `step` is told in full."""
        from tellwhy.explain.terminal import render_report

        return render_report(run_report(self._state, step), width=100, whole=step is not None).plain

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, status={self.status!r})"


class Stream:
    """A run's events as they are recorded, and its text as it is written.

    The run starts with the iteration, and is cancelled if that is abandoned.
    """

    def __init__(
        self, start: Callable[[Listener], Coroutine[Any, Any, Run]], *, detach: bool = False
    ) -> None:
        self._detach = detach
        self._start: Callable[[Listener], Coroutine[Any, Any, Run]] | None = start
        self._run: Run | None = None

    @property
    def run(self) -> Run:
        """The run, once it has ended or waits."""
        if self._run is None:
            raise RunNotDone("A stream has its run only once it has been read to its end.")
        return self._run

    def __iter__(self) -> Iterator[Event]:
        events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        job = BackgroundTask(self._begin(events.put))
        job.outcome.add_done_callback(lambda _: events.put(None))
        try:
            yield from iter(events.get, None)
            self._run = job.result()
        finally:
            job.stop()

    async def __aiter__(self) -> AsyncIterator[Event]:
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        task = asyncio.create_task(self._begin(events.put_nowait))
        task.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            self._run = task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])

    def _begin(self, put: Callable[[Event], None]) -> Coroutine[Any, Any, Run]:
        start, self._start = self._start, None
        if start is None:  # reading it again would do everything again
            raise UsageError("A stream can be read once. Call agent.stream() for another run.")
        return start(lambda e: put(Event(e.run_id, e.seq, e.kind, e.time, e.step, e.facts, e.body)))
