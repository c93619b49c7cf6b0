"""One writer a run. A lease is renewed while its holder lives, and checked in every append."""

import json
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from tellwhy.core.errors import JournalError, RunHeld
from tellwhy.core.jsontext import Json, dumps
from tellwhy.db.connection import Connection
from tellwhy.journal import holders

LEASE_SECONDS = 10.0
PULSE_SECONDS = 0.25  # how soon a busy run hears of a cancel
_AT_ONCE = 500  # leases in one query
# Of a run's id and a token: the lease is still ours, and nobody has asked for a cancel.
UNDISTURBED = "EXISTS (SELECT 1 FROM leases WHERE run_id = ? AND token = ? AND cancel IS NULL)"


@dataclass(eq=False)
class Lease:
    """The token is new with each claim, so a holder that was replaced can append nothing."""

    run_id: str
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    cancel: Json | None = None  # who has asked for the run to be cancelled, and why
    alarm: Callable[[], object] | None = None  # rung from another thread, on a cancel or a loss
    renewed: float = 0
    process: int = field(default_factory=os.getpid)

    @property
    def due(self) -> bool:
        return abs(time.time() - self.renewed) > LEASE_SECONDS / 4


def claim(connection: Connection, lease: Lease) -> None:
    """Take the lease, or raise `RunHeld`. A cancel that its last holder missed is kept."""
    connection.lock(lease.run_id)
    query = "SELECT holder, expires, cancel FROM leases WHERE run_id = ?"
    holder, expires, cancel = next(iter(connection.select(query, (lease.run_id,))), ("", 0, None))
    lease.renewed = time.time()
    now = lease.renewed + connection.skew
    if expires > now and not holders.has_died(holder):
        raise RunHeld(
            f"Run {lease.run_id} is held by {holders.describe(holder)}. Wait for it to end, "
            f"or if it has died, try again in {math.ceil(expires - now)} s."
        )
    lease.cancel = cancel and json.loads(cancel)
    connection.execute(
        "INSERT INTO leases VALUES (?, ?, ?, ?, NULL) ON CONFLICT (run_id) DO UPDATE"
        " SET token = excluded.token, holder = excluded.holder, expires = excluded.expires",
        (lease.run_id, lease.token, holders.this_process(), now + LEASE_SECONDS),
    )


def check(connection: Connection, *held: Lease) -> None:
    """Raise `RunHeld` if any was taken over, and tell each of a cancel."""
    for lease in held:
        connection.lock(lease.run_id)
    cancels = {}
    for at in range(0, len(held), _AT_ONCE):
        ids = [lease.run_id for lease in held[at : at + _AT_ONCE]]
        query = f"SELECT token, cancel FROM leases WHERE run_id IN ({', '.join('?' * len(ids))})"
        cancels.update({row[0]: row[1] for row in connection.select(query, ids)})
    for lease in held:
        if lease.token not in cancels:
            raise RunHeld(
                f"Another process has taken over run {lease.run_id}, so this one stopped."
            )
        lease.cancel = cancels[lease.token] and json.loads(cancels[lease.token])


def renew(connection: Connection, lease: Lease) -> None:
    if lease.due:
        lease.renewed = time.time()
        connection.execute(
            "UPDATE leases SET expires = ? WHERE run_id = ? AND token = ? AND expires > 0",
            (lease.renewed + connection.skew + LEASE_SECONDS, lease.run_id, lease.token),
        )


def release(connection: Connection, lease: Lease, *, keep_cancel: bool) -> None:
    """With `keep_cancel`, a request to cancel stays for the next holder."""
    mine = (lease.run_id, lease.token)
    connection.lock(lease.run_id)
    connection.execute(
        "DELETE FROM leases WHERE run_id = ? AND token = ? AND (cancel IS NULL OR NOT ?)",
        (*mine, keep_cancel),
    )
    if keep_cancel:
        connection.execute("UPDATE leases SET expires = 0 WHERE run_id = ? AND token = ?", mine)


def ask_to_cancel(connection: Connection, run_id: str, request: Json) -> bool:
    connection.lock(run_id)
    query = "UPDATE leases SET cancel = coalesce(cancel, ?) WHERE run_id = ? RETURNING 1"
    return bool(connection.select(query, (dumps(request), run_id)))


class Pulse:
    """A thread that keeps leases alive, even while a tool blocks the event loop."""

    def __init__(self, beat: Callable[[list[Lease]], None]) -> None:
        self._beat = weakref.WeakMethod(beat)  # the thread does not keep a database open
        self._leases: set[Lease] = set()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, lease: Lease) -> None:
        with self._lock:
            self._leases.add(lease)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._keep_beating, daemon=True)
                self._thread.start()

    def remove(self, lease: Lease) -> None:
        with self._lock:
            self._leases.discard(lease)

    def has_others_than(self, lease: Lease) -> bool:
        return len(self._leases) > (lease in self._leases)

    def _keep_beating(self) -> None:
        while True:
            time.sleep(PULSE_SECONDS)
            with self._lock:
                # A forked child inherits the set, but not its parent's runs.
                leases = [lease for lease in self._leases if lease.process == os.getpid()]
                if not leases or not self._beat():
                    self._thread = None
                    return
            self._beat_once(leases)

    def _beat_once(self, leases: list[Lease]) -> None:
        if beat := self._beat():
            with suppress(JournalError):  # the next beat tries again
                beat(leases)


def watch(connection: Connection, held: list[Lease]) -> None:
    """Ring the alarm of each run that was cancelled or taken over."""
    query = "SELECT token, cancel FROM leases WHERE holder = ?"
    cancels = {row[0]: row[1] for row in connection.select(query, (holders.this_process(),))}
    for lease in held:
        if cancel := cancels.get(lease.token):
            lease.cancel = json.loads(cancel)
        if lease.cancel or lease.token not in cancels:
            _ring(lease)


def _ring(lease: Lease) -> None:
    alarm, lease.alarm = lease.alarm, None
    if alarm:
        with suppress(RuntimeError):  # its event loop has closed
            alarm()
