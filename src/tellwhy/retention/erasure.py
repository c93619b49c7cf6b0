"""Erase a run and every copy of its text, and say so in its chain."""

import json
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from tellwhy.errors import RunHeld, UsageError
from tellwhy.events.event import KINDS, BaseEvent, without_empty
from tellwhy.events.kinds import OPEN, TOMBSTONES, Erased, Tombstone
from tellwhy.events.pending import pending
from tellwhy.events.state import RunState
from tellwhy.gate.writer import EventWriter
from tellwhy.importers.otlp_receiver import SpanReceiver
from tellwhy.masking.masker import Masker
from tellwhy.memory.table import Table
from tellwhy.retention import signatures
from tellwhy.storage import conversation_keys, hash_chain
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json


def drop(
    store: Store,
    run_id: str,
    kind: type[Tombstone],
    signed: Json,
    *,
    only: Collection[int] | None = None,
    placeholders: Sequence[str] | None = None,
) -> None:
    """Of all its events and all its vault, unless some are named. Raises `RunHeld`."""
    lease = store.claim(run_id)
    try:
        rows = store.verified_rows(run_id)
        before = RunState.fold(hash_chain.decode_rows(rows))
        if before.status in OPEN or pending(before):
            raise RunHeld(f"Run {run_id} has just gone on, and is not over. Try again once it is.")
        facts: Json = {"through": len(rows)} if only is None else {"events": sorted(only)}
        if kind is Erased and only is None:
            facts |= without_empty(replaces=[event.seq for event in noted_tombstones(before)])
        writer = EventWriter(Masker({}))
        writer.follow(before, rows[-1].hash)
        writer.record(0, kind.of(facts, signed))
        (tombstone,) = writer.rows
        gone = hash_chain.dropped([*rows, tombstone])
        left = [row._replace(body=None) if row.seq in gone else row for row in rows]
        run = RunState.fold(hash_chain.decode_rows([*left, tombstone]))
        store.drop(lease, tombstone, gone, run, placeholders)
    finally:
        store.release(lease)


def noted_tombstones(run: RunState) -> list[BaseEvent]:
    return [one for one in run.annotations if one.kind in TOMBSTONES and "note" in one.body]


def is_erased(store: Store, run_id: str) -> bool:
    """Wholly, and not only where it showed another run's memory."""
    query = "SELECT facts FROM events WHERE run_id = ? AND kind = 'erased'"
    return any("through" in json.loads(row[0]) for row in store.select(query, run_id))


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


def erase(store: Store, erasure: Erasure, signed: Json, conversation: str | None) -> None:
    """Each part can be done again, so an erasure that was cut off is finished by repeating it."""
    runs = [*map(store.load, erasure.runs)]
    for run in (*runs, *map(store.load, erasure.recalled_by)):
        _check_over(run)
    # Once the runs are gone nothing says what to take out of a note, so a repeat keeps the first.
    for earlier in {one.body["note"] for run in runs for one in noted_tombstones(run)}:
        if "note" in signed and signatures.repeats(signed["note"], earlier):
            signed = signed | {"note": earlier}
    clean = signatures.cleaned(signed, runs, conversation)
    placeholders = [name for id in erasure.runs for name in store.vault.placeholders(id)]
    for id in erasure.recalled_by:  # other people's runs, which get no note
        only = _copies(store, id, erasure.memories)
        drop(store, id, Erased, {"by": clean["by"]}, only=only, placeholders=placeholders)
    Table(store.location).forget(erasure.memories)
    SpanReceiver(store).discard(erasure.runs)
    for run in runs:
        outdated = any(one.body["note"] != clean.get("note") for one in noted_tombstones(run))
        if outdated or not is_erased(store, run.id):
            drop(store, run.id, Erased, clean)
    keys = (run.start.facts.get("conversation") for run in runs)
    conversation_keys.forget(store, {*filter(None, keys)})


def _check_over(run: RunState) -> None:
    if run.status in OPEN:
        raise UsageError(
            f"Run {run.id} holds that text and is {run.status}, so nothing was erased. "
            f"Let it end, or: tellwhy cancel {run.id}"
        )
    if unknown := pending(run):
        raise UsageError(
            f"Run {run.id} has a call to {unknown.tool} of unknown outcome, so nothing was erased. "
            f"Find out, then: tellwhy resolve {unknown.id} --happened (or --not-happened) --by NAME"
        )


def _holders(
    store: Store, id: str, next_turns: Callable[[str], dict[str, str]]
) -> list[tuple[str, str]]:
    """A parent holds its child's task and answer. A later turn holds the conversation so far."""
    run = store.load(id)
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
        for row in store.verified_rows(id)
        if KINDS.get(row.kind, BaseEvent).quotes_context
        or any(map((row.body or "").__contains__, memories))
    }
