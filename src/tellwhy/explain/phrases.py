"""Sentences about the parts of a report, which the terminal and the viewer both show."""

from collections.abc import Iterator
from datetime import datetime

from tellwhy.events.event import without_empty
from tellwhy.explain.wording import counted, status_word
from tellwhy.text.display import clip, dollars, nowhere, percent, place_of, shorten, step_of
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.language import L_, N_, _, in_a_row, pgettext
from tellwhy.text.recorded import translated

TAGS = {
    "stated": N_("stated"),
    "self_report": "stated",
    "logprob": N_("measured"),
    "vote": N_("voted"),
    "derived": N_("derived"),
    "rule": N_("rule"),
    "traced": N_("traced"),
    "tested": N_("tested"),
    "recorded": N_("recorded"),
    "guessed": N_("guessed"),
    "compared": N_("compared"),
    "reviewed": N_("reviewed"),
    "person": N_("person"),
}
MEANINGS = {
    "stated": N_("the model's own word, which nothing has checked"),
    "measured": N_("the model's token probabilities: a ranking, not a rate of being right"),
    "voted": N_("the share of samples or models that chose the same"),
    "derived": N_("built by tellwhy from those probabilities, the sources and its own checks"),
    "rule": N_("the workflow's own rule or guard, with no model's say"),
    "traced": N_("found in what the model had been shown"),
    "tested": N_("the model was put to the same step again, with parts of its context removed"),
    "recorded": N_("read from the journal by rules, which cannot tell that a run was right"),
    "guessed": N_("the record shows no fault, so this is only where to look first"),
    "compared": N_("other runs of the task did otherwise, and they may be the wrong ones"),
    "reviewed": N_("another model's opinion, which cites steps that exist"),
    "person": N_("a person's judgement"),
}
CHOSEN = {
    "model": N_("by {model}, as no rule decided"),
    "cache": N_("as a model did in the same situation, in run {cached_from}"),
    "default": N_("by default"),
}
_NO_CAUSE = {
    "complete": N_("No part of the context decides it. Look at the tools' descriptions."),
    "unrepeated": N_(
        "The model did not decide so again with nothing removed, so there is no test."
    ),
}


def local_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


def writer_of(memory: Json) -> str:
    run, step = memory["source_run"], memory["source_step"]
    writer = _("the request of run {run}", run=run) if run else _("added directly")
    if run and step:
        writer = _("step {step:d} of run {run}", step=step, run=run)
    trust = _("{trust} trust", trust=pgettext("trust", memory["trust"]))
    notes = [_("a standing fact")] if memory.get("standing") else []
    if memory.get("older"):
        notes.append(_("a later one may have changed it"))
    return _(", ").join([writer, local_time(memory["created_at"]), trust, *notes])


def saved_words(run: Json) -> Iterator[tuple[str, str]]:
    """Say with a label what a run wrote to long-term memory, and what it erased."""
    kept = (f"{one['id']} ({pgettext('memory', one['kind'])})" for one in run["remembered"])
    for label, memories in ((L_("Remembered"), [*kept]), (L_("Forgot"), run["forgotten"])):
        if listed := shorten(", ".join(memories), 400):
            yield label, _("{memories} in scope {scope}", memories=listed, scope=run["scope"])


def source_words(source: Json) -> tuple[str, str]:
    """Return the words that follow a value: where it is from, and what is wrong with that."""
    kind, quote = source["kind"], " ".join(source.get("quote", "").split())
    if kind in ("none", "composed") and "near" in source:
        near = {"near": source["near"], "place": place_of(source), "quote": quote}
        if kind == "none":
            return "", _("has no source: it is one character from {near}, in {place}", **near)
        return "", _("has {quote}, which is one character from {near}, in {place}", **near)
    if kind == "none":
        return "", _("has no source: it is {nowhere}", nowhere=nowhere(source))
    if kind == "composed":
        return "", ""
    if kind == "unknown":
        return _("is in no result, and what the user said is not known here"), ""
    if kind == "file" and "tool" in source:
        return _(
            "is in no text, and may be from a file that {tool} returned, which cannot be searched",
            tool=source["tool"],
        ), ""
    if kind == "file":
        return _(
            "is in no text, and may be from a file of the user's, which cannot be searched"
        ), ""
    if kind == "schema":
        return _("is a choice that the tool offers"), ""
    place, warning = place_of(source), ""
    if "formula" in source:
        return _(
            "equals {formula}, starting from {place}", formula=source["formula"], place=place
        ), ""
    if "passage" in source:
        warning = _("and is only in its running text: “{passage}”", passage=source["passage"])
    if kind == "derived" and not warning:
        return _("is read from “{quote}” in {place}", quote=quote, place=place), ""
    return _("comes from {place}", place=place), warning


def changes(proposed: Json, approved: Json) -> str:
    """Say which arguments an approver changed, and from what."""
    return _("; ").join(
        _(
            "{name} from {before} to {after}",
            name=name,
            before=shorten(dumps(proposed.get(name)), 80),
            after=shorten(dumps(value), 80),
        )
        for name, value in approved.items()
        if proposed.get(name) != value
    )


def alternative(other: Json) -> str:
    if "probability" not in other:  # the model's own words, or a vote that cannot be counted
        return str(other["action"])
    said = f"{translated('action', other['action'])} {percent(other['probability'])}"
    return _("{alternative}, passed over", alternative=said) if "passed_over" in other else said


def chosen_words(step: Json) -> str:
    """Say how a workflow chose a step's state, if no rule did."""
    return _(CHOSEN[step["via"]], **step)


def loss(lost: Json) -> str:
    said = {"how": status_word(lost["how"]), "by": lost["by"], "time": local_time(lost["time"])}
    said["what"] = _("Its content") if lost["whole"] else _("What it recalled from an erased run")
    told = (
        _("{what} was {how} by {by}, {time}", **said)
        if lost["by"]
        else _("{what} was {how}, {time}", **said)
    )
    return (
        _("{what}: {said}", what=told, said=lost["note"])
        if lost["note"]
        else _("{sentence}.", sentence=told)
    )


def cache_words(spent: Json) -> str:
    tokens, saving = spent["cached_tokens"], spent["cache_saving"] or 0
    if saving > 0:
        return _("{tokens:,} cached, saving {cost}", tokens=tokens, cost=dollars(saving))
    return _("{tokens:,} cached", tokens=tokens)


def catalogue_words(change: Json) -> str:
    def listed(names: list[str]) -> str:
        return pgettext("listing", ", ").join(names) or pgettext("tools", "none")

    offered = pgettext("tools", "all") if change["offered"] is None else listed(change["offered"])
    if change["served"] is None:
        return _("Offered from here on: {tools}.", tools=offered)
    served = _("Its MCP servers now have: {tools}.", tools=listed(change["served"]))
    if change["offered"] is None:
        return served
    return _("{served} Offered: {tools}.", served=served, tools=offered)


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
