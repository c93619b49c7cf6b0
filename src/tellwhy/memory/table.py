"""The stored memories. Every change to what a search may find raises a row's `revision`."""

import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, get_args

from tellwhy.events.event import run_id, timestamp
from tellwhy.events.memories import Entry, Kind, Trust
from tellwhy.memory import entities, extract
from tellwhy.storage.db import pgvector
from tellwhy.storage.db.connection import Connection, Record, Vector
from tellwhy.storage.db.database import Database, own_connection
from tellwhy.storage.db.location import Server
from tellwhy.text.json_text import Json, dumps, encodable

_COLUMNS = ", ".join(f"m.{field.name}" for field in fields(Entry) if not field.kw_only)
_AT_ONCE = 500  # values in one query
_MOST_FACTS = 200  # that are weighed, the newest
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
    names: Sequence[str] | None = None  # its entities, unless they are those of its text
    values: Sequence[entities.Value] = ()
    fact: "Fact | None" = None


@dataclass(frozen=True)
class Fact:
    """How a memory stands to the known facts, each by its id."""

    standing: bool
    replaces: Sequence[str] = ()
    amends: Sequence[str] = ()
    quote: str | None = None


class Table(Database):
    @cached_property
    def has_facts(self) -> bool:
        """An archived journal of format 1 is read as it is, without their tables."""
        return self._reader.use(lambda connection: connection.format()) > 1

    @cached_property
    def compares_vectors(self) -> bool:
        """Whether the database does, with pgvector, so that no worker has to hold them."""
        if not isinstance(self.location, Server):
            return False
        with own_connection(self.location) as connection:
            return pgvector.in_use(connection)

    def add(self, scope: str, draft: Draft, embedder: str | None, vector: bytes | None) -> str:
        """Store or merge a memory. A fact supersedes those on its subject with no more trust."""
        about = draft.about and _no_nul(draft.about)
        draft = replace(draft, text=_no_nul(draft.text), about=about)
        row = {k: v for k, v in vars(draft).items() if k not in ("names", "values", "fact")} | {
            "id": run_id(secrets.token_bytes(16)),
            "scope": scope,
            "summary": extract.summary(draft.text),
            "entities": dumps(extract.entities(draft.text) if draft.names is None else draft.names),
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
            _relate(connection, row, draft.fact)
            entities.add_values(connection, row, draft.values)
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
            for table in ("memory_facts", "entity_values"):
                connection.executemany(f"DELETE FROM {table} WHERE memory_id = :id", rows)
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
        return next(iter(self._entries("m.id = ?", encodable(id).strip().lower())), None)

    def entries_at(self, seqs: Sequence[int]) -> list[Entry]:
        """Return the memories with these seqs, in this order."""
        ascending, found = sorted({*seqs}), list[Entry]()
        for at in range(0, len(ascending), _AT_ONCE):
            some = ascending[at : at + _AT_ONCE]
            found += self._entries(f"seq IN ({', '.join('?' * len(some))}) ORDER BY seq", *some)
        by_seq = dict(zip(ascending, found, strict=True))
        return [by_seq[seq] for seq in seqs]

    def newest(self, scope: str | None, kind: str | None, limit: int, past: bool) -> list[Entry]:
        wanted = (
            f"m.scope = coalesce(?, m.scope) AND kind = coalesce(?, kind) AND (? OR {_CURRENT})"
        )
        return self._entries(f"{wanted} ORDER BY seq DESC LIMIT ?", scope, kind, past, limit)

    def superseded_by(self, entry: Entry) -> list[Entry]:
        return self._entries("m.scope = ? AND superseded_by = ?", entry.scope, entry.id)

    def facts(self, scope: str) -> list[Entry]:
        """List a scope's current facts, newest first."""
        if not (self.exists() and self.has_facts):
            return []
        known = "m.id IN (SELECT memory_id FROM memory_facts WHERE scope = ?)"
        return self._entries(
            f"{known} AND {_CURRENT} ORDER BY seq DESC LIMIT ?", scope, _MOST_FACTS
        )

    def current_about(self, scope: str, about: str) -> list[Entry]:
        return self._entries(f"m.scope = ? AND about = ? AND {_CURRENT}", scope, _no_nul(about))

    def holding(self, scope: str, words: str) -> list[Entry]:
        """List the memories, past ones too, that hold these words in their text or their values."""
        wanted = _no_nul(encodable(words))
        valued = "SELECT memory_id FROM entity_values WHERE scope = ? AND instr(value, ?) > 0"
        condition = f"m.scope = ? AND (instr(text, ?) > 0 OR m.id IN ({valued}))"
        return self._entries(condition, scope, wanted, scope, wanted)

    def seqs_of(self, ids: Sequence[str]) -> list[int]:
        return [self.select("SELECT seq FROM memories WHERE id = ?", id)[0][0] for id in ids]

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
        query = f"SELECT {_COLUMNS} FROM memories m"
        if self.has_facts:
            query = (
                f"SELECT {_COLUMNS}, f.standing, f.amended_by, f.quote"
                " FROM memories m LEFT JOIN memory_facts f ON f.memory_id = m.id"
            )
        return [*map(_entry, map(dict, self.select(f"{query} WHERE {condition}", *parameters)))]


def _entry(row: Json) -> Entry:
    row |= {name: json.loads(row[name]) for name in ("entities", "metadata")}
    row["standing"] = bool(row.get("standing"))
    row["amended_by"] = [*dict.fromkeys((row.get("amended_by") or "").split())]
    return Entry(**row)


def _no_nul(text: str) -> str:
    """PostgreSQL's text has no NUL, and a memory is to be the same in either database."""
    return text.replace("\0", "\ufffd")


def _relate(connection: Connection, row: Json, fact: Fact | None) -> None:
    """Supersede and amend what the row does, unless that is more trusted than it."""
    outranked = ", ".join(f"'{t}'" for t in _TRUST[: _TRUST.index(row["trust"]) + 1])
    older = f"scope = :scope AND id != :id AND {_CURRENT} AND trust IN ({outranked})"
    supersede = f"UPDATE memories SET superseded_by = :id, revision = {_NEXT} WHERE {older}"
    if row["about"]:
        connection.execute(f"{supersede} AND about = :about", row)
    if not fact:
        return
    names = {"id": row["id"], "scope": row["scope"]}
    for id in fact.replaces:
        connection.execute(f"{supersede} AND id = :old", names | {"old": id})
    for id in fact.amends:
        connection.execute(
            "UPDATE memory_facts SET amended_by = amended_by || ' ' || :id"
            f" WHERE memory_id IN (SELECT id FROM memories WHERE {older} AND id = :old)",
            names | {"old": id},
        )
    # What is said again is the latest word.
    connection.execute(
        "INSERT INTO memory_facts VALUES (:id, :scope, :standing, '', :quote)"
        " ON CONFLICT (memory_id) DO UPDATE SET standing = CASE WHEN :is_trusted = 1"
        " THEN :standing ELSE memory_facts.standing END,"
        " amended_by = CASE WHEN :is_trusted = 1 THEN '' ELSE memory_facts.amended_by END",
        names
        | {"standing": int(fact.standing), "quote": fact.quote and _no_nul(encodable(fact.quote))}
        | {"is_trusted": int(row["trust"] == "high")},
    )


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
