"""Carry on runs that were answered, or whose process died, by watching the journal alone."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import NamedTuple

from tellwhy.errors import JournalError, RunHeld, TellwhyError, UsageError
from tellwhy.events.pending import is_held_up
from tellwhy.events.state import RunState
from tellwhy.fleet.advancer import Advancer, wait_ends
from tellwhy.storage import leases, rollups
from tellwhy.storage.store import Store
from tellwhy.threads import BackgroundTask

_POLL_SECONDS = 0.5
_HEAD_START = 1.0  # seconds, for an application that resumes a run itself once it has answered
_RETRY_SECONDS = 30.0

_OPEN = f"""SELECT s.id, s.parent_id, s.is_child, s.agent, s.status, s.counted, l.holder, l.expires,
    w.token FROM (SELECT * FROM summaries WHERE {rollups.OPEN} AND imported = 0) s
    LEFT JOIN leases l ON l.run_id = s.id LEFT JOIN wakeups w ON w.run_id = s.id"""

_Mark = list[tuple[str, int]]  # a run and its children, each with its last event that is counted
_log = logging.getLogger("tellwhy")


class _Seen(NamedTuple):
    mark: _Mark
    due: float  # when to look at the run again, unless its mark changes first


class Resumer(threading.Thread):
    """Works until `stopping` is set, and each run has then reached the end of its step.

    Args:
        beside_temporal: Leave alone every run that was submitted, and not only a queued one.
    """

    def __init__(
        self,
        advancers: Mapping[str, Advancer],
        stopping: threading.Event,
        on_moved: Callable[[RunState], None],
        *,
        concurrency: int = 16,
        beside_temporal: bool = False,
    ) -> None:
        super().__init__(name="tellwhy resumer", daemon=True)
        self._advancers = advancers
        self._stopping = stopping
        self._on_moved = on_moved
        self._concurrency = concurrency
        self._beside_temporal = beside_temporal
        self._seen: dict[str, _Seen] = {}
        self._at_work: dict[str, Future[tuple[RunState, bool]]] = {}
        self._warnings: dict[str, str] = {}  # the latest about each run

    def run(self) -> None:
        stores = {one.agent.store.location: one.agent.store for one in self._advancers.values()}
        while not self._stopping.wait(_POLL_SECONDS):
            self._collect()
            try:
                free = [one for store in stores.values() for one in self._unheld(store)]
            except JournalError as error:
                self._warn("", f"{error} Trying again until it answers.")
                continue
            later = time.time() + _HEAD_START
            before, self._seen = self._seen, {}
            for id, advancer, mark in free:
                known = before.get(id)
                self._seen[id] = known if known and known.mark == mark else _Seen(mark, later)
                has_room = len(self._at_work) < self._concurrency
                if has_room and id not in self._at_work and self._seen[id].due <= time.time():
                    self._look_at(id, advancer)
            self._warnings = {id: one for id, one in self._warnings.items() if id in self._seen}
        wait(self._at_work.values())
        self._collect()

    def carries(self, agent: str) -> bool:
        return agent in self._advancers

    def obstacles(self) -> dict[str, str]:
        """Say why each run that it has tried cannot go on."""
        return {**self._warnings}

    def _unheld(self, store: Store) -> Iterator[tuple[str, Advancer, _Mark]]:
        """Yield the agents' open runs that no other process is working on, or is about to."""
        rows = {row["id"]: row for row in store.select(_OPEN)} if store.exists() else {}
        marks: dict[str, _Mark] = defaultdict(list)
        for id, row in sorted(rows.items()):
            top = row
            while top["is_child"] and top["parent_id"] in rows:
                top = rows[top["parent_id"]]
            marks[top["id"]].append((id, row["counted"]))
        for id, mark in marks.items():
            row = rows[id]
            advancer = self._advancers.get(row["agent"])
            if row["is_child"] or not advancer or advancer.agent.store.location != store.location:
                continue
            if row["token"] and (self._beside_temporal or row["status"] == "queued"):
                continue
            is_held = row["holder"] and leases.is_held(row["holder"], row["expires"], store.now())
            if id in self._at_work or not is_held:
                yield id, advancer, mark

    def _look_at(self, id: str, advancer: Advancer) -> None:
        try:
            run = advancer.agent.store.load(id)
            if run.start.framework:
                self._put_off(id, math.inf)
            elif is_held_up(run):
                self._put_off(id, wait_ends(run) or math.inf)
            elif run.start.own_deps and advancer.agent.config.deps is None:
                raise UsageError(
                    "It was given deps of its own, and its agent has none. Give the Agent a "
                    "default, or resume it from the application."
                )
            else:
                self._at_work[id] = BackgroundTask(advancer.advance(id)).outcome
        except TellwhyError as error:
            self._failed(id, error)

    def _collect(self) -> None:
        for id in [id for id, job in self._at_work.items() if job.done()]:
            job = self._at_work.pop(id)
            if error := job.exception():
                self._failed(id, error)
                continue
            run, moved = job.result()
            if moved:
                self._warnings.pop(id, None)
                self._on_moved(run)
            else:
                self._put_off(id, time.time() + _RETRY_SECONDS)

    def _failed(self, id: str, error: BaseException) -> None:
        if isinstance(error, RunHeld):  # by another process, or by a later turn that is at work
            self._put_off(id, time.time() + _HEAD_START)
            return
        if isinstance(error, TellwhyError):
            self._warn(id, f"Run {id} cannot go on. {error}")
        else:
            _log.error("Run %s broke off.", id, exc_info=error)
            self._warnings[id] = f"Run {id} broke off. The server's log says why."
        self._put_off(id, time.time() + _RETRY_SECONDS)

    def _put_off(self, id: str, until: float) -> None:
        if id in self._seen:
            self._seen[id] = self._seen[id]._replace(due=until)

    def _warn(self, about: str, message: str) -> None:
        if self._warnings.get(about) != message:
            self._warnings[about] = message
            _log.warning("%s", message)
