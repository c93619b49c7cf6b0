"""Score a scope's memories against a query, and keep those that are relevant.

Scores are standardised and added, since fusing their ranks does worse than keywords alone.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tellwhy.events.memories import Entry, Hit
from tellwhy.memory.classifier import reader
from tellwhy.memory.embedder import Embedder, Floats
from tellwhy.memory.extract import shared_words, term_code, terms
from tellwhy.memory.index import Index
from tellwhy.memory.table import Table
from tellwhy.memory.vocabulary import gist, same_person
from tellwhy.text.json_text import Json

if TYPE_CHECKING:
    from tellwhy.memory.encoders import Reranker

_MEANING = 1.2  # the weight of vectors, where keywords have 1
_NEIGHBOURS = (0.5, 0.4)  # of the best memory one and two turns away
_CONVERSATION = 0.5  # of its best memory
_SPEAKER = 3  # for what was said by someone whom the query names
_RERANKER = 0.8  # for each unit of log odds
_TRUST = {"high": 0, "medium": -0.3, "low": -0.8}
_AGE, _HALF_LIFE = -0.6, 180  # the most that age takes off, and the days in which it takes half
_TOPIC = 2.5  # for a standing fact on the query's topic, and as much again for its person
_SUBJECT = 5  # for one whose subject is the query's, by their meaning
_RERANKED = 30  # memories
_RERANKED_BYTES = 10_000  # so that long memories do not take seconds
_LEAD_IN = 120  # bytes
_MOST_TERMS = 256

_ENOUGH_WORDS = 0.5  # of the query, to be relevant by words alone
_SOME_WORDS = 0.25  # the same, with no vector to go by
_CHANCE, _CHANCE_PER_DECADE = 3.2, 0.5  # standard deviations of similarity
_WORDS_HELP = 2.5  # standard deviations of similarity that all of the query's words are worth


@dataclass
class _Candidate:
    place: int
    entry: Entry
    parts: dict[str, float]
    relevant: bool
    odds: float | None = None

    @property
    def score(self) -> float:
        return sum(self.parts.values())


class Ranking:
    """One search."""

    def __init__(
        self,
        index: Index,
        query: str,
        embedder: Embedder | None,
        kind: str | None,
        where: Json,
        names: Sequence[str] = (),
    ) -> None:
        """A memory that has one of the `names` is relevant, however long the query."""
        self._names = names
        self._index = index
        self._query = query
        self._embedder = embedder
        self._read = reader(embedder)
        self._allowed = allowed = index.allowed(kind, where)
        self._parts: dict[str, Floats] = {}
        if not allowed.any():
            return
        codes = [*map(term_code, dict.fromkeys(terms(query)))][:_MOST_TERMS]
        keywords, self._coverage = index.keywords(codes)
        self._parts["keywords"] = _z_scores(keywords, allowed)
        vector = embedder.embed([query])[0] if embedder else None
        self._similarity = np.full(len(allowed), np.nan, np.float32)
        if vector is not None:
            self._similarity = index.similarities(vector)
            self._parts["meaning"] = _MEANING * _z_scores(self._similarity, allowed)
        own = np.where(allowed, sum(self._parts.values()), 0).astype(np.float32)
        self._parts["neighbours"] = self._from_neighbours(own, _NEIGHBOURS)
        self._parts["conversation"] = _CONVERSATION * self._best_of_group(own)
        self._parts["speaker"] = np.where(np.isin(index.speakers, codes), np.float32(_SPEAKER), 0)

    def best(
        self,
        table: Table,
        k: int,
        reranker: "Reranker | None",
        threshold: bool,
        standing: Collection[int] = (),
    ) -> list[Hit]:
        """Return up to `k` hits, and among them also the memories whose seq is in `standing`."""
        if not self._parts:
            return []
        total = np.where(self._allowed, sum(self._parts.values()), -np.inf)
        size = min(max(_RERANKED, 2 * k), int(self._allowed.sum()))
        places = np.argpartition(-total, size - 1)[:size]
        always = self._index.seqs.searchsorted(sorted(standing))
        always = always[always < len(total)]
        places = np.union1d(places, always[self._allowed[always]])
        places = places[np.lexsort((-places, -total[places]))]  # of equals, the newest
        relevant = self._relevant()
        candidates = [
            _Candidate(at, entry, {n: float(p[at]) for n, p in self._parts.items()}, relevant[at])
            for at, entry in zip(
                places, table.entries_at(self._index.seqs[places].tolist()), strict=True
            )
        ]
        if reranker:
            self._rerank(candidates, reranker, table)
        self._read([one.entry.text for one in candidates if one.entry.standing])  # in one batch
        for one in candidates:
            one.parts |= {
                name: value for name, value in self._own_parts(one.entry).items() if value
            }
        distinct: dict[str, _Candidate] = {}
        for one in sorted(candidates, key=lambda one: -one.score):
            retired = one.entry.forgotten_at or one.entry.superseded_by  # a moment ago
            if retired or one.entry.content_hash in distinct:
                continue
            if one.place in always:
                distinct[one.entry.content_hash] = one
            elif k and (one.relevant or not threshold):
                distinct[one.entry.content_hash], k = one, k - 1
        return [*map(self._hit, distinct.values())]

    def _own_parts(self, entry: Entry) -> dict[str, float]:
        age = datetime.now(UTC) - datetime.fromisoformat(entry.created_at)
        parts = {
            "trust": _TRUST[entry.trust],
            "age": _AGE * (1 - 0.5 ** (max(age.days, 0) / _HALF_LIFE)),
        }
        if entry.standing:
            asked, known = gist(self._query), gist(entry.text)
            whose = bool(asked.people) if same_person(asked, known) else -0.5
            parts["topic"] = _TOPIC * (bool(asked.topics & known.topics) + whose)
            of_query, of_fact = self._read([self._query, entry.text])
            if of_query and of_fact:
                parts["topic"] += _SUBJECT * float(of_query.subject @ of_fact.subject)
        return parts

    def _relevant(self) -> NDArray[np.bool_]:
        """Find the relevant memories by absolute measures, since some memory is always the best."""
        unread = np.isnan(self._similarity)
        found = self._coverage >= np.where(unread, _SOME_WORDS, _ENOUGH_WORDS)
        if self._embedder and not unread.all():
            usual, spread = self._embedder.baseline
            # Among more memories, one is more likely to seem similar by chance.
            by_chance = _CHANCE + _CHANCE_PER_DECADE * math.log10(self._allowed.sum())
            z_score = (self._similarity - usual) / spread + _WORDS_HELP * self._coverage
            found |= z_score >= by_chance
        for name in self._names:
            if codes := [*map(term_code, dict.fromkeys(terms(name)))]:
                found |= self._index.keywords(codes)[1] > 0.999
        found &= self._allowed
        # What is said around a relevant turn belongs to it.
        return found | (self._from_neighbours(found.astype(np.float32), (1, 1)) > 0)

    def _rerank(self, candidates: list[_Candidate], reranker: "Reranker", table: Table) -> None:
        texts = [self._with_lead_in(one, table) for one in candidates[:_RERANKED]]
        sizes = np.cumsum([len(text.encode()) for text in texts])
        reranked = candidates[: max(int(sizes.searchsorted(_RERANKED_BYTES)), 2)][:_RERANKED]
        odds = reranker.score(self._query, texts[: len(reranked)])
        if not (known := [value for value in odds if value is not None]):
            return
        for one, value in zip(reranked, odds, strict=True):
            # What it cannot read keeps its place, and what it has not read stays below.
            middle = float(np.median(known)) if value is None else value
            one.odds, one.parts["reranker"] = value, _RERANKER * (middle - min(known))
            one.relevant |= value is not None and value > 0

    def _with_lead_in(self, one: _Candidate, table: Table) -> str:
        """Return its text after the end of the turn before, without which a reply means little."""
        groups = self._index.groups
        earlier = np.flatnonzero(groups[: one.place] == groups[one.place])[-1:]
        before = table.entries_at(self._index.seqs[earlier[self._allowed[earlier]]].tolist())
        lead = (entry.text.encode()[-_LEAD_IN:].decode(errors="ignore") for entry in before)
        return "\n".join([*lead, one.entry.text])

    def _from_neighbours(self, scores: Floats, weights: tuple[float, ...]) -> Floats:
        order = self._index.order
        inline, groups = scores[order], self._index.groups[order]
        best = np.zeros(len(order), np.float32)
        for distance, weight in enumerate(weights, 1):
            near = (groups[distance:] == groups[:-distance]) * np.float32(weight)
            np.maximum(best[distance:], near * inline[:-distance], out=best[distance:])
            np.maximum(best[:-distance], near * inline[distance:], out=best[:-distance])
        restored = np.empty_like(best)
        restored[order] = best
        return restored

    def _best_of_group(self, scores: Floats) -> Floats:
        order, groups = self._index.order, self._index.groups
        starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        best: Floats = np.maximum.reduceat(scores[order], starts)[groups]
        return best

    def _hit(self, one: _Candidate) -> Hit:
        words = ", ".join(shared_words(self._query, one.entry.text)[:8])
        similarity = float(self._similarity[one.place])
        notes = {
            "keywords": words or "none in common",
            "meaning": "unreadable" if math.isnan(similarity) else f"similarity {similarity:.2f}",
            "reranker": "unreadable" if one.odds is None else f"log odds {one.odds:.1f}",
        }
        parts = {name: round(value, 2) + 0.0 for name, value in one.parts.items()}
        reasons = [
            f"{name} {value:+.2f}" + (f" ({notes[name]})" if name in notes else "")
            for name, value in parts.items()
            if value or name in notes
        ]
        why = ", ".join(reasons) + ("" if "meaning" in parts else "; keywords only")
        return Hit(**vars(one.entry), score=round(sum(parts.values()), 2), parts=parts, why=why)


def _z_scores(scores: Floats, allowed: NDArray[np.bool_]) -> Floats:
    """Standardise scores. NaN counts as average, and among equal scores a match counts 1."""
    known = allowed & ~np.isnan(scores)
    if not (known.any() and np.ptp(some := scores[known])):
        return (known & (scores > 0)).astype(np.float32)
    return np.where(known, (scores - some.mean()) / some.std(), 0).astype(np.float32)
