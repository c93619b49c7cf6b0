"""Render for a terminal the lines with which an account opens, and the reads that it folds."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from tellwhy.explain.layout import Piece
from tellwhy.explain.terminal_lines import Lines, by_rule
from tellwhy.text.display import call_text, clip, count
from tellwhy.text.json_text import Json

_MOST_CALLS = 5  # under one label
_HELD = {"blocked": "blocked", "denied": "denied", "waiting": "not yet approved"}
_LEADS = {
    "blamed": "A person found it wrong. ",
    "blocked": "A call was blocked. ",
    "would_stop": "A rule that only logs would have stopped a call. ",
    "unknown_outcome": "It is not known whether this took effect: ",
    "disagrees": "The stated reason does not mention the tested cause: ",
}


def tell_summary(lines: Lines, summary: Json, turns: Sequence[Json]) -> None:
    """Add all of it but the request."""
    places = _Places(turns)
    if not (summary["changed"] or summary["may_have_changed"]):
        lines.banner("Changed", ("nothing", "dim"))
    for label, key, style in (
        ("Changed", "changed", ""),
        ("May have run", "may_have_changed", "yellow"),
        ("Failed", "failed", "red"),
        ("Stopped", "stopped", "red"),
    ):
        _tell_calls(lines, label, summary[key], style, places)
    if names := summary["reads_by_name"]:
        lines.banner("Only read", (f"{clip(', '.join(names), 160)} (going by the names)", "dim"))
    if pointer := summary["look_at"]:
        said = _LEADS.get(pointer["about"], "") + clip(pointer["text"] or "", 240)
        tag = [lines.tag(pointer["method"])] if "method" in pointer else []
        lines.banner("Look at", (f"{places.of(pointer)}: ", "bold"), said, *tag)
    elif not any(turn["lost"] for turn in turns):
        lines.banner(
            "Look at", ("nothing stands out, which does not show that it was right", "dim")
        )


def _tell_calls(lines: Lines, label: str, calls: list[Json], style: str, places: "_Places") -> None:
    shown = calls if len(calls) <= _MOST_CALLS else calls[: _MOST_CALLS - 1]
    for index, call in enumerate(shown):
        place, (note, *more) = f"{places.of(call)}: ", _outcome(call, style)
        made = _fitted(call, lines.page.width - lines.indent - 11 - len(place))
        lines.banner("" if index else label, (place, "dim"), made, note, *more)
    if rest := calls[len(shown) :]:
        lines.banner("", (f"and {len(rest):,} more: {clip(_tally(rest), 160)}", "dim"))


def _fitted(call: Json, room: int) -> str:
    """Write a call with its first argument, and as many more as fit."""
    given = [call_text("", {name: value}, 40)[1:-1] for name, value in call["arguments"].items()]
    lengths = accumulate((len(one) + 2 for one in given), initial=len(call["tool"]) + 3)
    fit = max(sum(length <= room for length in lengths) - 1, 1)
    return f"{call['tool']}({', '.join([*given[:fit], '…'] if given[fit:] else given)})"


def _outcome(call: Json, style: str) -> list[Piece]:
    if call["status"] in _HELD:
        return [(f", {_HELD[call['status']]}", style), by_rule(call["rule"])]
    return [(f": {clip(call['failure'], 80)}" if call["failure"] else "", style)]


class _Places:
    def __init__(self, turns: Sequence[Json]) -> None:
        self._own = {turn["id"] for turn in turns}

    def of(self, place: Json) -> str:
        step = f"step {place['step']}" if place["step"] else "the run"
        if place["run_id"] not in self._own:
            step = f"{place['agent']}'s {step.removeprefix('the ')}"
        return f"turn {place['turn']}, {step}" if len(self._own) > 1 else step


def is_plain_read(step: Json) -> bool:
    """Tell whether a step only read, and nothing happened that a reader should see."""
    eventful = ("state", "tested", "catalogue", "cuts", "failed_requests", "repairs", "warned")
    recalled = any(recall["memories"] for recall in step["recalls"])
    if not step["calls"] or recalled or any(step[key] for key in eventful):
        return False
    of_calls = ("failure", "child", "matched", "asked", "would_be", "retries", "replaced", "files")
    return all(
        call["reads"] and call["status"] == "ok" and not any(call[key] for key in of_calls)
        for call in step["calls"]
    )


def tell_reads(lines: Lines, steps: Sequence[Json]) -> None:
    calls = [call for step in steps for call in step["calls"]]
    listed = ", ".join(call_text(call["tool"], call["arguments"], 40) for call in calls)
    if len(listed) > 160 and len(calls) > 1:
        listed = _tally(calls)
    until = f", to step {steps[-1]['step']}" if len(steps) > 1 else ""
    number = (str(steps[0]["step"]).ljust(lines.indent), "bold cyan")
    lines.page.add(number, (f"{count(len(calls), 'read')}{until}: ", "dim"), clip(listed, 240))


def _tally(calls: Sequence[Json]) -> str:
    tools = Counter(call["tool"] for call in calls)
    return ", ".join(f"{tool} ({n} times)" if n > 1 else tool for tool, n in tools.items())
