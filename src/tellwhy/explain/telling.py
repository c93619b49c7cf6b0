"""Put a run's account into words. Every claim carries a tag that says how it is known."""

from datetime import datetime

from rich.text import Text

from tellwhy.core.jsontext import Json, as_text, dumps, leaves
from tellwhy.core.wording import call_text, count, dollars, duration, percent, shorten
from tellwhy.explain.page import Page, Piece

STATUS_STYLES = {
    "done": "green",
    "running": "cyan",
    "failed": "red",
    "stopped": "yellow",
    "cancelled": "yellow",
}

_TAGS = {
    "stated": "stated",
    "self_report": "stated",
    "logprob": "measured",
    "derived": "derived",
    "traced": "traced",
}
_MEANINGS = {
    "stated": "the model's own word, which nothing has checked",
    "measured": "the model's token probabilities: a ranking, not a rate of being right",
    "derived": "built by tellwhy from those probabilities and its own checks",
    "traced": "found in what the model had been shown",
}
_OUTCOMES = {
    "error": ("Failed", "red"),
    "invalid": ("Not run", "red"),
    "unknown": ("Unknown", "yellow"),
    "cancelled": ("Cancelled", "yellow"),
}
_MOST_SOURCES = 8


def tell(account: Json, *, width: int, whole: bool = False) -> Text:
    """Long values are shortened, unless `whole`."""
    return _Telling(account, width, whole).text()


def outcome(status: str, value: Json) -> tuple[str, str, str]:
    """A label, a sentence and a style for a call's result."""
    if status == "running":
        return "Result", "none yet: the call is running, or its process has died", "yellow"
    if status == "ok":
        return "Result", as_text(value) or "(empty)", ""
    label, style = _OUTCOMES[status]
    error = value["error"]
    return label, error["message"] + " (a retry may help)" * error["retryable"], style


def local_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


