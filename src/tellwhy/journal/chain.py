"""The hash chain. docs/journal.md gives the formula, so that anyone can check a journal."""

import json
import os
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from tellwhy.core.events import VERSION, Event
from tellwhy.core.jsontext import dumps

START = bytes(32)
_SALT = 16  # bytes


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


_TYPES = tuple(Row.__annotations__.values())


def seal(event: Event, previous: bytes) -> Row:
    """The chain holds only a salted digest of the body, so a body can be erased without a trace."""
    facts, body, salt = dumps(event.facts), dumps(event.body), os.urandom(_SALT)
    envelope = (event.run_id, event.seq, event.kind, VERSION, event.time, event.step, facts)
    digest = _digest(salt, body)
    return Row(*envelope, body, salt, digest, _link(previous, digest, envelope))


def unseal(row: Row) -> Event:
    facts, body = json.loads(row.facts), json.loads(row.body)
    return Event(row.run_id, row.seq, row.kind, row.time, row.step, facts, body)


def first_damage(rows: Iterable[Row]) -> tuple[int, str] | None:
    """The seq of a run's first event that is not as it was written, and what is wrong with it."""
    previous = START
    for seq, row in enumerate(rows, 1):
        if type(row.seq) is int and row.seq > seq:
            return seq, "is missing"
        # SQLite lets any column hold any type, and "1" would be hashed as 1 is.
        if tuple(map(type, row)) != _TYPES or len(row.salt) != _SALT:
            return seq, "has a field that was emptied or replaced"
        if _digest(row.salt, row.body) != row.digest:
            return seq, f"({row.kind}) has had its content changed"
        if row.seq != seq or _link(previous, row.digest, row[:7]) != row.hash:
            return seq, f"({row.kind}) has been changed, added or moved"
        previous = row.hash
    return None


def _digest(salt: bytes, body: str) -> bytes:
    return sha256(salt + body.encode(errors="surrogateescape")).digest()


def _link(previous: bytes, digest: bytes, envelope: Iterable[object]) -> bytes:
    text = "\n".join(map(str, envelope))
    return sha256(previous + digest + text.encode(errors="surrogateescape")).digest()
