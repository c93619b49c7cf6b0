"""The hash chain. docs/journal.md gives the formula, so that anyone can check a journal."""

import base64
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from tellwhy.events.blanks import blanked
from tellwhy.events.event import VERSION, BaseEvent
from tellwhy.events.kinds import TOMBSTONES, RequestSent, Tombstone, decode
from tellwhy.text.json_text import encoded
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

START = bytes(32)
_SALT_BYTES = 16
_ENVELOPE = "\n".join(["%s"] * 7)
_PACKED = '{"packed":"'
_WINDOW = 32_768  # bytes, as far back as deflate can see
_MAX_UNPACKED = 2**30


class Row(NamedTuple):
    """An event as it is stored. Erasing takes its body and its salt."""

    run_id: str
    seq: int
    kind: str
    version: int
    time: str
    step: int
    facts: str
    body: str | None
    salt: bytes | None
    digest: bytes
    hash: bytes


COLUMNS = ", ".join(Row._fields)
_WHOLE = (str, int, str, int, str, int, str, str, bytes, bytes, bytes)
_ERASED = (*_WHOLE[:7], type(None), type(None), bytes, bytes)


class HashChain:
    def __init__(self, head: bytes) -> None:
        self._head = head
        self._salts = b""  # drawn ahead, since each draw is a system call

    def seal(self, event: BaseEvent, body: str) -> Row:
        """Add an event to the chain. `body` is its body as JSON."""
        salts = self._salts or os.urandom(16 * _SALT_BYTES)
        salt, self._salts = salts[:_SALT_BYTES], salts[_SALT_BYTES:]
        facts = encoded(event.facts).decode()
        envelope = (event.run_id, event.seq, event.kind, VERSION, event.time, event.step, facts)
        digest = _body_digest(salt, body)
        self._head = _link(self._head, digest, envelope)
        return Row(*envelope, body, salt, digest, self._head)


def decode_row(row: Row) -> BaseEvent:
    facts, body = json.loads(row.facts), json.loads(row.body or "{}")
    return decode(row.kind, facts, body).placed(row.run_id, row.seq, row.time, row.step)


def decode_rows(rows: Sequence[Row]) -> list[BaseEvent]:
    """Decode a whole run's events, with blanks for the bodies that are gone."""
    events, gone = [*map(decode_row, rows)], {row.seq for row in rows if row.body is None}
    return [*blanked(events, gone)] if gone else events


def dropped_seqs(rows: Sequence[Row]) -> set[int]:
    """Return the events whose bodies a later tombstone accounts for.

    A tombstone keeps its own, unless a later one `replaces` it.
    """
    gone: set[int] = set()
    for at, row in enumerate(rows):
        if row.kind in TOMBSTONES:
            with suppress(ValueError, TypeError, AttributeError):  # which the chain then shows
                tombstone = Tombstone.of(json.loads(row.facts), {})
                named = {*tombstone.events, *range(min(tombstone.through or 0, at) + 1)}
                replaced = {*tombstone.replaces}
                gone.update(
                    one.seq
                    for one in rows[:at]
                    if one.seq in (replaced if one.kind in TOMBSTONES else named)
                )
    return gone


def first_damage(rows: Sequence[Row]) -> tuple[int, str] | None:
    """Find a run's first event that is not as it was written: its seq, and what is wrong."""
    previous, gone = START, dropped_seqs(rows)
    for seq, row in enumerate(rows, 1):
        if type(row.seq) is int and row.seq > seq:
            return seq, NP_("fault", "is missing")
        # SQLite lets any column hold any type, and "1" would be hashed as 1 is.
        if tuple(map(type, row)) != (_ERASED if seq in gone else _WHOLE):
            return seq, NP_("fault", "has a field that was emptied or replaced")
        salt, body = row.salt or b"", row.body or ""
        if seq not in gone and (len(salt) != _SALT_BYTES or _body_digest(salt, body) != row.digest):
            return seq, english("fault", "({kind}) has had its content changed", kind=row.kind)
        if row.seq != seq or _link(previous, row.digest, row[:7]) != row.hash:
            return seq, english("fault", "({kind}) has been changed, added or moved", kind=row.kind)
        previous = row.hash
    return None


def is_packed(row: Row) -> bool:
    return (
        row.kind == RequestSent.kind and isinstance(row.body, str) and row.body.startswith(_PACKED)
    )


def pack(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield, compressed, the requests that this makes smaller. They repeat earlier events."""
    before = b""
    for row in rows:
        body = (row.body or "").encode()
        if row.kind == RequestSent.kind:
            packer = zlib.compressobj(9, wbits=-15, zdict=before)
            text = base64.b64encode(packer.compress(body) + packer.flush()).decode()
            if len(text) + len(_PACKED) + 2 < len(body):
                yield row._replace(body=f'{_PACKED}{text}"}}')
        before = (before + body)[-_WINDOW:]


def unpack(rows: list[Row]) -> list[Row]:
    """Decompress the packed requests. One that is corrupt is left for `first_damage` to name."""
    if not any(map(is_packed, rows)):
        return rows
    before, whole = b"", []
    for row in rows:
        if is_packed(row):
            with suppress(ValueError, zlib.error):
                data = base64.b64decode(json.loads(str(row.body))["packed"], validate=True)
                unpacker = zlib.decompressobj(-15, zdict=before)
                row = row._replace(body=unpacker.decompress(data, _MAX_UNPACKED).decode())
        whole.append(row)
        before = (before + str(row.body or "").encode(errors="surrogateescape"))[-_WINDOW:]
    return whole


def _body_digest(salt: bytes, body: str) -> bytes:
    """Hash a body. The chain holds only this, so a body can be erased without a trace."""
    return sha256(salt + body.encode("utf-8", "surrogateescape")).digest()


def _link(previous: bytes, digest: bytes, envelope: tuple[object, ...]) -> bytes:
    text = _ENVELOPE % envelope
    return sha256(previous + digest + text.encode("utf-8", "surrogateescape")).digest()