class _Telling:
    def __init__(self, account: Json, width: int, whole: bool) -> None:
        self._run = account
        self._whole = whole
        self._page = Page(width)
        self._tags: set[str] = set()
        self._indent = max(len(str(account["step_count"])) + 2, 3)

    def text(self) -> Text:
        self._heading()
        for step in self._run["steps"]:
            self._page.gap()
            self._step(step)
        self._page.gap()
        self._ending()
        if self._tags:
            self._page.gap()
        for tag in filter(self._tags.__contains__, _MEANINGS):
            self._page.add((f"[{tag}]".ljust(self._indent + 11), "dim"), (_MEANINGS[tag], "dim"))
        return self._page.text()

    def _heading(self) -> None:
        run = self._run
        status = (run["status"], f"bold {STATUS_STYLES[run['status']]}")
        self._page.add("", (f"Run {run['id']}", "bold"), f" · {run['agent']} · ", status)
        facts = [local_time(run["started_at"]), count(run["step_count"], "step"), *_measures(run)]
        self._page.add("", (" · ".join(facts + run["models"]), "dim"))
        self._page.gap()
        self._banner("Request", self._short(run["prompt"], 600))

    def _ending(self) -> None:
        run = self._run
        if run["status"] == "done":
            self._banner("Answer", self._short(as_text(run["answer"]), 2000))
        else:
            cause = (
                run["cause"] or "It has not ended: it is still at work, or its process has died."
            )
            self._banner(run["status"].capitalize(), (cause, STATUS_STYLES[run["status"]]))

    def _step(self, step: Json) -> None:
        number = (str(step["step"]).ljust(self._indent), "bold cyan")
        calls = step["calls"]
        if len(calls) == 1:
            self._page.add(number, *self._signature(calls[0]))
        else:
            self._page.add(number, (_title(step), "bold"))
        for failure in step["failed_requests"]:
            self._failure(failure)
        if step["text"] and (calls or step["sent_back"]):
            self._line("Said", self._short(step["text"], 240))
        shared = len(calls) < 2 or step["confidence_method"] == "logprob"
        if step["action"] and shared:
            self._explanation(step, expected=bool(calls))
        for repair in step["repairs"]:
            self._line("Repaired", repair)
        for call in calls:
            if len(calls) > 1:
                self._page.add(" " * self._indent, *self._signature(call))
            if not shared:
                self._explanation(call["explanation"] or {}, expected=True)
            self._call(call)
        if step["sent_back"]:
            self._line("Sent back", (step["sent_back"], "yellow"))
        if self._whole and step["model"]:
            self._line("Model", " · ".join([step["model"], *_measures(step)]))

    def _failure(self, failure: Json) -> None:
        wait = failure["retry_in"]
        then = "gave up" if wait is None else f"tried again after {duration(wait * 1000)}"
        error = self._short(failure["error"], 160)
        self._line("No reply", (f"{failure['model']}: {error}", "yellow"), (f" ({then})", "dim"))

    def _explanation(self, why: Json, *, expected: bool) -> None:
        if why.get("understanding"):
            self._line("Understood", self._short(why["understanding"], 400), self._tag("stated"))
        if why.get("plan"):
            self._line("Plan", self._short(" → ".join(why["plan"]), 400), self._tag("stated"))
        if why.get("reason"):
            self._line("Why", self._short(why["reason"], 400), self._tag(why["reason_method"]))
        elif expected and self._run["explain"] in ("full", "brief"):
            self._line("Why", ("missing: the model gave no reason", "dim"))
        if (confidence := why.get("confidence")) is not None:
            shown = (percent(confidence), "yellow" if confidence < 0.5 else "")
            self._line("Confidence", shown, self._tag(why["confidence_method"]))
        if others := why.get("alternatives"):
            listed = self._short("; ".join(map(_alternative, others)), 400)
            self._line("Weighed", listed, self._tag(why["alternatives_method"]))

    def _call(self, call: Json) -> None:
        values = dict(leaves(call["arguments"]))
        sources = list(call["sources"].items())
        if len(sources) > _MOST_SOURCES and not self._whole:  # never hide a value with no source
            sources = sorted(sources, key=lambda item: item[1]["kind"] != "none")[:_MOST_SOURCES]
        for index, (path, source) in enumerate(sources):
            value = shorten(dumps(values[path]), 40)
            self._line("" if index else "Sources", f"{path} = {value}", *self._source(source))
        if hidden := len(call["sources"]) - len(sources):
            self._line("", (f"and {hidden:,} more, shown by --step", "dim"))
        if call["repairs"]:
            self._line("Repaired", self._short("; ".join(call["repairs"]), 240))
        label, text, style = outcome(call["status"], call["result"])
        took = call["duration_ms"]
        timing = (
            f"  ({duration(took)})" if took is not None and (self._whole or took >= 1000) else ""
        )
        self._line(label, (self._short(text, 240), style), (timing, "dim"))
        if self._whole and call["traceback"]:
            self._line("Traceback", (call["traceback"].rstrip(), "dim"))

    def _source(self, source: Json) -> list[Piece]:
        kind, quote = source["kind"], " ".join(source.get("quote", "").split())
        if kind == "none":
            return [(" has no source: it is nowhere in what the model was shown", "red")]
        if kind == "composed":
            return [" was written by the model"]
        if kind == "schema":
            return [" is a choice that the tool offers"]
        place = {"user": "the request", "instructions": "the instructions"}.get(
            str(source.get("origin", kind))
        )
        if place is None:
            what = f"the {source['field']}" if "field" in source else "the text"
            place = f"{what} that {source['tool']} returned in step {source['step']}"
        if kind == "derived":
            return [f" is read from “{quote}” in {place}", self._tag("traced")]
        return [f" comes from {place}", (f": “{quote}”" * self._whole, "dim"), self._tag("traced")]

    def _signature(self, call: Json) -> list[Piece]:
        text = call_text("", call["arguments"], None if self._whole else 80)
        return [(call["tool"], "bold"), self._short(text, 400)]

    def _tag(self, method: str) -> Piece:
        self._tags.add(_TAGS[method])
        return f" [{_TAGS[method]}]", "dim"

    def _short(self, text: str, length: int) -> str:
        return text if self._whole else shorten(text, length)

    def _line(self, label: str, *pieces: Piece) -> None:
        self._page.add((" " * self._indent + label.ljust(11), "dim"), *pieces)

    def _banner(self, label: str, *pieces: Piece) -> None:
        self._page.add((label.ljust(self._indent + 11), "bold"), *pieces)


def _title(step: Json) -> str:
    if step["calls"]:
        return count(len(step["calls"]), "call")
    if step["sent_back"] or step["action"] == "none":
        return "Gave no usable answer"
    return "Answered" if step["action"] else "Asked the model"


def _alternative(other: Json) -> str:
    odds = f" {percent(other['probability'])}" if "probability" in other else ""
    return f"{other['action']}{odds}{', passed over' if 'passed_over' in other else ''}"


def _measures(of: Json) -> list[str]:
    shown = [duration(of["duration_ms"])]
    if of["input_tokens"] is not None and of["output_tokens"] is not None:
        shown.append(count(of["input_tokens"] + of["output_tokens"], "token"))
    if of["cost"] is not None:
        shown.append(dollars(of["cost"]))
    return shown
