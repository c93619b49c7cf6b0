"""What running an agent gives back: a `Run`, or a `Stream` that leads to one."""

import asyncio
import copy
import logging
import queue
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tellwhy.errors import RunNotDone, UsageError
from tellwhy.events.chat_messages import chat_messages
from tellwhy.events.event import BaseEvent
from tellwhy.events.kinds import CallStatus, Status, Verdict
from tellwhy.events.pending import Approval, pending_unmasked
from tellwhy.events.state import RunState, total
from tellwhy.explain.report import run_report
from tellwhy.findings.finding import Finding
from tellwhy.findings.registry import findings
from tellwhy.gate.recorder import Listener
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.language import preferred, speaking
from tellwhy.text.placeholders import unmasked
from tellwhy.threads import BackgroundTask

if TYPE_CHECKING:
    from pydantic import BaseModel

_log = logging.getLogger("tellwhy")
_detached: set[object] = set()  # an event loop holds its tasks only weakly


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


@dataclass(frozen=True, slots=True)
class Call:
    """A call that the model chose, whether or not it ran.

    `result` is None until it has one, and an `{"error": ...}` unless its `status` is "ok".
    `verdict` and `rule` are those of its latest check. `run_id` and `step` say where it was made.
    """

    tool: str
    arguments: Json
    status: CallStatus
    result: Any
    verdict: Verdict | None
    rule: str | None
    run_id: str
    step: int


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
        self._for_its_caller = for_its_caller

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

    @property
    def conversation(self) -> str | None:
        """The name of its conversation, if it has one."""
        name = self._state.start.conversation
        return None if name is None else str(unmasked(name, self._originals(self._state)))

    @property
    def calls(self) -> list[Call]:
        """Its calls in order, each followed by those that a sub-agent made for it."""
        return [*self._calls_of(self._state)]

    @property
    def messages(self) -> list[Json]:
        """What was said in this turn, as Chat Completions has it. `history=` takes that form."""
        return chat_messages(self._state, self._originals(self._state))

    @property
    def tokens(self) -> int | None:
        """Input and output tokens, with its children's. None if a model left any uncounted."""
        tokens: int | None = total([run.tokens for run in self._state.team()])
        return tokens

    @property
    def cost(self) -> float | None:
        """US dollars, with its children's. None if any of it is unknown."""
        cost: float | None = total([run.cost for run in self._state.team()])
        return cost

    def why(self, step: int | None = None) -> str:
        """The account that `tellwhy why` prints, as plain text. One `step` is told in full."""
        from tellwhy.explain.terminal import render_report

        report = run_report(self._state, step)
        with speaking(preferred()):
            return render_report(report, width=100, whole=step is not None).plain

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, status={self.status!r})"

    def _originals(self, run: RunState) -> dict[str, str]:
        return run.originals if self._for_its_caller else {}

    def _calls_of(self, run: RunState) -> Iterator[Call]:
        for call in (call for step in run.steps for call in step.calls):
            said = [call.arguments, call.result.value if call.result else None]
            arguments, result = copy.deepcopy(unmasked(said, self._originals(run)))
            verdict, rule = (call.intent.verdict, call.intent.rule) if call.intent else (None, None)
            yield Call(call.tool, arguments, call.status, result, verdict, rule, run.id, call.step)
            if child := run.children.get(call.child or ""):
                yield from self._calls_of(child)


class Stream:
    """A run's events as they are recorded, and its text as it is written.

    The run starts with the iteration. If that is abandoned it is cancelled, or with `detach` it
    goes on to its end.
    """

    def __init__(
        self, start: Callable[[Listener], Coroutine[Any, Any, Run]], *, detach: bool = False
    ) -> None:
        self._detach = detach
        self._start: Callable[[Listener], Coroutine[Any, Any, Run]] | None = start
        self._put: Callable[[Event], None] | None = None  # while it has a reader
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
        except BaseException:
            if self._detach:
                self._go_on_unread(job, job.outcome)
            else:
                job.stop()
            raise
        self._run = job.result()

    async def __aiter__(self) -> AsyncIterator[Event]:
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        task = asyncio.create_task(self._begin(events.put_nowait))
        task.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
        except BaseException:
            if self._detach:
                self._go_on_unread(task, task)
            else:
                task.cancel()
                await asyncio.wait([task])
            raise
        self._run = task.result()

    def _begin(self, put: Callable[[Event], None]) -> Coroutine[Any, Any, Run]:
        start, self._start = self._start, None
        if start is None:  # reading it again would do everything again
            raise UsageError("A stream can be read once. Call agent.stream() for another run.")
        self._put = put
        return start(self._hear)

    def _hear(self, e: BaseEvent) -> None:
        if put := self._put:
            put(Event(e.run_id, e.seq, e.kind, e.time, e.step, e.facts, e.body))

    def _go_on_unread(self, task: object, outcome: "Future[Run] | asyncio.Task[Run]") -> None:
        """Keep a run going whose reader has left. An error has nobody to be raised to."""

        def ended(_: object) -> None:
            _detached.discard(task)
            try:
                self._run = outcome.result()
            except asyncio.CancelledError:
                _log.warning("A detached run was cancelled, as happens when its event loop ends.")
            except BaseException:
                _log.exception("A detached run raised an error after its reader had left.")

        self._put = None
        _detached.add(task)
        outcome.add_done_callback(ended)
