"""The commands that serve, export, queue and work on runs, and migrate the journal."""

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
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
    Since,
    Target,
    User,
    attributes_of,
    parse_since,
    parse_span,
)
from tellwhy.cli.output import (
    complain,
    exit_if_damaged,
    hint,
    say,
    show_json,
    stdout_reserved,
)
from tellwhy.errors import Undelivered, UsageError
from tellwhy.events.event import timestamp
from tellwhy.events.state import RunState
from tellwhy.explain.wording import counted, error_words, status_word
from tellwhy.fleet.advancer import advancers_for
from tellwhy.fleet.resumer import Resumer
from tellwhy.journal import Journal
from tellwhy.monitoring.export import Exporter, appending, posting
from tellwhy.runner import Runner
from tellwhy.storage.db.location import locate
from tellwhy.targets import load
from tellwhy.text.files import path_of
from tellwhy.text.language import _
from tellwhy.text.recorded import english

if TYPE_CHECKING:
    from tellwhy.web.access import Access

_POLL_SECONDS, _LONGEST_WAIT = 2, 60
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


def export(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN", help="The runs to export. Default: all that have ended."),
    ] = None,
    to: Annotated[
        str,
        typer.Option(
            metavar="WHERE", help="A file, an OTLP/HTTP collector's URL, or - for standard output."
        ),
    ] = "-",
    format: Annotated[
        str | None,
        typer.Option(
            metavar="F", help="otlp or jsonl. Default: otlp for a URL or a .pb file, else jsonl."
        ),
    ] = None,
    content: Annotated[
        bool, typer.Option("--content", help="Include prompts, arguments, results and reasons.")
    ] = False,
    follow: Annotated[
        bool,
        typer.Option("--follow", help="Keep sending runs as they end, from where it left off."),
    ] = False,
    since: Since = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Export runs as OTLP traces, or as JSON lines for a log index."""
    remote, store = "://" in to, Journal(db)._store
    file = None if remote or to == "-" else path_of(to).absolute()
    binary = remote or to.endswith((".pb", ".binpb", ".otlp"))
    format = (format or ("otlp" if binary else "jsonl")).lower()
    exporter = Exporter(store, format, content=content)
    began = timestamp(parse_since(since)) if since else ""
    if remote and format != "otlp":
        raise UsageError("A collector takes otlp. Write jsonl to a file.")
    if follow and runs:
        raise UsageError("--follow sends every run that ends. Name no runs with it.")
    if since and runs:
        raise UsageError("--since chooses runs by their time. Name no runs with it.")
    if as_json and (to == "-" or follow):
        raise UsageError("--json needs --to, and no --follow.")
    if file and file.exists() and not follow:
        raise UsageError(f"{to} exists. Choose another name.")
    send = posting(to) if remote else appending(file) if file else _to_stdout
    wait = _POLL_SECONDS
    while follow:
        try:
            exporter.catch_up(f"{format} {file or to}", began, send)
            wait = _POLL_SECONDS
        except Undelivered as error:
            wait = min(wait * 2, _LONGEST_WAIT)
            complain(
                _("{error} Trying again in {seconds} s.", error=error_words(error), seconds=wait)
            )
        time.sleep(wait)
    ids = [*dict.fromkeys(map(store.root, runs or ()))] or exporter.ended(began)
    damaged: list[str] = []
    ids = exporter.export(ids, send, damaged)
    if as_json:
        show_json({"runs": ids, "format": format, "content": content})
    else:
        bare = "" if content else _(" --content adds what was said.")
        say(_("Exported {runs}.", runs=counted(len(ids), "run")), (bare, "dim"), to_stderr=True)
    exit_if_damaged(damaged)


def _to_stdout(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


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


def migrate(
    url: Annotated[
        str,
        typer.Argument(metavar="URL", help="postgresql://USER@HOST/DATABASE, with no runs yet."),
    ],
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Copy a SQLite journal into PostgreSQL, and verify the copy. The file stays as it is."""
    copy = Journal(db).migrate(url)
    if as_json:
        show_json({"ok": copy.ok, **asdict(copy)})
    elif copy.ok:
        copied = _(
            "{runs} and {events}",
            runs=counted(copy.runs, "run"),
            events=counted(copy.events, "event"),
        )
        say(_("Copied {copied} to {url}, and verified them there.", copied=copied, url=locate(url)))
        hint(_("Set TELLWHY_DB to that URL to use it."))
    if copy.damage:
        complain(
            english("error", "The copy differs. {message:damage}", message=copy.damage[0].message)
        )
        raise typer.Exit(1)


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
