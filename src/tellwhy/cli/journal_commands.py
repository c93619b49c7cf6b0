"""The commands that verify, erase and prune the journal."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, By, Db, Note, parse_span
from tellwhy.cli.output import complain, say, show_json
from tellwhy.journal import Journal
from tellwhy.text.display import count
from tellwhy.text.json_text import Json

_MOST_DAMAGE = 20  # lines


def receipt(db: Db = None, as_json: AsJson = False) -> None:
    """Print a receipt, to prove later that no run was changed.

    Keep it where the journal's writers cannot reach.

    \b
      tellwhy receipt > receipt.json
      tellwhy verify --against receipt.json
    """
    show_json(Journal(db).receipt())


def verify(
    against: Annotated[
        str | None, typer.Option(metavar="FILE", help="A receipt, to catch a cut or rebuilt run.")
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Check that the journal is as it was written. Exits with 1 on any damage."""
    found = Journal(db).verify(against=against)
    checked = f"{count(found.events, 'event')} in {count(found.runs, 'run')}"
    if as_json:
        show_json({"ok": found.ok, **asdict(found)})
    elif found.damage:
        for damage in found.damage[:_MOST_DAMAGE]:
            say(("Damaged. ", "bold red"), damage.message)
        unlisted = len(found.damage) - _MOST_DAMAGE
        more = f" --json lists {unlisted:,} more." if unlisted > 0 else ""
        say((f"Checked {checked}.{more}", "dim"))
    else:
        say(("Intact. ", "bold green"), f"The chains of {checked} hold.")
        if against:
            say(f"The receipt vouches for {found.covered:,} of those events.")
        else:
            limit = "Only --against a receipt shows a cut tail, a deleted run or a rebuilt chain."
            say((limit, "dim"))
    if found.damage:
        raise typer.Exit(1)


DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")]
NoShrink = Annotated[
    bool,
    typer.Option(
        "--no-shrink", help="Skip the rewriting of the database, for which runs would wait."
    ),
]


def erase(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="RUN", help="The runs to erase.")
    ] = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="ID", help="Erase every run of this conversation.")
    ] = None,
    by: By = "",
    note: Note = "",
    dry_run: DryRun = False,
    no_shrink: NoShrink = False,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Erase all that was said in a run, for good. Its counts stay, and its chain still verifies.

    It follows the text to the run's team, forks, later turns and memories.
    """
    journal, named = Journal(db), runs or []
    settings: Json = {"conversation": conversation, "by": by, "note": note, "shrink": not no_shrink}
    if sys.stdin.isatty() and sys.stdout.isatty() and not (dry_run or as_json):
        _show_erasure(journal.erase(*named, **settings, dry_run=True))
        typer.confirm("This cannot be undone. Erase?", abort=True)
    done = journal.erase(*named, **settings, dry_run=dry_run)
    if as_json:
        show_json(done)
    else:
        _show_erasure(done)
    if not (dry_run or done["purged"]):
        # An erased conversation can no longer be found by its name.
        again = f"`tellwhy erase {next(iter(done['runs']))}`" if done["runs"] else "this"
        complain(
            f"The database's files may still hold the text. Repeat {again}, without --no-shrink, "
            "when no other program is reading the journal."
        )
        raise typer.Exit(1)


def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="Prune runs older than this, such as 7d.")
    ],
    keep: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of plain runs that stay, as a sample.")
    ] = 0.1,
    slow: Annotated[
        str, typer.Option(metavar="SPAN", help="Runs that took this long stay.")
    ] = "60s",
    by: By = "",
    dry_run: DryRun = False,
    no_shrink: NoShrink = False,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Drop the detail of old runs. Failed, slow, flagged and approved ones stay whole."""
    age, long = parse_span(older_than, "--older-than"), parse_span(slow, "--slow")
    done = Journal(db).prune(
        age, keep=keep, slow=long, by=by, dry_run=dry_run, shrink=not no_shrink
    )
    if as_json:
        show_json(done)
        return
    reasons = ", ".join(f"{number:,} {why}" for why, number in done["kept"].items())
    verbs = ("Would drop", "keep") if dry_run else ("Dropped", "kept")
    dropped, kept = count(len(done["dropped"]), "run"), sum(done["kept"].values())
    summary = f"{verbs[0]} the detail of {dropped}, and {verbs[1]} that of {kept:,} older ones"
    say(f"{summary} ({reasons})." if reasons else f"{summary}.")
    if not dry_run:
        before, after = (f"{done[name] / 1e6:,.1f} MB" for name in ("bytes_before", "bytes_after"))
        say((f"The journal went from {before} to {after}.", "dim"))


def _show_erasure(erasure: Json) -> None:
    verb = "Would erase" if erasure["dry_run"] else "Erased"
    runs, memories = count(len(erasure["runs"]), "run"), count(len(erasure["memories"]), "memory")
    say((f"{verb} {runs} and {memories}.", "bold"))
    for id, why in erasure["runs"].items():
        say("  ", (id, "cyan"), ("" if why == "named" else f"  {why}", "dim"))
    for id in erasure["recalled_by"]:
        say("  ", (id, "cyan"), ("  only its prompts, and what it recalled of those", "dim"))
