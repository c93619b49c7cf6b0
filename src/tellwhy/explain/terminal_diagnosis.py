"""Render for a terminal a tested cause, a reflection, and one difference between two runs."""

from tellwhy.explain.changes import marked
from tellwhy.explain.layout import spliced
from tellwhy.explain.phrases import cut_short, effect_of, no_cause, place_of_cause
from tellwhy.explain.terminal_lines import Lines, aside, step_label
from tellwhy.explain.wording import counted, statement_words
from tellwhy.text.display import clip, dollars
from tellwhy.text.json_text import Json
from tellwhy.text.language import L_, _, pgettext

_SHOWN = 3  # causes, unless the step is told whole
_OUTCOMES = {"succeeded": "green", "answered": "", "partial": "yellow", "failed": "red"}


def tell_test(lines: Lines, test: Json) -> None:
    causes = test["causes"] if lines.whole else test["causes"][:_SHOWN]
    if none_found := no_cause(test):
        lines.line(L_("Cause"), none_found, lines.tag("tested"))
    for index, cause in enumerate(causes):
        said = (
            _("{quote} in {place}") if cause["narrowed"] else _("somewhere in {quote} in {place}")
        )
        quote = (f"“{lines.short(cause['text'], 200)}”", "bold")
        lines.line(
            "" if index else L_("Cause"),
            *spliced(said, quote=quote, place=place_of_cause(cause)),
            lines.tag("tested"),
        )
        lines.line("", (effect_of(cause, test), "dim"))
    if hidden := len(test["causes"]) - len(causes):
        lines.line("", (_("and {count:,} more, shown by --step", count=hidden), "dim"))
    if stopped := cut_short(test):
        lines.line("" if causes else L_("Cause"), (stopped, "yellow"))
    if test["agrees"] is False:
        lines.line(
            L_("Disagrees"), (_("The stated reason does not mention the strongest cause."), "red")
        )
    elif test["agrees"]:
        lines.line(L_("Agrees"), _("The stated reason mentions the strongest cause."))
    if lines.whole:
        cost = [dollars(test["cost"])] if test["cost"] else []
        spent = [counted(test["parts"], "part"), counted(test["requests"], "request"), *cost]
        lines.line(L_("Tested"), (" · ".join([*spent, test["model"]]), "dim"))


def tell_verdict(lines: Lines, report: Json) -> None:
    style = f"bold {_OUTCOMES.get(report['outcome'], 'yellow')}"
    outcome = (pgettext("outcome", report["outcome"]), style)
    scores = {_("goal"): report["goal_score"], _("efficiency"): report["efficiency_score"]}
    shown = "".join(f" · {name} {score:.0%}" for name, score in scores.items() if score is not None)
    lines.banner(L_("Outcome"), outcome, shown, lines.tag(report["outcome_method"]))
    if root := report["root_cause"]:
        where = (
            _(
                "Step {step:d} ({component}). ",
                step=root["step"],
                component=pgettext("layer", root["component"]),
            ),
            "bold",
        )
        lines.banner(L_("Root cause"), where, statement_words(root)[0], lines.tag(root["method"]))


def tell_reflection(lines: Lines, report: Json) -> None:
    tell_verdict(lines, report)
    if not report["root_cause"]:
        advice = _(
            "None on record. "
            "If the run was wrong all the same, say so with `feedback`, or add --model."
        )
        lines.banner(L_("Root cause"), (advice, "dim"))
    for title, statements in (
        (L_("Evidence"), report["evidence"]),
        (L_("Issues"), report["issues"]),
    ):
        if statements:
            lines.page.gap()
            lines.banner(title)
        for one in statements:
            first, *more = one["steps"]
            others = clip(pgettext("listing", ", ").join(map(str, more)), 60)
            also = aside(_("also in {steps}", steps=others)) if more else ""
            layer = (
                f"{aside(pgettext('layer', one['component'])).lstrip()} "
                if "component" in one
                else ""
            )
            said, suggestion = statement_words(one)
            lines.line(
                step_label(first), (layer, "dim"), said, (also, "dim"), lines.tag(one["method"])
            )
            if "suggestion" in one:
                lines.line("", (_("Try: {advice}", advice=suggestion), "dim"))
    notes = [
        _(
            "Step {step} is like one that a person blamed. See: tellwhy reflect {run_id}",
            step=one["step"],
            run_id=one["run_id"],
        )
        for one in report["precedents"]
    ]
    if report["dropped"]:
        notes.append(
            _(
                "Dropped: {statements} that cited no real step.",
                statements=counted(report["dropped"], "statement"),
            )
        )
    if report["model_error"]:
        notes.append(_("No review: {error}", error=report["model_error"]))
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
            lines.line(label, path, *(pieces or [(pgettext("changed", "nothing"), "dim")]))
