"""A row for each run that workers are to advance, which says when they must next be told of it.

It changes in the transaction that queues, answers or cancels the run, so no signal can be lost.
It stays due, at longer and longer intervals, until a worker has brought the run to rest.
"""

import secrets

from tellwhy.storage.db.connection import Connection
from tellwhy.storage.db.database import Database
from tellwhy.storage.queries import RunQueries

REPEAT_SECONDS = 30.0  # at least

_DUE = "SELECT run_id, token FROM wakeups WHERE queue = ? AND due <= ? ORDER BY due LIMIT 100"


def add(connection: Connection, run_id: str, queue: str) -> None:
    row = run_id, queue, secrets.token_hex(8), connection.now()
    connection.execute("INSERT INTO wakeups VALUES (?, ?, ?, ?, 0)", row)


def wake(connection: Connection, run_id: str) -> None:
    """Make a run due now, if it was submitted to workers."""
    query = "UPDATE wakeups SET token = ?, since = ?, due = 0 WHERE run_id = ?"
    connection.execute(query, (secrets.token_hex(8), connection.now(), run_id))


def token_of(database: Database, run_id: str) -> str | None:
    """Return a run's token, which is new each time that it is woken."""
    rows = database.select("SELECT token FROM wakeups WHERE run_id = ?", run_id)
    return rows[0][0] if rows else None


def due(database: RunQueries, queue: str) -> dict[str, str]:
    """Return the runs that are due, with their tokens."""
    return {row[0]: row[1] for row in database.select(_DUE, queue, database.now())}


def mark_notified(database: Database, tokens: dict[str, str]) -> None:
    """Note that workers were told. Each run is due again after as long as it has waited."""
    query = """UPDATE wakeups SET due = :now + :least + (:now - since)
        WHERE run_id = :id AND token = :token AND due <= :now"""
    with database.transaction() as connection:
        times = {"now": connection.now(), "least": REPEAT_SECONDS}
        rows = [{"id": id, "token": token, **times} for id, token in sorted(tokens.items())]
        connection.executemany(query, rows)


def rest(database: Database, run_id: str, token: str, until: float | None) -> None:
    """Let a run rest until its wait expires, unless it was woken meanwhile."""
    query = "UPDATE wakeups SET since = ?, due = ? WHERE run_id = ? AND token = ?"
    due_at = until + REPEAT_SECONDS if until else None
    with database.transaction() as connection:
        connection.execute(query, (until or 0, due_at, run_id, token))


def remove(database: Database, run_id: str) -> None:
    with database.transaction() as connection:
        connection.execute("DELETE FROM wakeups WHERE run_id = ?", (run_id,))
