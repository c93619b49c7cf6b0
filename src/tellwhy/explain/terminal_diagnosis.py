"""Render for a terminal a tested cause, a reflection, and the differences between runs."""

from tellwhy.events.event import without_empty
from tellwhy.explain.changes import marked
from tellwhy.explain.layout import spliced
from tellwhy.explain.terminal_lines import Lines, aside, step_label
from tellwhy.explain.wording import counted, statement_words
from tellwhy.text.display import clip, dollars, percent, place_of, step_of
from tellwhy.text.json_text import Json
from tellwhy.text.language import L_, N_, _, in_a_row, pgettext
from tellwhy.text.recorded import translated

_SHOWN = 3  # causes, unless the step is told whole
_OUTCOMES = {"succeeded": "green", "answered": "", "partial": "yellow", "failed": "red"}
_NO_CAUSE = {
    "complete": N_("No part of the context decides it. Look at the tools' descriptions."),
    "unrepeated": N_(
        "The model did not decide so again with nothing removed, so there is no test."
    ),
}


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


def no_cause(test: Json) -> str | None:
    """Say why a test that came to its end names no cause."""
    said = None if test["causes"] else _NO_CAUSE.get(test["outcome"])
    return said and _(said)


def cut_short(test: Json) -> str | None:
    """Say what ended a test early."""
    if test["outcome"] == "failed":
        what, then = _("The test failed"), clip(translated("failure", test["error"]), 240)
    elif test["outcome"] != "out_of_budget":
        return None
    elif test["in_run"]:
        what, then = (
            _("The test's budget, or the run's, ran out"),
            _("`tellwhy cause` has its own."),
        )
    else:
        what, then = _("The budget ran out"), _("Raise --budget.")
    if test["causes"]:
        return _("{what}, so there may be more. {then}", what=what, then=then)
    return _("{what} before a cause was found. {then}", what=what, then=then)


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


def place_of_cause(cause: Json) -> str:
    if cause["kind"] == "memory":
        return _("memory {id}", id=cause["field"]) if cause["field"] else _("the recalled memories")
    if cause["kind"] == "notice":
        return _("a note to the model after step {step}", step=cause["step"] or 0)
    if cause["step"] and cause["text"].startswith(f'"{cause["field"]}": '):  # it names its field
        return _(
            "what {tool} returned in {step}",
            tool=cause["tool"],
            step=step_of(without_empty(**cause)),
        )
    known = {name: value for name, value in cause.items() if value is not None}
    return _("several messages") if cause["kind"] == "several" else place_of(known)


def effect_of(cause: Json, test: Json) -> str:
    others = pgettext("values", " and ").join(
        f"“{clip(text, 80)}”" for text in cause["together_with"][:3]
    )
    removed = _("it and {others}", others=others) if others else pgettext("removed", "it")
    after = percent(cause["without"])
    if cause["samples"] and not cause["without"]:
        after = _("0 in {samples}", samples=counted(cause["samples"], "sample"))
    change = {"removed": removed, "before": percent(test["control"]), "after": after}
    said = _("Without {removed}, this decision falls from {before} to {after}.", **change)
    if test["method"] == "logprob":  # every token counts here, so this is not the step's confidence
        said = _(
            "Without {removed}, the chance of these very words falls from {before} to {after}.",
            **change,
        )
    instead = cause["instead"] and _(
        "Instead: {action}.", action=translated("action", cause["instead"])
    )
    return in_a_row([said, instead])
