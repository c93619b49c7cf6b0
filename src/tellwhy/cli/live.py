"""A run on the terminal, while it happens."""

from tellwhy.cli.output import show
from tellwhy.core.events import Event
from tellwhy.core.wording import call_text, clip, duration
from tellwhy.explain.page import Page, Piece, styled
from tellwhy.explain.telling import outcome


class LiveView:
    def __init__(self, width: int) -> None:
        self._width = width
        self._writing = False
        self._tools: dict[str, str] = {}

    def show(self, event: Event) -> None:
        if event.text:
            show(styled("" if self._writing else "\n", event.text), end="")
            self._writing = True
            return
        if self._writing:
            show(styled("\n"))
            self._writing = False
        facts, body = event.facts, event.body
        match event.kind:
            case "run_started":
                self._line("", (f"{facts['agent']} · {body['manifest']['models'][0]}", "dim"))
            case "call":
                self._tools[facts["call"]] = facts["tool"]
                signature = call_text("", body["arguments"], 80)
                self._line((f"{event.step:<3}", "bold cyan"), (facts["tool"], "bold"), signature)
            case "result":
                tool = self._tools.pop(facts["call"], "")
                _, text, style = outcome(facts["status"], body["value"])
                whose = f"{tool}: " if tool and self._tools else ""  # reads finish in any order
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
        page = Page(self._width)
        page.add(label, *pieces)
        show(page.text())
