"""Render for a terminal how two runs and their conversations differ."""

from tellwhy.explain.diff import around_conversation
from tellwhy.explain.terminal_diagnosis import tell_difference
from tellwhy.explain.terminal_lines import Lines
from tellwhy.explain.wording import difference_words
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json
from tellwhy.text.language import _

_SIDES = ("A", "B")


def tell_comparison(lines: Lines, compared: Json) -> None:
    for side, fork in zip(_SIDES, compared["forks"], strict=True):
        if fork:
            named = dict(zip(compared["runs"], _SIDES, strict=True)).get(fork["of"], fork["of"])
            said = _("{side} is a fork of {parent}, from step {step}.")
            lines.page.add("", (said.format(side=side, parent=named, step=fork["step"]), "cyan"))
    lines.page.gap()
    setup, ending = around_conversation(compared)
    rows = compared["conversation"]
    has_turns = any((turn or 0) > 1 for row in rows for turn in row["turns"])
    parting = next((row for row in rows if row["differences"]), None)
    _tell_each(lines, _("The {what}"), setup)
    for row in rows:
        place = _place(row, has_turns=has_turns)
        if row is parting:
            lines.page.add("", (_("── They part here ──"), "bold yellow"))
        if row["differences"]:
            _tell_each(lines, f"{place}{{what}}", row["differences"])
        else:
            lines.page.add((place, "dim"), (clip(row["texts"][0], 160), "dim"))
    _tell_each(lines, _("The {what}"), ending)
    if not any(row["differences"] for row in rows if any(row["steps"])):
        lines.page.add("", (_("Their steps are the same."), "bold green"))


def _place(row: Json, *, has_turns: bool) -> str:
    turn, step = (
        "/".join(dict.fromkeys(str(one or "-") for one in row[key])) for key in ("turns", "steps")
    )
    if any(row["steps"]):
        place = _("Turn {turn}, step {step}: ") if has_turns else _("Step {step}: ")
    elif row["role"] == "user":
        place = _("Turn {turn}, user: ") if has_turns else _("User: ")
    else:
        place = _("Turn {turn}, agent: ")
    return place.format(turn=turn, step=step)


def _tell_each(lines: Lines, heading: str, differences: list[Json]) -> None:
    for difference in map(difference_words, differences):
        lines.page.add("", (heading.format(what=difference["what"]), "bold"))
        tell_difference(lines, difference, _SIDES)
