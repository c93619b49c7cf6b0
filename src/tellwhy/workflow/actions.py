"""What a state does, as a call. An agent, a prompt, a workflow and a question are all tools."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tellwhy.agent import Agent
from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json, as_text
from tellwhy.core.wording import clip, suggest
from tellwhy.files.yaml import Entry
from tellwhy.runtime.team import QUESTION, Delegate
from tellwhy.tools.mcp import MCP
from tellwhy.tools.tool import Tool, tool
from tellwhy.workflow.chart import Kind
from tellwhy.workflow.expressions import Expressions, Make

_DEEPEST = 20  # files that name one another

_caller: ContextVar["Actions | None"] = ContextVar("caller", default=None)


class Actions:
    """`known` holds what states may name. `load` reads a workflow's file."""

    def __init__(
        self, workflow: str, known: Mapping[str, Any], load: Callable[[Path], Agent]
    ) -> None:
        self.workflow = workflow
        self._known = known
        self._load = load
        self._made: dict[object, Tool] = {}
        self._by_name: dict[str, Json] = {}  # for each kind of thing
        self._servers = [one for one in known.values() if isinstance(one, MCP)]
        caller = _caller.get()
        self._depth: int = caller._depth + 1 if caller else 1
        # Shared, or a file would be read once for every way that leads to it.
        self._files: dict[Path, Agent] = caller._files if caller else {}

    def of(
        self, state: str, kind: Kind, fields: dict[str, Entry], expressions: Expressions
    ) -> tuple[Tool | None, Make]:
        entry = fields[kind]
        if kind == "end":
            return None, expressions.template(entry)
        if kind in ("ask", "prompt"):
            entry.text()
            text, key = expressions.template(entry), "question" if kind == "ask" else "task"
            called = QUESTION if kind == "ask" else self._prompt(state, fields.get("output"))
            return called, lambda scope: {key: as_text(text(scope))}
        called, given = self._named(kind, entry), fields.get("with")
        if isinstance(called, Delegate) and not called.typed:
            make = expressions.template(given) if given else lambda scope: scope["input"]
            return called, lambda scope: {"task": called.task_from(make(scope))}
        _check_arguments(called, given.pairs() if given else {}, given or entry)
        return called, expressions.template(given) if given else lambda _: {}

    def _prompt(self, state: str, output: Entry | None) -> Tool:
        shape = self._find(output, "pydantic model", _is_shape) if output else None
        return Agent(name=f"{self.workflow}.{state}", output=shape, max_steps=3)._runner.as_tool(
            prompt=True
        )

    def _named(self, kind: Kind, entry: Entry) -> Tool:
        name = entry.text()
        if kind == "workflow" and name.lower().endswith((".yaml", ".yml")):
            file = ((entry.path.parent if entry.path else Path()) / name).resolve()
            return self._once(file, entry, lambda: self._loaded(file)._runner.as_tool())
        if kind != "tool":
            agent = self._find(entry, kind, lambda one: isinstance(one, Agent))
            return self._once(id(agent), entry, agent._runner.as_tool)
        found = self._find(entry, "tool", _is_tool)
        return self._once(
            id(found), entry, lambda: found if isinstance(found, Tool) else tool(found)
        )

    def _loaded(self, file: Path) -> Agent:
        if self._depth >= _DEEPEST:
            raise UsageError(f"workflow files nest at most {_DEEPEST} deep.")
        if file not in self._files:
            token = _caller.set(self)
            try:
                self._files[file] = self._load(file)
            finally:
                _caller.reset(token)
        return self._files[file]

    def _once(self, key: object, entry: Entry, make: Callable[[], Tool]) -> Tool:
        try:
            return self._made.get(key) or self._made.setdefault(key, make())
        except UsageError as error:
            raise entry.error(str(error)) from None

    def _find(self, entry: Entry, what: str, fits: Callable[[Any], bool]) -> Any:
        """By its variable, or by its own name."""
        if what not in self._by_name:
            fitting = {key: one for key, one in self._known.items() if fits(one)}
            named = {str(one.name): one for one in fitting.values() if getattr(one, "name", None)}
            self._by_name[what] = named | fitting
        name, found = entry.text(), self._by_name[what]
        for server in self._servers if what == "tool" else ():
            found = found if name in found else {one.name: one for one in server.tools()} | found
        if name not in found:
            advice = "Name the file that holds it, with `uses`."
            advice = suggest(name, found) if self._known else advice
            raise entry.error(f"there is no {what} {clip(name, 80)}. {advice}")
        return found[name]


def _is_shape(one: Any) -> bool:
    return isinstance(one, type) and issubclass(one, BaseModel) and one is not BaseModel


def _is_tool(one: Any) -> bool:
    return callable(one) and not isinstance(one, type) and one is not tool


def _check_arguments(called: Tool, given: dict[str, Entry], place: Entry) -> None:
    schema = called.parameters
    listed = schema["properties"]
    closed = listed or schema.get("additionalProperties") is False
    for name in (name for name in given if name not in listed):
        if closed and not schema.get("additionalProperties"):
            raise given[name].error(f"{called.name} takes no {name}. {suggest(name, listed)}")
    if missing := [name for name in schema.get("required", ()) if name not in given]:
        raise place.error(f"{called.name} needs {', '.join(missing)}. Give that under `with`.")
