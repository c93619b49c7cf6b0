"""Keep the turns that have ended, so that a long conversation is not worked out for each request.

A kept turn's chain is still verified each time, and any erasure empties the cache.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from markupsafe import Markup

from tellwhy.events.state import RunState
from tellwhy.explain.report import run_report
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json, encoded

_ROOM = 16 * 2**20  # bytes of reports


@dataclass
class Turn:
    state: RunState
    report: Json
    size: int = 0  # if it is kept
    rendered: tuple[object, Markup] | None = None  # with all else that it depended on


class TurnCache:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._kept: OrderedDict[tuple[str, bool], Turn] = OrderedDict()
        self._size = 0
        self._drops: str | None = None
        self._lock = threading.Lock()

    def forget_if_erased(self) -> None:
        drops = self.store.drops()
        with self._lock:
            if drops != self._drops:
                self._kept.clear()
                self._drops, self._size = drops, 0

    def load(self, run_id: str, *, withheld: bool) -> Turn:
        """Load a run, or only its facts if its content is `withheld`. Raises `RunDamaged`."""
        key = run_id, withheld
        if not ((turn := self._kept.get(key)) and all(map(self._is_current, turn.state.team()))):
            state = self.store.load_facts(run_id) if withheld else self.store.load(run_id)
            turn = Turn(state, run_report(state))
            if state.status != "done" or turn.report["approval"]:
                return turn
            turn.size = len(encoded(turn.report))
            for one in state.team():
                one.originals.clear()  # only an approver is shown them
        with self._lock:
            if known := self._kept.pop(key, None):
                self._size -= known.size
            self._kept[key], self._size = turn, self._size + turn.size
            while self._size > _ROOM:
                self._size -= self._kept.popitem(last=False)[1].size
        return turn

    def _is_current(self, run: RunState) -> bool:
        last = self.store.verified_rows(run.id)[-1:]
        return [(row.seq, row.time) for row in last] == [(run.last.seq, run.last.time)]
