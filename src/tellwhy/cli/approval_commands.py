"""The commands with which a person answers or ends a run."""

from dataclasses import asdict
from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, By, Db, Note, RunName, json_option
from tellwhy.cli.output import page_width, say, show, show_json, warn
from tellwhy.errors import UsageError
from tellwhy.explain.terminal_approvals import tell_approvals
from tellwhy.explain.wording import error_words
from tellwhy.gate.approvals import login
from tellwhy.journal import Journal
from tellwhy.run import Run
from tellwhy.text.display import call_text
from tellwhy.text.language import N_, _
from tellwhy.text.recorded import english

Id = Annotated[str, typer.Argument(metavar="ID", help="As `tellwhy approvals` lists it.")]
Approver = Annotated[str, typer.Option(metavar="NAME", help="Your name, for the record.")]
ModelNote = Annotated[
    str, typer.Option(metavar="TEXT", help="Your reason, for the record and the model.")
]
PrivateNote = Annotated[
    str, typer.Option(metavar="TEXT", help="For the record alone. No model is sent it.")
]


def approvals(db: Db = None, as_json: AsJson = False) -> None:
    """List what waits for a person, with reasons and sources."""
    damaged: list[str] = []
    waiting = Journal(db)._approvals(damaged)
    if as_json:
        show_json([asdict(approval) for approval in waiting])
    elif waiting:
        show(tell_approvals(waiting, width=page_width(), with_commands=True))
    elif not damaged:
        say(_("Nothing is waiting for a person."))
    for problem in damaged:  # no failure, or a script that answers the others would stop
        warn(error_words(problem))


def approve(
    approval: Id,
    by: Approver,
    note: ModelNote = "",
    db: Db = None,
    as_json: AsJson = False,
    private_note: PrivateNote = "",
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="ARG=VALUE",
            help="Change an argument. The policy judges the changed call. Repeat it for more.",
        ),
    ] = None,
) -> None:
    """Let a waiting call run, once. `resume` or `serve TARGET` carries the run on."""
    pairs = [one.partition("=") for one in changes or ()]
    if not all(name.strip() and sign for name, sign, _ in pairs):
        raise UsageError(english("error", "--set is ARG=VALUE, as in amount=50."))
    arguments = {name.strip(): value for name, _, value in pairs}  # the schema gives their types
    run = Journal(db).approve(
        approval, by=by, note=note, private_note=private_note, arguments=arguments
    )
    _confirm(run, approval, N_("Approved {call}."), as_json)


def deny(
    approval: Id,
    by: Approver,
    note: ModelNote = "",
    db: Db = None,
    as_json: AsJson = False,
    private_note: PrivateNote = "",
) -> None:
    """Refuse a waiting call. `resume` or `serve TARGET` carries the run on."""
    run = Journal(db).deny(approval, by=by, note=note, private_note=private_note)
    _confirm(run, approval, N_("Denied {call}."), as_json)


def resolve(
    approval: Id,
    by: Approver,
    happened: Annotated[
        bool,
        typer.Option(
            "--happened/--not-happened", help="If it did not happen, the call is made again."
        ),
    ],
    result: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="If it happened, what the tool would have returned."),
    ] = None,
    note: ModelNote = "",
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a write that was cut off took effect.

    After a crash or a timeout nobody knows, so look in the system that the tool writes to.
    `resume` carries the run on.
    """
    value = None if result is None else json_option(result, "--result")
    run = Journal(db).resolve(approval, happened=happened, by=by, result=value, note=note)
    said = (
        N_("Resolved as having happened: {call}.")
        if happened
        else N_("Resolved as not having happened: {call}.")
    )
    _confirm(run, approval, said, as_json)


def cancel(
    run: RunName,
    by: By = "",
    note: Note = "",
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """End a run for good. It may be waiting, or at work in another process."""
    state = Journal(db).cancel(run, by=by or login(), note=note)._state
    if as_json:
        show_json({"id": state.id, "status": state.status})
        return
    if state.status == "cancelled":
        say(_("Run {id} is cancelled.", id=state.id))
    else:
        say(_("Run {id} is busy. It has been told, and will start nothing more.", id=state.id))
    for call in (call for one in state.team() for call in one.calls.values()):
        if call.status == "unknown":
            doubt = _(
                "{call} may or may not have taken effect.",
                call=call_text(call.tool, call.arguments, 40),
            )
            say((doubt, "yellow"), _(" See: tellwhy why {id}", id=state.id))


def _confirm(run: Run, approval: str, said: str, as_json: bool) -> None:
    state = run._state
    answered = max((a for call in state.calls.values() for a in call.answers), key=lambda a: a.seq)
    call = state.calls[answered.call]
    if as_json:
        show_json({"id": approval, "run_id": run.id, "answer": answered.answer, "by": answered.by})
        return
    say(_(said, call=call_text(call.tool, answered.arguments or call.arguments, 80)))
    if run.status == "waiting" and state.start.framework:
        say((_("It goes on when its own agent brings the call again."), "dim"))
    elif run.status == "waiting":
        say(
            (_("To carry on, unless `serve` or a worker does: "), "dim"),
            (f"tellwhy resume {run.id}", "cyan"),
        )
