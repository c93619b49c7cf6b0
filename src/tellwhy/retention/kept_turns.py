"""Before turns are pruned, hand what their conversation needs of them to the runs that stay."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator

from tellwhy.errors import RunDamaged, RunHeld
from tellwhy.events.event import BaseEvent
from tellwhy.events.kinds import Launch, RequestKept, RequestSent, RunStarted, TurnsKept
from tellwhy.events.state import RunState
from tellwhy.gate.writer import EventWriter
from tellwhy.masking.masker import Masker
from tellwhy.storage.append import Append
from tellwhy.storage.hash_chain import decode_rows
from tellwhy.storage.records import Records, entries_of
from tellwhy.storage.request_diffs import whole_request
from tellwhy.storage.store import Store

_REFERENCES = """SELECT run_id, facts FROM events WHERE body IS NOT NULL AND (
    (kind IN ('run_started', 'resumed') AND json_extract(facts, '$.after') IS NOT NULL)
    OR (kind = 'request' AND json_extract(facts, '$.base_run') IS NOT NULL))"""


def hand_over(store: Store, dropped: Collection[str]) -> tuple[set[str], set[str]]:
    """Return the runs that another now has a copy of, and those that must stay after all."""
    needs: dict[str, set[str]] = defaultdict(set)
    for id, written in store.select(_REFERENCES):
        facts = json.loads(written)
        needs[id].update(facts.get("after") or [facts["base_run"]])
    gone, copied = set(dropped), set[str]()
    keepers = [id for id in needs if id not in gone]
    for id in keepers:
        if needed := needs[id] & gone:
            try:
                copied |= _keep_in(store, id, gone)
            except (RunHeld, RunDamaged):  # so they stay, and take over those before them
                gone -= needed
                keepers += needed
    return copied, set(dropped) - gone


def _keep_in(store: Store, run_id: str, gone: set[str]) -> set[str]:
    lease = store.claim(run_id)
    try:
        rows = store.verified_rows(run_id)
        events, records = decode_rows(rows), Records(store)
        has = {
            entry["run_id"] for one in events if isinstance(one, TurnsKept) for entry in one.events
        }
        kept = records.to_keep(_turns_before(records, events, gone, has))
        writer = EventWriter(Masker({}))
        writer.follow(RunState.fold(events), rows[-1].hash)
        if kept:
            writer.record(0, TurnsKept(events=[*entries_of(kept)]))
        for event in Records(store).events(run_id):
            if isinstance(event, RequestSent) and event.base_run in gone:
                whole = whole_request(event, Records(store).events)
                writer.record(0, RequestKept(request_seq=event.seq, request=whole))
        store.append([Append(lease, writer.rows, first=False, last=False)], durable=True)
        return has | {event.run_id for event in kept}
    finally:
        store.release(lease)


def _turns_before(
    records: Records, events: list[BaseEvent], gone: set[str], has: set[str]
) -> Iterator[str]:
    """Yield the turns that only pruned ones lead to, and those that they had kept themselves."""
    ahead, seen = [events], set(has)
    while ahead:
        for id in (id for one in ahead.pop() if isinstance(one, Launch) for id in one.after):
            if id not in seen and (id in gone or records.is_kept(id)):
                seen.add(id)
                theirs = records.events(id)
                if theirs and isinstance(theirs[0], RunStarted) and theirs[0].manifest:
                    ahead.append(theirs)
                    yield id
