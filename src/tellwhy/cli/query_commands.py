"""The commands that read the journal."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, get_args

import typer

from tellwhy.cli.options import AsJson, Db, Limit, OfAgent, checked_agent
from tellwhy.cli.output import (
    complain,
    hint,
    page_width,
    say,
    show,
    show_json,
    show_table,
    write_file,
)
from tellwhy.errors import UsageError
from tellwhy.events.kinds import Status
from tellwhy.events.state import RunState
from tellwhy.explain.layout import Piece
from tellwhy.explain.phrases import local_time
from tellwhy.explain.report import conversation_report, run_report
from tellwhy.explain.terminal import STATUS_STYLES, render_conversation, render_report
from tellwhy.explain.wording import counted, status_word
from tellwhy.storage import conversation_keys
from tellwhy.storage.db.database import own_connection
from tellwhy.storage.db.location import locate
from tellwhy.storage.db.user_queries import too_slow
from tellwhy.storage.records import Records
from tellwhy.storage.request_diffs import request_of, side_attempts
from tellwhy.storage.run_search import search
from tellwhy.storage.store import Store
from tellwhy.text.display import checked_name, clip
from tellwhy.text.files import path_of
from tellwhy.text.json_text import Json, encodable
from tellwhy.text.language import L_, _
from tellwhy.text.recorded import english
from tellwhy.web.run_page import offline_page


def why(
    run: Annotated[
        str | None,
        typer.Argument(help="A run's id, the start of one, a conversation's name, or `last`."),
    ] = None,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Tell one step, with nothing shortened.")
    ] = None,
    sent: Annotated[
        bool,
        typer.Option(
            "--sent",
            help="Print as JSON the request of --step, or those of summaries, causes and reviews.",
        ),
    ] = False,
    html: Annotated[
        bool,
        typer.Option(
            "--html", help="Make one offline page of its conversation, as RUN.html unless piped."
        ),
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write that page to this file.")
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
    conversation: Annotated[
        str | None, typer.Option(metavar="NAME", help="Tell this conversation, turn by turn.")
    ] = None,
    unfolded: Annotated[
        bool, typer.Option("--all", help="Do not fold the steps of a long run that only read.")
    ] = False,
) -> None:
    """Tell what a run or a conversation did, why, and how that is known. Default: the last run."""
    if (html or out) and (sent or as_json or step is not None):
        raise UsageError(
            english(
                "error", "--html is the whole run as a page. Leave out --step, --sent and --json."
            )
        )
    store = Store(locate(db))
    id, turns = _run_or_turns(store, run, conversation)
    if html or out:
        _write_page(store, turns[0] if turns else id, out)
        return
    if turns:
        if sent or step is not None:
            raise UsageError(
                english(
                    "error", "--step and --sent are for one run, such as its last: {id}.", id=id
                )
            )
        whole = conversation_report([*map(store.load, turns)])
        if as_json:
            show_json(whole)
        else:
            show(render_conversation(whole, width=page_width(), fold=not unfolded))
        return
    records = Records(store)
    events = records.events_with_whole_requests(id) if sent else records.events(id)
    state = store.attach_children_and_originals(RunState.fold(events))
    report = run_report(state, step)
    if sent and step:
        show_json(request_of(events, step))
    elif sent and state.side_requests:
        show_json(side_attempts(events))
    elif sent:
        raise UsageError(
            english("error", "--sent needs --step N: no summary, cause or review is on record.")
        )
    elif as_json:
        show_json(report)
    else:
        show(render_report(report, width=page_width(), whole=step is not None, fold=not unfolded))


def _run_or_turns(store: Store, run: str | None, conversation: str | None) -> tuple[str, list[str]]:
    """Return a run's id. For a conversation that is its last turn's, and all follow in order."""
    if conversation is not None:
        if run is not None:
            raise UsageError(english("error", "Name a run or a --conversation, not both."))
        if not (turns := _turns(store, checked_name(conversation, "--conversation"))):
            raise UsageError(
                english(
                    "error",
                    "There is no conversation {conversation}, or no longer.",
                    conversation=conversation,
                )
            )
        return turns[-1], turns
    try:
        return store.find("last" if run is None else run), []
    except UsageError:
        if not (run and (turns := _turns(store, encodable(run)))):
            raise
        return turns[-1], turns


def _turns(store: Store, name: str) -> list[str]:
    key = conversation_keys.find(store, name)
    return store.conversation(key)[::-1] if key else []


def runs(
    limit: Limit = 50,
    agent: OfAgent = None,
    status: Annotated[
        str | None,
        typer.Option(metavar="S", help=f"Only one status: {', '.join(get_args(Status))}."),
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
    user: Annotated[
        str | None, typer.Option(metavar="ID", help="Only the runs for the user with this id.")
    ] = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this conversation's turns.")
    ] = None,
) -> None:
    """List runs, newest first."""
    if status and status.lower() not in get_args(Status):
        raise UsageError(
            english(
                "error",
                "--status is one of {known}, not {status}.",
                known=", ".join(get_args(Status)),
                status=repr(status),
            )
        )
    store = Store(locate(db))
    agent, status = checked_agent(store, agent), status.lower() if status else None
    if user is None and conversation is None:
        found = store.runs(limit + 1, agent, status)
    else:
        ids = search(
            store, limit + 1, user=user, conversation=conversation, agent=agent, status=status
        )
        found = [*map(store.run, ids)]
    # Finding those of a run that is at work would mean reading it whole.
    rows = [
        row | {"findings": None} if row["status"] in ("queued", "running") else row
        for row in found[:limit]
    ]
    if as_json:
        show_json(rows)
    elif rows:
        show_table(
            [
                L_("RUN"),
                L_("STARTED"),
                L_("AGENT"),
                L_("STATUS"),
                L_("STEPS"),
                L_("FINDINGS"),
                L_("REQUEST"),
            ],
            [*map(_row, rows)],
        )
    else:
        say(_("No runs."))
    if not as_json and any(row["findings"] is None for row in rows):
        hint(
            _(
                "Findings are counted when a run ends or waits. `tellwhy why RUN` shows those so "
                "far."
            )
        )
    if len(found) > limit:
        hint(_("These are the newest {limit}. Raise --limit for more.", limit=limit))


def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT statement.")],
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="When to give up.")] = 10,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Query the journal, read-only.

    The views are runs, decisions, tool_calls, answers, findings, feedback, reflections, recalls
    and flight_events.

    \b
      tellwhy sql "SELECT * FROM decisions LIMIT 1" --json
      tellwhy sql "SELECT tool, status, count(*) FROM tool_calls GROUP BY 1, 2"
    """
    if not 0 < timeout <= 86_400:
        raise UsageError(f"--timeout is a number of seconds, up to a day, not {timeout:g}.")
    with own_connection(locate(db)) as connection, _watchdog(timeout):
        columns, rows = connection.user_query(query, timeout)
    if as_json:
        show_json(rows)
    else:
        cells = [[("null", "dim") if v is None else str(v) for v in row.values()] for row in rows]
        show_table(columns, cells)
        hint(counted(len(rows), "row"))


