"""`Memory`: store texts, and find those that bear on a question."""

import copy
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, get_args

from tellwhy.errors import JournalError, UsageError
from tellwhy.events.memories import DEFAULT_SCOPE, LONGEST, Entry, Hit, Kind, Trust
from tellwhy.memory import entities, facts, model_cache, recall
from tellwhy.memory.embedder import EmbedFunction, OwnEmbedder
from tellwhy.memory.index import Index, matches_where, vector_bytes
from tellwhy.memory.ranking import Ranking
from tellwhy.memory.table import Table
from tellwhy.storage.db.location import Db, Location, locate
from tellwhy.text.display import checked_name
from tellwhy.text.json_text import Json, encodable, plain_mapping
from tellwhy.threads import after_fork

_SCOPES_HELD = 64  # whose indexes stay in this process


class Memory:
    """Long-term memories, in the journal's database. A scope's are never found from another.

    `embedder` and `reranker` are repositories on Hugging Face, or folders. None does without.
    An `embedder` may also be a function from a list of texts to their vectors.
    """

    def __init__(
        self,
        db: Db | None = None,
        *,
        embedder: str | EmbedFunction | None = model_cache.EMBEDDER,
        reranker: str | None = model_cache.RERANKER,
    ) -> None:
        self._embedder = (
            lru_cache(partial(OwnEmbedder, embedder))
            if callable(embedder)
            else partial(model_cache.embedder, embedder)
        )
        self._reranker = reranker
        self._open(locate(db))

    def add(
        self,
        text: str,
        scope: str = DEFAULT_SCOPE,
        conversation: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        kind: Kind | None = None,
        about: str | None = None,
        trust: Trust = "high",
        standing: bool | None = None,
        values: Iterable[tuple[str, str, str]] = (),
    ) -> str:
        """Store a memory, and return its id. A duplicate returns that of the first.

        Memories that are added in turn under one `conversation` are neighbours. One with the same
        `about` as an older one supersedes it; a plain fact such as "My address is …" needs none.
        A `standing` one is shown in every run, as by default a fact about the user is. Each of
        `values` is an entity, one of its attributes and the value that this memory gives it.
        """
        if not isinstance(text, str) or not text.strip():
            raise UsageError("A memory is a text, and not an empty one.")
        if len(text) > LONGEST:
            raise UsageError(
                f"A memory has at most {LONGEST:,} characters, and this has {len(text):,}. "
                "Add it in parts, under one conversation."
            )
        text, scope = encodable(text), checked_name(scope, "scope")
        about = None if about is None else checked_name(about, "about")
        kind = kind and _one_of(kind, Kind, "kind")
        trust, metadata = _one_of(trust, Trust, "trust"), plain_mapping(metadata, "metadata")
        if conversation is not None:
            conversation = checked_name(conversation, "conversation")
        given = facts.Given(text, kind, trust, metadata, conversation, about, standing)
        draft = facts.draft_of(given, [*map(_value, values)], partial(self._table.facts, scope))
        embedder = self._embedder()
        vector = vector_bytes(embedder.embed([text])[0]) if embedder else None
        return self._table.add(scope, draft, embedder.name if embedder else None, vector)

    def search(
        self,
        query: str,
        scope: str = DEFAULT_SCOPE,
        k: int = 5,
        *,
        kind: Kind | None = None,
        where: Mapping[str, Any] | None = None,
        rerank: bool = True,
        threshold: bool = True,
    ) -> list[Hit]:
        """Find up to `k` relevant memories, best first, of those whose metadata include `where`.

        Without the `threshold`, the best are returned however unrelated they are.
        """
        hits = self._search(query, scope, k, kind, where, rerank=rerank, threshold=threshold)
        self._count_access([hit.id for hit in hits])
        return hits

    def entity(self, name: str, scope: str = DEFAULT_SCOPE) -> Json:
        """Return what is known of a customer, an order, the "user" or the like.

        Each of its `attributes` has its values, newest first, and `named_by` are the entities
        that have it as a value. Each value tells its memory, source and trust.
        """
        name, scope = checked_name(name, "name"), checked_name(scope, "scope")
        if not (self._table.exists() and self._table.has_facts):
            return {"name": name, "attributes": {}, "named_by": []}
        return entities.describe(self._table, scope, name)

    def get(self, id: str) -> Entry:
        """Return a memory, even one that was superseded, or what is left of a forgotten one."""
        if not (entry := self._table.entry(str(id))):
            raise UsageError(f"There is no memory {id!r}. `tellwhy memory list` lists them.")
        return entry

    def entries(
        self,
        scope: str | None = None,
        *,
        kind: Kind | None = None,
        limit: int = 50,
        past: bool = False,
    ) -> list[Entry]:
        """List one scope or all, newest first. With `past`, the superseded and forgotten too."""
        scope = None if scope is None else checked_name(scope, "scope")
        kind = kind and _one_of(kind, Kind, "kind")
        return self._table.newest(scope, kind, _how_many(limit, "limit"), bool(past))

    def forget(self, id: str) -> None:
        """Erase a memory for good. Runs that were shown it keep what they were shown."""
        self._table.forget([self.get(id).id])

    def uses(self, id: str) -> list[Json]:
        """List each time that a run recalled it, with the calls that took a value from it."""
        return self._table.uses(self.get(id).id)

    def __repr__(self) -> str:
        return f"Memory({str(self._table.location)!r})"

    def _search(
        self,
        query: str,
        scope: str,
        k: int,
        kind: Kind | None,
        where: Mapping[str, Any] | None,
        *,
        rerank: bool,
        threshold: bool,
        standing: Sequence[Entry] = (),
        names: Sequence[str] = (),
    ) -> list[Hit]:
        if not isinstance(query, str):
            raise UsageError(f"A query is a text, not a {type(query).__name__}.")
        k = _how_many(k, "k")
        scope, wanted = checked_name(scope, "scope"), plain_mapping(where, "where")
        kind = kind and _one_of(kind, Kind, "kind")
        half = LONGEST // 4  # of a long request, the beginning and the end say what it is about
        query = query[:half] + query[half:][-half:]
        k = k if any(map(str.isalnum, query)) else 0
        if not ((k or standing) and self._table.revision(scope)):
            return []
        embedder = self._embedder()
        reranker = model_cache.reranker(self._reranker) if rerank and embedder else None
        with self._lock:
            index = self._index(scope)
            index.refresh()
            ranking = Ranking(index, query, embedder, kind, wanted, names)
            always = self._table.seqs_of([one.id for one in standing])
            hits = ranking.best(self._table, k, reranker, threshold, always)
        hits = recall.newer_first(hits, partial(self._amendments, where=wanted))
        return hits if standing else hits[:k]

    def _recall(
        self,
        query: str,
        scope: str,
        k: int,
        where: Json,
        *,
        seen: Collection[str],
        standing_tokens: int = 0,
        names: Sequence[str] = (),
        lessons: bool = False,
        rerank: bool = True,
    ) -> list[Json]:
        """Return what a run is to be shown besides those that it has `seen`."""
        known = self._table.facts(scope) if standing_tokens else []
        fitting = [one for one in known if one.standing and matches_where(one.metadata, where)]
        standing = recall.within_budget(fitting, standing_tokens)
        hits = self._search(
            *(query, scope, k and k + len(seen), "skill" if lessons else None, where),
            rerank=rerank,
            threshold=not lessons,
            standing=standing,
            names=() if rerank else names,
        )
        shown = [recall.as_shown(hit) for hit in hits if hit.id not in seen]
        named = (self.entity(name, scope) for name in names if k)
        shown = recall.with_entities(shown if standing else shown[:k], named, seen)
        shown = [
            one for one in shown if not where or matches_where(self.get(one["id"]).metadata, where)
        ]
        self._count_access([one["id"] for one in shown])
        return shown

    def _amendments(self, entry: Entry, where: Json) -> list[Entry]:
        found = []
        for newer in map(self._table.entry, entry.amended_by):
            while newer and newer.superseded_by:
                newer = self._table.entry(newer.superseded_by)
            if newer and not newer.forgotten_at and matches_where(newer.metadata, where):
                found.append(newer)
        return found

    def _count_access(self, ids: Sequence[str]) -> None:
        if ids:
            with suppress(JournalError):  # a journal that cannot be written can still be searched
                self._table.count_access(ids)

    def _open(self, location: Location) -> None:
        self._table = Table(location)
        self._unload()
        after_fork(self, Memory._unload)  # another thread may have been changing an index

    def _unload(self) -> None:
        table, embedder = self._table, self._embedder
        self._lock = threading.Lock()
        self._index = lru_cache(_SCOPES_HELD)(lambda scope: Index(table, scope, embedder()))

    def _moved(self, location: Location) -> "Memory":
        moved = copy.copy(self)
        moved._open(location)
        return moved


def _one_of(given: Any, choices: Any, setting: str) -> Any:
    if given not in get_args(choices):
        raise UsageError(f"{setting} is one of {', '.join(get_args(choices))}, not {given!r}.")
    return given


def _value(given: Any) -> entities.Value:
    if not (isinstance(given, tuple | list) and len(given) == 3 and all(map(str, given))):
        raise UsageError(f"Each of values is (entity, attribute, value), not {given!r}.")
    return entities.Value(str(given[0]), str(given[1]), str(given[2]))


def _how_many(given: int, setting: str) -> int:
    if type(given) is not int or given < 0:
        raise UsageError(f"{setting} is a whole number of memories, not {given!r}.")
    return min(given, 2**31)
