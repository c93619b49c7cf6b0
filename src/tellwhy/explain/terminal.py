"""Render a run's report for a terminal."""

from itertools import groupby

from rich.text import Text

from tellwhy.events.kinds import OPEN
from tellwhy.events.pending import next_commands
from tellwhy.events.state import total
from tellwhy.events.steps import message_of
from tellwhy.explain.approvers import known_words
from tellwhy.explain.grounds import grounds
from tellwhy.explain.layout import Piece
from tellwhy.explain.terminal_diagnosis import tell_test, tell_verdict
from tellwhy.explain.terminal_lines import Lines, by_rule, changes, local_time
from tellwhy.explain.terminal_summary import is_plain_read, tell_reads, tell_summary
from tellwhy.text.display import clip, count, dollars, duration, percent, shorten
from tellwhy.text.json_text import Json, as_text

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
_SPENT = ("duration_ms", "input_tokens", "output_tokens", "cost", "cached_tokens", "cache_saving")
_OUTCOMES = {
    "error": ("Failed", "red"),
    "invalid": ("Not run", "red"),
    "blocked": ("Blocked", "red"),
    "denied": ("Not run", "red"),
    "unknown": ("Unknown", "yellow"),
    "cancelled": ("Cancelled", "yellow"),
}
_UNFINISHED = {
    "running": "none yet: the call is running, or its process has died",
    "waiting": "none yet: the call has not run",
    "pending": "none yet: the call has not been checked",
}
_ANSWERS = {
    "approved": ("Approved", "by", "green"),
    "denied": ("Denied", "by", "red"),
    "replied": ("Replied", "by", ""),
    "happened": ("Resolved", "it took effect, says", ""),
    "not_happened": ("Resolved", "it had not taken effect, says", ""),
}
CHOSEN = {
    "model": "by {model}, as no rule decided",
    "cache": "as a model did in the same situation, in run {cached_from}",
    "default": "by default",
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
    title = (f"Conversation {report['conversation'] or '(erased)'}", "bold")
    lines.page.add("", title, f" · {agents} · {count(len(turns), 'turn')}", _found(turns))
    when = [local_time(turns[0]["started_at"])] if turns[0]["started_at"] else []
    spent = {name: total([turn[name] for turn in turns]) for name in _SPENT}
    steps = count(sum(turn["step_count"] for turn in turns), "step")
    lines.page.add("", (" · ".join([*when, steps, *_measures(spent)]), "dim"))
    lines.page.gap()
    lines.banner("Request", _request(report["summary"]["asked"]))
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
        hint = f"Folded: {count(folded, 'step')} that only read. `tellwhy why --all` unfolds them."
        lines.page.add("", (hint, "dim"))
    return lines.text()


def _request(messages: list[str]) -> Piece:
    return " … ".join(clip(text, 400) for text in messages) or ("not recorded", "dim")


def _found(turns: list[Json]) -> Piece:
    number = sum(len(turn["findings"]) for turn in turns)
    return f" · {count(number, 'finding')}" if number else "", "bold red"


def loss(lost: Json) -> str:
    what = "Its content" if lost["whole"] else "What it recalled from an erased run"
    note = f": {lost['note']}" if lost["note"] else "."
    by = f" by {lost['by']}" if lost["by"] else ""
    return f"{what} was {lost['how']}{by}, {local_time(lost['time'])}{note}"


def cache_words(spent: Json) -> str:
    saving = spent["cache_saving"] or 0
    saved = f", saving {dollars(saving)}" if saving > 0 else ""
    return f"{spent['cached_tokens']:,} cached{saved}"


def catalogue_words(change: Json) -> str:
    offered = "all" if change["offered"] is None else ", ".join(change["offered"]) or "none"
    if change["served"] is None:
        return f"Offered from here on: {offered}."
    served = f"Its MCP servers now have: {', '.join(change['served']) or 'none'}."
    return served if change["offered"] is None else f"{served} Offered: {offered}."


def outcome(status: str, value: Json) -> tuple[str, str, str]:
    """Return a label, a sentence and a style for a call's result."""
    if status in _UNFINISHED:
        return "Result", _UNFINISHED[status], "yellow"
    if status == "ok":
        return "Result", as_text(value) or "(empty)", ""
    label, style = _OUTCOMES[status]
    error = value.get("error") if isinstance(value, dict) else None
    retryable = status == "error" and isinstance(error, dict) and error.get("retryable") is True
    return label, message_of(value) + (" (a retry may help)" if retryable else ""), style


class _RunLines(Lines):
    def __init__(self, report: Json, width: int, whole: bool, *, fold: bool) -> None:
        super().__init__(width, whole=whole, indent=max(len(str(report["step_count"])) + 2, 3))
        self.folded = 0  # steps
        self._run = report
        self._fold = fold
        self._status = (report["status"], f"bold {STATUS_STYLES[report['status']]}")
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
        title = (f"Turn {run['turn']}", "bold underline")
        self.page.add("", title, f" · run {run['id']} · ", self._status, _found([run]))
        if run["lost"]:
            self.page.add("", (loss(run["lost"]), "yellow"))
        self.banner("User", (shorten(run["prompt"], 600) or "not recorded", "cyan"))
        self.files(run["files"], as_banner=True)

    def heading(self) -> None:
        run = self._run
        title = (f"Run {run['id']}", "bold")
        self.page.add("", title, f" · {run['agent']} · ", self._status, _found([run]))
        when = [local_time(run["started_at"])] if run["started_at"] else []
        facts = [*when, count(run["step_count"], "step"), *_measures(run), *run["models"]]
        self.page.add("", (" · ".join(facts), "dim"))
        if run["imported"]:
            self.page.add("", (f"Imported ({run['imported']}) from {run['origin']}", "dim"))
        if run["conversation"]:
            earlier = (
                f", after {count(run['earlier_messages'], 'message')}" if run["turn"] > 1 else ""
            )
            turn = f"Turn {run['turn']} of the conversation {run['conversation']}{earlier}"
            self.page.add("", (turn, "dim"))
        if run["lost"]:
            self.page.add("", (loss(run["lost"]), "yellow"))
        if run["parent_step"]:
            place = f"For step {run['parent_step']} of run {run['parent_id']}"
            self.page.add("", (place, "dim"))
        if fork := run["fork"]:
            made = "One call, alone, from" if fork["alone"] else "Forked at"
            stubs = ", with writes stubbed" if fork["stubs_writes"] and not fork["alone"] else ""
            self.page.add(
                "", (f"{made} step {fork['step']} of {run['parent_id']}{stubs}", "yellow")
            )
        self.page.gap()
        asked = run["summary"]["asked"]
        said = self.short(run["prompt"], 600) if self.whole or len(asked) < 2 else None
        self.banner("Request", said or _request(asked))
        self.files(run["files"], as_banner=True)

    def _verdicts(self) -> None:
        """Add what tellwhy and people made of the run."""
        run = self._run
        if len(run["weakest_steps"]) > 1 and not self.whole:
            weakest, *others = (
                f"step {s['step']} at {percent(s['confidence'])}" for s in run["weakest_steps"]
            )
            self.banner("Weakest", weakest, (f", then {' and '.join(others)}", "dim"))
        for judged in run["feedback"]:
            what = f"step {judged['step']}" if judged["step"] else "the run"
            note = f": “{self.short(judged['note'], 400)}”" if judged["note"] else ""
            self.banner(
                "Feedback",
                f"{judged['by']} found {what} {'good' if judged['good'] else 'bad'}{note}",
            )
        if run["remembered"]:
            kept = ", ".join(f"{one['id']} ({one['kind']})" for one in run["remembered"])
            self.banner("Remembered", self.short(kept, 400), (f" in scope {run['scope']}", "dim"))
        if run["reflection"]:
            tell_verdict(self, run["reflection"])
        if run["findings"]:
            self.page.gap()
            self.banner("Findings")
        for finding in run["findings"]:
            self.finding(finding, label=f"Step {finding['step']}" if finding["step"] else "Run")

    def _ending(self) -> None:
        run, status = self._run, self._run["status"]
        if status == "done":
            answer = run["answer"]
            self.banner(
                "Answer",
                ("not recorded", "dim") if answer is None else self.short(as_text(answer), 2000),
            )
            self.traced(run["answer_sources"])
            return
        cause = run["cause"] or "Its cause is not recorded."
        if status == "running":
            cause = "It has not ended: it is still at work, or its process has died."
        elif status == "queued":
            cause = "No worker has it yet. `tellwhy worker` starts one, or run it here:"
        elif status == "waiting" and not run["approval"]:
            went = "Nobody answered in time" if run["expired"] else "Its question has been answered"
            cause = f"{went}, and it can go on."
        self.banner(status.capitalize(), (cause, STATUS_STYLES[status]))
        resumable = status in OPEN and not run["framework"]
        for command in next_commands(run["id"], run["approval"], resumable=resumable):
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
            for step in steps[:1] if folded else steps:
                if spaced:
                    self.page.gap()
                tell_reads(self, steps) if folded else self._step(step)
            self.folded += len(steps) if folded else 0

    def _step(self, step: Json) -> None:
        number = (str(step["step"]).ljust(self.indent), "bold cyan")
        calls = step["calls"]
        several = sum(not call["instead_of"] for call in calls) > 1
        title = self.signature(calls[0]) if calls and not several else [(_title(step), "bold")]
        state: Piece = (f"{step['state']}: " if step["state"] else "", "bold magenta")
        self.page.add(number, state, *title, (" (inherited)" if step["inherited"] else "", "dim"))
        if step["via"] in CHOSEN:
            self.line("Chosen", CHOSEN[step["via"]].format(**step))
        for recall in step["recalls"]:
            self.recall(recall)
        if step["catalogue"]:
            self.line("Tools", self.short(catalogue_words(step["catalogue"]), 400))
        for cut in step["cuts"]:
            self.cut(cut)
        for failure in step["failed_requests"]:
            error = f"{failure['model'] or 'The model'}: {self.short(failure['error'], 160)}"
            self.line("No reply", (error, "yellow"), _retry_note(failure))
        is_the_end = step["step"] == self._run["step_count"] and not step["heard"]
        midway = self._run["imported"] and not (is_the_end and step["text"] == self._run["answer"])
        if step["text"] and (calls or step["sent_back"] or midway):
            self.line("Said", self.speech(step["text"]))
        if step["reasoning"]:
            self.line("Reasoning", self.short(step["reasoning"], 400), self.tag("stated"))
        shared = not several or step["confidence_method"] in ("logprob", "vote")
        if step["action"] and shared and step["via"] not in ("start", "next"):
            answers = step["action"] == "answer" and self._asks_of_answers
            self.explanation(step, expected=answers or (bool(calls) and self._expects_reasons))
        if step["voters"] and step["confidence_method"] != "vote":
            unknown = f"{step['voters']} were cast, and the rules cannot tell if the answers agree"
            self.line("Votes", (unknown, "yellow"))
        if step["tested"]:
            tell_test(self, step["tested"])
        for repair in step["repairs"]:
            self.line("Repaired", repair)
        for call in calls:
            if call["instead_of"]:
                self.line("Fallback", (call["tool"], "bold"), ", with the same arguments")
            elif several:
                self.page.add(" " * self.indent, *self.signature(call))
                if not shared:
                    self.explanation(call["explanation"] or {}, expected=self._expects_reasons)
            self._call(call)
        for label, notice in (("Sent back", step["sent_back"]), ("Warned", step["warned"])):
            if notice:
                self.line(label, (notice, "yellow"))
        if self.whole and step["model"]:
            self.line("Model", " · ".join([step["model"], *_measures(step)]))
        for heard in step["heard"]:
            self.line(heard["role"].capitalize(), (self.speech(heard["text"]), "cyan"))

    def _call(self, call: Json) -> None:
        if not call["instead_of"]:
            self.sources(call)
        if call["repairs"]:
            self.line("Repaired", self.short("; ".join(call["repairs"]), 240))
        self._policy_and_answers(call)
        if call["child"]:
            self._child(call["child"])
        for retry in call["retries"]:
            self.line("Failed", (self.short(retry["error"], 160), "yellow"), _retry_note(retry))
        if call["status"] == "blocked":
            self.line("Blocked", (call["rule_reason"] or "", "red"), by_rule(call["rule"]))
            self.grounds(grounds(call, call["rule"]))
        elif not _was_answered(call) and not (call["child"] and call["status"] == "running"):
            self._result(call)

    def _child(self, child: Json) -> None:
        width = max(self.page.width - self.indent - 2, 40)
        inner = _RunLines(child, width, self.whole, fold=self._fold)
        facts = [f"run {child['id']}", child["status"], *_measures(child)]
        inner.page.add("", (child["agent"], "bold"), (f" · {' · '.join(facts)}", "dim"))
        inner._steps(child["steps"], spaced=False)
        self.folded += inner.folded
        for finding in child["findings"]:
            inner.finding(finding, label="Finding")
        self.nest(inner)

    def _policy_and_answers(self, call: Json) -> None:
        if call["would_be"]:
            logged = f"would {call['would_be']}: {call['would_reason']}"
            self.line("Log only", (logged, "yellow"), by_rule(call["would_rule"]))
        told = []
        if (asked := call["asked"]) and not call["question"]:
            label = "To confirm" if call["asked_on"]["verdict"] == "confirm" else "Asked"
            self.line(label, (asked["reason"], "yellow"), by_rule(asked["rule"]))
            self.grounds(told := grounds(call["asked_on"], asked["rule"]))
        elif call["verdict"] == "allow" and call["rule"]:
            self.line("Policy", "allowed", by_rule(call["rule"]))
        elif call["verdict"] == "allow" and self._run["policy_version"] and not call["would_be"]:
            self.line("Policy", "allowed", (" (no rule objects)", "dim"))
        for answer in call["answers"]:
            label, words, style = _ANSWERS[answer["answer"]]
            note = f": “{self.short(answer['note'], 400)}”" if answer["note"] else ""
            about = filter(None, [known_words(answer["known_by"]), local_time(answer["time"])])
            when = (f" ({', '.join(about)})", "dim")
            self.line(label, (f"{words} {answer['by']}{note}", style), when)
            if answer["private_note"]:
                self.line("In private", f"“{self.short(answer['private_note'], 400)}”")
            if answer["arguments"]:
                self.line("Changed", (changes(call["proposed"], answer["arguments"]), "yellow"))
        if call["status"] != "blocked":
            self.grounds([one for one in grounds(call, call["rule"]) if one not in told])

    def _result(self, call: Json) -> None:
        label, text, style = outcome(call["status"], call["result"])
        if call["status"] not in _UNFINISHED and not call["result_recorded"]:
            text, style = "not recorded", style or "dim"
        took = call["duration_ms"]
        timing = (
            f"  ({duration(took)})" if took is not None and (self.whole or took >= 1000) else ""
        )
        if call["replaced"] or call["stubbed"]:
            label, timing = (
                "Replaced" if call["replaced"] else "Stubbed",
                "  (the tool did not run)",
            )
        self.line(label, (self.short(text, 240), style), (timing, "dim"))
        if self.whole and call["traceback"]:
            self.line("Traceback", (call["traceback"].rstrip(), "dim"))


def _was_answered(call: Json) -> bool:
    """Tell whether a person's words are its result."""
    return any(answer["answer"] in ("denied", "replied") for answer in call["answers"])


def _retry_note(failure: Json) -> Piece:
    wait = failure["retry_in"]
    return " (gave up)" if wait is None else f" (tried again after {duration(wait * 1000)})", "dim"


def _title(step: Json) -> str:
    if step["calls"]:
        return count(sum(not call["instead_of"] for call in step["calls"]), "call")
    if step["action"] == "unknown":
        return "The model's reply was not recorded"
    if step["sent_back"] or step["action"] == "none":
        return "Gave no usable answer"
    return "Answered" if step["action"] else "Asked the model"


def _measures(of: Json) -> list[str]:
    shown = [] if of["duration_ms"] is None else [duration(of["duration_ms"])]
    if of["input_tokens"] and of["output_tokens"] is not None:
        shown.append(count(of["input_tokens"] + of["output_tokens"], "token"))
    if of["cost"]:
        shown.append(dollars(of["cost"]))
    return [*shown, cache_words(of)] if of["cached_tokens"] else shown
