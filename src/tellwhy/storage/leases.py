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

from tellwhy.errors import JournalError, RunHeld
from tellwhy.storage import liveness
from tellwhy.storage.db.connection import Connection, NoJournal
from tellwhy.storage.db.database import Database
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english
from tellwhy.threads import Lock, after_fork

LEASE_SECONDS = 10.0
HEARTBEAT_SECONDS = 0.25  # how soon a busy run hears of a cancel
_BATCH = 500  # leases in one query
# Of a run's id and a token: the lease is still ours, and nobody has asked for a cancel.
STILL_HELD = "EXISTS (SELECT 1 FROM leases WHERE run_id = ? AND token = ? AND cancel IS NULL)"


@dataclass(eq=False)
class Lease:
    """The right to write one run. Each claim has a new token, which fences off the last."""

    run_id: str
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    cancel: Json | None = None  # who has asked for the run to be cancelled, and why
    alarm: Callable[[], object] | None = None  # called from another thread, on a cancel or a loss
    renewed: float = 0
    process: int = field(default_factory=os.getpid)

    @property
    def due(self) -> bool:
        return abs(time.time() - self.renewed) > LEASE_SECONDS / 4


# This process's own, by token. One that is not here was left by a commit that broke off.
_ours: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()


def claim(connection: Connection, lease: Lease) -> None:
    """Take the lease, or raise `RunHeld`. A cancel that its last holder missed is kept."""
    connection.lock(lease.run_id)
    query = "SELECT token, holder, expires, cancel FROM leases WHERE run_id = ?"
    rows, now = connection.select(query, (lease.run_id,)), connection.now()
    token, holder, expires, cancel = rows[0] if rows else ("", "", 0, None)
    if is_held(holder, expires, now) and (token in _ours or holder != liveness.this_process()):
        advice = english(
            "advice",
            "or if it has died, try again in {seconds:d} s",
            seconds=math.ceil(expires - now),
        )
        if liveness.state_of(holder) == "running":
            advice = NP_("advice", "or cancel it")
        raise RunHeld(
            english(
                "error",
                "Run {run_id} is held by {holder:process}. Wait for it to end, {advice:advice}.",
                run_id=lease.run_id,
                holder=liveness.describe(holder),
                advice=advice,
            )
        )
    _ours[lease.token], lease.renewed = lease, time.time()
    lease.cancel = json.loads(cancel) if cancel else None
    connection.execute(
        "INSERT INTO leases VALUES (?, ?, ?, ?, NULL) ON CONFLICT (run_id) DO UPDATE"
        " SET token = excluded.token, holder = excluded.holder, expires = excluded.expires",
        (lease.run_id, lease.token, liveness.this_process(), now + LEASE_SECONDS),
    )


def is_held(holder: str, expires: float, now: float) -> bool:
    """Tell whether a lease still holds. It does while its holder runs on this machine."""
    if not expires:  # it was given up, and only keeps a cancel
        return False
    state = liveness.state_of(holder)
    return state == "running" or (state != "gone" and expires > now)


def check(connection: Connection, *held: Lease) -> None:
    """Raise `RunHeld` if any was taken over, and tell each of a cancel."""
    for lease in held:
        connection.lock(lease.run_id)
    cancels = {}
    for at in range(0, len(held), _BATCH):
        ids = [lease.run_id for lease in held[at : at + _BATCH]]
        query = f"SELECT token, cancel FROM leases WHERE run_id IN ({', '.join('?' * len(ids))})"
        cancels.update({row[0]: row[1] for row in connection.select(query, ids)})
    for lease in held:
        if lease.token not in cancels or lease.process != os.getpid():
            raise RunHeld(
                english(
                    "error",
                    "Another process has taken over run {run_id}, so this one stopped.",
                    run_id=lease.run_id,
                )
            )
        cancel = cancels[lease.token]
        lease.cancel = json.loads(cancel) if cancel else None


def renew(connection: Connection, lease: Lease) -> None:
    if lease.due:
        lease.renewed = time.time()
        connection.execute(
            "UPDATE leases SET expires = ? WHERE run_id = ? AND token = ? AND expires > 0",
            (connection.now() + LEASE_SECONDS, lease.run_id, lease.token),
        )


def release(connection: Connection, lease: Lease, *, keep_cancel: bool) -> None:
    """Give up a lease. With `keep_cancel`, a request to cancel stays for the next holder."""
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


class Heartbeat:
    """A thread that keeps leases alive, even while a tool blocks the event loop."""

    def __init__(self, database: Database) -> None:
        self._database = weakref.ref(database)  # the thread does not keep it open
        self._lock = Lock()
        self._leases: set[Lease] = set()
        self._thread: threading.Thread | None = None
        after_fork(self, Heartbeat._forget)

    def add(self, lease: Lease) -> None:
        with self._lock:
            self._leases.add(lease)
            if not self._thread:
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()

    def remove(self, lease: Lease) -> None:
        with self._lock:
            self._leases.discard(lease)
        _ours.pop(lease.token, None)

    def has_others_than(self, lease: Lease) -> bool:
        return len(self._leases) > (1 if lease in self._leases else 0)

    def _forget(self) -> None:
        """Drop the parent's leases in a forked child."""
        self._leases, self._thread = set(), None

    def _run(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            with self._lock:
                if not (held := [*self._leases]) or not self._database():
                    self._thread = None
                    return
            with suppress(JournalError):  # the next beat tries again
                self._beat(held)

    def _beat(self, held: list[Lease]) -> None:
        if not (database := self._database()):
            return
        _alert_interrupted(database, held)
        if any(lease.due for lease in held):
            with database.transaction() as connection:
                for lease in held:
                    renew(connection, lease)


def give_up(database: Database, lease: Lease) -> None:
    """Release a lease. If the journal is out of reach, keep trying: it would not lapse."""

    def released() -> bool:
        try:
            with database.transaction() as connection:
                release(connection, lease, keep_cancel=True)
        except JournalError as error:
            return isinstance(error, NoJournal)
        return True

    def keep_trying() -> None:
        while not released():
            time.sleep(LEASE_SECONDS)

    if lease.process == os.getpid() and not released():
        threading.Thread(target=keep_trying, daemon=True).start()


def _alert_interrupted(database: Database, held: list[Lease]) -> None:
    """Call the alarm of each run that was cancelled or taken over."""
    query = "SELECT token, cancel FROM leases WHERE holder = ?"
    cancels = {row[0]: row[1] for row in database.select(query, liveness.this_process())}
    for lease in held:
        if cancel := cancels.get(lease.token):
            lease.cancel = json.loads(cancel)
        if lease.cancel or lease.token not in cancels:
            alarm, lease.alarm = lease.alarm, None
            if alarm:
                with suppress(RuntimeError):  # its event loop has closed
                    alarm()
