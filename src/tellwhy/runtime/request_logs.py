"""Where requests to a model are recorded. Each is committed before it is sent."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol, Self

from tellwhy.core.events import Kind, present
from tellwhy.core.jsontext import Json
from tellwhy.core.placeholders import each_text
from tellwhy.core.threads import in_thread
from tellwhy.journal.chain import unseal
from tellwhy.journal.requests import difference, inner_difference, requests
from tellwhy.journal.store import Store
from tellwhy.runtime.interventions import add_afterthought
from tellwhy.runtime.recorder import Recorder

_Commit = Callable[[Kind, Json, Json], Awaitable[int]]  # (kind, facts, body) -> the event's seq


class RequestLog(Protocol):
    async def sending(self, model: str, rendered: Json) -> None:
        """Commit a request. It must not be sent if this raises."""

    async def failed(self, facts: Json, error: str) -> None:
        """Record that an attempt got no reply."""


class StepLog:
    """Records the requests that decide a run's steps."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._last_sent = {event.facts["model"]: sent for event, sent in requests(recorder.past)}

    @property
    def _step(self) -> int:
        """A workflow's request has a number of its own: it counts only the model's choices."""
        return self._recorder.state.next_step

    async def sending(self, model: str, rendered: Json) -> None:
        change = difference(self._last_sent.get(model, {}), rendered)
        self._recorder.record("request", self._step, {"model": model}, change)
        self._last_sent[model] = rendered
        await self._recorder.proceed()

    async def failed(self, facts: Json, error: str) -> None:
        self._recorder.record("request_failed", self._step, facts, {"error": error})
        if "retry_in" in facts:
            await self._recorder.proceed()


class SideLog:
    """Records requests that decide no step, each with its `purpose`."""

    def __init__(self, purpose: str, commit: _Commit) -> None:
        self.count = 0  # of requests, failed attempts among them
        self.references: Mapping[str, str] = {}  # texts, and what is recorded in their place
        self._purpose = purpose
        self._commit = commit
        self._bases: dict[str, tuple[int, Json]] = {}  # by model: a request's seq, and the request

    @classmethod
    def during(cls, recorder: Recorder, purpose: str, step: int) -> Self:
        """For a run that is at work in this process."""

        async def commit(kind: Kind, facts: Json, body: Json) -> int:
            recorder.record(kind, step, facts, body)
            seq = recorder.state.last.seq
            await recorder.proceed()
            return seq

        return cls(purpose, commit)

    @classmethod
    async def about(cls, store: Store, run_id: str, purpose: str, step: int) -> Self:
        """For a run that is not at work, or else recording raises `RunHeld`.

        It is held only while an event is written, so a slow model keeps no approval waiting.
        """

        async def commit(kind: Kind, facts: Json, body: Json) -> int:
            run = await in_thread(lambda: add_afterthought(store, run_id, kind, step, facts, body))
            return run.last.seq

        log = cls(purpose, commit)
        rows = await in_thread(lambda: store.intact(run_id)) if step else []
        for event, request in requests(map(unseal, rows)):
            if event.step == step:
                log._bases[event.facts["model"]] = event.seq, request
        return log

    async def sending(self, model: str, rendered: Json) -> None:
        request = each_text(rendered, self._referring) if self.references else rendered
        base, before = self._bases.get(model, (None, {}))
        facts = present(model=model, purpose=self._purpose, base=base)
        seq = await self._commit("request", facts, inner_difference(before, request))
        self._bases.setdefault(model, (seq, request))
        self.count += 1

    async def failed(self, facts: Json, error: str) -> None:
        await self._commit("request_failed", facts | {"purpose": self._purpose}, {"error": error})

    def _referring(self, text: str) -> str:
        for quoted, reference in self.references.items():
            text = text.replace(quoted, reference)
        return text
