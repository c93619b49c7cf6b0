"""Spans that arrive over the network, a few at a time, and the runs that they add up to.

A trace is imported once its root has come, or has failed to come for a while. For an hour after its
last span, a late one replaces those runs with fuller ones.
"""

import json
import logging
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from tellwhy.events.event import timestamp
from tellwhy.events.state import RunState
from tellwhy.importers.importer import MISSHAPEN
from tellwhy.importers.json_stream import DEEPEST
from tellwhy.importers.otlp import Span
from tellwhy.importers.to_events import runs_of, to_events
from tellwhy.importers.traces import read_trace
from tellwhy.masking.masker import Masker
from tellwhy.storage import rollups
from tellwhy.storage.append import ImportedRun, Rollup
from tellwhy.storage.hash_chain import decode_rows
from tellwhy.storage.store import Store
from tellwhy.text.json_repair import check_depth
from tellwhy.text.json_text import dumps

ROOT_OVERDUE = timedelta(seconds=30)
CLOSED_AFTER = timedelta(hours=1)

_ROWS_OF_A_RUN = {"events": "run_id", "summaries": "id", "trace_runs": "run_id"}
_STORED = "SELECT id, span, taken FROM spans WHERE trace = ? ORDER BY id"
_TAKEN = "SELECT count(*) FROM spans WHERE trace = ? AND taken = 1"


class SpanReceiver:
    def __init__(self, store: Store) -> None:
        self._store = store

    def receive(self, spans: list[Span]) -> list[str]:
        """Store spans, each once, and return what is wrong with each unreadable trace."""
        check_depth([[one.attributes, one.events] for one in spans], DEEPEST)
        masker, now = Masker({}), timestamp()
        rows = [(one.trace, one.id, now, dumps(masker.mask(one))) for one in spans]
        with self._store.transaction(create=True) as connection:
            insert = "INSERT INTO spans VALUES (?, ?, ?, 0, ?) ON CONFLICT DO NOTHING"
            connection.executemany(insert, rows)
        rooted = {one.trace for one in spans if not one.parent}
        traces = dict.fromkeys(one.trace for one in spans)
        due = (one for one in traces if one in rooted or self._store.select(_TAKEN, one)[0][0])
        return [*filter(None, map(self._import_trace, due))]

    def sweep(self) -> None:
        now = datetime.now(UTC)
        query = "SELECT trace, min(taken), max(received_at) FROM spans GROUP BY trace"
        for trace, taken, latest in self._store.select(query):
            overdue = not taken and latest <= timestamp(now - ROOT_OVERDUE)
            if overdue and (problem := self._import_trace(trace)):
                logging.getLogger("tellwhy").warning("%s", problem)
            if latest <= timestamp(now - CLOSED_AFTER):
                self._close(trace)

    def discard(self, run_ids: Iterable[str]) -> None:
        """Delete the spans that these runs were made of."""
        rows = self._store.select("SELECT run_id, trace FROM trace_runs")
        traces = {row[0]: row[1] for row in rows}
        for trace in {traces[id] for id in run_ids if id in traces}:
            self._close(trace)

    def _import_trace(self, trace: str) -> str | None:
        """Import a trace, or say what is wrong. It starts again if another request came first."""
        while True:
            stored = self._store.select(_STORED, trace)
            if not (new := [(trace, id) for id, _, taken in stored if not taken]):
                return None
            runs, problem = _runs_in(trace, [span for _, span, _ in stored])
            # A run is replaced even if its id stays the same, as when a span adds only a status.
            before = self._store.select("SELECT run_id FROM trace_runs WHERE trace = ?", trace)
            outdated = [self._reversal(id) for (id,) in before if runs]
            with self._store.transaction() as connection:
                connection.lock(f"trace {trace}")
                if connection.select(_TAKEN, (trace,))[0][0] != len(stored) - len(new):
                    continue
                changes: list[rollups.Tally] = []
                for id, counted in filter(None, outdated):
                    for table, key in _ROWS_OF_A_RUN.items():
                        connection.execute(f"DELETE FROM {table} WHERE {key} = ?", (id,))
                    connection.executemany(rollups.ADD, counted)
                    changes += counted
                for id, run in runs.items():
                    if run.save(connection):
                        connection.execute("INSERT INTO trace_runs VALUES (?, ?)", (id, trace))
                        changes += run.derived.tallies
                connection.executemany(rollups.ADD, rollups.corrections(changes))
                connection.executemany("UPDATE spans SET taken = 1 WHERE trace = ? AND id = ?", new)
            return problem

    def _reversal(self, id: str) -> tuple[str, list[rollups.Tally]] | None:
        """Return what takes a run out of the totals. An annotated run stays, so it has none."""
        events = decode_rows(self._store.verified_rows(id))
        if not events or events[-1].is_annotation:  # another request may have replaced it
            return None
        counted = Rollup.of(RunState.fold(events), events, {}).tallies
        return id, [one._replace(times=-one.times, total=-one.total) for one in counted]

    def _close(self, trace: str) -> None:
        with self._store.transaction() as connection:
            for table in ("spans", "trace_runs"):
                connection.execute(f"DELETE FROM {table} WHERE trace = ?", (trace,))


def _runs_in(trace: str, spans: list[str]) -> tuple[dict[str, ImportedRun], str | None]:
    """Return a trace's runs by their ids, or else what is wrong."""
    try:
        runs = runs_of(read_trace([Span(*json.loads(span)) for span in spans]))
        return {id: to_events(one, id, parent, "/v1/traces") for one, id, parent in runs}, None
    except (ValueError, *MISSHAPEN) as error:
        return {}, f"The trace {trace} cannot be read: {error!r:.200}"
