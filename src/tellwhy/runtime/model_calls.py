"""Call a model: record each request, retry with backoff, then fall back on the next model."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Protocol, Self

from tellwhy.errors import ContextOverflow, JournalError, ModelError, RunHeld, TellwhyError
from tellwhy.events.event import BaseEvent, without_empty
from tellwhy.events.kinds import RequestFailed, RequestSent
from tellwhy.events.messages import AssistantMessage, UserMessage
from tellwhy.events.model_protocol import Model, Reply, Request, Scorer
from tellwhy.gate.approvals import add_annotation
from tellwhy.gate.recorder import Recorder, milliseconds_since
from tellwhy.provenance.tracer import SourceTracer
from tellwhy.storage import files
from tellwhy.storage.records import Records
from tellwhy.storage.request_diffs import LastRequests, inner_difference, requests
from tellwhy.storage.store import Store
from tellwhy.text.display import describe_error
from tellwhy.text.json_text import Json
from tellwhy.text.placeholders import each_text
from tellwhy.text.recorded import english
from tellwhy.threads import backoff, in_thread

_Commit = Callable[[BaseEvent], Awaitable[int]]  # gives the event's seq


class RequestLog(Protocol):
    async def sending(self, model: str, rendered: Json) -> None:
        """Commit a request. It must not be sent if this raises."""

    async def failed(self, facts: Json, error: str) -> None:
        """Record that an attempt got no reply."""

    @property
    def store(self) -> Store | None:
        """Where a request's files are."""


class StepLog:
    """Records the requests that decide a run's steps."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        earlier, id = recorder.earlier, recorder.state.id
        self._sent, known = earlier.requests_for(id) if earlier else (LastRequests(), 0)
        for event in recorder.past[known:]:
            self._sent.add(event)

    @property
    def store(self) -> Store | None:
        return self._recorder.store

    @property
    def _step(self) -> int:
        """The run's step. A workflow's request has a number of its own, counting only choices."""
        return self._recorder.state.next_step

    async def sending(self, model: str, rendered: Json) -> None:
        state = self._recorder.state
        self._recorder.record(self._step, self._sent.event_for(state.id, model, rendered))
        self._sent.add(state.last, rendered)
        await self._recorder.checkpoint()

    async def failed(self, facts: Json, error: str) -> None:
        self._recorder.record(self._step, RequestFailed.of(facts, {"error": error}))
        if "retry_in" in facts:
            await self._recorder.checkpoint()

    def side_log(self, purpose: str, step: int) -> "SideLog":
        """Make a log for requests that differ little from that of the latest step."""
        log = SideLog.during(self._recorder, purpose, step)
        log._bases = self._sent.bases_in(self._recorder.state.id)
        return log


class SideLog:
    """Records requests that decide no step, each with its `purpose`."""

    def __init__(self, purpose: str, commit: _Commit, store: Store | None) -> None:
        self.store = store
        self.count = 0  # of requests, failed attempts among them
        self.references: Mapping[str, str] = {}  # texts, and what is recorded in their place
        self._purpose = purpose
        self._commit = commit
        self._bases: dict[str, tuple[int, Json]] = {}  # by model: a request's seq, and the request

    @classmethod
    def during(cls, recorder: Recorder, purpose: str, step: int) -> Self:
        """Make a log for a run that is at work in this process."""

        async def commit(event: BaseEvent) -> int:
            recorder.record(step, event)
            seq = recorder.state.last.seq
            await recorder.checkpoint()
            return seq

        return cls(purpose, commit, recorder.store)

    @classmethod
    async def about(cls, store: Store, run_id: str, purpose: str, step: int) -> Self:
        """Make a log for a run that is not at work, or else recording raises `RunHeld`.

        It is held only while an event is written, so a slow model keeps no approval waiting.
        """

        async def commit(event: BaseEvent) -> int:
            run = await in_thread(lambda: add_annotation(store, run_id, step, event))
            return run.last.seq

        log = cls(purpose, commit, store)
        read = partial(Records(store).events_with_whole_requests, run_id)
        for event, request in requests(await in_thread(read) if step else []):
            if event.step == step:
                log._bases[event.model] = event.seq, request
        return log

    async def sending(self, model: str, rendered: Json) -> None:
        request = each_text(rendered, self._referring) if self.references else rendered
        base, before = self._bases.get(model, (None, {}))
        facts = without_empty(model=model, purpose=self._purpose, base=base)
        seq = await self._commit(RequestSent.of(facts, inner_difference(before, request)))
        self._bases.setdefault(model, (seq, request))
        self.count += 1

    async def failed(self, facts: Json, error: str) -> None:
        await self._commit(RequestFailed.of(facts | {"purpose": self._purpose}, {"error": error}))

    def _referring(self, text: str) -> str:
        for quoted, reference in self.references.items():
            text = text.replace(quoted, reference)
        return text


ATTEMPTS = 4  # per model and step
LONGEST_WAIT = 120
MOST_CALLS = 999  # in one step


class ModelCaller:
    def __init__(self, models: Sequence[Model], log: RequestLog) -> None:
        self._models = list(models)
        self._log = log
        self._files: dict[str, bytes] = {}

    async def ask(self, request: Request) -> tuple[Reply, Json]:
        """Return a reply, and the facts of who gave it and at what cost."""
        failures: list[str] = []
        for model in list(self._models):
            try:
                reply, facts = await self._with_retries(model, request)
                if not (reply.try_another and len(failures) + 1 < len(self._models)):
                    return reply, facts
                facts.pop("context_window", None)
                await self._log.failed(
                    facts,
                    refusal := english("failure", "It refused. {text}", text=reply.text).strip(),
                )
                raise ModelError(refusal)
            except ModelError as error:
                if isinstance(error, ContextOverflow) and request.may_be_cut:
                    raise
                failures.append(f"{model.name}: {error}")
                # The rest of the run does not wait for a model that has let it down.
                self._models.append(self._models.pop(0))
        raise ModelError(" ".join(failures))

    async def poll(
        self, voters: Sequence[Model | None], request: Request
    ) -> list[tuple[Reply, Json]]:
        """Return the voters' replies. A voter that is None is the model that was just asked."""
        asking = (self._with_retries(model or self._models[0], request) for model in voters)
        outcomes = await asyncio.gather(*asking, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException) and not isinstance(outcome, ModelError):
                raise outcome
        return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]

    async def _with_retries(self, model: Model, request: Request) -> tuple[Reply, Json]:
        for attempt in count(1):
            started = time.perf_counter()
            try:
                reply = await self._attempt(model, request)
            except ModelError as error:
                wait = _wait(error, attempt)
                facts = without_empty(
                    model=model.name, duration_ms=milliseconds_since(started), retry_in=wait
                )
                await self._log.failed(facts, str(error))
                if wait is None:
                    raise
                await asyncio.sleep(wait)
            else:
                break
        return reply, without_empty(
            model=model.name,
            duration_ms=milliseconds_since(started),
            input_tokens=reply.usage.input_tokens,
            output_tokens=reply.usage.output_tokens,
            cost=reply.usage.cost,
            cached_tokens=reply.usage.cached_tokens,
            cache_saving=reply.usage.cache_saving,
            context_window=reply.usage.context_window,
        )

    async def _attempt(self, model: Model, request: Request) -> Reply:
        with as_model_error():
            rendered = model.render(request)
            await self._log.sending(model.name, rendered)
            await self._attach_files(model, request)
            reply = await model.send(request, rendered)
        if len(reply.calls) > MOST_CALLS:
            raise ModelError(
                english(
                    "failure",
                    "It asked for {calls:,} calls at once, over {most_calls}.",
                    calls=len(reply.calls),
                    most_calls=MOST_CALLS,
                )
            )
        return reply

    async def _attach_files(self, model: Model, request: Request) -> None:
        if not (types := getattr(model, "media_types", ())):
            return
        shown = (file for message in request.messages if message.files for file in message.files)
        if not (digests := {file.digest for file in shown if file.media_type in types}):
            return
        if not (store := self._log.store):
            raise ModelError("It needs an image or a PDF, and a recording holds none.")
        for digest in digests - self._files.keys():
            self._files[digest] = await in_thread(partial(files.read, store, digest))
        request.files = {digest: self._files[digest] for digest in digests}


