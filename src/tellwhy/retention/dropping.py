"""Drop a run's bodies, and say so in its chain."""

import json
from collections.abc import Collection, Sequence

from tellwhy.core.approvals import pending
from tellwhy.core.errors import RunHeld
from tellwhy.core.events import OPEN, TOMBSTONES, Event, present, stamp
from tellwhy.core.jsontext import Json
from tellwhy.core.state import RunState
from tellwhy.journal import chain
from tellwhy.journal.sealing import Sealer
from tellwhy.journal.store import Store


def drop(
    store: Store,
    run_id: str,
    kind: str,
    signed: Json,
    *,
    only: Collection[int] | None = None,
    placeholders: Sequence[str] | None = None,
) -> None:
    """Of all its events and all its vault, unless some are named. Raises `RunHeld`."""
    lease = store.claim(run_id)
    try:
        rows = store.undamaged(run_id)
        before = RunState.fold(chain.unsealed(rows))
        if before.status in OPEN or pending(before):
            raise RunHeld(f"Run {run_id} has just gone on, and is not over. Try again once it is.")
        facts: Json = {"through": len(rows)} if only is None else {"events": sorted(only)}
        if kind == "erased" and only is None:
            facts |= present(replaces=[event.seq for event in noted_tombstones(before)])
        last = Event(run_id, len(rows) + 1, kind, stamp(), 0, facts, signed)
        tombstone = Sealer(rows[-1].hash).seal(last)
        gone = chain.dropped([*rows, tombstone])
        left = [row._replace(body=None) if row.seq in gone else row for row in rows]
        run = RunState.fold(chain.unsealed([*left, tombstone]))
        store.drop(lease, tombstone, gone, run, placeholders)
    finally:
        store.release(lease)


def noted_tombstones(run: RunState) -> list[Event]:
    return [one for one in run.afterthoughts if one.kind in TOMBSTONES and "note" in one.body]


def is_erased(store: Store, run_id: str) -> bool:
    """Wholly, and not only where it showed another run's memory."""
    query = "SELECT facts FROM events WHERE run_id = ? AND kind = 'erased'"
    return any("through" in json.loads(row[0]) for row in store.select(query, run_id))
