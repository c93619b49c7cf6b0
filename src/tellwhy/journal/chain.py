"""The hash chain. docs/journal.md gives the formula, so that anyone can check a journal."""

import os
from hashlib import sha256
from typing import NamedTuple

from tellwhy.core.events import VERSION, Event
from tellwhy.core.jsontext import dumps

START = bytes(32)


class Row(NamedTuple):
    """An event as it is stored."""

    run_id: str
    seq: int
    kind: str
    version: int
    time: str
    step: int
    facts: str
    body: str
    salt: bytes
    digest: bytes
    hash: bytes


def seal(event: Event, previous: bytes) -> Row:
    """The chain holds only a salted digest of the body, so a body can be erased without a trace."""
    facts, body, salt = dumps(event.facts), dumps(event.body), os.urandom(16)
    digest = sha256(salt + body.encode()).digest()
    envelope = (event.run_id, event.seq, event.kind, VERSION, event.time, event.step, facts)
    link = sha256(previous + digest + "\n".join(map(str, envelope)).encode()).digest()
    return Row(*envelope, body, salt, digest, link)
