"""One scope's memories as arrays in this process, kept up to date with the table.

Each scope has its own, so neither a hit nor a word's rarity can cross from one to another.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tellwhy.errors import JournalError
from tellwhy.memory.embedder import Embedder, Floats
from tellwhy.memory.extract import speaker
from tellwhy.memory.table import PAGE, Table
from tellwhy.storage.db.connection import Record
from tellwhy.text.display import count
from tellwhy.text.json_text import Json

Places = NDArray[np.int64]

_K1, _B = 1.2, 0.5  # BM25's; memories are short, so their length counts for less than is usual


class _Page(NamedTuple):
    codes: NDArray[np.uint32]  # every use of a term, sorted
    rows: NDArray[np.int32]  # and the memory that it is in
    vectors: Floats  # a row of zeros where the embedder could not read the text


class Index:
    def __init__(self, table: Table, scope: str, embedder: Embedder | None) -> None:
        self.seqs: Places = np.zeros(0, np.int64)
        self.current = np.zeros(0, bool)
        self.groups: Places = np.zeros(0, np.int64)  # one for each conversation
        self.order: Places = np.zeros(0, np.int64)  # by group, and within one as they were added
        self.speakers: Places = np.zeros(0, np.int64)
        self._table = table
        self._scope = scope
        self._embedder = embedder
        self._revision = 0
        self._lengths: Floats = np.zeros(0, np.float32)
        self._pages: list[_Page] = []
        self._conversations: dict[str | int, int] = {}
        self._labels: list[tuple[str, str]] = []  # kind, and metadata as it is stored

    def refresh(self) -> None:
        if (revision := self._table.revision(self._scope)) == self._revision:
            return
        for rows in self._table.added(self._scope, int(self.seqs[-1]) if len(self.seqs) else 0):
            self._append(rows)
        self.current[np.isin(self.seqs, self._table.retired(self._scope, self._revision))] = False
        self.order = np.argsort(self.groups, kind="stable")
        self._revision = revision

    def allowed(self, kind: str | None, where: Json) -> NDArray[np.bool_]:
        if not (kind or where):
            return self.current
        matches = {
            label: kind in (None, label[0]) and matches_where(json.loads(label[1]), where)
            for label in set(self._labels)
        }
        fitting: NDArray[np.bool_] = np.fromiter(map(matches.__getitem__, self._labels), bool)
        return self.current & fitting

    def keywords(self, codes: Sequence[int]) -> tuple[Floats, Floats]:
        """Return each memory's BM25 score, and its share of the query's terms, by their rarity."""
        size, known = len(self.seqs), int(self.current.sum())
        scores, matched, asked = np.zeros(size, np.float32), np.zeros(size, np.float32), 0.0
        mean_length = max(float(self._lengths[self.current].mean()), 1)
        wanted = np.array(codes, np.uint32)
        spans = [
            (page, page.codes.searchsorted(wanted), page.codes.searchsorted(wanted, "right"))
            for page in self._pages
        ]
        for at in range(len(wanted)):
            uses = np.concatenate(
                [page.rows[starts[at] : ends[at]] for page, starts, ends in spans]
            )
            uses = uses[self.current[uses]]
            firsts = np.flatnonzero(np.diff(uses, prepend=-1))
            rows, times = uses[firsts], np.diff(firsts, append=len(uses))
            idf = np.log(1 + (known - max(len(rows), 1) + 0.5) / (max(len(rows), 1) + 0.5))
            damping = _K1 * (1 - _B + _B * self._lengths[rows] / mean_length)
            scores[rows] += idf * times * (_K1 + 1) / (times + damping)
            matched[rows] += 1 + idf  # a word that all of a few memories have still counts
            asked += 1 + idf
        return scores, matched / np.float32(asked or 1)

    def similarities(self, vector: Floats) -> Floats:
        """Return each memory's cosine similarity, or NaN if it has no vector."""
        if self._table.compares_vectors:
            return self._similarities_on_server(vector)
        # Not `@`, whose threads go on spinning and would slow the reranker that follows.
        found = np.concatenate([np.einsum("ij,j->i", page.vectors, vector) for page in self._pages])
        return np.where(found == 0, np.float32(np.nan), found)

    def _similarities_on_server(self, vector: Floats) -> Floats:
        assert self._embedder
        data = self._table.similarities(self._scope, self._embedder.name, _float16_bytes(vector))
        pairs = np.frombuffer(data, [("seq", ">i8"), ("similarity", ">f8")])
        pairs = pairs[pairs["seq"] <= self.seqs[-1]]  # others have come since the refresh
        found = np.full(len(self.seqs), np.nan, np.float32)
        found[self.seqs.searchsorted(pairs["seq"])] = pairs["similarity"]
        return found

    def _append(self, rows: list[Record]) -> None:
        lengths = np.array([len(row["terms"]) // 4 for row in rows])
        codes = np.frombuffer(b"".join(row["terms"] for row in rows), "<u4")
        places = np.arange(len(self.seqs), len(self.seqs) + len(rows), dtype=np.int32)
        page = _Page(codes, np.repeat(places, lengths), self._vectors(rows))
        if self._pages and len(self._pages[-1].vectors) + len(rows) <= PAGE:
            pairs = zip(self._pages.pop(), page, strict=True)
            page = _Page._make(map(np.concatenate, pairs))
        order = np.argsort(page.codes, kind="stable")
        self._pages.append(_Page(page.codes[order], page.rows[order], page.vectors))
        names = self._conversations
        groups = [names.setdefault(row["conversation"] or row["seq"], len(names)) for row in rows]
        self.seqs = np.append(self.seqs, [row["seq"] for row in rows])
        self.current = np.append(self.current, [bool(row["current"]) for row in rows])
        self.groups = np.append(self.groups, groups)
        self.speakers = np.append(self.speakers, [speaker(row["text"]) for row in rows])
        self._lengths = np.append(self._lengths, lengths.astype(np.float32))
        self._labels += ((row["kind"], row["metadata"]) for row in rows)

    def _vectors(self, rows: list[Record]) -> Floats:
        """Return the rows' vectors. Those of another model cannot be compared, so are made anew."""
        if not (embedder := self._embedder):
            return np.zeros((len(rows), 0), np.float32)
        stale = [row for row in rows if row["embedder"] != embedder.name and row["current"]]
        others = sorted({row["embedder"] for row in stale} - {None})
        if others or len(stale) > 100:
            was = f", which were embedded with {' and '.join(others)}" if others else ""
            memories = count(len(stale), "memory")
            logging.getLogger("tellwhy").warning("%s embeds %s%s.", embedder.name, memories, was)
        made = map(vector_bytes, embedder.embed([row["text"] for row in stale]))
        fresh = dict(zip((row["seq"] for row in stale), made, strict=True))
        if fresh:
            with suppress(JournalError):  # a journal that cannot be written can still be searched
                self._table.set_vectors(embedder.name, fresh)
        if self._table.compares_vectors:
            return np.zeros((len(rows), 0), np.float32)
        blank = bytes(2 * embedder.size)
        data = (fresh.get(row["seq"], row["current"] and row["vector"]) or blank for row in rows)
        return np.frombuffer(b"".join(data), "<f2").reshape(len(rows), -1).astype(np.float32)


def vector_bytes(vector: Floats | None) -> bytes | None:
    return None if vector is None else _float16_bytes(vector)


def _float16_bytes(vector: Floats) -> bytes:
    return vector.astype("<f2").tobytes()


def matches_where(metadata: Json, where: Json) -> bool:
    return all(key in metadata and metadata[key] == value for key, value in where.items())
