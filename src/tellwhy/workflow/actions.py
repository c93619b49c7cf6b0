"""Find the tools, agents, prompts and models that a workflow's states name."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tellwhy.agent import Agent
from tellwhy.errors import UsageError
from tellwhy.events.model_protocol import Model
from tellwhy.models.names import resolve
from tellwhy.runtime.subagents import QUESTION, AgentTool
from tellwhy.text.display import clip, suggest
from tellwhy.text.json_text import Json, as_text, fingerprint
from tellwhy.text.yaml_nodes import YamlNode
from tellwhy.tools.mcp import MCP
from tellwhy.tools.tool import Tool, tool
from tellwhy.workflow.definition import (
    Action,
    Kind,
)
from tellwhy.workflow.expressions import Expressions, Make

_DEEPEST = 20  # files that name one another

_caller: ContextVar["Actions | None"] = ContextVar("caller", default=None)


class Actions:
    """Finds what states call. `known` holds what they may name, and `load` reads a file."""

    def __init__(
        self, workflow: str, known: Mapping[str, Any], load: Callable[[Path], Agent]
    ) -> None:
        self.workflow = workflow
        self.models: dict[str, Model] = {}  # that were named
        self._known = known
        self._load = load
        self._made: dict[object, Tool] = {}
        self._with_own_model: set[str] = set()  # agents, as tools
        self._by_name: dict[str, Json] = {}  # for each kind of thing
        self._servers = [one for one in known.values() if isinstance(one, MCP)]
        caller = _caller.get()
        self._depth: int = caller._depth + 1 if caller else 1
        # Shared, or a file would be read once for every way that leads to it.
        self._files: dict[Path, Agent] = caller._files if caller else {}

    def of(
        self,
        place: str,
        kind: Kind,
        fields: dict[str, YamlNode],
        expressions: Expressions,
        models: list[str],
    ) -> Action:
        """Read the action of a state or a branch, whose name is `place`."""
        called, make = self._call(place, kind, fields, expressions)
        can_take = isinstance(called, AgentTool) and called.name not in self._with_own_model
        return Action(kind, called, make, models if can_take else [])

    def models_in(self, fields: dict[str, YamlNode]) -> list[str]:
        """Read a `model`, or a list in which each stands in for the one before."""
        if not (entry := fields.get("model")):
            return []
        listed = entry.items("a model") or [entry]
        for one in listed:
            known = self._known.get(name := one.text())
            is_model = isinstance(known, Model) and not isinstance(known, type)
            try:
                self.models[name] = self.models.get(name) or resolve(known if is_model else name)[0]
            except UsageError as error:
                raise one.error(str(error)) from None
        return [one.text() for one in listed]

    def _call(
        self, place: str, kind: Kind, fields: dict[str, YamlNode], expressions: Expressions
    ) -> tuple[Tool | None, Make]:
        entry = fields[kind]
        if kind == "end":
            return None, expressions.template(entry)
        if kind in ("ask", "prompt"):
            entry.text()
            text, key = expressions.template(entry), "question" if kind == "ask" else "task"
            called = QUESTION if kind == "ask" else self._prompt(place, entry, fields.get("output"))
            return called, lambda scope: {key: as_text(text(scope))}
        called, given = self._named(kind, entry), fields.get("with")
        if isinstance(called, AgentTool) and not called.typed:
            make = expressions.template(given) if given else lambda scope: scope["input"]
            return called, lambda scope: {"task": called.task_from(make(scope))}
        _check_arguments(called, given.pairs() if given else {}, given or entry)
        return called, expressions.template(given) if given else lambda _: {}

    def _prompt(self, place: str, template: YamlNode, output: YamlNode | None) -> Tool:
        shape = self._find(output, "pydantic model", _is_output_type) if output else None
        agent = Agent(name=f"{self.workflow}.{place}", output=shape, max_steps=3)
        called = agent._runner.as_tool(prompt=True)
        called.version = fingerprint(template.text())
        return called

    def _named(self, kind: Kind, entry: YamlNode) -> Tool:
        name = entry.text()
        if kind == "workflow" and name.lower().endswith((".yaml", ".yml")):
            file = ((entry.path.parent if entry.path else Path()) / name).resolve()
            return self._once(file, entry, lambda: self._child(self._loaded(file)))
        if kind != "tool":
            agent = self._find(entry, kind, lambda one: isinstance(one, Agent))
            return self._once(id(agent), entry, lambda: self._child(agent))
        found = self._find(entry, "tool", _is_tool)
        return self._once(
            id(found), entry, lambda: found if isinstance(found, Tool) else tool(found)
        )

    def _child(self, agent: Agent) -> Tool:
        called = agent._runner.as_tool()
        if agent._runner._names_its_model:
            self._with_own_model.add(called.name)
        return called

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

    def _once(self, key: object, entry: YamlNode, make: Callable[[], Tool]) -> Tool:
        try:
            return self._made.get(key) or self._made.setdefault(key, make())
        except UsageError as error:
            raise entry.error(str(error)) from None

    def _find(self, entry: YamlNode, what: str, fits: Callable[[Any], bool]) -> Any:
        """Find a tool, an agent or a type by its variable, or by its own name."""
        if what not in self._by_name:
            fitting = {key: one for key, one in self._known.items() if fits(one)}
            named = {str(one.name): one for one in fitting.values() if getattr(one, "name", None)}
            self._by_name[what] = named | fitting
        name, found = entry.text(), self._by_name[what]
        for server in self._servers:
            if what == "tool" and name not in found:
                found = {one.name: one for one in server.tools()} | found
        if name not in found:
            advice = "Name the file that holds it, with `uses`."
            advice = suggest(name, found) if self._known else advice
            raise entry.error(f"there is no {what} {clip(name, 80)}. {advice}")
        return found[name]


def _is_output_type(one: Any) -> bool:
    return isinstance(one, type) and issubclass(one, BaseModel) and one is not BaseModel


def _is_tool(one: Any) -> bool:
    return callable(one) and not isinstance(one, type) and one is not tool


def _check_arguments(called: Tool, given: dict[str, YamlNode], place: YamlNode) -> None:
    schema = called.parameters
    listed = schema["properties"]
    closed = listed or schema.get("additionalProperties") is False
    for name in given:
        if name not in listed and closed and not schema.get("additionalProperties"):
            raise given[name].error(f"{called.name} takes no {name}. {suggest(name, listed)}")
    if missing := [name for name in schema.get("required", ()) if name not in given]:
        raise place.error(f"{called.name} needs {', '.join(missing)}. Give that under `with`.")
