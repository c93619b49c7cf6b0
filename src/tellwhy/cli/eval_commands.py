"""The commands that try one task several times, and compare the tries."""

from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, Db
from tellwhy.cli.output import say, show_json, show_table
from tellwhy.diagnosis import outliers as comparing
from tellwhy.journal import Journal


def outliers(
    runs: Annotated[list[str], typer.Argument(help="Two or more runs of the same task.")],
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Find the runs of one task that changed other things than the rest.

    It compares their writes, and ignores their order and any free text. A run counts with the
    turns before it. No model is asked.
    """
    standings = comparing.outliers(Journal(db)._store, runs)
    if as_json:
        show_json([one.as_json() for one in standings])
        return
    if not any(one.score for one in standings):
        say(f"All {len(standings)} runs changed the same. That does not show that it was right.")
        return
    ranked = sorted(standings, key=lambda one: -one.score)
    show_table(
        ["RUN", "SCORE", "DIFFERENCE"],
        [
            [
                (one.run_id, "cyan"),
                f"{one.score:.2f}",
                one.difference or ("none from the majority", "dim"),
            ]
            for one in ranked
        ],
    )
    if odd := next((one.odd for one in ranked if one.odd), None):
        say()
        command = f"tellwhy why {odd.run_id} --step {odd.step}"
        say("To differ is not to be wrong. See why: ", (command, "cyan"))
