"""The lines that explain a call or an approval. A tag says how each claim is known."""

from rich.text import Text

from tellwhy.events.messages import attachments
from tellwhy.explain.layout import Page, Piece, padded
from tellwhy.explain.phrases import MEANINGS, TAGS, alternative, source_words, writer_of
from tellwhy.explain.wording import counted, evidence_words, finding_words, kind_word, reason_words
from tellwhy.text.display import call_text, percent, shorten
from tellwhy.text.json_text import Json, dumps, flatten
from tellwhy.text.language import L_, _, pgettext
from tellwhy.text.recorded import translated

_MOST_SOURCES = 8


def by_rule(rule: str | None) -> Piece:
    return _(" (rule {rule})", rule=rule) if rule else "", "dim"


def aside(text: str) -> str:
    """Put a text in brackets, to follow another."""
    return _(" ({text})", text=text)


def quoting(text: str | None) -> str:
    """Quote somebody's words after a colon, if there are any."""
    return _(": “{text}”", text=text) if text else ""


def step_label(step: int | None) -> str:
    return _("Step {step:d}", step=step) if step else L_("Run")


class Lines:
    """Long values are shortened, unless `whole`."""

    def __init__(self, width: int, *, whole: bool, indent: int = 3) -> None:
        self.page = Page(width)
        self.whole = whole
        self.indent = indent
        self._tags: set[str] = set()

    def line(self, label: str, *pieces: Piece) -> None:
        self.page.add((" " * self.indent + padded(label, 11), "dim"), *pieces)

    def banner(self, label: str, *pieces: Piece) -> None:
        self.page.add((padded(label, self.indent + 11), "bold"), *pieces)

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
            self.line(L_("Understood"), self.short(why["understanding"], 400), self.tag("stated"))
        if why.get("plan"):
            self.line(L_("Plan"), self.short(" → ".join(why["plan"]), 400), self.tag("stated"))
        if why.get("reason"):
            self.line(L_("Why"), self.short(reason_words(why), 400), self.tag(why["reason_method"]))
        elif expected:
            self.line(L_("Why"), (_("missing: the model gave no reason"), "dim"))
        if (confidence := why.get("confidence")) is not None:
            shown = (percent(confidence), "yellow" if confidence < 0.5 else "")
            self.line(L_("Confidence"), shown, self.tag(why["confidence_method"]))
        if others := why.get("alternatives"):
            listed = self.short(_("; ").join(map(alternative, others)), 400)
            self.line(L_("Weighed"), listed, self.tag(why["alternatives_method"]))

    def files(self, files: list[Json], *, as_banner: bool = False) -> None:
        for index, file in enumerate(attachments(files)):
            (self.banner if as_banner else self.line)(
                "" if index else L_("Files"), translated("file", str(file))[1:-1]
            )

    def grounds(self, lines: list[tuple[str, str]]) -> None:
        for label, text in lines:
            self.line(label, self.short(text, 600))

    def sources(self, call: Json) -> None:
        values = dict(flatten(call["arguments"]))
        shown = {path: f"{path} = {shorten(dumps(values[path]), 40)}" for path in call["sources"]}
        self.traced({shown[path]: source for path, source in call["sources"].items()})
        if changed := {k: v for k, v in call["received"].items() if call["arguments"].get(k) != v}:
            self.line(L_("Runs with"), self.short(call_text("", changed)[1:-1], 240))

    def traced(self, by_value: Json) -> None:
        sources = [one for one in by_value.items() if any(source_words(one[1]))]
        total = len(sources)
        if len(sources) > _MOST_SOURCES and not self.whole:  # those with a warning come first
            sources = sorted(sources, key=lambda item: not source_words(item[1])[1])[:_MOST_SOURCES]
        for index, (value, source) in enumerate(sources):
            self.line("" if index else L_("Sources"), value, *self._source(source))
        if hidden := total - len(sources):
            self.line("", (_("and {count:,} more, shown by --step", count=hidden), "dim"))

    def recall(self, recall: Json) -> None:
        if not recall["memories"] and not recall["tool"]:
            self.line(L_("Recalled"), (_("nothing was relevant"), "dim"))
        for index, memory in enumerate(recall["memories"]):
            self.line("" if index else L_("Recalled"), f"“{self.short(memory['text'], 240)}”")
            self.line(
                "", (_("memory {id}: {writer}", id=memory["id"], writer=writer_of(memory)), "dim")
            )
            if self.whole:
                self.line(
                    "",
                    (
                        _("score {score:.2f} = {why}", score=memory["score"], why=memory["why"]),
                        "dim",
                    ),
                )

    def cut(self, cut: Json) -> None:
        if "call" in cut and "summary" in cut:
            said = _("a result of the step before, of {length:,} characters", length=cut["of"])
            self.line(L_("Summarised"), (said, "yellow"), quoting(self.short(cut["summary"], 240)))
            return
        if "call" in cut:
            kept = _(
                "a result of the step before, to {kept:,} of {length:,} characters",
                kept=cut["kept"],
                length=cut["of"],
            )
            self.line(L_("Clipped"), (kept, "yellow"))
            self._no_summary(cut)
            return
        size = {"tokens": cut["tokens"], "budget": cut["budget"]}
        size["messages"] = counted(cut["left_out"], "earlier message")
        said = _(
            "{messages} left out, as {tokens:,} tokens were over the budget of {budget:,}", **size
        )
        if "model" in cut:
            said = _(
                "{messages} summarised, as {tokens:,} tokens were over the budget of {budget:,}",
                **size,
            )
        self.line(
            L_("Cut"), (said if cut["left_out"] else _("as earlier in the conversation"), "yellow")
        )
        self._no_summary(cut)
        for text in cut.get("lost_constraints", ()):
            self.line(
                "", (_("No room for the constraint “{text}”", text=self.short(text, 160)), "red")
            )
        if self.whole:
            self.line("", (cut["text"], "dim"))

    def _no_summary(self, cut: Json) -> None:
        if "error" in cut:
            self.line("", (_("No summary: {error}", error=self.short(cut["error"], 160)), "yellow"))

    def finding(self, finding: Json, *, label: str) -> None:
        kind, (message, advice) = (kind_word(finding["kind"]), "bold red"), finding_words(finding)
        tag = [self.tag("reviewed")] if finding["method"] == "reviewed" else []
        layer = aside(pgettext("layer", finding["layer"]))
        self.line(label, kind, (f"{layer} ", "dim"), message, *tag)
        for quoted in evidence_words(finding):
            self.page.add((" " * (self.indent + 11) + "│ ", "dim"), quoted)
        self.line("", (_("Try: {advice}", advice=advice), "dim"))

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
            label = padded(f"[{_(tag)}]", self.indent + 11)
            self.page.add((label, "dim"), (_(MEANINGS[tag]), "dim"))
        return self.page.text()

    def _source(self, source: Json) -> list[Piece]:
        words, warning = source_words(source)
        between = pgettext("clauses", " ") if words else " "
        told: list[Piece] = [
            f" {words}" if words else "",
            (between + warning if warning else "", "red"),
        ]
        if source["kind"] in ("none", "composed", "schema", "file", "unknown"):
            return told
        quote = " ".join(source.get("quote", "").split())
        literal = self.whole and source["kind"] != "derived" and not warning
        return [*told, (quoting(quote) if literal else "", "dim"), self.tag("traced")]

    def tag(self, method: str) -> Piece:
        self._tags.add(TAGS[method])
        return f" [{_(TAGS[method])}]", "dim"
