"""The commands `import`, `check`, `feedback` and `calibrate`."""

import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from tellwhy.agent_locator import import_file
from tellwhy.cli.options import AsJson, By, Db, EnvFile, Note, OfAgent, RunName, checked_agent
from tellwhy.cli.output import (
    complain,
    exit_if_damaged,
    page_width,
    progress_bar,
    say,
    show,
    show_json,
    show_json_list,
    show_table,
    warn,
)
from tellwhy.errors import ModelError, RunHeld, UsageError
from tellwhy.explain.layout import Piece
from tellwhy.explain.terminal_lines import Lines
from tellwhy.findings.custom_checks import Check, CustomChecks
from tellwhy.findings.finding import Finding, Kind
from tellwhy.gate.approvals import login
from tellwhy.importers.importer import Importer, files_in
from tellwhy.journal import Journal
from tellwhy.models.names import resolve
from tellwhy.run import Run
from tellwhy.storage.store import skip_damaged
from tellwhy.text.display import clip, count, percent, suggest
from tellwhy.text.files import path_of
from tellwhy.text.json_text import Json

_MOST_PROBLEMS = 20  # lines
_MOST_FAILURES = 3  # of a reviewer, after which it is asked no more
_UNREVIEWABLE = "one needs instructions and steps on record, and must not be at work"


def import_(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE", help="Files or folders, gzipped or not.")
    ],
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Import other frameworks' runs, to check them too.

    It reads traces (OTLP, Jaeger, Tempo, Langfuse, Phoenix), messages (OpenAI, Anthropic, Gemini,
    Bedrock, LangChain, Pydantic AI, Vercel AI SDK), coding agents' logs (Claude Code, Codex, Gemini
    CLI, OpenHands, SWE-agent, mini-swe-agent) and evaluations (Inspect, ATIF, tau-bench, ShareGPT).
    Importing twice adds nothing. If a record is broken, the others are kept and it exits with 2.
    """
    found = files_in(path_of(file) for file in files)
    with progress_bar("Importing", sum(file.stat().st_size for file in found)) as advance:
        done = Importer(Journal(db)._store, advance).run(found)
    new = [run for run in done.runs if run["new"]]
    if as_json:
        show_json(done.runs)
    else:
        old = len(done.runs) - len(new)
        known = f" {old:,} had been imported before." if old else ""
        only = f" {done.runs[0]['id']}" if len(done.runs) == 1 else ""
        advice = f" Next: tellwhy check{only}" if done.runs else ""
        say(f"Imported {count(len(new), 'run')}.{known}", (advice, "dim"))
    for problem in done.problems[:_MOST_PROBLEMS]:
        complain(problem)
    if len(done.problems) > _MOST_PROBLEMS:
        complain(f"And {len(done.problems) - _MOST_PROBLEMS:,} more records were not imported.")
    if done.problems:
        raise typer.Exit(2)


def check(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="RUN", help="The runs to check. Default: all.")
    ] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(
            metavar="K", help=f"Only this kind, of {', '.join(get_args(Kind))}. Repeat it for more."
        ),
    ] = None,
    below: Annotated[
        float | None,
        typer.Option(
            metavar="P",
            help="A confidence under this is low. Default: the agent's min_confidence, else 0.5.",
        ),
    ] = None,
    own_file: Annotated[
        Path | None,
        typer.Option(
            "--with", metavar="FILE", help="Also run this Python file's check_* functions."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="M", help="Also have this model check each run's instructions."),
    ] = None,
    db: Db = None,
    env_file: EnvFile = None,
    as_json: AsJson = False,
) -> None:
    """Find invented values, false claims of success and other faults.

    It quotes its evidence, and asks no model unless one is named. Exits with 1 on any finding, and
    with 2 if a run is damaged or the model fails.
    """
    kinds = {name.lower().replace("-", "_") for name in kind or get_args(Kind)}
    if misspelt := kinds - {*get_args(Kind)}:
        unknown = min(misspelt)
        raise UsageError(f"There is no kind {unknown}. {suggest(unknown, get_args(Kind))}")
    journal = Journal(db)
    own = CustomChecks(_checks_in(own_file) if own_file else (), Run)
    ids = journal._chosen(runs or ())
    counts: Counter[str] = Counter()
    flagged, checked, damaged = set(), 0, list[str]()

    reviewers, unreviewed = resolve(model) if model else [], 0
    failures: list[str] = []

    def of_one(id: str) -> list[Finding]:
        nonlocal unreviewed
        try:
            if reviewers and (
                len(failures) >= _MOST_FAILURES or not journal._review(id, reviewers)
            ):
                unreviewed += 1
        except (ModelError, RunHeld) as error:
            failures.append(f"Run {id} was not reviewed. {error}")
        return journal._check(id, below, own)

    def found() -> Iterator[Finding]:
        nonlocal checked
        with progress_bar("Checking", len(ids), wanted=not sys.stdout.isatty()) as advance:
            for of_run in skip_damaged(of_one, ids, damaged):
                checked += 1
                for finding in of_run:
                    if finding.kind in kinds:
                        counts[finding.kind] += 1
                        flagged.add(finding.run_id)
                        yield finding
                advance(1)

    if as_json:
        show_json_list(map(asdict, found()))
    else:
        for id, group in groupby(found(), lambda finding: finding.run_id):
            _show_run(journal._store.select("SELECT * FROM runs WHERE id = ?", id)[0], group)
        _show_counts(counts, len(flagged), checked)
    if unreviewed:
        why = "the model kept failing" if len(failures) >= _MOST_FAILURES else _UNREVIEWABLE
        warn(f"{count(unreviewed, 'run')} had no review: {why}.")
    for failure in failures:
        complain(failure)
    exit_if_damaged(damaged)
    if failures:
        raise typer.Exit(2)
    if counts:
        raise typer.Exit(1)


def _checks_in(file: Path) -> list[Check]:
    module = import_file(path_of(file))
    functions = inspect.getmembers(module, inspect.isfunction)
    # One that it only imports, such as subprocess.check_call, is not meant.
    own = (one for _, one in functions if one.__module__ == module.__name__)
    if not (found := [one for one in own if one.__name__.startswith("check_")]):
        raise UsageError(f"{file} has no function whose name begins with check_.")
    return [*found]


def _show_run(run: Any, findings: Iterable[Finding]) -> None:
    lines = Lines(page_width(), whole=False)
    known_as = f" · {clip(run['external_id'], 40)}" if run["external_id"] else ""
    lines.page.add("", (f"Run {run['id']}", "bold"), f" · {run['agent']}", (known_as, "dim"))
    for finding in findings:
        lines.finding(asdict(finding), label=f"Step {finding.step}" if finding.step else "Run")
    lines.page.gap()
    show(lines.text())


def _show_counts(counts: Counter[str], flagged: int, checked: int) -> None:
    if counts:
        kinds = ", ".join(f"{number:,} {kind}" for kind, number in counts.most_common())
        total = f"{count(counts.total(), 'finding')} in {flagged:,} of {count(checked, 'run')}"
        say((total, "bold"), f": {kinds}.")
    else:
        limit = " That does not show that they were right: many faults leave no such trace."
        say(f"No findings in {count(checked, 'run')}.", (limit, "dim"))


def feedback(
    run: RunName,
    judgement: Annotated[
        Literal["good", "bad"],
        typer.Argument(case_sensitive=False, metavar="good|bad", help="How it went."),
    ],
    step: Annotated[int | None, typer.Option(metavar="N", help="Judge this step alone.")] = None,
    by: By = "",
    note: Note = "",
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Mark a run, or one step, good or bad. The latest judgement counts."""
    good = judgement == "good"
    judged = Journal(db).feedback(run, good=good, step=step, by=by or login(), note=note)
    if as_json:
        show_json({"id": judged.id, "step": step, "good": good})
        return
    what = f"Step {step} of run" if step else "Run"
    advice = "" if good or step else " To calibrate with it, name the wrong step too, with --step."
    say(f"{what} {judged.id} is marked {judgement}.", (advice, "dim"))


