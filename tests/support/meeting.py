"""Tools that prove that they run side by side, and finish in a chosen order, with no timing."""

import threading
from collections import defaultdict

from support.journal import sql
from support.processes import until

PATIENCE = 30  # seconds, after which a test fails


def meeting(parties):
    """Return a function that only returns once so many calls are inside it."""
    return threading.Barrier(parties, timeout=PATIENCE).wait


class Signals:
    def __init__(self):
        self._events, self._lock = defaultdict(threading.Event), threading.Lock()

    def __getitem__(self, name):
        with self._lock:
            return self._events[name]

    def wait(self, name):
        assert self[name].wait(PATIENCE), f"{name} never came."


def until_recorded(query, *parameters):
    until(lambda: sql(query, *parameters))
