"""The lines that explain a call or an approval. A tag says how each claim is known."""

from datetime import datetime

from rich.text import Text

from tellwhy.events.messages import attachments
from tellwhy.explain.layout import Page, Piece
from tellwhy.text.display import call_text, count, nowhere, percent, place_of, shorten
from tellwhy.text.json_text import Json, dumps, flatten

TAGS = {
    "stated": "stated",
    "self_report": "stated",
    "logprob": "measured",
    "vote": "voted",
    "derived": "derived",
    "rule": "rule",
    "traced": "traced",
    "tested": "tested",
    "recorded": "recorded",
    "guessed": "guessed",
    "compared": "compared",
    "reviewed": "reviewed",
    "person": "person",
}
MEANINGS = {
    "stated": "the model's own word, which nothing has checked",
    "measured": "the model's token probabilities: a ranking, not a rate of being right",
    "voted": "the share of samples or models that chose the same",
    "derived": "built by tellwhy from those probabilities, the sources and its own checks",
    "rule": "the workflow's own rule or guard, with no model's say",
    "traced": "found in what the model had been shown",
    "tested": "the model was put to the same step again, with parts of its context removed",
    "recorded": "read from the journal by rules, which cannot tell that a run was right",
    "guessed": "the record shows no fault, so this is only where to look first",
    "compared": "other runs of the task did otherwise, and they may be the wrong ones",
    "reviewed": "another model's opinion, which cites steps that exist",
    "person": "a person's judgement",
}
_MOST_SOURCES = 8


def local_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


def by_rule(rule: str | None) -> Piece:
    return f" (rule {rule})" if rule else "", "dim"


def writer_of(memory: Json) -> str:
    run, step = memory["source_run"], memory["source_step"]
    writer = (
        f"{f'step {step}' if step else 'the request'} of run {run}" if run else "added directly"
    )
    return f"{writer}, {local_time(memory['created_at'])}, {memory['trust']} trust"


def source_words(source: Json) -> tuple[str, str]:
    """Return the words that follow a value: where it is from, and what is wrong with that."""
    kind, quote = source["kind"], " ".join(source.get("quote", "").split())
    near = f"one character from {source['near']}, in {place_of(source)}" if "near" in source else ""
    if kind == "none":
        return "", f"has no source: it is {near or nowhere(source)}"
    if kind == "composed":
        return "", f"has {quote}, which is {near}" if near else ""
    if kind == "unknown":
        return "is in no result, and what the user said is not known here", ""
    if kind == "file":
        whose = f"that {source['tool']} returned" if "tool" in source else "of the user's"
        return f"is in no text, and may be from a file {whose}, which cannot be searched", ""
    if kind == "schema":
        return "is a choice that the tool offers", ""
    if "formula" in source:
        return f"equals {source['formula']}, starting from {place_of(source)}", ""
    warning = (
        f"and is only in its running text: “{source['passage']}”" if "passage" in source else ""
    )
    if kind == "derived" and not warning:
        return f"is read from “{quote}” in {place_of(source)}", ""
    return f"comes from {place_of(source)}", warning


