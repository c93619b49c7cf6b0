"""Tools that the runtime carries out itself: an agent with a run of its own, and a question."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from tellwhy.events.event import run_id, without_empty
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Outcome, failure
from tellwhy.text.json_text import Json, as_text
from tellwhy.tools.signature import TypedParameters
from tellwhy.tools.tool import Tool

if TYPE_CHECKING:
    from tellwhy.gate.gate import Gate
    from tellwhy.gate.recorder import Recorder
    from tellwhy.runtime.config import AgentConfig


@dataclass(frozen=True)
class Parent:
    """The run that a child works for, at the call that began it."""

    config: "AgentConfig"
    recorder: "Recorder"
    gate: "Gate"
    call: Call
    above: "Parent | None"

    def line(self) -> Iterator["Parent"]:
        """This one, and those above it."""
        yield self
        yield from self.above.line() if self.above else ()

    def adopt(self, child: "Recorder") -> None:
        assert self.call.child
        self.recorder.state.children[self.call.child] = child.state
        child.listener, child.stopping = self.recorder.listener, self.recorder.stopping


class _Task(BaseModel):
    task: str


class _Input(BaseModel):
    task: Any


class _Asked(BaseModel):
    question: str


def _not_directly(**_: Any) -> None:
    raise TypeError("Only a run can call this tool.")


QUESTION = Tool(
    name="ask_person", parameters=TypedParameters(_Asked), function=_not_directly, effect="read"
)


class AgentTool(Tool):
    """An agent as a tool. A workflow's `prompt` is one that has no tools."""

    def __init__(
        self,
        description: str,
        takes: type[BaseModel] | None,
        config_under: Callable[["AgentConfig | None"], "AgentConfig"],
        run: Callable[[Parent, Json, Json], Awaitable[RunState]],
        *,
        prompt: bool,
    ) -> None:
        own = config_under(None)
        self.typed = takes is not None
        self.prompt = prompt
        self.below = own.governed_specs  # every tool that it or its own children may call
        self.config_under = config_under
        self.run = run
        self._keeps_type = own.plan is not None
        super().__init__(
            name=re.sub(r"\s+", "_", own.name.strip()),
            description=description,
            parameters=TypedParameters(takes or (_Input if own.plan else _Task)),
            function=_not_directly,
            effect="read" if all(tool.effect == "read" for tool in self.below) else "write",
        )

    def task_from(self, given: Any) -> Any:
        """A workflow's `with`, for an agent that declares no input. One value needs no name."""
        value = next(iter(given.values())) if isinstance(given, dict) and len(given) == 1 else given
        return value if self._keeps_type else as_text(value)

    def opening(self, parent: Parent, arguments: Json) -> tuple[Json, Json]:
        """Facts and body. The child runs for the same user, and in a fork stubs its writes too."""
        run, given = parent.recorder.state, arguments if self.typed else arguments["task"]
        facts = without_empty(
            parent_id=run.id, parent_step=parent.call.step, prompt=self.prompt or None
        )
        inherited = run.unmasked(
            {k: v for k, v in run.start.body.items() if k in ("user", "scope")}
        )
        inherited |= {"fork": {"stubs": []}} if "stubs" in run.fork else {}
        typed = {} if isinstance(given, str) else {"input": given}
        return facts, {"prompt": as_text(given), **typed, **inherited}


def is_judged(tool: Tool) -> bool:
    """Asking a person or a model does nothing to the world, so no policy is needed for it."""
    return tool is not QUESTION and not (isinstance(tool, AgentTool) and tool.prompt)


def child_id(run: RunState, call: Call) -> str:
    """Always the same, so that a parent that is resumed finds its child and begins no second."""
    return run_id(hashlib.sha256(f"{run.id} {call.id}".encode()).digest())


def outcome_of(child: RunState) -> Outcome:
    if child.status == "waiting":
        return Outcome("waiting", None)
    if child.status == "done":
        return Outcome("ok", child.unmasked(child.answer))
    calls = [*child.calls.values(), *child.below(child.calls.values())]
    changed = any(c.ran and c.intent and c.intent.facts.get("effect") != "read" for c in calls)
    warning = " It may have made some changes before that." * changed
    problem = f"{child.start.facts['agent']} {child.status}. {child.cause}{warning}"
    return Outcome("error", failure("error", "agent_failed", problem).value, sure=not changed)
