"""The commands that keep a journal in production: serve, export, erase and prune."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from tellwhy.cli.output import AsJson, Db, Since, complain, moment, show, show_json, span
from tellwhy.core.errors import Undelivered, UsageError
from tellwhy.core.events import stamp
from tellwhy.core.jsontext import Json
from tellwhy.core.wording import count
from tellwhy.explain.page import styled
from tellwhy.oversight import Journal

By = Annotated[str, typer.Option(metavar="NAME", help="Who does this. Default: your login.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")]
Shrink = Annotated[
    bool, typer.Option(help="Rewrite the file afterwards. Runs wait for that, for up to 30 s.")
]

_POLL_SECONDS, _LONGEST_WAIT = 2, 60


def serve(
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")
    ] = 7878,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name under which it is reached.")
    ] = None,
    db: Db = None,
) -> None:
    """Serve the viewer, /metrics and /v1/traces. The first line is its address, token included.

    The tokens are TELLWHY_TOKEN and TELLWHY_READ_TOKEN, or else new ones.
    """
    try:
        from tellwhy.web.serving import serve
    except ImportError as error:
        raise UsageError(
            f"{error.name} is missing. Install tellwhy with the extra [serve]."
        ) from None
    serve(Journal(db), host, port, allow_host or [])


def export(
    runs: Annotated[list[str] | None, typer.Argument(help="Default: all that have ended.")] = None,
    to: Annotated[
        str,
        typer.Option(
            metavar="WHERE", help="A file, an OTLP/HTTP collector's URL, or - for stdout."
        ),
    ] = "-",
    format: Annotated[
        str | None, typer.Option(metavar="F", help="otlp or jsonl. Default: otlp for a URL or .pb.")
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

    remote, store = to.startswith(("http://", "https://")), Journal(db)._store
    format = (
        format or ("otlp" if remote or to.endswith((".pb", ".binpb", ".otlp")) else "jsonl")
    ).lower()
    exporter, began = (
        Exporter(store, format, content=content),
        stamp(moment(since)) if since else "",
    )
    file = None if remote or to == "-" else Path(to).expanduser().absolute()
    for wrong, problem in (
        (remote and format != "otlp", "A collector takes otlp. Write jsonl to a file."),
        (follow and runs, "--follow sends every run that ends. Name no runs with it."),
        (as_json and (to == "-" or follow), "--json needs --to, and no --follow."),
        (file and file.exists() and not follow, f"{to} exists. Choose another name."),
    ):
        if wrong:
            raise UsageError(problem)
    send, wait = posting(to) if remote else appending(file) if file else _to_stdout, _POLL_SECONDS
    while follow:
        try:
            exporter.catch_up(f"{format} {file or to}", began, send)
            wait = _POLL_SECONDS
        except Undelivered as error:
            wait = min(wait * 2, _LONGEST_WAIT)
            complain(f"{error} Trying again in {wait} s.")
        time.sleep(wait)
    ids = [*dict.fromkeys(map(store.root, runs or ()))] or exporter.ended(began)
    exporter.export(ids, send)
    if as_json:
        show_json({"runs": ids, "format": format, "content": content})
    else:
        bare = "" if content else " --content adds what was said."
        show(styled(f"Exported {count(len(ids), 'run')}.", (bare, "dim")), to_stderr=True)


def erase(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="RUN", help="The runs to erase.")
    ] = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="ID", help="Or all the runs of this.")
    ] = None,
    by: By = "",
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why. It stays on record.")] = "",
    dry_run: DryRun = False,
    shrink: Shrink = True,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Erase all that was said in a run, for good. Its counts stay, and its chain still verifies.

    It follows the text to the run's team, forks, later turns and memories.
    """
    journal, named = Journal(db), runs or []
    settings: Json = {"conversation": conversation, "by": by, "note": note, "shrink": shrink}
    if sys.stdin.isatty() and sys.stdout.isatty() and not (dry_run or as_json):
        _show_erasure(journal.erase(*named, **settings, dry_run=True))
        typer.confirm("This cannot be undone. Erase?", abort=True)
    done = journal.erase(*named, **settings, dry_run=dry_run)
    show_json(done) if as_json else _show_erasure(done)
    if not (dry_run or done["purged"]):
        complain(
            "The database's files may still hold the text. Repeat this, with shrinking, when no "
            "other program is reading the journal."
        )
        raise typer.Exit(1)


def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 7d, which we suggest.")],
    keep: Annotated[
        float, typer.Option(metavar="SHARE", help="Of the plain runs, as a sample.")
    ] = 0.1,
    slow: Annotated[
        str, typer.Option(metavar="SPAN", help="Runs that took this long stay.")
    ] = "60s",
    by: By = "",
    dry_run: DryRun = False,
    shrink: Shrink = True,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Drop the detail of old runs, but keep that of failed, slow, flagged and approved ones."""
    age, long = span(older_than, "--older-than"), span(slow, "--slow")
    done = Journal(db).prune(age, keep=keep, slow=long, by=by, dry_run=dry_run, shrink=shrink)
    if as_json:
        show_json(done)
        return
    reasons = ", ".join(f"{number:,} {why}" for why, number in done["kept"].items())
    verbs = ("Would drop", "keep") if dry_run else ("Dropped", "kept")
    dropped, kept = count(len(done["dropped"]), "run"), sum(done["kept"].values())
    show(
        styled(
            f"{verbs[0]} the detail of {dropped}, and {verbs[1]} that of {kept:,} older ones",
            reasons and f" ({reasons})",
            ".",
        )
    )
    if not dry_run:
        before, after = (f"{done[name] / 1e6:,.1f} MB" for name in ("bytes_before", "bytes_after"))
        show(styled((f"The journal went from {before} to {after}.", "dim")))


def _show_erasure(erasure: Json) -> None:
    verb = "Would erase" if erasure["dry_run"] else "Erased"
    runs, memories = count(len(erasure["runs"]), "run"), count(len(erasure["memories"]), "memory")
    show(styled((f"{verb} {runs} and {memories}.", "bold")))
    for id, why in erasure["runs"].items():
        show(styled("  ", (id, "cyan"), (f"  {why}" * (why != "named"), "dim")))
    for id in erasure["recalled_by"]:
        show(
            styled("  ", (id, "cyan"), ("  only its prompts, and what it recalled of those", "dim"))
        )


def _to_stdout(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
