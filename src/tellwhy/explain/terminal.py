"""Render a run's report for a terminal."""

from itertools import groupby

from rich.text import Text

from tellwhy.events.kinds import OPEN
from tellwhy.events.pending import next_commands
from tellwhy.events.steps import message_of
from tellwhy.explain.approvers import known_words
from tellwhy.explain.grounds import grounds
from tellwhy.explain.layout import Piece, spliced
from tellwhy.explain.phrases import (
    CHOSEN,
    cache_words,
    catalogue_words,
    changes,
    chosen_words,
    local_time,
    loss,
    saved_words,
)
from tellwhy.explain.report import spending_of
from tellwhy.explain.terminal_diagnosis import tell_test, tell_verdict
from tellwhy.explain.terminal_lines import (
    Lines,
    aside,
    by_rule,
    quoting,
    step_label,
)
from tellwhy.explain.terminal_summary import is_plain_read, tell_reads, tell_summary
from tellwhy.explain.wording import (
    cause_words,
    counted,
    duration_words,
    result_words,
    rule_words,
    status_word,
)
from tellwhy.text.display import clip, dollars, percent, shorten
from tellwhy.text.json_text import Json, as_text
from tellwhy.text.language import L_, N_, NP_, _, pgettext
from tellwhy.text.recorded import translated

STATUS_STYLES = {
    "done": "green",
    "queued": "cyan",
    "running": "cyan",
    "waiting": "yellow",
    "failed": "red",
    "stopped": "yellow",
    "cancelled": "yellow",
}

_LONG = 8  # steps, past which reads are folded
_OUTCOMES = {
    "error": (NP_("label", "Failed"), "red"),
    "invalid": (NP_("label", "Not run"), "red"),
    "blocked": (NP_("label", "Blocked"), "red"),
    "denied": (NP_("label", "Not run"), "red"),
    "unknown": (NP_("label", "Unknown"), "yellow"),
    "cancelled": (NP_("label", "Cancelled"), "yellow"),
}
_UNFINISHED = {
    "running": N_("none yet: the call is running, or its process has died"),
    "waiting": N_("none yet: the call has not run"),
    "pending": N_("none yet: the call has not been checked"),
}
_ANSWERS = {
    "approved": (NP_("label", "Approved"), N_("by {by}{note}"), "green"),
    "denied": (NP_("label", "Denied"), N_("by {by}{note}"), "red"),
    "replied": (NP_("label", "Replied"), N_("by {by}{note}"), ""),
    "happened": (NP_("label", "Resolved"), N_("it took effect, says {by}{note}"), ""),
    "not_happened": (NP_("label", "Resolved"), N_("it had not taken effect, says {by}{note}"), ""),
}


def render_report(report: Json, *, width: int, whole: bool = False, fold: bool = True) -> Text:
    """Render a report. Long values are shortened, unless `whole`."""
    lines = _RunLines(report, width, whole, fold=fold and not whole and _length([report]) > _LONG)
    lines.heading()
    if not whole:
        tell_summary(lines, report["summary"], [report])
    lines.course()
    return _finished(lines, lines.folded)


def render_conversation(report: Json, *, width: int, fold: bool = True) -> Text:
    turns, lines, folded = report["turns"], Lines(width, whole=False), 0
    fold = fold and _length(turns) > _LONG
    agents = ", ".join(dict.fromkeys(turn["agent"] for turn in turns))
    title = (_("Conversation {name}", name=report["conversation"] or _("(erased)")), "bold")
    lines.page.add("", title, f" · {agents} · {counted(len(turns), 'turn')}", _found(turns))
    when = [local_time(turns[0]["started_at"])] if turns[0]["started_at"] else []
    steps = counted(sum(turn["step_count"] for turn in turns), "step")
    lines.page.add("", (" · ".join([*when, steps, *_measures(spending_of(turns))]), "dim"))
    lines.page.gap()
    lines.banner(L_("Request"), _request(report["summary"]["asked"]))
    tell_summary(lines, report["summary"], turns)
    for turn in turns:
        told = _RunLines(turn, width, False, fold=fold)
        told.turn_heading()
        told.course(as_turn=True)
        lines.page.gap()
        lines.append(told)
        folded += told.folded
    return _finished(lines, folded)


