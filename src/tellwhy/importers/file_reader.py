"""From a file's bytes to its records, through gzip, protobuf or an encoding of text."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from tellwhy.importers import otlp
from tellwhy.importers.chat_logs import is_log, is_message, simulations
from tellwhy.importers.json_stream import Record, Records
from tellwhy.text.files import encoding_of

_BUFFER = 2**16


def records_in(file: Path, advance: Callable[[int], None]) -> Iterator[Record]:
    """`advance` hears of each stretch of bytes that has been read."""
    with file.open("rb", buffering=0) as raw:
        yield from _records(io.BufferedReader(_Counted(raw, advance), _BUFFER))


class _Counted(io.RawIOBase):
    def __init__(self, raw: Any, advance: Callable[[int], None]) -> None:
        self._raw = raw
        self._advance = advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._advance(size := int(self._raw.readinto(buffer)))
        return size


class _Unzipped(io.RawIOBase):
    """A file that was cut off still gives all that it holds. `damage` then says so."""

    def __init__(self, data: IO[bytes]) -> None:
        self._file = gzip.GzipFile(fileobj=data)
        self.damage: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.damage else self._file.readinto1(buffer)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            self.damage = error
            return 0


def _records(data: Any) -> Iterator[Record]:
    unzipped = _Unzipped(data) if data.peek(2)[:2] == b"\x1f\x8b" else None
    data = io.BufferedReader(unzipped, _BUFFER) if unzipped else data
    head = data.peek(4096)[:4096]
    if otlp.is_protobuf(head):
        yield from (Record(0, request) for request in otlp.from_protobuf(data))
    else:
        yield from _conversations(Records(_text(data, head), is_known))
    if unzipped and unzipped.damage:
        raise ValueError("it is cut off or damaged, and was read up to there")


def _text(data: IO[bytes], head: bytes) -> io.TextIOWrapper:
    encoding = encoding_of(head)
    return io.TextIOWrapper(data, encoding, "surrogateescape" if encoding == "utf-8" else "strict")


def is_known(value: Any) -> bool:
    return otlp.is_otlp(value) or is_log(value) or simulations(value) is not None


def _conversations(records: Iterable[Record]) -> Iterator[Record]:
    """Bare messages, in one array or one a line, are one conversation."""
    for array, group in groupby(records, lambda r: r.array if is_message(r.value) else None):
        if array is None:
            yield from group
        else:
            messages = list(group)
            yield Record(messages[0].line, [message.value for message in messages])
