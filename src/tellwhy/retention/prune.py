"""Drop the detail of old runs that nobody is likely to ask about, and compress the others."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256

from tellwhy.errors import RunDamaged, RunHeld
from tellwhy.events.kinds import OPEN, Pruned
from tellwhy.importers.otlp_receiver import SpanReceiver
from tellwhy.retention import kept_turns, signatures
from tellwhy.retention.erasure import drop, is_erased
from tellwhy.storage import hash_chain
from tellwhy.storage.store import Store, skip_damaged
from tellwhy.text.json_text import Json

_RUNS = """SELECT id, parent_id, is_child, imported, status, active_at, seconds, findings, judged,
    blocked, unsettled, answered, lost FROM summaries ORDER BY recorded_at"""
_LATEST_TURNS = """SELECT run_id, json_extract(facts, '$.conversation') FROM events
    WHERE kind = 'run_started' AND json_extract(facts, '$.conversation') IS NOT NULL
    ORDER BY json_extract(facts, '$.turn')"""


@dataclass(frozen=True)
class PrunePlan:
    dropped: list[str]
    kept: dict[str, str]  # of the old ones, and why

    @property
    def reasons(self) -> dict[str, int]:
        return dict(Counter(self.kept.values()).most_common())


def plan_prune(store: Store, before: str, share: float, slow: float) -> PrunePlan:
    """Choose which old runs to drop and which to keep. A team goes or stays as one."""
    runs = {row["id"]: dict(row) for row in store.select(_RUNS)}
    latest_turns = {*{name: id for id, name in store.select(_LATEST_TURNS)}.values()}
    teams = defaultdict(list)
    for run in runs.values():
        top = run
        while (top["is_child"] or top["imported"]) and top["parent_id"] in runs:
            top = runs[top["parent_id"]]
        teams[top["id"]].append(run)
    plan = PrunePlan([], {})
    for top, team in teams.items():
        if max(run["active_at"] for run in team) >= before:
            continue
        reasons = [why for run in team for why in _reasons_to_keep(run, slow, latest_turns)]
        if int.from_bytes(sha256(top.encode()).digest()[:4]) < share * 2**32:
            reasons.append("sampled")
        whole = [run["id"] for run in team if _has_content(store, run)]
        if reasons:
            plan.kept.update(dict.fromkeys(whole, reasons[0]))
        else:
            plan.dropped.extend(whole)
    return plan


def prune(store: Store, plan: PrunePlan, signed: Json) -> None:
    """Carry out a plan, and move to `kept` each run that turns out to be held or damaged."""
    copied, needed = kept_turns.hand_over(store, plan.dropped)
    needed |= {one.id for run in skip_damaged(store.load, needed, []) for one in run.team()}
    plan.kept.update((id, "conversation") for id in plan.dropped if id in needed)
    plan.dropped[:] = [id for id in plan.dropped if id not in needed]
    SpanReceiver(store).discard(plan.dropped)
    remembered = {row[0] for row in store.select("SELECT DISTINCT source_run FROM memories")}
    remembered |= copied
    for id in [*plan.dropped]:
        try:  # its memories and its copy stay, and so do the originals of their placeholders
            clean = signatures.clean(signed, [store.load(id)])
            drop(
                store,
                id,
                Pruned,
                clean,
                placeholders=[] if id in remembered else None,
                keeps_files=id in copied,
            )
        except (RunHeld, RunDamaged) as error:
            plan.dropped.remove(id)
            _keep(plan, id, error)
    for id in [id for id, why in plan.kept.items() if why not in ("unfinished", "damaged")]:
        try:
            with suppress(RunHeld):
                _compress(store, id)
        except RunDamaged as error:
            _keep(plan, id, error)


def _keep(plan: PrunePlan, id: str, error: RunHeld | RunDamaged) -> None:
    """Keep a run that could not be pruned. A damaged one is evidence, and holds up no other."""
    plan.kept[id] = "unfinished" if isinstance(error, RunHeld) else "damaged"
    if isinstance(error, RunDamaged):
        logging.getLogger("tellwhy").warning("%s", error)


def _has_content(store: Store, run: Json) -> bool:
    """Tell whether a run has bodies left, as one does that lost only what it had recalled."""
    return not run["lost"] or (run["lost"] == "erased" and not is_erased(store, run["id"]))


def _reasons_to_keep(run: Json, slow: float, latest_turns: set[str]) -> Iterator[str]:
    reasons = {
        "unfinished": run["status"] in OPEN or run["unsettled"],
        "failed": run["status"] in ("failed", "stopped"),
        "flagged": run["findings"] or run["judged"] or run["blocked"],
        "approved": run["answered"],
        "slow": (run["seconds"] or 0) >= slow,
        "conversation": run["id"] in latest_turns,
    }
    return (why for why, holds in reasons.items() if holds)


def _compress(store: Store, id: str) -> None:
    if any(map(hash_chain.is_packed, store.unverified_rows(id))):
        return
    lease = store.claim(id)
    try:
        store.replace_bodies(lease, [*hash_chain.pack(store.verified_rows(id))])
    finally:
        store.release(lease)