def _length(runs: list[Json]) -> int:
    """Count their steps, with those of their sub-agents."""
    steps = [step for run in runs for step in run["steps"]]
    children = [call["child"] for step in steps for call in step["calls"] if call["child"]]
    return len(steps) + (_length(children) if children else 0)


def _finished(lines: Lines, folded: int) -> Text:
    if folded:
        lines.page.gap()
        hint = _(
            "Folded: {steps} that only read. `tellwhy why --all` unfolds them.",
            steps=counted(folded, "step"),
        )
        lines.page.add("", (hint, "dim"))
    return lines.text()


def _request(messages: list[str]) -> Piece:
    return " … ".join(clip(text, 400) for text in messages) or (_("not recorded"), "dim")


def _found(turns: list[Json]) -> Piece:
    number = sum(len(turn["findings"]) for turn in turns)
    return f" · {counted(number, 'finding')}" if number else "", "bold red"


def outcome(status: str, value: Json) -> tuple[str, str, str]:
    """Return a label, a sentence and a style for a call's result."""
    if status in _UNFINISHED:
        return L_("Result"), _(_UNFINISHED[status]), "yellow"
    if status == "ok":
        return L_("Result"), as_text(value) or _("(empty)"), ""
    label, style = _OUTCOMES[status]
    error = value.get("error") if isinstance(value, dict) else None
    retryable = status == "error" and isinstance(error, dict) and error.get("retryable") is True
    advice = aside(_("a retry may help")) if retryable else ""
    return L_(label), result_words(message_of(value)) + advice, style


