"""Append events, and read them back."""

import json
import os
import sqlite3
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tellwhy.core.errors import UsageError
from tellwhy.core.events import Event
from tellwhy.core.jsontext import Json, encodable
from tellwhy.db import sqlite
from tellwhy.journal.chain import Row

_INSERT = f"INSERT INTO events VALUES ({', '.join('?' * len(Row._fields))})"


class Journal:
    """One database file. It is opened on first use, and may be shared by threads."""

    def __init__(self, path: Path, *, write: bool = False) -> None:
        self.path = path
        self._write = write
        self._lock = threading.Lock()
        self._connections: dict[int, sqlite3.Connection] = {}

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        if connection := self._connections.pop(os.getpid(), None):
            connection.close()

    def append(self, rows: Sequence[Row], *, durable: bool) -> None:
        """All or nothing. A commit survives a killed process; a `durable` one, a power cut too."""
        with self._lock, sqlite.explained(self.path):
            connection = self._connection()
            if durable:
                connection.execute("PRAGMA synchronous = FULL")
            with sqlite.transaction(connection):
                connection.executemany(_INSERT, rows)
            if durable:
                connection.execute("PRAGMA synchronous = NORMAL")

    def events(self, run_id: str) -> list[Event]:
        rows = self._select(
            "SELECT seq, kind, time, step, facts, body FROM events WHERE run_id = ? ORDER BY seq",
            run_id,
        )
        return [
            Event(run_id, seq, kind, time, step, json.loads(facts), json.loads(body))
            for seq, kind, time, step, facts, body in rows
        ]

    def runs(self, limit: int, agent: str | None = None, status: str | None = None) -> list[Json]:
        """Rows of the `runs` view, newest first."""
        rows = self._select(
            "SELECT * FROM runs WHERE agent = coalesce(?, agent) AND status = coalesce(?, status)"
            " ORDER BY started_at DESC LIMIT ?",
            agent,
            status,
            limit,
        )
        return [dict(row) for row in rows]

    def find(self, name: str) -> str:
        """The id of the run that `name` means: an id, the start of one, or `last`."""
        prefix = encodable(name).strip().lower()
        if prefix == "last":
            rows = self._select("SELECT id FROM runs ORDER BY started_at DESC LIMIT 1")
        else:
            rows = self._select(
                "SELECT run_id FROM events WHERE run_id >= ? AND run_id < ? AND seq = 1 LIMIT 4",
                prefix,
                prefix and prefix + "~",
            )
        ids = [str(row[0]) for row in rows]
        if not ids:
            raise UsageError(f"There is no run {name!r} in {self.path}. `tellwhy runs` lists them.")
        if len(ids) > 1:
            raise UsageError(
                f"Several runs begin with {name!r}: {', '.join(ids)}. Type more of it."
            )
        return ids[0]

    def _select(self, query: str, *parameters: Any) -> list[sqlite3.Row]:
        with self._lock, sqlite.explained(self.path):
            return self._connection().execute(query, parameters).fetchall()

    def _connection(self) -> sqlite3.Connection:
        process = os.getpid()  # a connection must not cross a fork
        if process not in self._connections:
            self._connections[process] = sqlite.connect(self.path, write=self._write)
            self._connections[process].row_factory = sqlite3.Row
        return self._connections[process]
