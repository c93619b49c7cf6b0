"""Find a call again for a framework that keeps nothing of ours in its saved state."""

from collections.abc import Iterable

from tellwhy.storage.db.connection import Connection
from tellwhy.storage.db.database import Database

_ADD = """INSERT INTO call_aliases VALUES (?, ?, ?)
    ON CONFLICT (alias) DO UPDATE SET run_id = excluded.run_id, place = excluded.place"""


def add(connection: Connection, run_id: str, aliases: Iterable[tuple[str, str]]) -> None:
    """Note each alias with its place. A later call that has the same one takes it over."""
    connection.executemany(_ADD, [(alias, run_id, place) for alias, place in sorted(aliases)])


def copy(database: Database, alias: str, other: str) -> None:
    if found := find(database, alias):
        with database.transaction() as connection:
            add(connection, found[0], [(other, found[1])])


def remove(database: Database, alias: str) -> None:
    with database.transaction() as connection:
        connection.execute("DELETE FROM call_aliases WHERE alias = ?", (alias,))


def find(database: Database, alias: str) -> tuple[str, str] | None:
    """Return the run and the place."""
    if not database.exists():
        return None
    rows = database.select("SELECT run_id, place FROM call_aliases WHERE alias = ?", alias)
    return (rows[0][0], rows[0][1]) if rows else None