class _RunLines(Lines):
    def __init__(self, report: Json, width: int, whole: bool, *, fold: bool) -> None:
        super().__init__(width, whole=whole, indent=max(len(str(report["step_count"])) + 2, 3))
        self.folded = 0  # steps
        self._run = report
        self._fold = fold
        self._status = (status_word(report["status"]), f"bold {STATUS_STYLES[report['status']]}")
        self._expects_reasons = report["explain"] in ("full", "brief")
        self._asks_of_answers = report["explain"] == "full" and not report["framework"]

    def course(self, *, as_turn: bool = False) -> None:
        """Add its steps, its ending, and what was made of it."""
        steps = self._run["steps"]
        if as_turn and self._run["status"] == "done" and steps and self._says_nothing(steps[-1]):
            steps = steps[:-1]
        self._steps(steps, spaced=True)
        self.page.gap()
        self._ending()
        self._verdicts()

    def turn_heading(self) -> None:
        run = self._run
        title = (_("Turn {turn}", turn=run["turn"]), "bold underline")
        self.page.add("", title, _(" · run {id} · ", id=run["id"]), self._status, _found([run]))
        if run["lost"]:
            self.page.add("", (loss(run["lost"]), "yellow"))
        self.banner(L_("User"), (shorten(run["prompt"], 600) or _("not recorded"), "cyan"))
        self.files(run["files"], as_banner=True)

    def heading(self) -> None:
        run = self._run
        title = (_("Run {id}", id=run["id"]), "bold")
        self.page.add("", title, f" · {run['agent']} · ", self._status, _found([run]))
        when = [local_time(run["started_at"])] if run["started_at"] else []
        facts = [*when, counted(run["step_count"], "step"), *_measures(run), *run["models"]]
        self.page.add("", (" · ".join(facts), "dim"))
        if run["imported"]:
            self.page.add(
                "",
                (
                    _(
                        "Imported ({format}) from {origin}",
                        format=run["imported"],
                        origin=run["origin"],
                    ),
                    "dim",
                ),
            )
        if run["conversation"]:
            turn = _("Turn {turn} of the conversation {conversation}", **run)
            if run["turn"] > 1:
                earlier = counted(run["earlier_messages"], "message")
                turn = _("{turn}, after {messages}", turn=turn, messages=earlier)
            self.page.add("", (turn, "dim"))
        if run["lost"]:
            self.page.add("", (loss(run["lost"]), "yellow"))
        if run["parent_step"]:
            place = _("For step {step} of run {run}", step=run["parent_step"], run=run["parent_id"])
            self.page.add("", (place, "dim"))
        if fork := run["fork"]:
            made = N_("Forked at step {step} of {run}")
            if fork["alone"]:
                made = N_("One call, alone, from step {step} of {run}")
            elif fork["stubs_writes"]:
                made = N_("Forked at step {step} of {run}, with writes stubbed")
            self.page.add("", (_(made, step=fork["step"], run=run["parent_id"]), "yellow"))
        self.page.gap()
        asked = run["summary"]["asked"]
        said = self.short(run["prompt"], 600) if self.whole or len(asked) < 2 else None
        self.banner(L_("Request"), said or _request(asked))
        self.files(run["files"], as_banner=True)

    def _verdicts(self) -> None:
        """Add what tellwhy and people made of the run."""
        run = self._run
        if len(run["weakest_steps"]) > 1 and not self.whole:
            weakest, *others = (
                _(
                    "step {step} at {confidence}",
                    step=s["step"],
                    confidence=percent(s["confidence"]),
                )
                for s in run["weakest_steps"]
            )
            then = _(", then {steps}", steps=pgettext("values", " and ").join(others))
            self.banner(L_("Weakest"), weakest, (then, "dim"))
        for judged in run["feedback"]:
            what = _("step {step:d}", **judged) if judged["step"] else _("the run")
            said = (
                N_("{by} found {what} good{note}")
                if judged["good"]
                else N_("{by} found {what} bad{note}")
            )
            note = quoting(self.short(judged["note"] or "", 400))
            self.banner(
                L_("Feedback"), _(said, by=pgettext("signer", judged["by"]), what=what, note=note)
            )
        for label, memories in saved_words(run):
            self.banner(label, memories)
        if run["reflection"]:
            tell_verdict(self, run["reflection"])
        if run["findings"]:
            self.page.gap()
            self.banner(L_("Findings"))
        for finding in run["findings"]:
            self.finding(finding, label=step_label(finding["step"]))

    def _ending(self) -> None:
        run, status = self._run, self._run["status"]
        if status == "done":
            answer = run["answer"]
            self.banner(
                L_("Answer"),
                (_("not recorded"), "dim") if answer is None else self.short(as_text(answer), 2000),
            )
            self.traced(run["answer_sources"])
            return
        cause = cause_words(run["cause_code"], run["cause_params"], run["cause"])
        cause = cause or _("Its cause is not recorded.")
        if status == "running":
            cause = _("It has not ended: it is still at work, or its process has died.")
        elif status == "queued":
            cause = _("No worker has it yet. `tellwhy worker` starts one, or run it here:")
        elif status == "waiting" and not run["approval"]:
            cause = _("Its question has been answered, and it can go on.")
            if run["expired"]:
                cause = _("Nobody answered in time, and it can go on.")
        self.banner(status_word(status).capitalize(), (cause, STATUS_STYLES[status]))
        resumable = status in OPEN and not run["framework"]
        others = run["other_approvals"]
        for command in next_commands(run["id"], run["approval"], others, resumable=resumable):
            self.banner("", (command, "cyan"))

    def _says_nothing(self, step: Json) -> bool:
        """Tell whether a step's account is only its title, as that of a plain answer is."""
        trial = _RunLines(self._run, self.page.width, self.whole, fold=False)
        trial._step(step)
        return not step["calls"] and "\n" not in trial.page.text().plain

    def _steps(self, told: list[Json], *, spaced: bool) -> None:
        run = self._run
        noted = {one["step"] for one in (*run["findings"], *run["feedback"])}
        noted.add(((run["reflection"] or {}).get("root_cause") or {}).get("step"))

        def folds(step: Json) -> bool:
            return (
                self._fold and is_plain_read(step) and not (step["heard"] or step["step"] in noted)
            )

        for folded, group in groupby(told, folds):
            steps = [*group]
            if folded:
                if spaced:
                    self.page.gap()
                tell_reads(self, steps)
                self.folded += len(steps)
                continue
            for step in steps:
                if spaced:
                    self.page.gap()
                self._step(step)

    def _step(self, step: Json) -> None:
        number = (str(step["step"]).ljust(self.indent), "bold cyan")
        calls = step["calls"]
        several = sum(not call["instead_of"] for call in calls) > 1 or step["parallel"]
        title = self.signature(calls[0]) if calls and not several else [(_title(step), "bold")]
        state: Piece = (
            _("{place}: ", place=step["state"]) if step["state"] else "",
            "bold magenta",
        )
        self.page.add(
            number, state, *title, (aside(_("inherited")) if step["inherited"] else "", "dim")
        )
        if step["via"] in CHOSEN:
            self.line(L_("Chosen"), chosen_words(step))
        for recall in step["recalls"]:
            self.recall(recall)
        if step["catalogue"]:
            self.line(L_("Tools"), self.short(catalogue_words(step["catalogue"]), 400))
        for cut in step["cuts"]:
            self.cut(cut)
        for failure in step["failed_requests"]:
            said = self.short(translated("failure", failure["error"]), 160)
            error = _("{what}: {said}", what=failure["model"] or _("The model"), said=said)
            self.line(L_("No reply"), (error, "yellow"), _retry_note(failure))
        is_the_end = step["step"] == self._run["step_count"] and not step["heard"]
        midway = self._run["imported"] and not (is_the_end and step["text"] == self._run["answer"])
        if step["text"] and (calls or step["sent_back"] or midway):
            self.line(L_("Said"), self.speech(step["text"]))
        if step["reasoning"]:
            self.line(L_("Reasoning"), self.short(step["reasoning"], 400), self.tag("stated"))
        shared = not several or step["state"] or step["confidence_method"] in ("logprob", "vote")
        if step["action"] and shared and step["via"] not in ("start", "next"):
            answers = step["action"] == "answer" and self._asks_of_answers
            self.explanation(step, expected=answers or (bool(calls) and self._expects_reasons))
        if step["voters"] and step["confidence_method"] != "vote":
            unknown = _(
                "{voters} were cast, and the rules cannot tell if the answers agree",
                voters=step["voters"],
            )
            self.line(L_("Votes"), (unknown, "yellow"))
        if step["tested"]:
            tell_test(self, step["tested"])
        for repair in step["repairs"]:
            self.line(L_("Repaired"), translated("repair", repair))
        for call in calls:
            if call["instead_of"]:
                tool = (call["tool"], "bold")
                self.line(L_("Fallback"), *spliced(_("{tool}, with the same arguments"), tool=tool))
            elif several:
                branch: Piece = (f"{call['branch']}: " if call["branch"] else "", "magenta")
                self.page.add(" " * self.indent, branch, *self.signature(call))
                if not shared:
                    self.explanation(call["explanation"] or {}, expected=self._expects_reasons)
            self._call(call)
        for label, notice in ((L_("Sent back"), step["sent_back"]), (L_("Warned"), step["warned"])):
            if notice:
                self.line(label, (translated("notice", notice), "yellow"))
        if self.whole and step["model"]:
            self.line(L_("Model"), " · ".join([step["model"], *_measures(step)]))
        for heard in step["heard"]:
            role = pgettext("role", heard["role"]).capitalize()
            self.line(role, (self.speech(heard["text"]), "cyan"))

    def _call(self, call: Json) -> None:
        if not call["instead_of"]:
            self.sources(call)
        if call["repairs"]:
            repairs = _("; ").join(translated("repair", one) for one in call["repairs"])
            self.line(L_("Repaired"), self.short(repairs, 240))
        self._policy_and_answers(call)
        if call["child"]:
            self._child(call["child"])
        for retry in call["retries"]:
            self.line(
                L_("Failed"),
                (self.short(result_words(retry["error"]), 160), "yellow"),
                _retry_note(retry),
            )
        if call["status"] == "blocked":
            self.line(
                L_("Blocked"), (rule_words(call["rule_reason"]), "red"), by_rule(call["rule"])
            )
            self.grounds(grounds(call, call["rule"]))
        elif not _was_answered(call) and not (call["child"] and call["status"] == "running"):
            self._result(call)

    def _child(self, child: Json) -> None:
        width = max(self.page.width - self.indent - 2, 40)
        inner = _RunLines(child, width, self.whole, fold=self._fold)
        facts = [_("run {id}", **child), status_word(child["status"]), *_measures(child)]
        if child["models"] != self._run["models"]:  # it has a model of its own, or others have
            facts += child["models"]
        inner.page.add("", (child["agent"], "bold"), (f" · {' · '.join(facts)}", "dim"))
        inner._steps(child["steps"], spaced=False)
        self.folded += inner.folded
        for finding in child["findings"]:
            inner.finding(finding, label=L_("Finding"))
        self.nest(inner)

    def _policy_and_answers(self, call: Json) -> None:
        if call["would_be"]:
            logged = _(
                "would {verdict}: {reason}",
                verdict=status_word(call["would_be"]),
                reason=rule_words(call["would_reason"]),
            )
            self.line(L_("Log only"), (logged, "yellow"), by_rule(call["would_rule"]))
        told = []
        if (asked := call["asked"]) and not call["question"]:
            label = L_("To confirm") if call["asked_on"]["verdict"] == "confirm" else L_("Asked")
            self.line(label, (rule_words(asked["reason"]), "yellow"), by_rule(asked["rule"]))
            self.grounds(told := grounds(call["asked_on"], asked["rule"]))
        elif call["verdict"] == "allow" and call["rule"]:
            self.line(L_("Policy"), _("allowed"), by_rule(call["rule"]))
        elif call["verdict"] == "allow" and self._run["policy_version"] and not call["would_be"]:
            self.line(L_("Policy"), _("allowed"), (aside(_("no rule objects")), "dim"))
        for answer in call["answers"]:
            label, words, style = _ANSWERS[answer["answer"]]
            if (
                answer["answer"] == "approved"
                and asked
                and call["asked_on"]["verdict"] == "confirm"
            ):
                label = NP_("label", "Confirmed")
            note = quoting(self.short(answer["note"] or "", 400))
            about = filter(None, [known_words(answer["known_by"]), local_time(answer["time"])])
            when = (aside(_(", ").join(about)), "dim")
            self.line(
                L_(label), (_(words, by=pgettext("signer", answer["by"]), note=note), style), when
            )
            if answer["private_note"]:
                self.line(L_("In private"), f"“{self.short(answer['private_note'], 400)}”")
            if answer["arguments"]:
                self.line(
                    pgettext("approval", "Changed"),
                    (changes(call["proposed"], answer["arguments"]), "yellow"),
                )
        if call["status"] != "blocked":
            self.grounds([one for one in grounds(call, call["rule"]) if one not in told])

    def _result(self, call: Json) -> None:
        label, text, style = outcome(call["status"], call["result"])
        if call["status"] not in _UNFINISHED and not call["result_recorded"]:
            text, style = _("not recorded"), style or "dim"
        took = call["duration_ms"]
        timing = (
            f" {aside(duration_words(took))}"
            if took is not None and (self.whole or took >= 1000)
            else ""
        )
        if call["replaced"] or call["stubbed"]:
            label, timing = (
                L_("Replaced") if call["replaced"] else L_("Stubbed"),
                _("  (the tool did not run)"),
            )
        self.line(label, (self.short(text, 240), style), (timing, "dim"))
        if self.whole and call["traceback"]:
            self.line(L_("Traceback"), (call["traceback"].rstrip(), "dim"))


