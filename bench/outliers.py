"""Measure how well `outliers` tells failed tries at a task from good ones, and finds their step.

The conversations are those of tau-bench, AgentRx and tau2-bench. Only their messages are imported.
"""

import argparse
import gzip
import json
import tempfile
from collections import defaultdict
from pathlib import Path

from bench.conversations.__main__ import share
from tellwhy import Journal
from tellwhy.text.json_text import Json


def auroc(failed: list[float], good: list[float]) -> float:
    """The chance that a failed run scores above a good one. A tie counts for half."""
    wins = sum((bad > fine) + (bad == fine) / 2 for bad in failed for fine in good)
    return wins / (len(failed) * len(good))


def compared(records: list[Json], folder: Path) -> list[Json]:
    """Return each record whose task was tried more than once, with its score and its step."""
    logs, journal = folder / "logs.jsonl", Journal(folder / "journal.db")
    unlabelled = ({"id": record["id"], "messages": record["messages"]} for record in records)
    logs.write_text("\n".join(map(json.dumps, unlabelled)), encoding="utf-8")
    ids = {run["external_id"]: run["id"] for run in journal.import_runs(logs).runs}
    tasks = defaultdict(list)
    for record in records:
        tasks[record["task"]].append(record)
    return [
        record | found | {"tries": len(tries)}
        for tries in tasks.values()
        if len(tries) > 1
        for record, found in zip(
            tries, journal.outliers(*(ids[one["id"]] for one in tries)), strict=True
        )
    ]


def report(title: str, runs: list[Json]) -> None:
    failed, good = ([r["score"] for r in runs if r["success"] == ok] for ok in (False, True))
    wrong = [run for run in runs if run["wrong_steps"]]
    named = [run for run in wrong if run["step"]]
    first = sum(run["step"] == min(run["wrong_steps"]) for run in named)
    alarms = sum(bool(run["step"]) for run in runs if run["success"])
    print(f"{title}: {len(runs)} runs of {len({run['task'] for run in runs})} tasks")
    print(f"  AUROC for failure: {auroc(failed, good):.3f}")
    print(f"  runs with a wrong write in which it names a step: {share(len(named), len(wrong))}")
    print(f"  of those, the step is the first wrong write: {share(first, len(named))}")
    print(f"  good runs in which it names a step: {share(alarms, len(good))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that has conversations/runs.jsonl.gz")
    with gzip.open(parser.parse_args().data / "conversations/runs.jsonl.gz") as lines:
        records = [*map(json.loads, lines)]
    with tempfile.TemporaryDirectory() as folder:
        runs = compared(records, Path(folder))
    report("Tasks with 2 or more tries", runs)
    report("Tasks with 4 or more tries", [run for run in runs if run["tries"] >= 4])


if __name__ == "__main__":
    main()
