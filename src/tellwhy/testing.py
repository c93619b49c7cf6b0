"""Test an agent without a model: script its replies, then assert on the calls that ran."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from tellwhy.core.errors import ModelError, UsageError
from tellwhy.core.jsontext import Json, dumps
from tellwhy.core.model import ProposedCall, Reply, Request, Usage
from tellwhy.core.state import Call, tools_in
from tellwhy.core.wording import call_text, count
from tellwhy.run import Run

__all__ = ["ScriptedModel", "assert_called", "assert_calls", "assert_not_called", "call"]


@dataclass(frozen=True)
class _Call:
    tool: str
    arguments: Json

    def __repr__(self) -> str:
        return call_text(self.tool, self.arguments)

    def describes(self, made: Call) -> bool:
        given = self.arguments.items()
        return made.tool == self.tool and all(item in made.arguments.items() for item in given)


def call(tool: str, /, **arguments: Any) -> _Call:
    """A call, for a script or an assertion. In a script, `_why={...}` explains it."""
    return _Call(tool, {name: _as_json(value) for name, value in arguments.items()})


class ScriptedModel:
    """A model that gives these replies in turn. Every run starts at the first.

    A reply is a `call(...)`, a list of them, or the answer: a string or a pydantic object.
    """

    name = "scripted"

    def __init__(self, replies: Sequence[_Call | Sequence[_Call] | str | BaseModel]) -> None:
        if isinstance(replies, str | _Call):
            raise UsageError(f"A script is a list of replies: ScriptedModel([{replies!r}]).")
        self._replies = [replace(_reply(item), usage=Usage(0, 0, 0)) for item in replies]

    def render(self, request: Request) -> Json:
        return {}

    async def send(self, request: Request, rendered: Json) -> Reply:
        if request.step > len(self._replies):
            raise ModelError(f"The script has {count(len(self._replies), 'item')} and no answer.")
        reply = self._replies[request.step - 1]
        if request.on_text and reply.text:
            request.on_text(reply.text)
        return reply


def assert_called(run: Run, tool: str, /, **arguments: Any) -> None:
    """The tool ran, with at least these arguments. A call that was refused did not run."""
    __tracebackhide__ = True
    expected = call(tool, **arguments)
    if not any(map(expected.describes, _ran(run))):
        raise _mismatch(f"Expected {expected} to run.", run)


def assert_not_called(run: Run, tool: str, /, **arguments: Any) -> None:
    """The tool never ran with these arguments, or at all if none are given."""
    __tracebackhide__ = True
    known = [entry["name"] for entry in tools_in(run._state.manifest)]
    if tool not in known and all(made.tool != tool for made in run._state.calls.values()):
        raise AssertionError(f"The agent has no tool named {tool}, so this check could never fail.")
    unwanted = call(tool, **arguments)
    if any(map(unwanted.describes, _ran(run))):
        raise _mismatch(f"Expected {unwanted} not to run.", run)


def assert_calls(run: Run, calls: Sequence[_Call]) -> None:
    """These calls ran, in this order, and no others. Each has at least the arguments given."""
    __tracebackhide__ = True
    ran = _ran(run)
    if len(ran) != len(calls) or not all(map(_Call.describes, calls, ran)):
        raise _mismatch(f"Expected exactly {list(calls)} to run.", run)


def _ran(run: Run) -> list[Call]:
    return [made for made in run._state.calls.values() if made.ran]


def _mismatch(expectation: str, run: Run) -> AssertionError:
    lines = [
        f"  step {made.step}: {call_text(made.tool, made.arguments)} -> {made.status}"
        for made in run._state.calls.values()
    ]
    heading = f"{expectation} Run {run.id} ({run.status}) made {count(len(lines), 'call')}"
    return AssertionError("\n".join([heading + (":" if lines else "."), *lines]))


def _as_json(value: Any) -> Any:
    try:
        dumps(value)
    except TypeError:  # a date, say, which a model would write as text
        return to_jsonable_python(value)
    return list(value) if isinstance(value, tuple) else value


def _reply(item: object) -> Reply:
    if isinstance(item, str):
        return Reply(text=item)
    if isinstance(item, BaseModel):
        return Reply(text=item.model_dump_json(by_alias=True))
    calls: Sequence[Any] = item if isinstance(item, list | tuple) else [item]
    if not all(isinstance(one, _Call) for one in calls):
        raise UsageError(
            f"A scripted reply is a call(...), a list of them or a text, not {item!r}."
        )
    return Reply(calls=[ProposedCall(one.tool, one.arguments) for one in calls])
