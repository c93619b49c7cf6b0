"""The commands that copy runs out of the journal: to a collector, a file or PostgreSQL."""

import sys
import time
from dataclasses import asdict
from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, Db, Since, parse_since
from tellwhy.cli.output import complain, exit_if_damaged, hint, say, show_json
from tellwhy.errors import Undelivered, UsageError
from tellwhy.events.event import timestamp
from tellwhy.explain.wording import counted, error_words
from tellwhy.journal import Journal
from tellwhy.monitoring.export import Exporter, appending, posting
from tellwhy.storage.db.location import locate
from tellwhy.text.files import path_of
from tellwhy.text.language import _
from tellwhy.text.recorded import english

_POLL_SECONDS, _LONGEST_WAIT = 2, 60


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
