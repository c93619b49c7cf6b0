"""The commands that import runs and check them for faults."""

import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from tellwhy.agent_locator import import_file
from tellwhy.cli.options import AsJson, Db, EnvFile
from tellwhy.cli.output import (
    complain,
    exit_if_damaged,
    page_width,
    progress_bar,
    say,
    show,
    show_json,
    show_json_list,
    stdout_reserved,
    warn,
)
from tellwhy.errors import ModelError, RunHeld, UsageError
from tellwhy.explain.terminal_lines import Lines, step_label
from tellwhy.explain.wording import counted, kind_word
from tellwhy.findings.custom_checks import Check, CustomChecks
from tellwhy.findings.finding import Finding, Kind
from tellwhy.importers.importer import Importer, files_in
from tellwhy.journal import Journal
from tellwhy.models.names import resolve
from tellwhy.run import Run
from tellwhy.storage.store import skip_damaged
from tellwhy.text.display import clip, suggest
from tellwhy.text.files import path_of
from tellwhy.text.language import N_, _
from tellwhy.text.recorded import english

_MOST_PROBLEMS = 20  # lines
_MOST_FAILURES = 3  # of a reviewer, after which it is asked no more
_UNREVIEWABLE = N_("one needs instructions and steps on record, and must not be at work")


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
    with progress_bar(_("Importing"), sum(file.stat().st_size for file in found)) as advance:
        done = Importer(Journal(db)._store, advance).run(found)
    new = [run for run in done.runs if run["new"]]
    if as_json:
        show_json(done.runs)
    else:
        old = len(done.runs) - len(new)
        known = _(" {old:,} had been imported before.", old=old) if old else ""
        only = f" {done.runs[0]['id']}" if len(done.runs) == 1 else ""
        advice = _(" Next: tellwhy check{run}", run=only) if done.runs else ""
        say(
            _("Imported {runs}.{known}", runs=counted(len(new), "run"), known=known),
            (advice, "dim"),
        )
    for problem in done.problems[:_MOST_PROBLEMS]:
        complain(problem)
    if len(done.problems) > _MOST_PROBLEMS:
        complain(
            _(
                "And {number:,} more records were not imported.",
                number=len(done.problems) - _MOST_PROBLEMS,
            )
        )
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
        raise UsageError(
            english(
                "error",
                "There is no kind {kind}. {advice:advice}",
                kind=unknown,
                advice=suggest(unknown, get_args(Kind)),
            )
        )
    journal = Journal(db)
    with stdout_reserved():
        own = CustomChecks(_checks_in(own_file) if own_file else (), Run)
    ids = journal._chosen(runs or ())
    counts: Counter[str] = Counter()
    flagged, checked, damaged = set(), 0, list[str]()

    reviewers, unreviewed = resolve(model) if model else [], 0
    failures: list[str] = []

    def review_and_check(id: str) -> list[Finding]:
        nonlocal unreviewed
        try:
            if reviewers and (
                len(failures) >= _MOST_FAILURES or not journal._review(id, reviewers)
            ):
                unreviewed += 1
        except (ModelError, RunHeld) as error:
            failures.append(
                english("error", "Run {id} was not reviewed. {error:error}", id=id, error=error)
            )
        with stdout_reserved():
            return journal._check(id, below, own)

    def found() -> Iterator[Finding]:
        nonlocal checked
        with progress_bar(_("Checking"), len(ids), wanted=not sys.stdout.isatty()) as advance:
            for of_run in skip_damaged(review_and_check, ids, damaged):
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
        why = _("the model kept failing") if len(failures) >= _MOST_FAILURES else _(_UNREVIEWABLE)
        warn(_("{runs} had no review: {why}.", runs=counted(unreviewed, "run"), why=why))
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
        raise UsageError(
            english("error", "{file} has no function whose name begins with check_.", file=file)
        )
    return [*found]


def _show_run(run: Any, findings: Iterable[Finding]) -> None:
    lines = Lines(page_width(), whole=False)
    known_as = f" · {clip(run['external_id'], 40)}" if run["external_id"] else ""
    lines.page.add(
        "", (_("Run {id}", id=run["id"]), "bold"), f" · {run['agent']}", (known_as, "dim")
    )
    for finding in findings:
        lines.finding(asdict(finding), label=step_label(finding.step))
    lines.page.gap()
    show(lines.text())


def _show_counts(counts: Counter[str], flagged: int, checked: int) -> None:
    if counts:
        kinds = _(", ").join(
            _("{count:,} {kind}", count=number, kind=kind_word(kind))
            for kind, number in counts.most_common()
        )
        total = _(
            "{findings} in {flagged:,} of {runs}",
            findings=counted(counts.total(), "finding"),
            flagged=flagged,
            runs=counted(checked, "run"),
        )
        say((total, "bold"), _(": {list}.", list=kinds))
    else:
        limit = _(" That does not show that they were right: many faults leave no such trace.")
        say(_("No findings in {runs}.", runs=counted(checked, "run")), (limit, "dim"))
