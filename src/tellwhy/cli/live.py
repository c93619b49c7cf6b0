"""A run on the terminal, while it happens."""

from collections import defaultdict

from tellwhy.cli.output import show
from tellwhy.core.events import Event
from tellwhy.core.facts import as_said
from tellwhy.core.wording import call_text, clip, duration
from tellwhy.explain.page import Page, Piece, styled
from tellwhy.explain.telling import outcome


class LiveView:
    def __init__(self, width: int) -> None:
        self._width = width
        self._writing = False
        self._tools: dict[str, dict[str, str]] = defaultdict(dict)  # each run's open calls
        self._depths: dict[str, int] = {}
        self._depth = 0
        self._state = ""

    def show(self, event: Event) -> None:
        if event.text:
            show(styled("" if self._writing else "\n", event.text), end="")
            self._writing = True
            return
        if self._writing:
            show(styled("\n"))
            self._writing = False
        facts, body = event.facts, event.body
        tools = self._tools[event.run_id]
        # A child that is resumed names no parent, and follows that parent's call.
        above = self._depths.get(facts.get("parent_id", ""), self._depth)
        deeper = above + 1 if self._depths else 0
        self._depth = self._depths.setdefault(event.run_id, deeper)
        match event.kind:
            case "run_started" if not self._depth:
                self._line("", (f"{facts['agent']} · {body['manifest']['models'][0]}", "dim"))
            case "decision":
                self._state = f"{facts['state']}: " if "state" in facts else ""
            case "call":
                tools[facts["call"]] = tool = as_said(event, "tool") or ""
                title: list[Piece] = [(self._state, "magenta"), (tool, "bold")]
                signature = call_text("", body["arguments"], 80)
                self._line((f"{event.step:<3}", "bold cyan"), *title, signature)
            case "result":
                tool = tools.pop(facts["call"], "")
                _, text, style = outcome(facts["status"], body["value"])
                whose = f"{tool}: " if tool and tools else ""  # reads finish in any order
                whose += "(stubbed) " * ("stubbed" in facts)
                self._line("   → ", (whose + clip(text, 160), style or "dim"))
            case "request_failed" | "retry" if "retry_in" in facts:
                wait = duration(facts["retry_in"] * 1000)
                self._line("   ", (f"{clip(body['error'], 160)} Trying again in {wait}.", "yellow"))
            case "recall":
                for memory in body["memories"]:
                    self._line("   ", (f"Recalled: {clip(memory['text'], 160)}", "dim"))
            case "notice":
                self._line("   ", (f"Told the model: {body['text']}", "yellow"))

    def _line(self, label: Piece, *pieces: Piece) -> None:
        margin = "   │ " * self._depth
        page, line = Page(self._width), Page(self._width - len(margin))
        line.add(label, *pieces)
        page.nest(margin, line)
        show(page.text())