def calibrate(
    error_rate: Annotated[
        float,
        typer.Option(
            metavar="P", help="Of the calls that run unasked, the share that may be wrong."
        ),
    ] = 0.05,
    agent: OfAgent = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Suggest a min_confidence from people's feedback.

    It shows how often steps were right, for each kind and level of confidence.
    """
    journal = Journal(db)
    report = journal.calibrate(error_rate=error_rate, agent=checked_agent(journal._store, agent))
    if as_json:
        show_json(report)
        return
    if not report["methods"]:
        say("Not enough labels: no step with a confidence has been judged yet.")
        say(("Judge some with: tellwhy feedback RUN good|bad [--step N]", "dim"))
    for index, method in enumerate(report["methods"]):
        judged = f": {count(method['labels'], 'judged step')}, {method['wrong']:,} wrong"
        say("\n" if index else "", (method["method"], "bold"), judged)
        show_table(["CONFIDENCE", "STEPS", "CLAIMED", "RIGHT", ""], [*map(_bin, method["bins"])])
        if method["auroc"] is not None:
            ranks = f"It ranks right above wrong at AUROC {method['auroc']:.2f}"
            say(f"{ranks}, and is off by {method['calibration_error']:.0%} on average.")
        say(*_advice(method, f"{error_rate * 100:g}%"))
    if unplaced := report["bad_runs_without_a_step"]:
        left_out = f"{count(unplaced, 'bad run')} with no step marked bad"
        say((f"\nLeft out: {left_out}, which flatters these figures.", "yellow"))


def _bin(row: Json) -> list[Piece]:
    return [
        f"{row['from']:.0%} to {row['to']:.0%}",
        f"{row['steps']:,}",
        percent(row["confidence"]),
        percent(row["right"]),
        ("█" * round(row["right"] * 20), "green"),
    ]


def _advice(method: Json, rate: str) -> list[Piece]:
    if best := method["suggestion"]:
        return [
            (f"min_confidence={best['min_confidence']:g}", "bold green"),
            f" should keep errors under {rate}: {best['wrong']:,} of the {best['through']:,} calls "
            f"at or above it were wrong, and {percent(best['asked_share'])} would have waited.",
        ]
    if method["calls"] < method["calls_needed"]:
        need = f"an error rate of {rate} takes at least {method['calls_needed']:,} judged calls"
        return [(f"Not enough labels: {need}, and there are {method['calls']:,}.", "yellow")]
    return [(f"No min_confidence is shown to keep errors under {rate}. Judge more.", "yellow")]
