"""Say in words what went wrong in a scenario's trials, for the terminal and for pytest."""

import shlex
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from tellwhy.evaluation.evaluate import Summary
from tellwhy.storage.db.location import Location, locate
from tellwhy.text.language import N_, _
from tellwhy.text.recorded import translated


def account_of(summary: Summary, journal: Location) -> Iterator[tuple[str, list[str]]]:
    """Yield each thing to look at, with the command that explains each trial in which it came up.

    That is a failure, or a trial that passed and yet wrote other things than most did.
    """
    grouped: dict[str, list[str]] = {}
    for trial, standing in zip_longest(summary.trials, summary.standings):
        said = [translated("problem", problem) for problem in trial.problems]
        if said and (tools := ", ".join(trial.stubbed_reads)):
            said.append(
                _(
                    'Stubbed as a write: {tools}. If it only reads, give it effect="read".',
                    tools=tools,
                )
            )
        # Beside failed trials, a good one is bound to differ.
        if standing and standing.difference and (said or summary.passed == len(summary.trials)):
            lead = (
                N_("Unlike most trials: {difference}")
                if said
                else N_("It passed, but unlike most trials: {difference}")
            )
            said.append(_(lead, difference=translated("outlier", standing.difference)))
        if said:
            grouped.setdefault("\n".join(said), []).append(_why(trial.run_id, journal))
    yield from grouped.items()


def _why(run_id: str, journal: Location) -> str:
    """Return the command that explains a run. A URL is left out, as it may hold a password."""
    if journal == locate(None):
        return f"tellwhy why {run_id}"
    where = shlex.quote(str(journal)) if isinstance(journal, Path) else "URL"
    return f"tellwhy why {run_id} --db {where}"