@contextmanager
def _watchdog(seconds: float) -> Iterator[None]:
    """Exit if the block takes too long, as SQLite cannot be interrupted inside one function."""

    def give_up() -> None:
        complain(too_slow(seconds))
        os._exit(2)

    timer = threading.Timer(seconds + 1, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _write_page(store: Store, run_id: str, out: Path | None) -> None:
    page = offline_page(store, run_id)
    if not (out or sys.stdout.isatty()):
        sys.stdout.buffer.write(page.encode())
        return
    file = path_of(out or f"{run_id}.html")
    write_file(file, page)
    say(
        _("Wrote {file}. ", file=file),
        (_("It holds the whole conversation's texts and prompts."), "dim"),
        to_stderr=True,
    )


def _row(run: Json) -> list[Piece]:
    return [
        (run["id"], "cyan"),
        local_time(run["started_at"]) if run["started_at"] else (_("imported"), "dim"),
        f"↳ {run['agent']}" if run["parent_step"] else run["agent"],
        (status_word(run["status"]), STATUS_STYLES[run["status"]]),
        str(run["steps"]),
        ("?", "dim") if run["findings"] is None else (str(run["findings"] or ""), "red"),
        (_("erased or pruned"), "dim") if run["prompt"] is None else clip(run["prompt"], 80),
    ]
