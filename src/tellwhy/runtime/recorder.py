"""A live run's only way to change: write an event, and fold it into the state."""

import secrets
import time
from collections.abc import Callable
from datetime import UTC, datetime

from tellwhy.core.events import Event, Kind
from tellwhy.core.jsontext import Json
from tellwhy.core.state import RunState
from tellwhy.journal import chain
from tellwhy.journal.store import Journal

Listener = Callable[[Event], None]

_LETTERS = "abcdefghjkmnpqrstvwxyz"  # none that looks like a digit; so no id begins with "last"


class Recorder:
    """Events gather until `commit`. The listener hears of each once it is safely stored."""

    def __init__(
        self, journal: Journal, facts: Json, body: Json, listener: Listener | None
    ) -> None:
        self._journal = journal
        self._listener = listener
        self._head = chain.START
        self._pending: list[tuple[Event, chain.Row]] = []
        start = Event(_new_id(), 1, "run_started", _now(), 0, facts, body)
        self._seal(start)
        self.state = RunState.fold([start])

    def record(self, kind: Kind, step: int, facts: Json, body: Json) -> None:
        event = Event(self.state.id, self.state.last.seq + 1, kind, _now(), step, facts, body)
        self._seal(event)
        self.state.apply(event)

    def commit(self, *, durable: bool = False) -> None:
        self._journal.append([row for _, row in self._pending], durable=durable)
        stored, self._pending = self._pending, []
        if self._listener:
            for event, _ in stored:
                self._listener(event)

    def text_listener(self, step: int) -> Callable[[str], None] | None:
        """Text is passed on as it arrives. The journal keeps it whole, in the decision."""
        if not (listener := self._listener):
            return None
        return lambda text: listener(
            Event(self.state.id, 0, "text", _now(), step, {}, {"text": text})
        )

    def _seal(self, event: Event) -> None:
        row = chain.seal(event, self._head)
        self._head = row.hash
        self._pending.append((event, row))


def milliseconds_since(start: float) -> float:
    return round((time.perf_counter() - start) * 1000, 2)


def _new_id() -> str:
    # A letter first, so that no spreadsheet takes the id for a number.
    rest = (secrets.choice(_LETTERS + "0123456789") for _ in range(11))
    return secrets.choice(_LETTERS) + "".join(rest)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