def _was_answered(call: Json) -> bool:
    """Tell whether a person's words are its result."""
    return any(answer["answer"] in ("denied", "replied") for answer in call["answers"])


def _retry_note(failure: Json) -> Piece:
    wait = failure["retry_in"]
    if wait is None:
        return aside(_("gave up")), "dim"
    return aside(_("tried again after {wait}", wait=duration_words(wait * 1000))), "dim"


def _title(step: Json) -> str:
    if step["calls"]:
        made = sum(not call["instead_of"] for call in step["calls"])
        calls = counted(made, "call")
        together = step["parallel"] and made > 1 and step["state"]
        return _("{calls}, side by side", calls=calls) if together else calls
    if step["action"] == "unknown":
        return _("The model's reply was not recorded")
    if step["sent_back"] or step["action"] == "none":
        return _("Gave no usable answer")
    return _("Answered") if step["action"] else _("Asked the model")


def _measures(of: Json) -> list[str]:
    shown = [] if of["duration_ms"] is None else [duration_words(of["duration_ms"])]
    if of["input_tokens"] and of["output_tokens"] is not None:
        shown.append(counted(of["input_tokens"] + of["output_tokens"], "token"))
    if of["cost"]:
        shown.append(dollars(of["cost"]))
    return [*shown, cache_words(of)] if of["cached_tokens"] else shown
