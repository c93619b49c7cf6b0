"""Files and folders in, runs out. A record that is broken is named, and spoils no other."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from tellwhy.errors import UsageError
from tellwhy.importers import otlp
from tellwhy.importers.chat_logs import is_log, read_log, simulations
from tellwhy.importers.file_reader import is_known, records_in
from tellwhy.importers.json_stream import Record
from tellwhy.importers.to_events import family, record
from tellwhy.importers.traces import read_trace
from tellwhy.importers.transcript import Transcript
from tellwhy.storage.append import ImportedRun
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json, dumps

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz", ".pb", ".binpb", ".bin", ".otlp")
_FORMATS = "OTLP traces, OpenAI or Anthropic messages, or tau-bench runs"
_BATCH = 2000  # rows
_MOST_PROBLEMS = 1000  # in one file, before the rest of it is given up
MISSHAPEN = (AttributeError, LookupError, TypeError, RecursionError, ArithmeticError)


@dataclass
class Imported:
    """`runs` has each run's id, external_id, format and whether it is new."""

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
    """`advance` hears of each stretch of bytes that has been read."""

    def __init__(self, store: Store, advance: Callable[[int], None] = lambda _: None) -> None:
        self._store = store
        self._advance = advance
        self._outcome = Imported()
        self._runs: list[ImportedRun] = []
        self._seen: set[str] = set()
        self._traced: str | None = None  # the origin of the latest batch of spans, even of none
        # A trace's spans may be spread over records and files, so they wait in a scratch database.
        self._spans = sqlite3.connect("")
        self._spans.execute("CREATE TABLE spans (trace, id, origin, span, UNIQUE (trace, id))")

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
            for item in records_in(file, self._advance):
                read, known = read + 1, known or is_known(item.value)
                self._take(item, f"{file}, line {item.line}" if item.line else str(file))
                if len(problems) - before >= _MOST_PROBLEMS:
                    raise ValueError("too many records were broken, so the rest was not read")
        except UnicodeError:
            self._complain(str(file), f"it is not whole UTF-8 or UTF-16 text of {_FORMATS}")
        except (OSError, ValueError) as error:
            self._complain(str(file), getattr(error, "strerror", None) or str(error))
        if not read and len(problems) == before:
            self._complain(str(file), "it is empty")
        elif not known and len(problems) - before > 5:  # a file of some other kind
            problems[before:] = [f"{problems[before]} Nothing else in that file could be read."]

    def _take(self, item: Record, origin: str) -> None:
        value = item.value
        if item.problem:
            self._complain(origin, item.problem)
        elif runs := simulations(value):
            for number, run in enumerate(runs, 1):
                self._take(Record(item.line, run), f"{origin}, simulation {number}")
        elif otlp.is_otlp(value):
            with self._noting_problems(origin):
                self._hold(list(otlp.from_json(value)), origin)
        elif is_log(value):
            with self._noting_problems(origin):
                self._keep(read_log(value), origin)
        else:
            self._complain(origin, f"it is none of {_FORMATS}")

    def _hold(self, spans: list[otlp.Span], origin: str) -> None:
        self._traced = origin
        rows = ((ascii(s.trace), ascii(s.id or s), dumps(origin), dumps(s)) for s in spans)
        self._spans.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?, ?, ?)", rows)

    def _join_traces(self) -> None:
        rows = self._spans.execute("SELECT trace, origin, span FROM spans ORDER BY trace, id")
        origin, before = self._traced, len(self._outcome.runs) + len(self._outcome.problems)
        for _, group in groupby(rows, lambda row: row[0]):
            held = list(group)
            origin, spans = json.loads(held[0][1]), [otlp.Span(*json.loads(r[2])) for r in held]
            with self._noting_problems(f"{origin}, trace {spans[0].trace}"):
                self._keep(read_trace(spans), origin)
        if origin and len(self._outcome.runs) + len(self._outcome.problems) == before:
            self._complain(
                origin, "no span is of a model or a tool, in GenAI or OpenInference terms"
            )

    def _keep(self, transcript: Transcript | None, origin: str) -> None:
        for one, id, parent in family(transcript):
            if id in self._seen:
                continue
            if new := not self._store.has(id):
                self._runs.append(record(one, id, parent, origin))
            self._seen.add(id)
            told = {"id": id, "external_id": one.external_id, "format": one.format, "new": new}
            self._outcome.runs.append(told)
            if sum(len(run.rows) for run in self._runs) > _BATCH:
                self._flush()

    @contextmanager
    def _noting_problems(self, origin: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._complain(origin, str(error))
        except MISSHAPEN as error:
            self._complain(origin, f"a field does not have its format's shape ({error!r:.100})")

    def _complain(self, origin: str, problem: str) -> None:
        self._outcome.problems.append(f"{origin}: {problem.rstrip('.')}.")

    def _flush(self) -> None:
        runs, self._runs = self._runs, []
        self._store.add(runs)
