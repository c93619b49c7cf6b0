"""From a file's bytes to its records, through gzip, protobuf or an encoding of text."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tellwhy.importers import otlp
from tellwhy.importers.formats.registry import format_of, is_line
from tellwhy.importers.json_stream import Record, Records

_BUFFER = 2**16


def records_in(file: Path, on_progress: Callable[[int], None]) -> Iterator[Record]:
    """Yield a file's records. `on_progress` is given the size of each read."""
    with file.open("rb", buffering=0) as raw:
        yield from _records(io.BufferedReader(_ProgressReader(raw, on_progress), _BUFFER))


class _ProgressReader(io.RawIOBase):
    def __init__(self, raw: Any, on_progress: Callable[[int], None]) -> None:
        self._raw = raw
        self._on_progress = on_progress

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._on_progress(size := int(self._raw.readinto(buffer)))
        return size


class _GzipReader(io.RawIOBase):
    """Unzips all that a file holds, even if it was cut off. `damage` then says so."""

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
    unzipped = _GzipReader(data) if data.peek(2)[:2] == b"\x1f\x8b" else None
    data = io.BufferedReader(unzipped, _BUFFER) if unzipped else data
    head = data.peek(4096)[:4096]
    if head.startswith(b"PK\x03\x04"):
        raise ValueError(
            "it is a zip archive. Unpack it, or for an .eval log run: inspect log convert --to json"
        )
    if otlp.is_protobuf(head):
        yield from (Record(0, request) for request in otlp.from_protobuf(data))
    else:
        encoding = json.detect_encoding(head)
        # A bad byte in UTF-8 spoils only its own record, which `Records` then names.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        yield from _joined(Records(io.TextIOWrapper(data, encoding, errors), format_of, is_line))
    if unzipped and unzipped.damage:
        raise ValueError("it is cut off or damaged, and was read up to there")


def _joined(records: Iterable[Record]) -> Iterator[Record]:
    """Join the lines of a run, such as bare messages, into one record that is a list of them.

    What is broken or unknown among them does not end the run. A broken line is None in the list.
    """
    run: Record | None = None
    for record in records:
        value = record.value
        if run and not record.problem:
            is_whole = format_of(value) and not is_line(value)
            if is_whole or record.array != run.array:
                yield run
                run = None
        if run:
            run.value.append(value)
        elif is_line(value):
            run = Record(record.line, [value], array=record.array)
        if record.problem or not run:
            yield record
    if run:
        yield run
