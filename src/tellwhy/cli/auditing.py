"""The commands that prove the journal."""

from dataclasses import asdict
from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, Db
from tellwhy.cli.output import show, show_json
from tellwhy.core.wording import count
from tellwhy.explain.page import styled
from tellwhy.oversight import Journal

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
            show(styled(("Damaged. ", "bold red"), damage.message))
        listed = min(len(found.damage), _MOST_DAMAGE)
        more = f" --json lists {len(found.damage) - listed:,} more." * (listed < len(found.damage))
        show(styled((f"Checked {checked}.{more}", "dim")))
    else:
        show(styled(("Intact. ", "bold green"), f"The chains of {checked} hold."))
        if against:
            show(styled(f"The receipt vouches for {found.covered:,} of those events."))
        else:
            limit = "Only --against a receipt shows a cut tail, a deleted run or a rebuilt chain."
            show(styled((limit, "dim")))
    if found.damage:
        raise typer.Exit(1)
