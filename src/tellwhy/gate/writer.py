"""The one way that an event enters a run, whether that is live, imported or being erased."""

from collections.abc import Callable
from typing import Any

from tellwhy.events.event import BaseEvent, timestamp
from tellwhy.events.kinds import Halt, RunStarted
from tellwhy.events.state import RunState
from tellwhy.findings.registry import with_findings
from tellwhy.masking.masker import Masker
from tellwhy.storage.hash_chain import START, HashChain, Row
from tellwhy.text.json_text import encoded


class EventWriter:
    """Masks each event, adds it to the run's hash chain, and folds it into the state.

    A model is shown only the state, and so only what was recorded. Storing `rows` is the caller's.
    """

    state: RunState
    encode: Callable[[Any], str] = staticmethod(lambda body: encoded(body).decode())

    def __init__(self, masker: Masker) -> None:
        self.masker = masker
        self.events: list[BaseEvent] = []
        self.rows: list[Row] = []
        self._chain = HashChain(START)

    def start(self, run_id: str, event: RunStarted, time: str | None = None) -> None:
        """Begin a new run."""
        self.state = RunState.fold([self._seal(event.placed(run_id, 1, time or timestamp(), 0))])

    def follow(self, state: RunState, head: bytes) -> None:
        """Go on with a stored run, whose last hash is `head`."""
        self.state, self._chain = state, HashChain(head)

    def record(self, step: int, event: BaseEvent, time: str | None = None) -> None:
        last = self.state.last
        event.placed(last.run_id, last.seq + 1, time or timestamp(), step)
        self.state.apply(self._seal(event))

    def _seal(self, event: BaseEvent) -> BaseEvent:
        if self.masker.masks:
            event = event.replace(body=self.masker.mask_content(event))
        written = self.encode(event.body)
        if (body := self.masker.without_keys(event, written)) is not event.body:
            event = event.replace(body=body)
            written = self.encode(body)
        if isinstance(event, Halt):
            event = with_findings(self.state, event)
            written = self.encode(event.body)
        self.rows.append(self._chain.seal(event, written))
        self.events.append(event)
        return event
