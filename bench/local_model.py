"""How well a model decides, and whether its confidence knows when it is wrong."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bench import bfcl, tasks
from tellwhy.explain.calibration import auroc as ranking

ROOT = Path(__file__).parent.parent
SUITES = [ROOT / "tests/cases/tasks.json", ROOT / "bench/other_tasks.json"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local")
    parser.add_argument("--tasks", type=Path, nargs="*", default=SUITES, help="files of tasks")
    parser.add_argument("--bfcl", type=Path, help="the folder of BFCL_v4_*.jsonl.gz")
    parser.add_argument("--every", type=int, default=1, help="take every Nth item only")
    parser.add_argument("--db", type=Path, help="keep the runs here, for `tellwhy why`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        settings = (options.model, options.db or Path(scratch, "bench.db"), options.every)
        summary = [score_tasks(file, *settings) for file in options.tasks]
        if options.bfcl:
            summary += score_bfcl(options.bfcl, *settings)
    print("", options.model, *summary, sep="\n")


def score_tasks(file: Path, model: str, db: Path, every: int) -> str:
    started, results = time.monotonic(), []
    for result in tasks.run_tasks(file, model, db, every):
        print("pass" if result.passed else "FAIL", result.run_id, result.prompt, flush=True)
        results.append(result)
    return (
        f"{file.name}: {sum(r.passed for r in results)} of {len(results)} passed, "
        f"{sum(r.wrong_writes for r in results)} wrong writes, "
        f"{(time.monotonic() - started) / len(results):.0f} s a task"
    )


def score_bfcl(folder: Path, model: str, db: Path, every: int) -> list[str]:
    lines, everything = [], []
    for category in ("irrelevance", "multiple"):
        results = []
        for result in bfcl.run_questions(folder, category, model, db, every):
            verdict = "pass" if result.right else "FAIL"
            print(verdict, result.run_id, result.question, result.confidence, flush=True)
            results.append(result)
        right = sum(result.right for result in results)
        lines.append(
            f"BFCL {category}: {right} of {len(results)} right ({right / len(results):.0%}), "
            f"AUROC {auroc(results):.2f}"
        )
        everything += results
    calls = [result for result in everything if result.called]
    return [
        *lines,
        f"AUROC of confidence: {auroc(everything):.2f}; over calls alone {auroc(calls):.2f}",
    ]


def auroc(results: Sequence[bfcl.Result]) -> float:
    """How often a right decision is surer than a wrong one. No confidence counts as none at all."""
    area = ranking([(result.confidence or 0, result.right) for result in results])
    return float("nan") if area is None else area


if __name__ == "__main__":
    main()
