"""Render for a terminal a tested cause, a reflection, and the differences between runs."""

from difflib import SequenceMatcher

from tellwhy.explain.layout import Piece
from tellwhy.explain.terminal_lines import Lines
from tellwhy.text.display import clip, count, dollars, percent, place_of, shorten
from tellwhy.text.json_text import Json

_SHOWN = 3  # causes, unless the step is told whole
_MARGIN = 40  # characters around a change
_OUTCOMES = {"succeeded": "green", "answered": "", "partial": "yellow", "failed": "red"}
NO_CAUSE = {
    "complete": "No part of the context decides it. Look at the tools' descriptions.",
    "out_of_budget": "The budget ran out before a cause was found. Raise --budget.",
    "unrepeated": "The model did not decide so again with nothing removed, so there is no test.",
}


def tell_test(lines: Lines, test: Json) -> None:
    causes = test["causes"] if lines.whole else test["causes"][:_SHOWN]
    if not causes:
        lines.line("Cause", NO_CAUSE[test["outcome"]], lines.tag("tested"))
    for index, cause in enumerate(causes):
        lead = "" if cause["narrowed"] else "somewhere in "
        quote = (f"“{lines.short(cause['text'], 200)}”", "bold")
        lines.line(
            "" if index else "Cause",
            lead,
            quote,
            f" in {place_of_cause(cause)}",
            lines.tag("tested"),
        )
        lines.line("", (effect_of(cause, test), "dim"))
    if hidden := len(test["causes"]) - len(causes):
        lines.line("", (f"and {hidden:,} more, shown by --step", "dim"))
    if causes and test["outcome"] == "out_of_budget":
        lines.line("", ("The budget ran out, so there may be more. Raise --budget.", "yellow"))
    if test["agrees"] is False:
        lines.line("Disagrees", ("The stated reason does not mention the strongest cause.", "red"))
    elif test["agrees"]:
        lines.line("Agrees", "The stated reason mentions the strongest cause.")
    if lines.whole:
        cost = [dollars(test["cost"])] if test["cost"] else []
        spent = [count(test["parts"], "part"), count(test["requests"], "request"), *cost]
        lines.line("Tested", (" · ".join([*spent, test["model"]]), "dim"))


def tell_verdict(lines: Lines, report: Json) -> None:
    outcome = (report["outcome"], f"bold {_OUTCOMES.get(report['outcome'], 'yellow')}")
    scores = {"goal": report["goal_score"], "efficiency": report["efficiency_score"]}
    shown = "".join(f" · {name} {score:.0%}" for name, score in scores.items() if score is not None)
    lines.banner("Outcome", outcome, shown, lines.tag(report["outcome_method"]))
    if root := report["root_cause"]:
        where = (f"Step {root['step']} ({root['component']}). ", "bold")
        lines.banner("Root cause", where, root["description"], lines.tag(root["method"]))


def tell_reflection(lines: Lines, report: Json) -> None:
    tell_verdict(lines, report)
    if not report["root_cause"]:
        advice = "If the run was wrong all the same, say so with `feedback`, or add --model."
        lines.banner("Root cause", (f"None on record. {advice}", "dim"))
    for title, statements in (("Evidence", report["evidence"]), ("Issues", report["issues"])):
        if statements:
            lines.page.gap()
            lines.banner(title)
        for one in statements:
            first, *more = one["steps"]
            also = f" (also in {clip(', '.join(map(str, more)), 60)})" if more else ""
            component = (f"({one['component']}) " if "component" in one else "", "dim")
            said = one.get("text") or one["description"]
            lines.line(f"Step {first}", component, said, (also, "dim"), lines.tag(one["method"]))
            if "suggestion" in one:
                lines.line("", (f"Try: {one['suggestion']}", "dim"))
    notes = [
        f"Step {one['step']} is like one that a person blamed. See: tellwhy reflect {one['run_id']}"
        for one in report["precedents"]
    ]
    if report["dropped"]:
        notes.append(f"Dropped: {count(report['dropped'], 'statement')} that cited no real step.")
    if report["model_error"]:
        notes.append(f"No review: {report['model_error']}")
    if notes:
        lines.page.gap()
    for note in notes:
        lines.page.add("", (note, "yellow"))


def tell_difference(lines: Lines, difference: Json, labels: tuple[str, str]) -> None:
    before, after = difference["before"], difference["after"]
    for label, text, other, style in zip(
        labels, (before, after), (after, before), ("red", "green"), strict=True
    ):
        lines.line(label, *(_marked(text, other or "", style) if text else [("nothing", "dim")]))


def _marked(text: str, other: str, style: str) -> list[Piece]:
    """Show `text` around its changes, so that one word in a page of instructions can be seen."""
    ours, theirs = text[:20_000].split(" "), other[:20_000].split(" ")
    pieces: list[Piece] = []
    for change, start, end, _, _ in SequenceMatcher(None, ours, theirs).get_opcodes():
        piece, space = " ".join(ours[start:end]), " " if start < end < len(ours) else ""
        if change != "equal":
            pieces.append((shorten(piece, 600) + space, style))
        elif len(piece) > 3 * _MARGIN:
            head = piece[:_MARGIN] if start or not space else ""
            tail = piece[-_MARGIN:] if space else ""
            pieces.append(f"{head}…{tail}{space}")
        else:
            pieces.append(piece + space)
    return pieces[:40]


def place_of_cause(cause: Json) -> str:
    if cause["kind"] == "memory":
        return f"memory {cause['field']}" if cause["field"] else "the recalled memories"
    if cause["kind"] == "notice":
        return f"a note to the model after step {cause['step'] or 0}"
    known = {name: value for name, value in cause.items() if value is not None}
    return "several messages" if cause["kind"] == "several" else place_of(known)


def effect_of(cause: Json, test: Json) -> str:
    others = "".join(f" and “{clip(text, 80)}”" for text in cause["together_with"][:3])
    change = f"from {percent(test['control'])} to {percent(cause['without'])}"
    if cause["samples"] and not cause["without"]:
        change = f"from {percent(test['control'])} to 0 in {count(cause['samples'], 'sample')}"
    instead = f" Instead: {cause['instead']}." if cause["instead"] else ""
    return f"Without it{others}, this decision falls {change}.{instead}"
