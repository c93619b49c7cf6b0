"""Render for a terminal a tested cause, a reflection, and the differences between runs."""

from tellwhy.events.event import without_empty
from tellwhy.explain.changes import marked
from tellwhy.explain.terminal_lines import Lines
from tellwhy.text.display import clip, count, dollars, percent, place_of, step_of
from tellwhy.text.json_text import Json

_SHOWN = 3  # causes, unless the step is told whole
_OUTCOMES = {"succeeded": "green", "answered": "", "partial": "yellow", "failed": "red"}
_NO_CAUSE = {
    "complete": "No part of the context decides it. Look at the tools' descriptions.",
    "unrepeated": "The model did not decide so again with nothing removed, so there is no test.",
}


def tell_test(lines: Lines, test: Json) -> None:
    causes = test["causes"] if lines.whole else test["causes"][:_SHOWN]
    if none_found := no_cause(test):
        lines.line("Cause", none_found, lines.tag("tested"))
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
    if stopped := cut_short(test):
        lines.line("" if causes else "Cause", (stopped, "yellow"))
    if test["agrees"] is False:
        lines.line("Disagrees", ("The stated reason does not mention the strongest cause.", "red"))
    elif test["agrees"]:
        lines.line("Agrees", "The stated reason mentions the strongest cause.")
    if lines.whole:
        cost = [dollars(test["cost"])] if test["cost"] else []
        spent = [count(test["parts"], "part"), count(test["requests"], "request"), *cost]
        lines.line("Tested", (" · ".join([*spent, test["model"]]), "dim"))


def no_cause(test: Json) -> str | None:
    """Say why a test that came to its end names no cause."""
    return None if test["causes"] else _NO_CAUSE.get(test["outcome"])


def cut_short(test: Json) -> str | None:
    """Say what ended a test early."""
    so = ", so there may be more" if test["causes"] else " before a cause was found"
    if test["outcome"] == "failed":
        return f"The test failed{so}. {clip(test['error'], 240)}"
    if test["outcome"] != "out_of_budget":
        return None
    if test["in_run"]:
        return f"The test's budget, or the run's, ran out{so}. `tellwhy cause` has its own."
    return f"The budget ran out{so}. Raise --budget."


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
    for one in difference.get("fields") or [difference]:
        path = (f"{one['path']}: " if "path" in one else "", "dim")
        sides = marked(one["before"], one["after"], margin=40, longest=600)
        for label, side, style in zip(labels, sides, ("red", "green"), strict=True):
            pieces = [(text, style if changed else "") for text, changed in side]
            lines.line(label, path, *(pieces or [("nothing", "dim")]))


def place_of_cause(cause: Json) -> str:
    if cause["kind"] == "memory":
        return f"memory {cause['field']}" if cause["field"] else "the recalled memories"
    if cause["kind"] == "notice":
        return f"a note to the model after step {cause['step'] or 0}"
    if cause["step"] and cause["text"].startswith(f'"{cause["field"]}": '):  # it names its field
        return f"what {cause['tool']} returned in {step_of(without_empty(**cause))}"
    known = {name: value for name, value in cause.items() if value is not None}
    return "several messages" if cause["kind"] == "several" else place_of(known)


def effect_of(cause: Json, test: Json) -> str:
    others = "".join(f" and “{clip(text, 80)}”" for text in cause["together_with"][:3])
    change = f"from {percent(test['control'])} to {percent(cause['without'])}"
    if cause["samples"] and not cause["without"]:
        change = f"from {percent(test['control'])} to 0 in {count(cause['samples'], 'sample')}"
    instead = f" Instead: {cause['instead']}." if cause["instead"] else ""
    # Every token counts here, so this is not the step's confidence.
    what = "the chance of these very words" if test["method"] == "logprob" else "this decision"
    return f"Without it{others}, {what} falls {change}.{instead}"
