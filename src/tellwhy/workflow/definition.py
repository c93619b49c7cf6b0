"""A workflow once it has been read: its states, its routes and its kinds of error."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tellwhy.events.steps import Call
from tellwhy.text.json_text import Json
from tellwhy.tools.tool import Tool
from tellwhy.workflow.expressions import Expression, Make

Kind = Literal["tool", "agent", "prompt", "ask", "workflow", "end"]
ErrorKind = Literal["retriable", "degradable", "person", "refused", "logic"]

WAYS_OUT = ("skip", "ask", "end", "escape")  # where an error can lead, besides to a state


@dataclass(frozen=True)
class Rule:
    when: Expression | None
    to: str


@dataclass(frozen=True)
class Choice:
    """A model picks among `states`, each with what it is for."""

    when: Expression | None
    states: dict[str, str]
    default: str
    question: str
    given: Make | None
    cache: float  # seconds
    timeout: float


@dataclass(frozen=True)
class Handling:
    """With no `then`, an error that outlasts its retries is handled as degradable."""

    then: str | None
    retries: int = 0
    wait: float | None = None  # before the first retry


@dataclass(frozen=True)
class State:
    name: str
    kind: Kind
    tool: Tool | None  # what it calls; an end calls nothing
    make: Make  # that call's arguments, or an end's answer
    routes: list[Rule | Choice]
    on_error: dict[str, Handling]
    max_visits: int
    progress: Expression | None

    def ways_on(self) -> Iterator[tuple[str, str]]:
        """Each state that it may lead to, and how."""
        for route in self.routes:
            if isinstance(route, Rule):
                yield route.to, route.when.text if route.when else ""
            else:
                for name in {**route.states, route.default: ""}:
                    yield name, "model, default" if name == route.default else "model"


@dataclass(frozen=True)
class WorkflowDefinition:
    name: str
    start: str
    escape: str | None
    states: dict[str, State]
    on_error: dict[str, Handling]
    written: Json  # what it says, whatever its file's comments or layout

    def handling(self, state: State, kind: ErrorKind) -> Handling:
        """The state's own comes first, then the workflow's. No error is left without one."""
        tables = (state.on_error, self.on_error)
        routes = (table[key] for table in tables for key in (kind, "any") if key in table)
        return next(routes, _USUAL[kind])

    def targets(self, table: dict[str, Handling]) -> dict[str, str]:
        """The states that errors lead to, by the kind of error."""
        return {
            kind: one.then for kind, one in table.items() if one.then and one.then in self.states
        }


_USUAL = {
    "retriable": Handling(None, retries=3),
    "degradable": Handling("escape"),
    "person": Handling("ask"),
    "refused": Handling("end"),
    "logic": Handling("end"),
}


# An exception that says something about the world, and not about the code.
_OF_THE_WORLD = ("OSError", "HTTP", "Connect", "Timeout", "Unavailable", "FileNotFound", "SMTP")


def kind_of(call: Call) -> ErrorKind:
    assert call.result
    error = call.result.body["value"]["error"]
    if call.status in ("blocked", "denied"):
        return "refused"
    if call.status == "invalid":
        return "logic"
    if error["kind"] == "needs_person" or error["message"].startswith("PermissionError"):
        return "person"
    if error["retryable"]:
        return "retriable"
    raised = error["message"].partition(":")[0] if "traceback" in call.result.body else None
    return "degradable" if not raised or any(w in raised for w in _OF_THE_WORLD) else "logic"


def last_of(call: Call) -> Call:
    """The call itself, or the tool's own fallback that stood in for it."""
    return last_of(call.fallback) if call.fallback else call
