"""The fold: everything known about a run is computed from its events, here and nowhere else."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tellwhy.core.events import Event, Status
from tellwhy.core.jsontext import Json
from tellwhy.core.messages import (
    AssistantMessage,
    Message,
    Notice,
    ToolCall,
    ToolResult,
    UserMessage,
)


@dataclass(slots=True)
class Call:
    """A call that the model decided on, and how far it has come."""

    step: int
    decided: Json
    intent: Event | None = None
    result: Event | None = None

    @property
    def id(self) -> str:
        return str(self.decided["id"])

    @property
    def tool(self) -> str:
        return str(self.decided["tool"])

    @property
    def arguments(self) -> Json:
        """As validated, once they have been; until then, as the model gave them."""
        arguments: Json = (self.intent.body if self.intent else self.decided).get("arguments", {})
        return arguments

    @property
    def ran(self) -> bool:
        """Whether the tool was started, however that went."""
        return self.intent is not None and self.intent.facts.get("verdict") == "allow"

    @property
    def status(self) -> str:
        return str(self.result.facts["status"]) if self.result else "running"


@dataclass(slots=True)
class Step:
    number: int
    failures: list[Event] = field(default_factory=list)
    decision: Event | None = None
    calls: list[Call] = field(default_factory=list)
    notice: Event | None = None


@dataclass(slots=True)
class RunState:
    start: Event
    last: Event
    end: Event | None = None
    steps: list[Step] = field(default_factory=list)
    calls: dict[str, Call] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)

    @classmethod
    def fold(cls, events: Iterable[Event]) -> "RunState":
        start, *rest = events
        state = cls(start, start, messages=[UserMessage(start.body["prompt"])])
        for event in rest:
            state.apply(event)
        return state

    @property
    def id(self) -> str:
        return self.start.run_id

    @property
    def status(self) -> Status:
        status: Status = self.end.facts["status"] if self.end else "running"
        return status

    @property
    def answer(self) -> Any:
        return self.end.body.get("answer") if self.end else None

    @property
    def cause(self) -> str | None:
        """Why the run ended without an answer."""
        return self.end.body.get("cause") if self.end else None

    def apply(self, event: Event) -> None:
        self.last = event
        if event.step > len(self.steps):
            self.steps.append(Step(event.step))
        match event.kind:
            case "request_failed":
                self.steps[-1].failures.append(event)
            case "decision":
                self._decided(event)
            case "call":
                self.calls[event.facts["call"]].intent = event
            case "result":
                self._finished(event)
            case "notice":
                self.steps[-1].notice = event
                self.messages.append(Notice(event.body["text"]))
            case "run_ended":
                self.end = event

    def _decided(self, event: Event) -> None:
        step = self.steps[-1]
        step.decision = event
        step.calls = [Call(event.step, decided) for decided in event.body.get("calls", ())]
        self.calls.update((call.id, call) for call in step.calls)
        calls = tuple(
            ToolCall(c.id, c.tool, c.arguments, c.decided.get("why"), c.decided.get("opaque"))
            for c in step.calls
        )
        text = event.body.get("text", "")
        if text or calls:  # providers reject an empty message
            model, opaque = event.facts["model"], event.body.get("opaque")
            self.messages.append(AssistantMessage(text, calls, model, opaque))

    def _finished(self, event: Event) -> None:
        self.calls[event.facts["call"]].result = event
        calls = self.steps[-1].calls
        # Reads finish in any order, but the model sees results in the order that it asked.
        if all(call.result for call in calls):
            self.messages += (
                ToolResult(call.id, call.tool, call.result.body["value"], call.status != "ok")
                for call in calls
                if call.result
            )
