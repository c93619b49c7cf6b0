"""The commands that serve, queue and work on runs."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from tellwhy import fleet
from tellwhy.cli.options import (
    AsJson,
    Conversation,
    Db,
    EnvFile,
    Model,
    Prompt,
    Scope,
    Target,
    User,
    attributes_of,
    parse_span,
)
from tellwhy.cli.output import complain, hint, say, show_json, stdout_reserved
from tellwhy.errors import UsageError
from tellwhy.events.state import RunState
from tellwhy.explain.wording import status_word
from tellwhy.fleet.advancer import advancers_for
from tellwhy.fleet.resumer import Resumer
from tellwhy.journal import Journal
from tellwhy.runner import Runner
from tellwhy.targets import load
from tellwhy.text.files import path_of
from tellwhy.text.language import _
from tellwhy.text.recorded import english

if TYPE_CHECKING:
    from tellwhy.web.access import Access

_GRACE_SECONDS = 30

Port = Annotated[
    int,
    typer.Option(
        min=0, max=65535, metavar="N", help="The port to listen on. 0 takes any free one."
    ),
]


def import_viewer() -> tuple[type["Access"], Callable[..., None]]:
    try:
        from tellwhy.web.access import Access
        from tellwhy.web.server import serve
    except ImportError as error:
        raise UsageError(
            english(
                "error",
                "{name} is missing. Install tellwhy with the extra [serve].",
                name=error.name,
            )
        ) from None
    return Access, serve


def serve(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="TARGET",
            help="Agents whose runs it carries on after an answer or a crash.",
        ),
    ] = None,
    port: Port = 7878,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS", help="The address to listen on. 0.0.0.0 lets other machines in."
        ),
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A host name that it answers to, besides localhost."),
    ] = None,
    db: Db = None,
    env_file: EnvFile = None,
    tokens: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="People's own tokens, as lines of `NAME: TOKEN`."),
    ] = None,
    user_header: Annotated[
        str | None,
        typer.Option(metavar="HEADER", help="In which a trusted proxy names its signed-in user."),
    ] = None,
    trusted_proxy: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="That proxy's address or network."),
    ] = None,
) -> None:
    """Show runs in a browser, and serve /metrics and /v1/traces.

    The first line is the address to open, token included. The tokens are TELLWHY_TOKEN and
    TELLWHY_READ_TOKEN, or else new ones.
    """
    make_access, serve = import_viewer()
    people = path_of(tokens).absolute() if tokens is not None else None
    access = make_access([host, *(allow_host or [])], people, user_header, trusted_proxy or [])

    def announce(address: str) -> None:
        limited = f"{address.partition('?')[0]}?token={quote(access.read_only, '')}"
        print(f"{address}\nRead-only: {limited}", flush=True)

    if not targets:
        return serve(Journal(db), host, port, access, None, announce)
    agents, stopping = _ready(targets, None, db), threading.Event()
    if len(journals := {str(agent.store.location) for agent in agents}) > 1:
        raise UsageError(
            english(
                "error",
                "The targets have different journals: {journals}.",
                journals=", ".join(sorted(journals)),
            )
        )
    resumer = Resumer(advancers_for(agents, stopping), stopping, _log_run)
    _stop_on_signals(stopping, _GRACE_SECONDS)  # the server passes each on once it has stopped

    def ready(address: str) -> None:
        announce(address)
        resumer.start()
        _log(
            _("Carrying on the runs of {agents}.", agents=", ".join(agent.name for agent in agents))
        )

    serve(Journal(agents[0].store.location), host, port, access, resumer, ready)
    stopping.set()
    return resumer.join()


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
    env_file: EnvFile = None,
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
        say(run.id)
        hint(
            _(
                "It is {status}. Follow it with: tellwhy why {id}",
                status=status_word(run.status),
                id=run.id,
            )
        )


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
    env_file: EnvFile = None,
) -> None:
    """Advance submitted runs until stopped, and carry on these agents' others as `serve` does.

    On Ctrl-C or SIGTERM it hands them to other workers.
    """
    fleet.check_installed()
    from tellwhy.fleet.worker import Worker

    seconds = parse_span(grace, "--grace").total_seconds()
    agents = _ready(targets, model, db)
    with stdout_reserved():

        def ready(address: str) -> None:
            names = ", ".join(agent.name for agent in agents)
            _log(
                _(
                    "Working for {names}, {concurrency} at once. Temporal: {address}.",
                    names=names,
                    concurrency=concurrency,
                    address=address,
                )
            )

        working = Worker(agents, temporal, concurrency, ready, _log_run)
        _stop_on_signals(working.stopping, seconds)
        asyncio.run(working.work())
    _log("Stopped.")
    if as_json:
        show_json({"status": "stopped"})


def _ready(targets: list[str], model: list[str] | None, db: str | None) -> list[Runner]:
    with stdout_reserved():
        agents = [load(target, model, db)._runner for target in dict.fromkeys(targets)]
        for agent in agents:
            agent.today()  # which starts its MCP servers now, and not inside a run
    return agents


def _stop_on_signals(stopping: threading.Event, grace: float) -> None:
    def give_up() -> None:
        complain("Stopped in the middle of a step. The next to start will take its runs over.")
        sys.stderr.flush()
        os._exit(1)

    def stop(*_: Any) -> None:
        if stopping.is_set():
            return
        stopping.set()
        _log(f"Stopping once each run's step has ended, within {grace:g} s.")
        timer = threading.Timer(grace, give_up)
        timer.daemon = True
        timer.start()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def _log_run(run: RunState) -> None:
    _log(f"{run.id}  {run.start.agent}  {run.status}")


def _log(line: str) -> None:
    say((f"{datetime.now():%H:%M:%S}  ", "dim"), line, to_stderr=True)
