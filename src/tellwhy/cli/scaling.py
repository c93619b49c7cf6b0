"""The commands for more than one machine."""

import os
import signal
import sys
import threading
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

import typer

from tellwhy import fleet
from tellwhy.cli.options import (
    AsJson,
    Conversation,
    Db,
    Model,
    Prompt,
    Scope,
    Target,
    User,
    attributes_of,
    span,
)
from tellwhy.cli.output import complain, hint, show, show_json, stdout_reserved
from tellwhy.core.state import RunState
from tellwhy.core.wording import count
from tellwhy.db.location import locate
from tellwhy.explain.page import styled
from tellwhy.oversight import Journal
from tellwhy.targets import load

Address = Annotated[
    str | None,
    typer.Option(
        "--temporal",
        metavar="HOST:PORT",
        help="Temporal's server. Default: TEMPORAL_ADDRESS, else localhost:7233.",
    ),
]


def submit(
    target: Target,
    prompt: Prompt,
    temporal: Address = None,
    key: Annotated[
        str | None,
        typer.Option(
            "--key",
            metavar="KEY",
            help="Such as a ticket's number. Submitting it again makes no second run.",
        ),
    ] = None,
    model: Model = None,
    user: User = None,
    conversation: Conversation = None,
    scope: Scope = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Queue a run for a worker, and print its id."""
    with stdout_reserved():
        run = load(target, model, db).submit(
            prompt,
            user=attributes_of(user),
            conversation=conversation,
            scope=scope,
            key=key,
            temporal=temporal,
        )
    if as_json:
        show_json({"id": run.id, "status": run.status})
    else:
        show(styled(run.id))
        hint(f"It is {run.status}. Follow it with: tellwhy why {run.id}")


def worker(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="TARGET", help="The agents whose runs it advances, each as for `run`."
        ),
    ],
    temporal: Address = None,
    concurrency: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many runs at once.")
    ] = 16,
    grace: Annotated[
        str, typer.Option(metavar="SPAN", help="How long a stop waits for steps to end.")
    ] = "30s",
    model: Model = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Advance submitted runs until stopped. On Ctrl-C or SIGTERM it hands them to other workers."""
    import asyncio

    fleet.check_installed()
    from tellwhy.fleet.worker import Worker

    seconds = span(grace, "--grace").total_seconds()
    with stdout_reserved():
        agents = [load(target, model, db)._runner for target in dict.fromkeys(targets)]
        for agent in agents:
            agent.today()  # which starts its MCP servers now, and not inside a run

        def ready(address: str) -> None:
            names = ", ".join(agent.name for agent in agents)
            _say(f"Working for {names}, {concurrency} at once. Temporal: {address}.")

        working = Worker(agents, temporal, concurrency, ready, _tell_of)
        _stop_on_signals(working.stopping, seconds)
        asyncio.run(working.work())
    _say("Stopped.")
    if as_json:
        show_json({"status": "stopped"})


def migrate(
    url: Annotated[str, typer.Argument(help="postgresql://USER@HOST/DATABASE, with no runs yet.")],
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Copy a SQLite journal into PostgreSQL, and verify the copy. The file stays as it is."""
    copy = Journal(db).migrate(url)
    if as_json:
        show_json({"ok": copy.ok, **asdict(copy)})
    elif copy.ok:
        copied = f"{count(copy.runs, 'run')} and {count(copy.events, 'event')}"
        show(styled(f"Copied {copied} to {locate(url)}, and verified them there."))
        hint("Set TELLWHY_DB to that URL to use it.")
    for damage in copy.damage:
        complain(f"The copy differs. {damage.message}")
        raise typer.Exit(1)


def _stop_on_signals(stopping: threading.Event, grace: float) -> None:
    def give_up() -> None:
        complain("Stopped in the middle of a step. Another worker will take its runs over.")
        sys.stderr.flush()
        os._exit(1)

    def stop(*_: Any) -> None:
        if stopping.is_set():
            return
        stopping.set()
        _say(f"Stopping once each run's step has ended, within {grace:g} s.")
        timer = threading.Timer(grace, give_up)
        timer.daemon = True
        timer.start()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def _tell_of(run: RunState) -> None:
    _say(f"{run.id}  {run.start.facts['agent']}  {run.status}")


def _say(line: str) -> None:
    show(styled((f"{datetime.now():%H:%M:%S}  ", "dim"), line), to_stderr=True)