@contextmanager
def as_model_error() -> Iterator[None]:
    """Turn whatever an attempt raises into a `ModelError`, so that the run ends on record."""
    try:
        yield
    except (ModelError, JournalError, RunHeld):
        raise
    except TellwhyError as error:
        raise ModelError(str(error)) from error
    except Exception as error:
        raise ModelError(describe_error(error)) from error


def _wait(error: ModelError, attempt: int) -> float | None:
    """Return the seconds until the next attempt, or None if there is to be none."""
    if not error.retryable or attempt == ATTEMPTS:
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= LONGEST_WAIT else None
    return backoff(attempt)


class SideCaller:
    def __init__(self, models: Sequence[Model], log: RequestLog) -> None:
        self._replies: list[Json] = []
        self._log = log
        self._model_caller = ModelCaller(models, log)

    async def ask(self, request: Request) -> tuple[Reply, Json]:
        reply, measures = await self._model_caller.ask(request)
        self._replies.append(measures)
        return reply, measures

    async def score(self, model: Model, request: Request, decision: AssistantMessage) -> float:
        """Return the log-probability of a decision, from a model that is a `Scorer`."""
        assert isinstance(model, Scorer)
        try:
            with as_model_error():
                await self._log.sending(model.name, model.render(request))
                score, usage = await model.score(request, decision)
        except ModelError as error:
            await self._log.failed({"model": model.name}, str(error))
            raise
        self._replies.append(without_empty(**asdict(usage)))
        return score

    async def tell(
        self, briefing: str, text: str, output: Json | None = None
    ) -> tuple[Reply, Json]:
        """Ask one question, with no tools."""
        asked = [UserMessage(text)]
        return await self.ask(
            Request(1, briefing, [], asked, "off", output, SourceTracer("").trace, None)
        )

    @property
    def last_model(self) -> str:
        """The name of the model that gave the latest reply, which may be a fallback."""
        return str(self._replies[-1]["model"])

    @property
    def spent(self) -> Json:
        """Tokens and cost so far. A total is left out unless every reply told its share."""
        names = ("input_tokens", "output_tokens", "cost") if self._replies else ()
        known = [name for name in names if all(name in reply for reply in self._replies)]
        return without_empty(
            **{name: sum(reply[name] for reply in self._replies) for name in known}
        )
