"""Run scenarios' trials together, and sum each scenario up beside its last time."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import zip_longest
from typing import Any

from tellwhy.diagnosis.outliers import Standing, compare
from tellwhy.errors import UsageError
from tellwhy.evaluation.scenarios import Scenario
from tellwhy.evaluation.trial import Trial, run_trial
from tellwhy.events.event import timestamp
from tellwhy.events.kinds import TrialJudged
from tellwhy.events.state import total
from tellwhy.gate.approvals import add_annotation
from tellwhy.runner import Runner
from tellwhy.runtime.config import AgentConfig
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json, dumps, fingerprint
from tellwhy.threads import off_loop

TRIALS = 3
CONCURRENCY = 8


@dataclass(frozen=True)
class Summary:
    """How a scenario went."""

    name: str
    trials: list[Trial]
    standings: list[Standing]  # of each trial among the others, if it has any
    last: Json | None

    @property
    def passed(self) -> int:
        return sum(not trial.problems for trial in self.trials)

    @property
    def cost(self) -> float | None:
        cost: float | None = total([trial.cost for trial in self.trials])
        return cost

    def as_json(self) -> Json:
        return {
            "name": self.name,
            "trials": len(self.trials),
            "passed": self.passed,
            "runs": [trial.run_id for trial in self.trials],
            "cost": self.cost,
            "failures": [
                {"run_id": trial.run_id, "problems": trial.problems}
                for trial in self.trials
                if trial.problems
            ],
            "outliers": [standing.as_json() for standing in self.standings],
            "last": self.last,
        }


async def evaluate(
    runner: Runner,
    scenarios: Sequence[Scenario],
    *,
    trials: int,
    concurrency: int = CONCURRENCY,
    run_writes: bool,
    deps: Any = None,
    progress: Callable[[Scenario, Trial], None] = lambda *_: None,
) -> list[Summary]:
    """Run and record the trials. Every scenario is checked against the agent first."""
    for name, number in (("trials", trials), ("concurrency", concurrency)):
        if type(number) is not int or not 1 <= number <= 1000:
            raise UsageError(f"{name} is a whole number from 1 to 1,000, not {number!r}.")
    config = await runner.atoday()
    scenarios = [scenario.checked(config) for scenario in scenarios]
    slots, began = asyncio.Semaphore(concurrency), timestamp()

    async def one_trial(scenario: Scenario) -> Trial:
        async with slots:
            trial = await run_trial(runner, scenario, run_writes=run_writes, deps=deps)
        progress(scenario, trial)
        return trial

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [[group.create_task(one_trial(s)) for _ in range(trials)] for s in scenarios]
    except ExceptionGroup as errors:  # the journal or the agent is broken, alike for every trial
        raise errors.exceptions[0] from None
    summaries = [
        await off_loop(partial(_sum_up, runner.store, config, scenario, [t.result() for t in own]))
        for scenario, own in zip(scenarios, tasks, strict=True)
    ]
    for place, (scenario, summary) in enumerate(zip(scenarios, summaries, strict=True), 1):
        await off_loop(partial(_record, runner.store, began, place, scenario, summary))
    return summaries


def _record(store: Store, began: str, place: int, scenario: Scenario, summary: Summary) -> None:
    """Record each result on its trial's run, so that it is masked and erased with that run."""
    last = summary.last or {}
    for trial, standing in zip_longest(summary.trials, summary.standings):
        event = TrialJudged(
            evaluation=began,
            scenario=place,
            passed=not trial.problems,
            cost=trial.cost,
            outlier_score=standing.score if standing else 0,
            last_time=last.get("time"),
            last={key: last[key] for key in ("trials", "passed", "cost") if last},
            changed=last.get("changed", []),
            name=scenario.name,
            file=scenario.file.name,
            problems=trial.problems,
        )
        add_annotation(store, trial.run_id, 0, event)


def _sum_up(store: Store, config: AgentConfig, scenario: Scenario, trials: list[Trial]) -> Summary:
    """Compare the trials with the last evaluation, and store their counts, with no text."""
    key = sha256(dumps([config.name, scenario.file.name, scenario.name]).encode()).hexdigest()
    versions = {
        "instructions": trials[0].turns[0].start.instructions_version,
        "model": fingerprint([model.name for model in config.all_models]),
        "tools": fingerprint(config.manifest.get("tools")),
        "policy": config.versions.get("policy"),
        "scenario": scenario.version,
    }
    if last := json.loads(store.setting(f"eval {key}", default="null")):
        before = last.pop("versions")
        last["changed"] = [what for what, now in versions.items() if before.get(what) != now]
    standings = compare([trial.turns for trial in trials]) if len(trials) > 1 else []
    summary = Summary(scenario.name, trials, standings, last)
    counts = {"trials": len(trials), "passed": summary.passed, "cost": summary.cost}
    store.set(f"eval {key}", dumps(counts | {"time": timestamp(), "versions": versions}))
    return summary
