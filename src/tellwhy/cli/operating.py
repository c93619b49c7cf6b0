"""The commands that offer the journal to browsers and to other systems."""

import sys
import time
from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, Db, Since, moment
from tellwhy.cli.output import complain, exit_if_damaged, show, show_json
from tellwhy.core.errors import Undelivered, UsageError
from tellwhy.core.events import stamp
from tellwhy.core.paths import path_of
from tellwhy.core.wording import count
from tellwhy.explain.page import styled
from tellwhy.oversight import Journal

_POLL_SECONDS, _LONGEST_WAIT = 2, 60


def serve(
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, metavar="N", help="The port to listen on. 0 takes any free one."
        ),
    ] = 7878,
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
) -> None:
    """Show runs in a browser, and serve /metrics and /v1/traces.

    The first line is the address to open, token included. The tokens are TELLWHY_TOKEN and
    TELLWHY_READ_TOKEN, or else new ones.
    """
    try:
        from tellwhy.web.serving import serve
    except ImportError as error:
        raise UsageError(
            f"{error.name} is missing. Install tellwhy with the extra [serve]."
        ) from None
    serve(Journal(db), host, port, allow_host or [])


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
    from tellwhy.monitoring.exporting import Exporter, appending, posting

    remote, store = "://" in to, Journal(db)._store
    file = None if remote or to == "-" else path_of(to).absolute()
    binary = remote or to.endswith((".pb", ".binpb", ".otlp"))
    format = (format or ("otlp" if binary else "jsonl")).lower()
    exporter = Exporter(store, format, content=content)
    began = stamp(moment(since)) if since else ""
    for wrong, problem in (
        (remote and format != "otlp", "A collector takes otlp. Write jsonl to a file."),
        (follow and runs, "--follow sends every run that ends. Name no runs with it."),
        (since and runs, "--since chooses runs by their time. Name no runs with it."),
        (as_json and (to == "-" or follow), "--json needs --to, and no --follow."),
        (file and file.exists() and not follow, f"{to} exists. Choose another name."),
    ):
        if wrong:
            raise UsageError(problem)
    send = posting(to) if remote else appending(file) if file else _to_stdout
    wait = _POLL_SECONDS
    while follow:
        try:
            exporter.catch_up(f"{format} {file or to}", began, send)
            wait = _POLL_SECONDS
        except Undelivered as error:
            wait = min(wait * 2, _LONGEST_WAIT)
            complain(f"{error} Trying again in {wait} s.")
        time.sleep(wait)
    ids = [*dict.fromkeys(map(store.root, runs or ()))] or exporter.ended(began)
    damaged: list[str] = []
    ids = exporter.export(ids, send, damaged)
    if as_json:
        show_json({"runs": ids, "format": format, "content": content})
    else:
        bare = "" if content else " --content adds what was said."
        show(styled(f"Exported {count(len(ids), 'run')}.", (bare, "dim")), to_stderr=True)
    exit_if_damaged(damaged)


def _to_stdout(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
