"""The commands that verify, erase and prune the journal."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, By, Db, Note, parse_span
from tellwhy.cli.output import complain, say, show_json
from tellwhy.explain.terminal_lines import aside
from tellwhy.explain.wording import counted
from tellwhy.journal import Journal
from tellwhy.text.json_text import Json
from tellwhy.text.language import N_, _, pgettext
from tellwhy.text.recorded import translated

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
    checked = _(
        "{events} in {runs}", events=counted(found.events, "event"), runs=counted(found.runs, "run")
    )
    if as_json:
        show_json({"ok": found.ok, **asdict(found)})
    elif found.damage:
        for damage in found.damage[:_MOST_DAMAGE]:
            say((_("Damaged. "), "bold red"), translated("damage", damage.message))
        unlisted = len(found.damage) - _MOST_DAMAGE
        more = _(" --json lists {unlisted:,} more.", unlisted=unlisted) if unlisted > 0 else ""
        say((_("Checked {checked}.{more}", checked=checked, more=more), "dim"))
    else:
        say((_("Intact. "), "bold green"), _("The chains of {checked} hold.", checked=checked))
        if against:
            say(_("The receipt vouches for {covered:,} of those events.", covered=found.covered))
        else:
            limit = _(
                "Only --against a receipt shows a cut tail, a deleted run or a rebuilt chain."
            )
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
        typer.confirm(_("This cannot be undone. Erase?"), abort=True)
    done = journal.erase(*named, **settings, dry_run=dry_run)
    if as_json:
        show_json(done)
    else:
        _show_erasure(done)
    if not (dry_run or done["purged"]):
        # An erased conversation can no longer be found by its name.
        again = f"`tellwhy erase {next(iter(done['runs']))}`" if done["runs"] else _("this")
        complain(
            _(
                "The database's files may still hold the text. Repeat {again}, without "
                "--no-shrink, when no other program is reading the journal.",
                again=again,
            )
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
    reasons = _(", ").join(
        _("{count:,} {kind}", count=number, kind=pgettext("kept", why))
        for why, number in done["kept"].items()
    )
    said = N_("Dropped the detail of {runs}, and kept that of {kept:,} older ones{reasons}.")
    if dry_run:
        said = N_("Would drop the detail of {runs}, and keep that of {kept:,} older ones{reasons}.")
    dropped, kept = counted(len(done["dropped"]), "run"), sum(done["kept"].values())
    say(_(said, runs=dropped, kept=kept, reasons=reasons and aside(reasons)))
    if not dry_run:
        before, after = (f"{done[name] / 1e6:,.1f} MB" for name in ("bytes_before", "bytes_after"))
        say((_("The journal went from {before} to {after}.", before=before, after=after), "dim"))


def _show_erasure(erasure: Json) -> None:
    said = (
        N_("Would erase {runs} and {memories}.")
        if erasure["dry_run"]
        else N_("Erased {runs} and {memories}.")
    )
    runs, memories = (
        counted(len(erasure["runs"]), "run"),
        counted(len(erasure["memories"]), "memory"),
    )
    say((_(said, runs=runs, memories=memories), "bold"))
    for id, why in erasure["runs"].items():
        say("  ", (id, "cyan"), ("" if why == "named" else f"  {pgettext('holder', why)}", "dim"))
    for id in erasure["recalled_by"]:
        say("  ", (id, "cyan"), (_("  only its prompts, and what it recalled of those"), "dim"))
