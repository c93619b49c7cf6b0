"""Past evaluations, from what was noted on the runs of their trials."""

from collections import defaultdict
from dataclasses import dataclass

from tellwhy.errors import RunDamaged
from tellwhy.events.kinds import TrialJudged
from tellwhy.events.state import total
from tellwhy.storage.hash_chain import COLUMNS, Row, decode_row
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json

_PAGE = 20
_BEGAN = "json_extract(facts, '$.evaluation')"
_COST = "json_extract(facts, '$.cost')"
_LISTED = f"""SELECT tried.*, agent FROM (
    SELECT {_BEGAN} AS began, min(run_id) AS run_id, count(*) AS trials,
        sum(json_extract(facts, '$.passed')) AS passed,
        CASE WHEN count({_COST}) = count(*) THEN sum({_COST}) END AS cost
    FROM events WHERE kind = 'trial' AND {_BEGAN} < ? GROUP BY 1 ORDER BY 1 DESC LIMIT ?) tried
    JOIN summaries ON id = run_id ORDER BY began DESC"""
_TRIALS = f"SELECT {COLUMNS} FROM events WHERE kind = 'trial' AND {_BEGAN} = ? ORDER BY time"


@dataclass(frozen=True)
class Results:
    """The trials of one scenario, or of a whole evaluation."""

    trials: list[TrialJudged]

    @property
    def passed(self) -> int:
        return sum(trial.passed for trial in self.trials)

    @property
    def cost(self) -> float | None:
        cost: float | None = total([trial.cost for trial in self.trials])
        return cost

    @property
    def named(self) -> TrialJudged:
        """A trial that still has its scenario's name, if there is one."""
        return next((trial for trial in self.trials if trial.name), self.trials[0])

    @property
    def gain(self) -> float:
        """How much a scenario's pass rate has risen since the last time."""
        passed, trials = (self.trials[0].last.get(key) for key in ("passed", "trials"))
        return self.passed / len(self.trials) - (passed or 0) / trials if trials else 0

    @property
    def changed(self) -> list[str]:
        return [*dict.fromkeys(what for trial in self.trials for what in trial.changed)]

    @property
    def scenarios(self) -> list["Results"]:
        grouped = defaultdict(list)
        for trial in self.trials:
            grouped[trial.scenario].append(trial)
        return [Results(grouped[place]) for place in sorted(grouped)]


def evaluations(store: Store, before: str) -> tuple[list[Json], str | None]:
    """Return a page of evaluations, the latest first, and the `before` of the next."""
    rows = [dict(row) for row in store.select(_LISTED, before or "9", _PAGE + 1)]
    return rows[:_PAGE], rows[_PAGE - 1]["began"] if rows[_PAGE:] else None


def results(store: Store, began: str, *, with_content: bool) -> Results | None:
    """Return the trials of the evaluation that began then. As in any list, no chain is verified."""
    rows = [Row(*row) for row in store.select(_TRIALS, began)]
    trials = [_decoded(row if with_content else row._replace(body=None)) for row in rows]
    return Results(trials) if trials else None


def _decoded(row: Row) -> TrialJudged:
    try:
        event = decode_row(row)
    except (ValueError, TypeError):
        raise RunDamaged(f"Run {row.run_id} is damaged. `tellwhy verify` says where.") from None
    assert isinstance(event, TrialJudged)
    return event
