"""Runs' events by their ids: from the journal, or as a recording or a later turn has kept them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tellwhy.events.event import BaseEvent
from tellwhy.events.kinds import (
    Attempt,
    CauseTested,
    Launch,
    MemoriesRecalled,
    RequestKept,
    RequestSent,
    RunStarted,
    TurnsKept,
    decode,
)
from tellwhy.events.state import RunState
from tellwhy.storage.hash_chain import decode_rows
from tellwhy.storage.request_diffs import whole_request
from tellwhy.storage.store import Store, damage_named
from tellwhy.text.json_text import Json

After = dict[str, int]  # runs, each up to a seq; the first is the one that came just before

_TURN = """SELECT run_id FROM events WHERE json_extract(facts, '$.conversation') = ?
    AND kind = 'run_started' AND json_extract(facts, '$.turn') = ?"""
_WHOLE = 2**31


class Part(NamedTuple):
    """A run up to some event, and what it went on from. Only the run just before has an `after`."""

    events: list[BaseEvent]
    after: After | None


class Records:
    """`adjust` is applied to each run that is folded, as a backtest does with its verdicts."""

    def __init__(
        self, store: Store | None, adjust: Callable[[RunState], None] = lambda _: None
    ) -> None:
        self.store = store
        self._adjust = adjust
        self._kept: dict[str, list[BaseEvent]] = {}

    def add_entries(self, entries: Iterable[Json], run_id: str = "") -> None:
        """Take in events as `entries_of` writes them. `run_id` is that of those that name none."""
        runs = defaultdict(list)
        for entry in entries:
            event = decode(entry["kind"], entry["facts"], entry["body"])
            event.placed(entry.get("run_id", run_id), entry["seq"], entry["time"], entry["step"])
            runs[event.run_id].append(event)
        self._kept |= runs

    def add_kept_by(self, events: Iterable[BaseEvent]) -> None:
        """Take in the pruned turns that a run has kept."""
        for event in events:
            if isinstance(event, TurnsKept):
                self.add_entries(event.events)

    def is_kept(self, run_id: str) -> bool:
        return run_id in self._kept

    def events(self, run_id: str) -> list[BaseEvent]:
        """Return a run's verified events, or none if there is no such run."""
        if run_id in self._kept or not self.store:
            return self._kept.get(run_id, [])
        events = decode_rows(self.store.verified_rows(run_id))
        self.add_kept_by(events)
        kept = {one.request_seq: one.request for one in events if isinstance(one, RequestKept)}
        return [_whole(one, kept[one.seq]) if one.seq in kept else one for one in events]

    def events_with_whole_requests(self, run_id: str) -> list[BaseEvent]:
        """As `events`, but no request among them refers to that of an earlier turn."""
        events_of = cache(self.events)
        return [
            _whole(one, whole_request(one, events_of))
            if isinstance(one, RequestSent) and one.base_run
            else one
            for one in events_of(run_id)
        ]

    def fold(self, events: Sequence[BaseEvent]) -> RunState:
        """Fold a run's events, with its children and the originals of its masked values."""
        with damage_named(events[0].run_id):
            run = RunState.fold(events)
        for id in filter(None, (call.child for call in run.calls.values())):
            if theirs := self.events(id):
                run.children[id] = self.fold(theirs)
        if self.store and run.may_have_originals:
            run.originals.update(self.store.vault.originals(run.id))
        self._adjust(run)
        return run

    def parts(self, after: After) -> Iterator[Part]:
        """Yield the conversation up to `after`, the latest part first, back to any erasure."""
        while after:
            (head, seq), *others = after.items()
            for id, upto in reversed(others):
                if events := self._up_to(id, upto):
                    yield Part(events, None)
            if not (events := self._up_to(head, seq)):
                return
            after = self.before(events)
            yield Part(events, after)

    def before(self, events: Sequence[BaseEvent]) -> After:
        """Return what the latest stretch of a run's events went on from."""
        for event in reversed(events):
            if isinstance(event, Launch) and event.after:
                return event.after
        start = events[0]
        # A turn of format 1 has a copy of the messages, and does not name the turn before it.
        if self.store and isinstance(start, RunStarted) and start.history and start.turn:
            rows = self.store.select(_TURN, start.conversation_key, start.turn - 1)
            return {row[0]: _WHOLE for row in rows}
        return {}

    def to_keep(self, run_ids: Iterable[str]) -> list[BaseEvent]:
        """Return the least of these turns and their children that later ones need."""
        found: list[BaseEvent] = []
        for id in run_ids:
            events = self.events(id)
            found += map(_reduced, events)
            found += self.to_keep(self.fold(events).children)
        return found

    def _up_to(self, run_id: str, seq: int) -> list[BaseEvent]:
        events = [event for event in self.events(run_id) if event.seq <= seq]
        is_kept = events and isinstance(events[0], RunStarted) and events[0].manifest
        return events if is_kept else []


def entries_of(events: Iterable[BaseEvent], run_id: str = "") -> Iterator[Json]:
    """Write what a replay needs of some events. Those of other runs than `run_id` name theirs."""
    for event in events:
        # What a test has spent counts towards the run's limits.
        needed = event.is_replayed or (isinstance(event, CauseTested) and event.in_run)
        if not needed or (isinstance(event, Attempt) and event.purpose):
            continue
        unneeded = {field.key for field in event.fields.values() if not field.replayed}
        facts, body = (
            {key: value for key, value in part.items() if key not in unneeded}
            for part in (event.facts, event.body)
        )
        place = {"seq": event.seq, "time": event.time}
        place |= {} if event.run_id == run_id else {"run_id": event.run_id}
        yield {"step": event.step, "kind": event.kind, "facts": facts, "body": body, **place}


def _reduced(event: BaseEvent) -> BaseEvent:
    """Leave out the tools, and the memories, which erasing one would not find in such a copy."""
    if isinstance(event, MemoriesRecalled):
        return event.replace(body={"query": "", "memories": [{} for _ in event.memories]})
    if isinstance(event, Launch) and (manifest := event.body.get("manifest")):
        few = {key: manifest[key] for key in ("models", "mask", "workflow") if key in manifest}
        return event.replace(body=event.body | {"manifest": few})
    return event


def _whole(event: BaseEvent, request: Json) -> BaseEvent:
    facts = {key: value for key, value in event.facts.items() if key != "base_run"}
    return event.replace(facts | {"base": 0}, {"set": request})
