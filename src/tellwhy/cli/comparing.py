"""The commands that set two runs, or a policy and the past, side by side."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, Db, OfAgent, RunName, Since, checked_agent, moment
from tellwhy.cli.output import (
    VERDICT_STYLES,
    exit_if_damaged,
    page_width,
    progress_bar,
    show,
    show_json,
    show_json_list,
    show_table,
    warn,
)
from tellwhy.core.jsontext import Json
from tellwhy.core.wording import call_text, clip, count
from tellwhy.explain.hindsight import tell_difference
from tellwhy.explain.lines import Lines
from tellwhy.explain.page import Piece, styled
from tellwhy.journal.store import skipping_damaged
from tellwhy.oversight import Journal

_LISTED = 30  # calls


def diff(first: RunName, second: RunName, db: Db = None, as_json: AsJson = False) -> None:
    """Set two runs side by side, and show where they part."""
    found = Journal(db).diff(first, second)
    if as_json:
        show_json(found)
        return
    lines = Lines(page_width(), whole=False)
    lines.page.add("", ("A ", "dim"), found["runs"][0], ("  B ", "dim"), found["runs"][1])
    lines.page.gap()
    _differences(lines, "", found["setup"])
    for pair in found["steps"]:
        number = "/".join(dict.fromkeys(str(step or "-") for step in pair["steps"]))
        if pair["steps"] == found["parts_at"]:
            lines.page.add("", ("── They part here ──", "bold yellow"))
        if pair["differences"]:
            _differences(lines, f"Step {number}: ", pair["differences"])
        else:
            lines.page.add((f"Step {number}: ", "dim"), (clip(pair["actions"][0], 160), "dim"))
    _differences(lines, "", [one for one in found["ending"] if one["what"] != "answer"])
    if not found["parts_at"]:
        lines.page.add("", ("Their steps are the same.", "bold green"))
    show(lines.text())


def backtest(
    policy: Annotated[str, typer.Argument(help="The policy's YAML file.")],
    since: Since = None,
    agent: OfAgent = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Show which past calls a policy would judge otherwise. Imported calls count too."""
    journal = Journal(db)
    test, ids = journal._backtest(policy, moment(since), checked_agent(journal._store, agent))
    damaged: list[str] = []

    def changes() -> Iterator[Json]:
        with progress_bar(
            "Judging", len(ids), wanted=not as_json or not sys.stdout.isatty()
        ) as tick:
            for run in skipping_damaged(journal._store.checked, ids, damaged):
                yield from test.changes(run)
                tick(1)

    if as_json:
        show_json_list(changes())
    else:
        _show_changes(changes(), test.tally, len(ids))
    notes = {
        "undecided": "A rule's condition failed on {}, which blocks. Check its names and types.",
        "log_only": "Rules in log-only mode would have said otherwise on {}.",
        "unrecorded": "{} could not be judged, as the record lacks the arguments.",
    }
    warnings = [text.format(count(n, "call")) for k, text in notes.items() if (n := test.tally[k])]
    if test.idle_rules:
        warnings.append(f"No call was covered by: {', '.join(test.idle_rules)}. Check `tool`.")
    for warning in warnings:
        warn(warning)
    exit_if_damaged(damaged)


def _differences(lines: Lines, lead: str, differences: list[Json]) -> None:
    for difference in differences:
        lines.page.add("", (f"{lead or 'The '}{difference['what']}", "bold"))
        tell_difference(lines, difference, ("A", "B"))


def _show_changes(changes: Iterator[Json], tally: Counter[str], runs: int) -> None:
    kinds: Counter[tuple[str | None, str, str | None, str]] = Counter()
    listed: list[list[Piece]] = []
    for one in changes:
        kinds[one["before"], one["after"], one["rule"], one["tool"]] += 1
        if len(listed) < _LISTED:
            call = clip(call_text(one["tool"], one["arguments"], 40), 120)
            listed.append(
                [
                    (one["run_id"], "cyan"),
                    str(one["step"]),
                    _turn(one["before"], one["after"]),
                    call,
                ]
            )
    judged = f"{count(tally['judged'], 'call')} in {count(runs, 'run')}"
    show(styled((f"{count(kinds.total(), 'verdict')} would change", "bold"), f", of {judged}."))
    if not kinds:
        return
    show(styled())
    rows: list[list[Piece]] = [
        [f"{number:,}", _turn(before, after), tool, rule or ("the default", "dim")]
        for (before, after, rule, tool), number in kinds.most_common()
    ]
    show_table(["CALLS", "CHANGE", "TOOL", "RULE"], rows)
    show(styled())
    show_table(["RUN", "STEP", "CHANGE", "CALL"], listed)
    if kinds.total() > len(listed):
        show(styled((f"These are the first {len(listed)}. --json lists them all.", "dim")))


def _turn(before: str | None, after: str) -> Piece:
    return f"{before or 'unjudged'} → {after}", VERDICT_STYLES[after]
