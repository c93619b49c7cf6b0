"""The commands that judge runs, and calibrate confidence by those judgements."""

from typing import Annotated, Literal

import typer

from tellwhy.cli.options import AsJson, By, Db, Note, OfAgent, RunName, checked_agent
from tellwhy.cli.output import say, show_json, show_table
from tellwhy.explain.layout import Piece
from tellwhy.explain.wording import counted
from tellwhy.gate.approvals import login
from tellwhy.journal import Journal
from tellwhy.text.display import percent
from tellwhy.text.json_text import Json
from tellwhy.text.language import L_, N_, _, pgettext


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
    what = (
        _("Step {step} of run {id}", step=step, id=judged.id)
        if step
        else _("Run {id}", id=judged.id)
    )
    advice = (
        "" if good or step else _(" To calibrate with it, name the wrong step too, with --step.")
    )
    said = N_("{what} is marked good.") if good else N_("{what} is marked bad.")
    say(_(said, what=what), (advice, "dim"))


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
        say(_("Not enough labels: no step with a confidence has been judged yet."))
        say((_("Judge some with: tellwhy feedback RUN good|bad [--step N]"), "dim"))
    for index, method in enumerate(report["methods"]):
        judged = _(
            ": {steps}, {wrong:,} wrong",
            steps=counted(method["labels"], "judged step"),
            wrong=method["wrong"],
        )
        say("\n" if index else "", (pgettext("method", method["method"]), "bold"), judged)
        show_table(
            [L_("CONFIDENCE"), L_("STEPS"), L_("CLAIMED"), L_("RIGHT"), ""],
            [*map(_bin, method["bins"])],
        )
        if method["auroc"] is not None:
            say(
                _(
                    "It ranks right above wrong at AUROC {auroc:.2f}, and is off by "
                    "{calibration_error:.0%} on average.",
                    auroc=method["auroc"],
                    calibration_error=method["calibration_error"],
                )
            )
        say(*_advice(method, f"{error_rate * 100:g}%"))
    if unplaced := report["bad_runs_without_a_step"]:
        note = _(
            "Left out: {runs} with no step marked bad, which flatters these figures.",
            runs=counted(unplaced, "bad run"),
        )
        say("\n", (note, "yellow"))


def _bin(row: Json) -> list[Piece]:
    return [
        _("{low:.0%} to {high:.0%}", low=row["from"], high=row["to"]),
        f"{row['steps']:,}",
        percent(row["confidence"]),
        percent(row["right"]),
        ("█" * round(row["right"] * 20), "green"),
    ]


def _advice(method: Json, rate: str) -> list[Piece]:
    if best := method["suggestion"]:
        return [
            (f"min_confidence={best['min_confidence']:g}", "bold green"),
            _(
                " should keep errors under {rate}: {wrong:,} of the {through:,} calls at or "
                "above it were wrong, and {asked_share} would have waited.",
                rate=rate,
                wrong=best["wrong"],
                through=best["through"],
                asked_share=percent(best["asked_share"]),
            ),
        ]
    note = _("No min_confidence is shown to keep errors under {rate}. Judge more.", rate=rate)
    if method["calls"] < method["calls_needed"]:
        note = _(
            "Not enough labels: an error rate of {rate} takes at least {calls_needed:,} "
            "judged calls, and there are {calls:,}.",
            rate=rate,
            calls_needed=method["calls_needed"],
            calls=method["calls"],
        )
    return [(note, "yellow")]
