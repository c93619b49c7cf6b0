"""The sums that `limit` rules read, over all runs and processes.

Each charge holds its counter's running total, so a sum takes two lookups however many there are.
A counter is a keyed digest: erasing a run leaves no name here, and refills nothing.
"""

import hmac
import math
from collections.abc import Iterable, Mapping
from decimal import MAX_PREC, Context, Decimal

from tellwhy.storage.db.connection import Connection

_EXACT = Context(prec=MAX_PREC)  # or one vast amount would swallow every later one

_TOTALS = """SELECT charged_at, total, (
        SELECT total FROM limit_charges WHERE counter = :counter AND charged_at <= :since
        ORDER BY charged_at DESC LIMIT 1)
    FROM limit_charges WHERE counter = :counter ORDER BY charged_at DESC LIMIT 1"""
_OF_CALL = "SELECT counter, charged_at, amount FROM limit_charges WHERE run_id = ? AND call_id = ?"
_LATER = "SELECT charged_at, total FROM limit_charges WHERE counter = ? AND charged_at > ?"
_SET_TOTAL = "UPDATE limit_charges SET total = ? WHERE counter = ? AND charged_at = ?"
_DELETE = "DELETE FROM limit_charges WHERE counter = ? AND charged_at = ?"
_ADD = "INSERT INTO limit_charges VALUES (?, ?, ?, ?, ?, ?)"


class Ledger:
    """One call's counters, within a transaction. No other can change them until that ends.

    Args:
        call: Its run's id, and its own.
        again: It may have a charge already, as it does if a process died while running it.
    """

    def __init__(
        self,
        connection: Connection,
        secret: bytes,
        call: tuple[str, str],
        counters: Iterable[str],
        *,
        again: bool,
    ) -> None:
        self._connection = connection
        self._call = call
        self._digests = {counter: _digest(secret, counter) for counter in counters}
        self._own = connection.select(_OF_CALL, call) if again else []
        _lock(connection, [*self._digests.values(), *(row[0] for row in self._own)])
        self._now = connection.now()
        self._latest: dict[str, tuple[float, Decimal]] = {}  # each counter's time and total

    def used(self, counter: str, seconds: float | None) -> Decimal:
        """Return what other calls have spent in the last so many seconds, or ever."""
        digest = self._digests[counter]
        since = self._now - seconds if seconds else 0
        used = self._spent_since(digest, since)
        for own, at, amount in self._own:
            if own == digest and at > since:
                used = _EXACT.subtract(used, Decimal(amount))
        return used

    def charge(self, amounts: Mapping[str, Decimal]) -> None:
        """Count the call towards these counters, in place of what it counted before."""
        for row in self._own:
            _take_back(self._connection, *row)
            self._latest.pop(row[0], None)
        for counter, amount in amounts.items():
            if (digest := self._digests[counter]) not in self._latest:
                self._spent_since(digest, 0)
            last, total = self._latest[digest]
            at = max(self._now, math.nextafter(last, math.inf))  # even if the clock was set back
            charge = (digest, at, str(amount), str(_EXACT.add(total, amount)), *self._call)
            self._connection.execute(_ADD, charge)

    def _spent_since(self, digest: str, since: float) -> Decimal:
        rows = self._connection.select(_TOTALS, {"counter": digest, "since": since})
        at, total, before = rows[0] if rows else (0, 0, 0)
        self._latest[digest] = at, Decimal(total)
        return _EXACT.subtract(Decimal(total), Decimal(before or 0))


def release(connection: Connection, calls: Iterable[tuple[str, str]]) -> None:
    """Take back the charges of calls that are known to have had no effect."""
    rows = [row for call in calls for row in connection.select(_OF_CALL, call)]
    _lock(connection, [row[0] for row in rows])
    for row in rows:
        _take_back(connection, *row)


def _take_back(connection: Connection, digest: str, at: float, amount: str) -> None:
    later = connection.select(_LATER, (digest, at))
    totals = (
        (str(_EXACT.subtract(Decimal(one[1]), Decimal(amount))), digest, one[0]) for one in later
    )
    connection.executemany(_SET_TOTAL, [*totals])
    connection.execute(_DELETE, (digest, at))


def _lock(connection: Connection, digests: Iterable[str]) -> None:
    for digest in sorted(set(digests)):  # in one order, so that two writers never deadlock
        connection.lock(digest)


def _digest(secret: bytes, counter: str) -> str:
    said = f"limit {counter}".encode(errors="surrogatepass")
    return hmac.digest(secret, said, "sha256")[:16].hex()
