"""A workflow once it has been read: its states, its routes and its kinds of error."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from tellwhy.events.model_protocol import Model
from tellwhy.events.steps import Call
from tellwhy.text.json_text import Json
from tellwhy.tools.tool import Tool
from tellwhy.workflow.expressions import Expression, Make

Kind = Literal["tool", "agent", "prompt", "ask", "workflow", "parallel", "end"]
ErrorKind = Literal["retriable", "degradable", "person", "refused", "logic"]

WAYS_OUT = ("skip", "ask", "end", "escape")  # where an error can lead, besides to a state

_BY_SEVERITY = ("retriable", "degradable", "person", "logic", "refused")

# Parts of the names of exceptions that come from outside, and not from a fault in the code.
_EXTERNAL_ERRORS = ("OSError", "HTTP", "Connect", "Timeout", "Unavailable", "FileNotFound", "SMTP")


@dataclass(frozen=True)
class Rule:
    when: Expression | None
    to: str


@dataclass(frozen=True)
class Choice:
    """A route on which a model picks among `states`, each with what it is for."""

    when: Expression | None
    states: dict[str, str]
    default: str
    question: str
    given: Make | None
    cache: float  # seconds
    timeout: float
    models: list[str]  # in place of the workflow's


@dataclass(frozen=True)
class Handling:
    """What to do on an error. With no `then`, one that outlasts its retries is degradable."""

    then: str | None
    retries: int = 0
    wait: float | None = None  # before the first retry


@dataclass(frozen=True)
class Action:
    """What a state or one of its branches does."""

    kind: Kind
    tool: Tool | None  # what it calls; an end calls nothing
    make: Make  # that call's arguments, or an end's answer
    models: list[str]  # in place of the workflow's


@dataclass(frozen=True)
class State:
    name: str
    kind: Kind
    actions: dict[str, Action]  # by branch; any other state has one, under ""
    keep: dict[str, Make]  # the named values that it sets
    routes: list[Rule | Choice]
    on_error: dict[str, Handling]
    max_visits: int
    progress: Expression | None

    def edges(self) -> Iterator[tuple[str, str]]:
        """Yield each state that it may lead to, and how."""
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
    kept: list[str]  # the names of its values
    models: dict[str, Model]  # that its states and routes name
    written: Json  # what it says, whatever its file's comments or layout

    def handling(self, state: State, kind: ErrorKind) -> Handling:
        """Return the state's handling of an error, or else the workflow's, or else the default."""
        tables = (state.on_error, self.on_error)
        routes = (table[key] for table in tables for key in (kind, "any") if key in table)
        return next(routes, _DEFAULT_HANDLING[kind])

    def targets(self, table: dict[str, Handling]) -> dict[str, str]:
        """Return the states that errors lead to, by the kind of error."""
        return {
            kind: one.then for kind, one in table.items() if one.then and one.then in self.states
        }


_DEFAULT_HANDLING = {
    "retriable": Handling(None, retries=3),
    "degradable": Handling("escape"),
    "person": Handling("ask"),
    "refused": Handling("end"),
    "logic": Handling("end"),
}


def kind_of(call: Call) -> ErrorKind:
    assert call.result
    error = call.result.value["error"]
    if call.status in ("blocked", "denied"):
        return "refused"
    if call.status == "invalid":
        return "logic"
    if error["kind"] == "needs_person" or error["message"].startswith("PermissionError"):
        return "person"
    if error["retryable"]:
        return "retriable"
    raised = error["message"].partition(":")[0] if call.result.traceback else None
    return "degradable" if not raised or any(w in raised for w in _EXTERNAL_ERRORS) else "logic"


def most_severe(failed: Iterable[Call]) -> Call:
    """Pick the failure that routes a state. So branches are retried only if all of them may be."""
    return max(failed, key=lambda call: _BY_SEVERITY.index(kind_of(call.last)))
