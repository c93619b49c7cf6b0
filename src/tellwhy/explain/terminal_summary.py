"""Render for a terminal the lines with which an account opens, and the reads that it folds."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from rich.cells import cell_len

from tellwhy.explain.layout import Piece
from tellwhy.explain.terminal_lines import Lines, by_rule
from tellwhy.explain.wording import counted, pointer_words, result_words
from tellwhy.text.display import call_text, clip
from tellwhy.text.json_text import Json
from tellwhy.text.language import L_, N_, _, pgettext

_MOST_CALLS = 5  # under one label
_HELD = {
    "blocked": N_(", blocked"),
    "denied": N_(", denied"),
    "waiting": N_(", not yet approved"),
}
_LEADS = {
    "blamed": N_("A person found it wrong. {text}"),
    "blocked": N_("A call was blocked. {text}"),
    "would_stop": N_("A rule that only logs would have stopped a call. {text}"),
    "unknown_outcome": N_("It is not known whether this took effect: {text}"),
    "disagrees": N_("The stated reason does not mention the tested cause: {text}"),
}


def tell_summary(lines: Lines, summary: Json, turns: Sequence[Json]) -> None:
    """Add all of it but the request."""
    places = _Places(turns)
    if not (summary["changed"] or summary["may_have_changed"]):
        lines.banner(L_("Changed"), (pgettext("changed", "nothing"), "dim"))
    for label, key, style in (
        (L_("Changed"), "changed", ""),
        (L_("May have run"), "may_have_changed", "yellow"),
        (L_("Failed"), "failed", "red"),
        (L_("Stopped"), "stopped", "red"),
    ):
        _tell_calls(lines, label, summary[key], style, places)
    if names := summary["reads_by_name"]:
        lines.banner(
            L_("Only read"),
            (_("{tools} (going by the names)", tools=clip(", ".join(names), 160)), "dim"),
        )
    if pointer := summary["look_at"]:
        said = clip(pointer_words(pointer), 240)
        if lead := _LEADS.get(pointer["about"]):
            said = _(lead, text=said)
        tag = [lines.tag(pointer["method"])] if "method" in pointer else []
        lines.banner(L_("Look at"), (_("{place}: ", place=places.of(pointer)), "bold"), said, *tag)
    elif not any(turn["lost"] for turn in turns):
        lines.banner(
            L_("Look at"), (_("nothing stands out, which does not show that it was right"), "dim")
        )


def _tell_calls(lines: Lines, label: str, calls: list[Json], style: str, places: "_Places") -> None:
    shown = calls if len(calls) <= _MOST_CALLS else calls[: _MOST_CALLS - 1]
    for index, call in enumerate(shown):
        place, (note, *more) = _("{place}: ", place=places.of(call)), _outcome(call, style)
        made = _fitted(call, lines.page.width - lines.indent - 11 - cell_len(place))
        lines.banner("" if index else label, (place, "dim"), made, note, *more)
    if rest := calls[len(shown) :]:
        lines.banner(
            "",
            (
                _("and {count:,} more: {tools}", count=len(rest), tools=clip(_tally(rest), 160)),
                "dim",
            ),
        )


def _fitted(call: Json, room: int) -> str:
    """Write a call with its first argument, and as many more as fit."""
    given = [call_text("", {name: value}, 40)[1:-1] for name, value in call["arguments"].items()]
    lengths = accumulate((cell_len(one) + 2 for one in given), initial=len(call["tool"]) + 3)
    fit = max(sum(length <= room for length in lengths) - 1, 1)
    return f"{call['tool']}({', '.join([*given[:fit], '…'] if given[fit:] else given)})"


def _outcome(call: Json, style: str) -> list[Piece]:
    if call["status"] == "waiting" and call["approved"]:
        return [(_(", approved and not yet run"), style), by_rule(call["rule"])]
    if call["status"] in _HELD:
        return [(_(_HELD[call["status"]]), style), by_rule(call["rule"])]
    failure = clip(result_words(call["failure"] or ""), 80)
    return [(_(": {text}", text=failure) if failure else "", style)]


class _Places:
    def __init__(self, turns: Sequence[Json]) -> None:
        self._own = {turn["id"] for turn in turns}

    def of(self, place: Json) -> str:
        if place["run_id"] in self._own:
            step = _("step {step:d}", **place) if place["step"] else _("the run")
        elif place["step"]:
            step = _("{agent}'s step {step:d}", **place)
        else:
            step = _("{agent}'s run", **place)
        if len(self._own) < 2:
            return step
        return _("turn {turn}, {place}", turn=place["turn"], place=step)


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
    reads = counted(len(calls), "read")
    if len(steps) > 1:
        reads = _("{reads}, to step {step:d}", reads=reads, step=steps[-1]["step"])
    number = (str(steps[0]["step"]).ljust(lines.indent), "bold cyan")
    lines.page.add(number, (_("{place}: ", place=reads), "dim"), clip(listed, 240))


def _tally(calls: Sequence[Json]) -> str:
    tools = Counter(call["tool"] for call in calls)
    return _(", ").join(
        _("{tool} ({count} times)", tool=tool, count=n) if n > 1 else tool
        for tool, n in tools.items()
    )
