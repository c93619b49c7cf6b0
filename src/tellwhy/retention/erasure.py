"""Erase a run and every copy of its text, and say so in its chain."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from tellwhy.errors import RunHeld, UsageError
from tellwhy.events.event import KINDS, BaseEvent
from tellwhy.events.kinds import OPEN, Erased, MemoriesSaved, Tombstone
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
from tellwhy.text.recorded import english


@dataclass(frozen=True)
class Erasure:
    runs: dict[str, str]  # each with how it came to hold the text
    memories: list[str]
    recalled_by: list[str]  # these lose what they were shown of those memories, and keep the rest


def drop(
    store: Store,
    run_id: str,
    kind: type[Tombstone],
    signed: Json,
    *,
    only: Collection[int] | None = None,
    placeholders: Sequence[str] | None = None,
    keeps_files: bool = False,
) -> None:
    """Delete a run's bodies and originals, or those named, and append a tombstone.

    Raises `RunHeld` if the run is not over.
    """
    lease = store.claim(run_id)
    try:
        rows = store.verified_rows(run_id)
        before = RunState.fold(hash_chain.decode_rows(rows))
        if before.status in OPEN or pending(before):
            raise RunHeld(
                english(
                    "error",
                    "Run {run_id} has just gone on, and is not over. Try again once it is.",
                    run_id=run_id,
                )
            )
        if only is None:
            replaced = [one.seq for one in _with_notes(before)] if kind is Erased else []
            event = kind(through=len(rows), replaces=replaced)
        else:
            event = kind.of({"events": sorted(only)}, {})  # stored even if there are none
        writer = EventWriter(Masker({}))
        writer.follow(before, rows[-1].hash)
        writer.record(0, event.replace(body=signed))
        (tombstone,) = writer.rows
        gone = hash_chain.dropped_seqs([*rows, tombstone])
        left = [row._replace(body=None) if row.seq in gone else row for row in rows]
        run = RunState.fold(hash_chain.decode_rows([*left, tombstone]))
        store.drop_bodies(
            lease, tombstone, gone, run, placeholders, with_files=only is None and not keeps_files
        )
    finally:
        store.release(lease)


def is_erased(store: Store, run_id: str) -> bool:
    """Tell whether a run was erased wholly, and not only where it showed another run's memory."""
    query = """SELECT 1 FROM events WHERE run_id = ? AND kind = 'erased'
        AND json_extract(facts, '$.through') IS NOT NULL"""
    return bool(store.select(query, run_id))


def plan_erasure(store: Store, named: Iterable[str], conversation: str | None) -> Erasure:
    """Find all that holds the text of the named runs: other runs, and memories."""
    runs: dict[str, str] = {}
    memories: dict[str, None] = {}  # an ordered set
    ahead = deque((id, "named") for id in named)
    next_turns = cache(lambda key: dict(pairwise(reversed(store.conversation(key)))))
    while ahead:
        id, why = ahead.popleft()
        if id not in runs:
            runs[id], run = why, store.load(id)
            ahead += _holders(store, run, next_turns)
            # Also those that another run wrote first, and this one again.
            saved = (one["id"] for event in run.noted(MemoriesSaved) for one in event.memories)
            memories |= dict.fromkeys(saved)
    query = """SELECT id, source_run, conversation FROM memories
        WHERE source_run IS NOT NULL OR conversation = ?"""
    for id, source, under in store.select(query, conversation):
        if source in runs or (conversation is not None and under == conversation):
            memories[id] = None
    query = "SELECT DISTINCT run_id, memory_id FROM recalls WHERE memory_id IS NOT NULL"
    recalls = store.select(query) if memories else []
    others = (id for id, memory in recalls if memory in memories and id not in runs)
    return Erasure(runs, [*memories], [*dict.fromkeys(others)])


def erase(store: Store, erasure: Erasure, signed: Json, conversation: str | None) -> None:
    """Carry out an erasure. Each part can be done again, so repeat one that was cut off."""
    runs = [*map(store.load, erasure.runs)]
    for run in (*runs, *map(store.load, erasure.recalled_by)):
        _check_over(run)
    # Once the runs are gone nothing says what to take out of a note, so a repeat keeps the first.
    for earlier in {one.note or "" for run in runs for one in _with_notes(run)}:
        if "note" in signed and signatures.repeats(signed["note"], earlier):
            signed = signed | {"note": earlier}
    clean = signatures.clean(signed, runs, conversation)
    placeholders = [name for id in erasure.runs for name in store.vault.placeholders(id)]
    for id in erasure.recalled_by:  # other people's runs, which get no note
        only = _copies(store, id, erasure.memories)
        drop(store, id, Erased, {"by": clean["by"]}, only=only, placeholders=placeholders)
    Table(store.location).forget(erasure.memories)
    SpanReceiver(store).discard(erasure.runs)
    for run in runs:
        outdated = any(one.note != clean.get("note") for one in _with_notes(run))
        if outdated or not is_erased(store, run.id):
            drop(store, run.id, Erased, clean)
    keys = (run.start.conversation_key for run in runs)
    conversation_keys.forget(store, {*filter(None, keys)})


def _with_notes(run: RunState) -> list[Tombstone]:
    return [one for one in run.noted(Tombstone) if one.note is not None]


def _check_over(run: RunState) -> None:
    if run.status in OPEN:
        raise UsageError(
            english(
                "error",
                "Run {id} holds that text and is {status:status}, so nothing was erased. Let "
                "it end, or: tellwhy cancel {id}",
                id=run.id,
                status=run.status,
            )
        )
    if unknown := pending(run):
        raise UsageError(
            english(
                "error",
                "Run {id} has a call to {tool} of unknown outcome, so nothing was erased. "
                "Find out, then: tellwhy resolve {approval} --happened (or --not-happened) "
                "--by NAME",
                id=run.id,
                tool=unknown.tool,
                approval=unknown.id,
            )
        )


def _holders(
    store: Store, run: RunState, next_turns: Callable[[str], dict[str, str]]
) -> list[tuple[str, str]]:
    """Find the runs that hold this one's text: its parent, children, forks and next turn."""
    found = [(run.works_for, "parent")] if run.works_for else []
    query = "SELECT id, is_child + imported FROM summaries WHERE parent_id = ?"
    found += ((row[0], "child" if row[1] else "fork") for row in store.select(query, run.id))
    if key := run.start.conversation_key:
        # An earlier turn that was resumed after this one has seen its text too.
        successors = (store.successor(run.id, launch.seq) for launch in run.launches)
        found += ((id, "later turn") for id in (next_turns(key).get(run.id), *successors) if id)
    return found


def _copies(store: Store, id: str, memories: list[str]) -> set[int]:
    """Find the events that show one of the memories, or quote it as a source."""
    return {
        row.seq
        for row in store.verified_rows(id)
        if KINDS.get(row.kind, BaseEvent).quotes_context
        or any(memory in (row.body or "") for memory in memories)
    }
