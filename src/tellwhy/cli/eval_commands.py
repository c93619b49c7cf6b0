"""The commands that try one task several times, and compare the tries."""

import sys
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, Db, EnvFile, Model, RunName, RunWrites, Target
from tellwhy.cli.output import (
    hint,
    interruptible,
    progress_bar,
    say,
    show_json,
    show_table,
    stdout_reserved,
    warn,
    write_file,
)
from tellwhy.diagnosis import outliers as comparing
from tellwhy.diagnosis.writes import turns_up_to
from tellwhy.evaluation.evaluate import CONCURRENCY, TRIALS, Summary, evaluate
from tellwhy.evaluation.failures import account_of
from tellwhy.evaluation.from_run import scenario_of, with_scenario
from tellwhy.evaluation.scenarios import Scenario, read_scenarios, text_of
from tellwhy.evaluation.trial import Trial
from tellwhy.events.state import total
from tellwhy.explain.layout import Piece
from tellwhy.explain.wording import counted
from tellwhy.journal import Journal
from tellwhy.runtime.resume import check_not_a_child
from tellwhy.storage.db.location import Location
from tellwhy.targets import load
from tellwhy.text.display import dollars
from tellwhy.text.files import path_of
from tellwhy.text.language import L_, N_, _, pgettext
from tellwhy.text.recorded import translated


def eval_(
    target: Target,
    file: Annotated[str, typer.Argument(help="The scenarios' YAML file.")],
    trials: Annotated[int, typer.Option(metavar="N", help="How often to try each.")] = TRIALS,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Try only this scenario. Repeat it for more."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(metavar="N", help="The most trials at once.")
    ] = CONCURRENCY,
    model: Model = None,
    run_writes: RunWrites = False,
    db: Db = None,
    as_json: AsJson = False,
    env_file: EnvFile = None,
) -> None:
    """Try a file of scenarios, and compare with the last time.

    Reading tools run for real unless a scenario gives their results, and writing ones are stubbed.
    Exits with 1 unless every trial passes.
    """
    scenarios = read_scenarios(file, only or ())
    with stdout_reserved():
        runner = load(target, model, db)._runner
    in_all, done = len(scenarios) * trials, count(1)
    with (
        interruptible(_("The next time is compared with the last whole one.")),
        stdout_reserved(),
        progress_bar(_("Trying"), in_all) as tick,
    ):

        def progress(scenario: Scenario, trial: Trial) -> None:
            tick(1)
            if not sys.stderr.isatty():  # which has no bar
                said = (
                    N_("{done} failed: {name}") if trial.problems else N_("{done} passed: {name}")
                )
                hint(_(said, done=f"{next(done)}/{in_all}", name=scenario))

        work = evaluate(
            runner,
            scenarios,
            trials=trials,
            concurrency=concurrency,
            run_writes=run_writes,
            progress=progress,
        )
        summaries = runner.finish(work)
    if as_json:
        show_json([summary.as_json() for summary in summaries])
    else:
        _show_summaries(summaries, runner.store.location)
    if any(summary.passed < trials for summary in summaries):
        raise typer.Exit(1)


def to_scenario(
    run: RunName,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add it to this file of scenarios. Default: print it."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Default: the user's first message.")
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Turn a run into a scenario for `eval`.

    It has the user's messages up to that run and the tools' results, and expects the same writes.
    """
    store = Journal(db)._store
    record = store.load_complete(run)
    check_not_a_child(record)
    turns = turns_up_to(store, record)
    scenario, file = scenario_of(turns, name), path_of(out or "the new file")
    text = with_scenario(file, text_of(file) if out and file.exists() else "", scenario)
    if out:
        write_file(file, text)
    if as_json:
        show_json(scenario)
    elif out:
        say(
            _("Added “{name}”. ", name=scenario["name"]),
            (_("Run: tellwhy eval TARGET {file}", file=out), "cyan"),
        )
    else:
        print(text, end="")
    if any(turn.start.files or turn.start.history or turn.start.earlier for turn in turns):
        warn(_("The run was given files or earlier messages, which a scenario cannot hold."))
    hint(_("It holds the run's texts, and expects what the run did. Correct whatever was wrong."))


def outliers(
    runs: Annotated[list[str], typer.Argument(help="Two or more runs of the same task.")],
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Find the runs of one task that changed other things than the rest.

    It compares their writes, and ignores their order and any free text. A run counts with the
    turns before it. No model is asked.
    """
    standings = comparing.outliers(Journal(db)._store, runs)
    if as_json:
        show_json([one.as_json() for one in standings])
        return
    if not any(one.score for one in standings):
        say(
            _(
                "All {count} runs changed the same. That does not show that it was right.",
                count=len(standings),
            )
        )
        return
    ranked = sorted(standings, key=lambda one: -one.score)
    show_table(
        [L_("RUN"), L_("SCORE"), L_("DIFFERENCE")],
        [
            [
                (one.run_id, "cyan"),
                f"{one.score:.2f}",
                translated("outlier", one.difference or "") or (_("none from the majority"), "dim"),
            ]
            for one in ranked
        ],
    )
    if odd := next((one.odd for one in ranked if one.odd), None):
        say()
        command = f"tellwhy why {odd.run_id} --step {odd.step}"
        say(_("To differ is not to be wrong. See why: "), (command, "cyan"))


def _show_summaries(summaries: list[Summary], journal: Location) -> None:
    for summary in summaries:
        if account := [*account_of(summary, journal)]:
            say((summary.name, "bold"))
        for said, commands in account:
            for line in said.split("\n"):
                say(f"  {line}")
            for command in commands:
                say((f"    {command}", "cyan"))
        if account:
            say()
    show_table([L_("SCENARIO"), L_("PASSED"), L_("COST"), L_("LAST TIME")], [*map(_row, summaries)])
    trials = [trial for summary in summaries for trial in summary.trials]
    passed, cost = sum(one.passed for one in summaries), total([one.cost for one in summaries])
    rate = _(
        "{passed:,} of {trials} passed ({share}%)",
        passed=passed,
        trials=counted(len(trials), "trial"),
        share=100 * passed // len(trials),
    )
    say()
    say(
        (rate, "bold green" if passed == len(trials) else "bold red"),
        _(", at a cost that is not known.")
        if cost is None
        else _(", for {cost}.", cost=dollars(cost)),
    )
    changed = {what: None for one in summaries if one.last for what in one.last["changed"]}
    if changed:
        listed = _(", the ").join(pgettext("version", what) for what in changed)
        say(_("Changed since the last time: the {list}.", list=listed))
    if waited := sum(trial.waited for trial in trials):
        note = _(
            "{trials} ended where a person was asked, and got no answer.",
            trials=counted(waited, "trial"),
        )
        say((note, "dim"))


def _row(summary: Summary) -> list[Piece]:
    trials, last = len(summary.trials), summary.last
    before: Piece = (_("never tried"), "dim")
    if last:
        change = summary.passed / trials - last["passed"] / last["trials"]
        said = _(
            "{passed}/{trials} for {cost}",
            passed=last["passed"],
            trials=last["trials"],
            cost=_price(last["cost"]),
        )
        before = (said, "dim")
        if change:
            before = (
                (_("{said}, now better", said=said), "green")
                if change > 0
                else (_("{said}, now worse", said=said), "red")
            )
    passed = (f"{summary.passed}/{trials}", "green" if summary.passed == trials else "red")
    return [summary.name, passed, _price(summary.cost), before]


def _price(cost: float | None) -> str:
    return "?" if cost is None else dollars(cost)