class Lines:
    """Long values are shortened, unless `whole`."""

    def __init__(self, width: int, *, whole: bool, indent: int = 3) -> None:
        self.page = Page(width)
        self.whole = whole
        self.indent = indent
        self._tags: set[str] = set()

    def line(self, label: str, *pieces: Piece) -> None:
        self.page.add((" " * self.indent + label.ljust(11), "dim"), *pieces)

    def banner(self, label: str, *pieces: Piece) -> None:
        self.page.add((label.ljust(self.indent + 11), "bold"), *pieces)

    def short(self, text: str, length: int) -> str:
        return text if self.whole else shorten(text, length)

    def speech(self, text: str) -> str:
        """Shorten a message in its middle, since it often ends with what is asked or agreed."""
        if self.whole:
            return text
        text = " ".join(text.split())
        return text if len(text) <= 400 else f"{text[:200]} … {text[-197:]}"

    def signature(self, call: Json) -> list[Piece]:
        text = call_text("", call["arguments"], None if self.whole else 80)
        return [(call["tool"], "bold"), self.short(text, 400)]

    def explanation(self, why: Json, *, expected: bool) -> None:
        if why.get("understanding"):
            self.line("Understood", self.short(why["understanding"], 400), self.tag("stated"))
        if why.get("plan"):
            self.line("Plan", self.short(" → ".join(why["plan"]), 400), self.tag("stated"))
        if why.get("reason"):
            self.line("Why", self.short(why["reason"], 400), self.tag(why["reason_method"]))
        elif expected:
            self.line("Why", ("missing: the model gave no reason", "dim"))
        if (confidence := why.get("confidence")) is not None:
            shown = (percent(confidence), "yellow" if confidence < 0.5 else "")
            self.line("Confidence", shown, self.tag(why["confidence_method"]))
        if others := why.get("alternatives"):
            listed = self.short("; ".join(map(alternative, others)), 400)
            self.line("Weighed", listed, self.tag(why["alternatives_method"]))

    def files(self, files: list[Json], *, as_banner: bool = False) -> None:
        for index, file in enumerate(attachments(files)):
            (self.banner if as_banner else self.line)("" if index else "Files", str(file)[1:-1])

    def grounds(self, lines: list[tuple[str, str]]) -> None:
        for label, text in lines:
            self.line(label, self.short(text, 600))

    def sources(self, call: Json) -> None:
        values = dict(flatten(call["arguments"]))
        shown = {path: f"{path} = {shorten(dumps(values[path]), 40)}" for path in call["sources"]}
        self.traced({shown[path]: source for path, source in call["sources"].items()})
        if changed := {k: v for k, v in call["received"].items() if call["arguments"].get(k) != v}:
            self.line("Runs with", self.short(call_text("", changed)[1:-1], 240))

    def traced(self, by_value: Json) -> None:
        sources = [one for one in by_value.items() if any(source_words(one[1]))]
        total = len(sources)
        if len(sources) > _MOST_SOURCES and not self.whole:  # never hide a value with no source
            sources = sorted(sources, key=lambda item: item[1]["kind"] != "none")[:_MOST_SOURCES]
        for index, (value, source) in enumerate(sources):
            self.line("" if index else "Sources", value, *self._source(source))
        if hidden := total - len(sources):
            self.line("", (f"and {hidden:,} more, shown by --step", "dim"))

    def recall(self, recall: Json) -> None:
        if not recall["memories"] and not recall["tool"]:
            self.line("Recalled", ("nothing was relevant", "dim"))
        for index, memory in enumerate(recall["memories"]):
            self.line("" if index else "Recalled", f"“{self.short(memory['text'], 240)}”")
            self.line("", (f"memory {memory['id']}: {writer_of(memory)}", "dim"))
            if self.whole:
                self.line("", (f"score {memory['score']:.2f} = {memory['why']}", "dim"))

    def cut(self, cut: Json) -> None:
        if "call" in cut:
            kept = f"a result of the step before, to {cut['kept']:,} of {cut['of']:,} characters"
            self.line("Clipped", (kept, "yellow"))
            return
        how = "summarised" if "model" in cut else "left out"
        size = f"{cut['tokens']:,} tokens were over the budget of {cut['budget']:,}"
        said = f"{count(cut['left_out'], 'earlier message')} {how}, as {size}"
        self.line("Cut", (said if cut["left_out"] else "as earlier in the conversation", "yellow"))
        if "error" in cut:
            self.line("", (f"No summary: {self.short(cut['error'], 160)}", "yellow"))
        for text in cut.get("lost_constraints", ()):
            self.line("", (f"No room for the constraint “{self.short(text, 160)}”", "red"))
        if self.whole:
            self.line("", (cut["text"], "dim"))

    def finding(self, finding: Json, *, label: str) -> None:
        kind = (finding["kind"], "bold red")
        tag = [self.tag("reviewed")] if finding["method"] == "reviewed" else []
        self.line(label, kind, (f" ({finding['layer']}) ", "dim"), finding["message"], *tag)
        for quoted in finding["evidence"]:
            self.page.add((" " * (self.indent + 11) + "│ ", "dim"), quoted)
        self.line("", (f"Try: {finding['advice']}", "dim"))

    def append(self, other: "Lines") -> None:
        self.page.nest("", other.page)
        self._tags |= other._tags

    def nest(self, inner: "Lines") -> None:
        self.page.nest(" " * self.indent + "│ ", inner.page)
        self._tags |= inner._tags

    def text(self) -> Text:
        """Return the page, and under it the meaning of each tag that was used."""
        if self._tags:
            self.page.gap()
        for tag in filter(self._tags.__contains__, MEANINGS):
            self.page.add((f"[{tag}]".ljust(self.indent + 11), "dim"), (MEANINGS[tag], "dim"))
        return self.page.text()

    def _source(self, source: Json) -> list[Piece]:
        words, warning = source_words(source)
        told: list[Piece] = [
            f" {words}" if words else "",
            (f" {warning}" if warning else "", "red"),
        ]
        if source["kind"] in ("none", "composed", "schema", "file", "unknown"):
            return told
        quote = " ".join(source.get("quote", "").split())
        literal = self.whole and source["kind"] != "derived" and not warning
        return [*told, (f": “{quote}”" if literal else "", "dim"), self.tag("traced")]

    def tag(self, method: str) -> Piece:
        self._tags.add(TAGS[method])
        return f" [{TAGS[method]}]", "dim"


def changes(proposed: Json, approved: Json) -> str:
    """Say which arguments an approver changed, and from what."""
    return "; ".join(
        f"{name} from {shorten(dumps(proposed.get(name)), 80)} to {shorten(dumps(value), 80)}"
        for name, value in approved.items()
        if proposed.get(name) != value
    )


def alternative(other: Json) -> str:
    odds = f" {percent(other['probability'])}" if "probability" in other else ""
    return f"{other['action']}{odds}{', passed over' if 'passed_over' in other else ''}"
