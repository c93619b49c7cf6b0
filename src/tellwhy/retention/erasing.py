"""Erase a run, and follow its text to wherever the journal holds a copy."""

import json
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from tellwhy.core.errors import UsageError
from tellwhy.core.events import OPEN
from tellwhy.core.jsontext import Json
from tellwhy.interop.inbox import Inbox
from tellwhy.journal.store import Store
from tellwhy.memory.table import Table
from tellwhy.retention.dropping import drop, is_erased

_HOLD_WHAT_WAS_SHOWN = ("request", "cut", "cause", "reflection")


@dataclass(frozen=True)
class Erasure:
    runs: dict[str, str]  # each with how it came to hold the text
    memories: list[str]
    recalled_by: list[str]  # these lose what they were shown of those memories, and keep the rest


def erasure_of(store: Store, named: Iterable[str], conversation: str | None) -> Erasure:
    runs: dict[str, str] = {}
    ahead = deque((id, "named") for id in named)
    next_turns = cache(lambda key: dict(pairwise(reversed(store.conversation(key)))))
    while ahead:
        id, why = ahead.popleft()
        if id not in runs:
            runs[id] = why
            ahead += _holders(store, id, next_turns)
    memories = _memories(store, runs, conversation)
    query = "SELECT DISTINCT run_id, memory_id FROM recalls WHERE memory_id IS NOT NULL"
    shown = (run for run, memory in store.select(query) if memory in memories) if memories else ()
    return Erasure(runs, [*memories], [*dict.fromkeys(id for id in shown if id not in runs)])


def erase(store: Store, erasure: Erasure, signed: Json) -> None:
    """Each part can be done again, so an erasure that was cut off is finished by repeating it."""
    for id in (*erasure.runs, *erasure.recalled_by):
        if (status := store.checked(id).status) in OPEN:
            raise UsageError(
                f"Run {id} holds that text and is {status}, so nothing was erased. "
                f"Let it end, or: tellwhy cancel {id}"
            )
    placeholders = [name for id in erasure.runs for name in store.vault.placeholders(id)]
    for id in erasure.recalled_by:
        only = _copies(store, id, erasure.memories)
        drop(store, id, "erased", signed, only=only, placeholders=placeholders)
    Table(store.location).forget(erasure.memories)
    Inbox(store).discard(erasure.runs)
    for id in erasure.runs:
        if not is_erased(store, id):
            drop(store, id, "erased", signed)


def _holders(
    store: Store, id: str, next_turns: Callable[[str], dict[str, str]]
) -> list[tuple[str, str]]:
    """A parent holds its child's task and answer. A later turn holds the conversation so far."""
    run = store.checked(id)
    found = [(run.works_for, "parent")] if run.works_for else []
    query = "SELECT id, is_child + imported FROM summaries WHERE parent_id = ?"
    found += ((row[0], "child" if row[1] else "fork") for row in store.select(query, id))
    if (key := run.start.facts.get("conversation")) and (later := next_turns(key).get(id)):
        found.append((later, "later turn"))
    return found


def _memories(store: Store, runs: Iterable[str], conversation: str | None) -> dict[str, None]:
    """Also those that another run wrote first, and this one again."""
    query = "SELECT facts FROM events WHERE run_id = ? AND kind = 'remembered'"
    noted = (json.loads(row[0]) for id in runs for row in store.select(query, id))
    ids = [one["id"] for facts in noted for one in facts["memories"]]
    query = "SELECT id, source_run, conversation FROM memories WHERE source_run IS NOT NULL"
    for id, source, under in store.select(f"{query} OR conversation = ?", conversation):
        ids += [id] * (source in runs or (conversation is not None and under == conversation))
    return dict.fromkeys(ids)


def _copies(store: Store, id: str, memories: list[str]) -> set[int]:
    """The events that show one of the memories, or quote it as a source."""
    return {
        row.seq
        for row in store.undamaged(id)
        if row.kind in _HOLD_WHAT_WAS_SHOWN or any(map((row.body or "").__contains__, memories))
    }
