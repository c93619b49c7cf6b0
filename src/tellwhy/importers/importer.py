"""Files and folders in, runs out. A record that is broken is named, and spoils no other."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.importers import otlp
from tellwhy.importers.file_reader import records_in
from tellwhy.importers.formats.registry import KNOWN, RunFormat, SpanFormat, format_of
from tellwhy.importers.json_stream import Record
from tellwhy.importers.to_events import runs_of, to_events
from tellwhy.importers.traces import read_trace
from tellwhy.importers.transcript import Transcript
from tellwhy.storage.append import ImportedRun
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json, dumps

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj", ".gz", ".pb", ".binpb", ".bin", ".otlp")
_BATCH = 2000  # rows
_MOST_PROBLEMS = 1000  # in one file, before the rest of it is given up
MISSHAPEN = (AttributeError, LookupError, TypeError, RecursionError, ArithmeticError)


@dataclass
class Imported:
    """The outcome of an import.

    `runs` has each run's id, external_id, format and whether it is new.
    """

    runs: list[Json] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def files_in(paths: Iterable[Path]) -> list[Path]:
    files = []
    for path in paths:
        if path.is_dir():
            found = [
                file
                for file in sorted(path.rglob("*"))
                if file.suffix.lower() in _SUFFIXES
                and file.is_file()
                and not any(part.startswith(".") for part in file.relative_to(path).parts)
            ]
            if not found:
                raise UsageError(f"{path} holds no file that ends in {', '.join(_SUFFIXES)}.")
            files += found
        elif path.exists():
            files.append(path)
        else:
            raise UsageError(f"There is no file {path}. Check its path.")
    return files


class Importer:
    """Imports files into a store. `on_progress` is given the size of each read."""

    def __init__(self, store: Store, on_progress: Callable[[int], None] = lambda _: None) -> None:
        self._store = store
        self._on_progress = on_progress
        self._outcome = Imported()
        self._runs: list[ImportedRun] = []
        self._seen: set[str] = set()
        self._span_origin: str | None = None  # of the latest batch of spans, even of none
        # A trace's spans may be spread over records and files, so they wait in a scratch database.
        self._spans = sqlite3.connect("")
        self._spans.execute("CREATE TABLE spans (trace, id, source, span, UNIQUE (trace, id))")

    def run(self, files: Iterable[Path]) -> Imported:
        self._store.add([])
        with closing(self._spans):
            for file in files:
                self._read(file)
            self._join_traces()
        self._flush()
        return self._outcome

    def _read(self, file: Path) -> None:
        problems, read, known = self._outcome.problems, 0, False
        before = len(problems)
        try:
            for item in records_in(file, self._on_progress):
                read, known = read + 1, known or bool(format_of(item.value))
                self._import_record(item, f"{file}, line {item.line}" if item.line else str(file))
                if len(problems) - before >= _MOST_PROBLEMS:
                    raise ValueError("too many records were broken, so the rest was not read")
        except UnicodeError:
            self._report(str(file), "it is not whole UTF-8 or UTF-16 text")
        except (OSError, ValueError) as error:
            self._report(str(file), getattr(error, "strerror", None) or str(error))
        if not read and len(problems) == before:
            self._report(str(file), "it is empty")
        elif not known and len(problems) - before > 5:  # a file of some other kind
            problems[before:] = [f"{problems[before]} Nothing else in that file could be read."]

    def _import_record(self, item: Record, origin: str) -> None:
        if item.problem:
            self._report(origin, item.problem)
        elif format := format_of(item.value):
            with self._report_errors(origin):
                self._import_as(format, item.value, origin)
        else:
            self._report(origin, f"it is none of the known formats: {KNOWN}")

    def _import_as(self, format: RunFormat | SpanFormat, record: Any, origin: str) -> None:
        if isinstance(format, SpanFormat):
            self._store_spans(list(format.read(record)), origin, format.name)
            return
        if not (runs := format.split(record)):
            raise ValueError(f"it is of {format.title}, but holds no run")
        for number, run in enumerate(runs, 1):
            place = f"{origin}, run {number}" if len(runs) > 1 else origin
            with self._report_errors(place):
                self._add_runs(format.read(run), place)

    def _store_spans(self, spans: list[otlp.Span], origin: str, format: str) -> None:
        self._span_origin, source = origin, dumps([origin, format])
        rows = ((ascii(s.trace), ascii(s.id or s), source, dumps(s)) for s in spans)
        self._spans.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?, ?, ?)", rows)

    def _join_traces(self) -> None:
        rows = self._spans.execute("SELECT trace, source, span FROM spans ORDER BY trace, id")
        origin, before = self._span_origin, len(self._outcome.runs) + len(self._outcome.problems)
        for _, group in groupby(rows, lambda row: row[0]):
            stored = list(group)
            origin, format = json.loads(stored[0][1])
            spans = [otlp.Span(*json.loads(row[2])) for row in stored]
            with self._report_errors(f"{origin}, trace {spans[0].trace}"):
                self._add_runs(read_trace(spans, format), origin)
        if origin and len(self._outcome.runs) + len(self._outcome.problems) == before:
            self._report(origin, "no span is of a model or a tool, in GenAI or OpenInference terms")

    def _add_runs(self, transcript: Transcript | None, origin: str) -> None:
        for one, id, parent in runs_of(transcript):
            if id in self._seen:
                continue
            if new := not self._store.has(id):
                self._runs.append(to_events(one, id, parent, origin))
            self._seen.add(id)
            entry = {"id": id, "external_id": one.external_id, "format": one.format, "new": new}
            self._outcome.runs.append(entry)
            if sum(len(run.rows) for run in self._runs) > _BATCH:
                self._flush()

    @contextmanager
    def _report_errors(self, origin: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._report(origin, str(error))
        except MISSHAPEN as error:
            self._report(origin, f"a field does not have its format's shape ({error!r:.100})")

    def _report(self, origin: str, problem: str) -> None:
        self._outcome.problems.append(f"{origin}: {problem.rstrip('.')}.")

    def _flush(self) -> None:
        runs, self._runs = self._runs, []
        self._store.add(runs)
