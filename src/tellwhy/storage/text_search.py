"""Find the runs that hold some words, in their summaries.

A run's words are saved when it ends or waits, and anew when it is erased or pruned. Those of a run
that is at work, or that format 1 recorded, are read from its events when they are needed.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from tellwhy.errors import RunDamaged
from tellwhy.storage import rollups, search_words
from tellwhy.storage.store import Store

_MOST_WORDS = 8
_FEW = 500  # runs, which are named by their ids so that the words are looked through only once
_ID_PREFIX = 4  # characters, as fewer would begin some run's id by chance
_AT_WORK = f"SELECT id, counted FROM summaries WHERE {rollups.OPEN} AND words = ''"
_OLD = "FROM summaries WHERE thread IS NULL"
# An erasure raises `counted`, so words that were read before it are not saved after it.
_SAVE = "UPDATE summaries SET words = ?, thread = ? WHERE id = ? AND counted = ?"


@dataclass(frozen=True)
class Condition:
    """A condition on the table `summaries`."""

    sql: str
    values: tuple[Any, ...] = ()

    @classmethod
    def among(cls, column: str, values: list[str]) -> "Condition":
        return cls(f"{column} IN ({', '.join('?' * len(values))})", (*values,)) if values else NONE

    @classmethod
    def all(cls, *each: "Condition") -> "Condition":
        return cls._joined(" AND ", each)

    @classmethod
    def any(cls, *each: "Condition") -> "Condition":
        return cls._joined(" OR ", [one for one in each if one != NONE] or [NONE])

    @classmethod
    def _joined(cls, sign: str, each: Sequence["Condition"]) -> "Condition":
        values = (value for one in each for value in one.values)
        return cls(sign.join(f"({one.sql})" for one in each), (*values,))


NONE = Condition("1 = 0")


def matching(store: Store, query: str) -> tuple[Condition, bool]:
    """Return what chooses the runs with all these words, and whether an id is only part of one.

    `A-100` finds `A-1001` only if no run has `A-100` itself.
    """
    if not (words := search_words.words_in(query)[:_MOST_WORDS]):
        return NONE, False
    named = _beginning_with(store, query)
    found = _narrowed(store, _has(words))
    exact, wholes = found, [*map(search_words.whole, words)]
    if found != NONE and wholes != words:
        exact = _narrowed(store, Condition.all(found, _has(wholes)))
    if exact == named == NONE:
        return found, found != NONE
    return Condition.any(exact, named), False


def catch_up(store: Store, seconds: float = inf) -> int:
    """Save the words that are missing, and return how many runs there was no time for."""
    deadline = time.monotonic() + seconds
    for id, counted in store.select(_AT_WORK):
        _save_words(store, id, counted)
    while rows := store.select(f"SELECT id, counted {_OLD} ORDER BY recorded_at DESC LIMIT 50"):
        if time.monotonic() > deadline:
            return int(store.select(f"SELECT count(*) {_OLD}")[0][0])
        for id, counted in rows:
            _save_words(store, id, counted)
    return 0


def _save_words(store: Store, id: str, counted: int) -> None:
    try:
        run = store.load_alone(id)
        words, thread = search_words.words_of(run), rollups.thread_of(run)
    except RunDamaged:  # it is still found by its id
        words, thread = " ", id
    with store.transaction() as connection:  # one row each, so that no writer can deadlock with it
        connection.execute(_SAVE, (words, thread, id, counted))


def _has(words: list[str]) -> Condition:
    """LIKE is quicker than `instr`, and a word has none of its wildcards."""
    return Condition.all(*(Condition("words LIKE ?", (f"%{word}%",)) for word in words))


def _beginning_with(store: Store, query: str) -> Condition:
    """Choose the runs whose own id begins so."""
    if len(start := query.lower()) < _ID_PREFIX:
        return NONE
    return _narrowed(store, Condition("id >= ? AND id < ?", (start, f"{start}~")))


def _narrowed(store: Store, condition: Condition) -> Condition:
    query = f"SELECT id FROM summaries WHERE {condition.sql} LIMIT {_FEW + 1}"
    ids = [row[0] for row in store.select(query, *condition.values)]
    return condition if len(ids) > _FEW else Condition.among("id", ids)
