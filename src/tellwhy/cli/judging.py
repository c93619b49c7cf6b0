"""The commands that take people's judgements, and say from them how far to trust a confidence."""

from typing import Annotated, Literal

import typer

from tellwhy.cli.options import AsJson, By, Db, Note, OfAgent, RunName, checked_agent
from tellwhy.cli.output import show, show_json, show_table
from tellwhy.core.jsontext import Json
from tellwhy.core.wording import count, percent
from tellwhy.explain.page import Piece, styled
from tellwhy.oversight import Journal
from tellwhy.runtime.interventions import login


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
    show(styled(f"{what} {judged.id} is marked {judgement}.", (advice, "dim")))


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
        show(styled("Not enough labels: no step with a confidence has been judged yet."))
        show(styled(("Judge some with: tellwhy feedback RUN good|bad [--step N]", "dim")))
    for index, method in enumerate(report["methods"]):
        judged = f": {count(method['labels'], 'judged step')}, {method['wrong']:,} wrong"
        show(styled("\n" * bool(index), (method["method"], "bold"), judged))
        show_table(["CONFIDENCE", "STEPS", "CLAIMED", "RIGHT", ""], [*map(_bin, method["bins"])])
        if method["auroc"] is not None:
            ranks = f"It ranks right above wrong at AUROC {method['auroc']:.2f}"
            show(styled(f"{ranks}, and is off by {method['calibration_error']:.0%} on average."))
        show(styled(*_advice(method, f"{error_rate * 100:g}%")))
    if unplaced := report["bad_runs_without_a_step"]:
        left_out = f"{count(unplaced, 'bad run')} with no step marked bad"
        show(styled((f"\nLeft out: {left_out}, which flatters these figures.", "yellow")))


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
