"""Add events to a run's chain."""

import os
from collections.abc import Iterator

from tellwhy.core.encoding import encoded
from tellwhy.core.events import VERSION, Event
from tellwhy.journal.chain import SALT, START, Row, digest_of, link_of


class Sealer:
    def __init__(self, head: bytes = START) -> None:
        self._head = head
        self._salts = _salts()

    def seal(self, event: Event, body: str = "") -> Row:
        """`body` is the event's as JSON, if that is at hand."""
        facts, body = encoded(event.facts).decode(), body or encoded(event.body).decode()
        envelope = (event.run_id, event.seq, event.kind, VERSION, event.time, event.step, facts)
        digest = digest_of(salt := next(self._salts), body)
        self._head = link_of(self._head, digest, envelope)
        return Row._make((*envelope, body, salt, digest, self._head))


def _salts() -> Iterator[bytes]:
    """Asked of the system many at a time."""
    while noise := os.urandom(32 * SALT):
        yield from [noise[at : at + SALT] for at in range(0, len(noise), SALT)]
