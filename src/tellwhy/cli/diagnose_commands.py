"""The commands that ask what really caused a step, and how a run went."""

from typing import Annotated

import typer

from tellwhy.cli.interactive import load_agent
from tellwhy.cli.options import AsJson, By, Db, Moved, RunName, Step
from tellwhy.cli.output import (
    interruptible,
    page_width,
    say,
    show,
    show_json,
    stdout_reserved,
    warn,
)
from tellwhy.diagnosis.cause import CauseTest, decided_step, decider
from tellwhy.errors import UsageError
from tellwhy.events.model_protocol import Model
from tellwhy.events.state import RunState
from tellwhy.explain.diff import decided
from tellwhy.explain.report import run_report
from tellwhy.explain.terminal_diagnosis import tell_reflection, tell_test
from tellwhy.explain.terminal_lines import Lines
from tellwhy.explain.wording import counted
from tellwhy.gate.approvals import login
from tellwhy.gate.conversation import with_earlier_turns
from tellwhy.journal import Journal
from tellwhy.models.names import resolve
from tellwhy.text.display import clip, dollars
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_, _
from tellwhy.text.recorded import english
from tellwhy.threads import BackgroundTask


def cause(
    run: RunName,
    step: Step,
    budget: Annotated[int, typer.Option(metavar="N", help="The most model requests to make.")] = 60,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the expected cost, and ask nothing.")
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="M", help="The model to test. Default: the one that decided the step."
        ),
    ] = None,
    target: Moved = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Test which part of its context decided a step.

    It puts the step to the model again with parts removed, and runs no tool. The result is
    recorded, so `why` shows it.
    """
    journal = Journal(db)
    record = journal._store.load_complete(run)
    chosen = decided_step(record, step)
    record = with_earlier_turns(journal._store, record)
    cause_test = CauseTest(record, step, _decider(journal, record, step, model, target), budget)
    estimate = cause_test.estimate()
    if dry_run and as_json:
        show_json(estimate)
        return
    say((_expected(estimate).strip(), "" if dry_run else "dim"), to_stderr=not dry_run)
    if dry_run:
        return
    with interruptible(_("No result was recorded.")), stdout_reserved():
        test = BackgroundTask(cause_test.carry_out(journal._store)).result()
    lines = Lines(page_width(), whole=True)
    lines.page.add((f"{step:<3}", "bold cyan"), (clip(decided(chosen), 400), "bold"))
    step_report = run_report(record, step)["steps"][0]
    lines.explanation(
        {key: step_report[key] for key in ("reason", "reason_method", "reason_parts")},
        expected=True,
    )
    tell_test(lines, test)
    if as_json:
        show_json([one | {"agrees": test["agrees"]} for one in test["causes"]])
    if not as_json or not test["causes"] or test["outcome"] != "complete":
        show(lines.text(), to_stderr=as_json)


def reflect(
    run: RunName,
    model: Annotated[
        str | None, typer.Option(metavar="M", help="A model that adds its review. Default: none.")
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RUN",
            help="Another run of the same task. Repeat it for more. Default: recent runs that were "
            "asked the very same.",
        ),
    ] = None,
) -> None:
    """Report on a run's outcome, issues and root cause. The report is recorded."""
    with interruptible(_("No report was recorded.")), stdout_reserved():
        report = Journal(db).reflect(run, model=model, against=against or ())
    _show(report, as_json)
    if report["model_error"] and as_json:
        warn(_("No review: {error}", error=report["model_error"]))


def correct(
    run: RunName,
    step: Annotated[int, typer.Option(metavar="N", help="The step that was the root cause.")],
    because: Annotated[str, typer.Option(metavar="TEXT", help="What was wrong there.")],
    component: Annotated[
        str,
        typer.Option(
            metavar="C",
            help="Where the fault lay: prompt, decision, tool, memory, policy, user or record.",
        ),
    ] = "decision",
    outcome: Annotated[
        str | None,
        typer.Option(metavar="O", help="How the run really ended: succeeded, partial or failed."),
    ] = None,
    by: By = "",
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Name a run's true root cause, where `reflect` was wrong.

    The corrected report becomes an example for later ones on that agent.
    """
    report = Journal(db).correct(
        run,
        step=step,
        because=because,
        component=component.lower(),
        outcome=outcome and outcome.lower(),
        by=by or login(),
    )
    _show(report, as_json)


def _show(report: Json, as_json: bool) -> None:
    if as_json:
        show_json(report)
        return
    lines = Lines(page_width(), whole=True)
    lines.page.add("", (_("Run {id}", id=report["run_id"]), "bold"))
    lines.page.gap()
    tell_reflection(lines, report)
    show(lines.text())


def _decider(
    journal: Journal, record: RunState, step: int, name: str | None, target: str | None
) -> Model:
    """Find the step's model: the agent's own if it can be had, with its address and settings."""
    if name:
        return resolve(name)[0]
    if record.imported or record.start.framework:
        template = NP_("error", "Run {id} was imported. Name the model to test, with --model.")
        if not record.imported:
            template = NP_(
                "error",
                "Run {id} is of an agent that runs elsewhere. "
                "Name the model to test, with --model.",
            )
        raise UsageError(english("error", template, id=record.id))
    if not (target or "target" in record.launch):
        return decider(record, step, [])
    try:
        return decider(record, step, load_agent(journal, record, target)._runner.config.all_models)
    except UsageError as error:
        raise UsageError(
            english("error", "{error:error} Or name the model to test, with --model.", error=error)
        ) from None


def _expected(estimate: Json) -> str:
    requests, most = counted(estimate["expected_requests"], "request"), estimate["budget"]
    price = _("Their price is not known.")
    if estimate["expected_cost"] is not None:
        cost, limit = (dollars(estimate[key]) for key in ("expected_cost", "most_cost"))
        price = (
            _("That is about {cost}, and at most {limit}.", cost=cost, limit=limit)
            if estimate["most_cost"]
            else ""
        )
    parts = counted(estimate["parts"], "part")
    model = estimate["model"]
    return _(
        "Testing {parts} on {model} takes about {requests}, and at most {most}. {price}",
        parts=parts,
        model=model,
        requests=requests,
        most=most,
        price=price,
    )
