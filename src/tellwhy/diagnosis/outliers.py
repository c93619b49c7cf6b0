"""Of several tries at one task, find those that changed other things than the rest did."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tellwhy.diagnosis.writes import Write, free_text_in, turns_up_to, writes_of
from tellwhy.errors import UsageError
from tellwhy.events.state import RunState
from tellwhy.findings.quote import quoted
from tellwhy.storage.store import Store
from tellwhy.text.display import step_of
from tellwhy.text.json_text import Json
from tellwhy.text.language import speaking
from tellwhy.text.recorded import english

# One change, and how many times it had been made before in its run: paying twice is two changes.
_Change = tuple[Hashable, int]


@dataclass(frozen=True)
class Standing:
    """How one run stands among the others."""

    run_id: str
    score: float
    odd: Write | None  # its first write that most others did not make
    made_by: int  # how many others made that one
    missing: list[Write]  # what most others did, and it did not

    @property
    def difference(self) -> str | None:
        """What sets it apart from most others, in words."""
        if self.odd:
            turn = {} if self.odd.run_id == self.run_id else {"run": self.odd.run_id}
            with speaking("en"):
                step = step_of({"step": self.odd.step, **turn})
            return english("outlier", "{step:step}: {call}", step=step, call=quoted(self.odd.call))
        if self.missing:
            return english("outlier", "never made {call}", call=quoted(self.missing[0].call))
        return None

    def as_json(self) -> Json:
        step, turn = (self.odd.step, self.odd.run_id) if self.odd else (None, None)
        return {"run_id": self.run_id, "score": self.score, "step": step, "step_run_id": turn}


def outliers(store: Store, names: Sequence[str]) -> list[Standing]:
    """Compare the named runs, each with the turns before it."""
    ids = [*dict.fromkeys(map(store.find, names))]
    if len(ids) < 2:
        raise UsageError(english("error", "Name at least two different runs of one task."))
    return compare([turns_up_to(store, store.load(id)) for id in ids])


def compare(tries: Sequence[Sequence[RunState]]) -> list[Standing]:
    """Compare tries, each a conversation's turns. The standings are in the same order."""
    changes = _changes([writes_of(turns) for turns in tries])
    makers = Counter(change for made in changes for change in made)
    examples = {change: write for made in reversed(changes) for change, write in made.items()}
    outcomes = Counter(map(frozenset, changes))
    others, standings = len(tries) - 1, []
    for turns, made in zip(tries, changes, strict=True):
        own = frozenset(made)
        distance = sum(_distance(own, other) * times for other, times in outcomes.items())
        odd = next((change for change in made if 2 * (makers[change] - 1) < others), None)
        missing = [examples[one] for one in makers if one not in made and 2 * makers[one] > others]
        standings.append(
            Standing(
                turns[-1].id,
                # The run itself is among those averaged, so few others make for a lower score.
                round(distance / len(tries), 4),
                made[odd] if odd else None,
                makers[odd] - 1 if odd else 0,
                missing,
            )
        )
    return standings


def _changes(tries: list[list[Write]]) -> list[dict[_Change, Write]]:
    free = free_text_in(write for writes in tries for write in writes)
    found = []
    for writes in tries:
        changes, times = dict[_Change, Write](), Counter[Hashable]()
        for write in writes:
            if (key := write.key(free)) is not None:
                changes.setdefault((key, times[key]), write)
                if not (write.call.intent and write.call.intent.effect == "idempotent"):
                    times[key] += 1
        found.append(changes)
    return found


def _distance(one: frozenset[_Change], other: frozenset[_Change]) -> float:
    """One wrong write among many spoils a run, so any difference counts for half."""
    return 0 if one == other else 0.5 + 0.5 * len(one ^ other) / len(one | other)
