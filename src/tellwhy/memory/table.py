"""The stored memories. Every change to what a search may find raises a row's `revision`."""

import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, get_args

from tellwhy.events.event import run_id, timestamp
from tellwhy.events.memories import Entry, Kind, Trust
from tellwhy.memory import extract
from tellwhy.storage.db import pgvector
from tellwhy.storage.db.connection import Connection, Record, Vector
from tellwhy.storage.db.database import Database, own_connection
from tellwhy.storage.db.location import Server
from tellwhy.text.json_text import Json, dumps, encodable

_COLUMNS = ", ".join(field.name for field in fields(Entry))
_CURRENT = "superseded_by IS NULL AND forgotten_at IS NULL"
_NEXT = "(SELECT coalesce(max(revision), 0) + 1 FROM memories WHERE scope = :scope)"
_TRUST = get_args(Trust)
PAGE = 4096  # rows


@dataclass(frozen=True)
class Draft:
    text: str
    kind: Kind
    trust: Trust
    metadata: Json
    conversation: str | None = None
    about: str | None = None
    source_run: str | None = None
    source_step: int | None = None


class Table(Database):
    @cached_property
    def compares_vectors(self) -> bool:
        """Whether the database does, with pgvector, so that no worker has to hold them."""
        if not isinstance(self.location, Server):
            return False
        with own_connection(self.location) as connection:
            return pgvector.in_use(connection)

    def add(self, scope: str, draft: Draft, embedder: str | None, vector: bytes | None) -> str:
        """Store or merge a memory. A fact supersedes those on its subject with no more trust."""
        # PostgreSQL's text has no NUL, and a memory is to be the same in either database.
        about = draft.about and draft.about.replace("\0", "\ufffd")
        draft = replace(draft, text=draft.text.replace("\0", "\ufffd"), about=about)
        row = vars(draft) | {
            "id": run_id(secrets.token_bytes(16)),
            "scope": scope,
            "summary": extract.summary(draft.text),
            "entities": dumps(extract.entities(draft.text)),
            "metadata": dumps(dict(sorted(draft.metadata.items()))),
            "created_at": timestamp(),
            "content_hash": extract.content_hash(draft.text),
            "terms": extract.packed_terms(draft.text),
            "embedder": embedder,
        }
        with self.transaction(create=True) as connection:
            row["vector"] = self._storable(vector)  # only now is there surely a table to ask about
            connection.lock(f"memories of {scope}")  # so that revisions are seen in their order
            if not _merge(connection, row):
                names = ", ".join(row)
                values = ", ".join(f":{name}" for name in row)
                insert = f"INSERT INTO memories ({names}, revision) VALUES ({values}, {_NEXT})"
                connection.execute(insert, row)
            if draft.about:
                outranked = ", ".join(f"'{t}'" for t in _TRUST[: _TRUST.index(draft.trust) + 1])
                connection.execute(
                    f"UPDATE memories SET superseded_by = :id, revision = {_NEXT}"
                    f" WHERE scope = :scope AND about = :about AND id != :id AND {_CURRENT}"
                    f" AND trust IN ({outranked})",
                    row,
                )
        return str(row["id"])

    def forget(self, ids: Sequence[str]) -> None:
        """Erase these memories, and keep only that each existed."""
        entries = [*filter(None, map(self.entry, ids))]
        rows = [
            {"id": one.id, "scope": one.scope, "now": timestamp(), "none": b""} for one in entries
        ]
        with self.transaction(durable=True) as connection:
            for scope in sorted({one.scope for one in entries}):
                connection.lock(f"memories of {scope}")
            connection.executemany(
                "UPDATE memories SET text = '', summary = '', entities = '[]', metadata = '{}',"
                " about = NULL, content_hash = '', terms = :none, vector = NULL,"
                " conversation = NULL,"
                f" forgotten_at = coalesce(forgotten_at, :now), revision = {_NEXT} WHERE id = :id",
                rows,
            )
        self.purge(rewrite=False)

    def count_access(self, ids: Sequence[str]) -> None:
        with self.transaction() as connection:
            query = "UPDATE memories SET access_count = access_count + 1 WHERE id = ?"
            connection.executemany(query, [(id,) for id in sorted(ids)])

    def set_vectors(self, embedder: str, vectors: dict[int, bytes | None]) -> None:
        with self.transaction() as connection:
            connection.executemany(
                f"UPDATE memories SET embedder = ?, vector = ? WHERE seq = ? AND {_CURRENT}",
                [(embedder, self._storable(vector), seq) for seq, vector in vectors.items()],
            )

    def entry(self, id: str) -> Entry | None:
        return next(iter(self._entries("id = ?", encodable(id).strip().lower())), None)

    def entries_at(self, seqs: Sequence[int]) -> list[Entry]:
        return [self._entries("seq = ?", seq)[0] for seq in seqs]

    def newest(self, scope: str | None, kind: str | None, limit: int, past: bool) -> list[Entry]:
        wanted = f"scope = coalesce(?, scope) AND kind = coalesce(?, kind) AND (? OR {_CURRENT})"
        return self._entries(f"{wanted} ORDER BY seq DESC LIMIT ?", scope, kind, past, limit)

    def superseded_by(self, entry: Entry) -> list[Entry]:
        return self._entries("scope = ? AND superseded_by = ?", entry.scope, entry.id)

    def revision(self, scope: str) -> int:
        query = "SELECT coalesce(max(revision), 0) FROM memories WHERE scope = ?"
        return int(self.select(query, scope)[0][0]) if self.exists() else 0

    def embedder(self, scope: str) -> str | None:
        query = "SELECT embedder FROM memories WHERE scope = ? AND embedder IS NOT NULL"
        rows = self.select(f"{query} ORDER BY seq DESC LIMIT 1", encodable(scope))
        return rows[0][0] if rows else None

    def added(self, scope: str, after: int) -> Iterator[list[Record]]:
        """Yield the rows added since, in pages, so that a large scope is never held twice."""
        vector = "NULL AS vector" if self.compares_vectors else "vector"
        query = (
            f"SELECT seq, conversation, kind, metadata, text, terms, embedder, {vector},"
            f" {_CURRENT} AS current FROM memories WHERE scope = ? AND seq > ?"
            f" ORDER BY seq LIMIT {PAGE}"
        )
        while rows := self.select(query, scope, after):
            after = rows[-1]["seq"]
            yield rows

    def similarities(self, scope: str, embedder: str, vector: bytes) -> bytes:
        """Return each memory's seq and similarity from pgvector, packed, which is far quicker."""
        query = (
            "SELECT string_agg(int8send(seq) || float8send(-(vector <#> ?)), '') FROM memories"
            " WHERE scope = ? AND embedder = ? AND vector IS NOT NULL"
        )
        return self.select(query, Vector(vector), scope, embedder)[0][0] or b""

    def retired(self, scope: str, since: int) -> list[int]:
        query = f"SELECT seq FROM memories WHERE scope = ? AND revision > ? AND NOT ({_CURRENT})"
        return [row[0] for row in self.select(query, scope, since)]

    def uses(self, id: str) -> list[Json]:
        recalls = self.select(
            "SELECT run_id, step, score, recalled_at FROM recalls WHERE memory_id = ?"
            " ORDER BY recalled_at",
            id,
        )
        return [dict(row) | {"calls": self._calls(id, row["run_id"])} for row in recalls]

    def _storable(self, vector: bytes | None) -> bytes | None:
        return Vector(vector) if vector and self.compares_vectors else vector

    def _calls(self, id: str, run: str) -> list[Json]:
        """List the run's calls that took a value from the memory."""
        query = (
            "SELECT step, tool, arguments, status, s.key AS argument"
            " FROM tool_calls, json_each(sources) s"
            " WHERE run_id = ? AND json_extract(s.value, '$.memory') = ?"
        )
        rows = self.select(query, run, id)
        return [dict(row) | {"arguments": json.loads(row["arguments"])} for row in rows]

    def _entries(self, condition: str, *parameters: Any) -> list[Entry]:
        if not self.exists():
            return []
        query = f"SELECT {_COLUMNS} FROM memories WHERE {condition}"
        return [
            Entry(**dict(row) | {name: json.loads(row[name]) for name in ("entities", "metadata")})
            for row in self.select(query, *parameters)
        ]


def _merge(connection: Connection, row: Json) -> bool:
    """Merge the row into an equal memory, if there is one, keeping the more trusted source."""
    found = connection.select(
        "SELECT id, trust FROM memories WHERE scope = :scope AND content_hash = :content_hash"
        f" AND metadata = :metadata AND {_CURRENT}",
        row,
    )
    if not found:
        return False
    row["id"] = found[0]["id"]
    changes = "times_written = times_written + 1, about = coalesce(:about, about)"
    if _TRUST.index(row["trust"]) > _TRUST.index(found[0]["trust"]):
        changes += ", trust = :trust, source_run = :source_run, source_step = :source_step"
    connection.execute(f"UPDATE memories SET {changes} WHERE id = :id", row)
    return True
