"""`Workflow`: an agent whose steps are decided by a state machine."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, Self

from tellwhy.agent import Agent
from tellwhy.agent_locator import import_file
from tellwhy.errors import UsageError
from tellwhy.events.model_protocol import Model
from tellwhy.runtime.config import WorkflowSpec
from tellwhy.runtime.subagents import QUESTION
from tellwhy.text.files import path_of, read_text
from tellwhy.text.json_text import Json
from tellwhy.text.yaml_nodes import YamlNode, entry_of, read_yaml
from tellwhy.workflow.actions import Actions
from tellwhy.workflow.machine import Machine
from tellwhy.workflow.mermaid import mermaid
from tellwhy.workflow.parse import KEYS, read_definition

_FILE_KEYS = (*KEYS, "description", "uses", "policy", "model", "max_steps", "memory")
_NAMING = ("tool", "agent", "workflow", "output")  # keys whose value may be the object itself
_NOT_FOR_WORKFLOWS = {
    *("instructions", "output", "memory_tools", "votes", "guard"),
    *("min_confidence", "when_unsure", "ask_user"),
}
_MAX_STEPS = 10_000

_opened: ContextVar[tuple[Path, ...]] = ContextVar("opened", default=())


class Workflow(Agent):
    """An agent whose steps are decided by a state machine.

    `states` are as in a workflow's file. A state may hold its tool, agent or model itself, or name
    one of `tools`. Other keywords, such as `model`, `policy` and `memory`, are those of `Agent`.
    """

    def __init__(
        self,
        *,
        name: str = "workflow",
        start: str,
        states: Mapping[str, Mapping[str, Any]],
        escape: str | None = None,
        on_error: Any = None,
        tools: Iterable[Any] = (),
        **settings: Any,
    ) -> None:
        known = {_name_of(one): one for one in tools}
        written = {"name": name, "start": start, "escape": escape, "on_error": on_error}
        given = {key: value for key, value in written.items() if value is not None}
        document = entry_of(given | {"states": _with_names(states, known)}, "workflow")
        self._build(document, document.fields(KEYS), name, known, settings)

    @classmethod
    def load(cls, file: str | os.PathLike[str], **settings: Any) -> Self:
        """Load a YAML file. `settings` go before the file's own, and `tools` before its `uses`."""
        path = path_of(file).absolute()
        if path.resolve() in _opened.get():
            raise UsageError(f"{path} calls itself. Loop with `next` instead.")
        document = read_yaml(path, read_text(path, "workflow", most_megabytes=1), "workflow")
        fields = document.fields(_FILE_KEYS)
        own: Json = {key: fields[key].text() for key in ("description", "model") if key in fields}
        if "policy" in fields:
            own["policy"] = path.parent / fields["policy"].text()
        if "max_steps" in fields:
            own["max_steps"] = fields["max_steps"].whole(least=1)
        if "memory" in fields:
            if not isinstance(wanted := fields["memory"].scalar(), bool):
                raise fields["memory"].error("memory is true or false.")
            own["memory"] = wanted
        name = settings.pop("name", fields["name"].text() if "name" in fields else path.stem)
        given = {_name_of(one): one for one in settings.pop("tools", ())}
        workflow, token = cls.__new__(cls), _opened.set((*_opened.get(), path.resolve()))
        try:
            known = (_used(path, fields["uses"]) if "uses" in fields else {}) | given
            workflow._build(document, fields, name, known, own | settings)
        finally:
            _opened.reset(token)
        workflow._runner.target = str(path)
        return workflow

    def graph(self, run_id: str | None = None) -> str:
        """Return it as a Mermaid flowchart, with the path of a run if one is named."""
        run = self._runner.store.load_complete(run_id) if run_id else None
        if run and (run.start.agent != self.name or not run.is_workflow):
            raise UsageError(f"Run {run.id} is not one of the workflow {self.name}.")
        return mermaid(self._definition, run)

    def __repr__(self) -> str:
        return f"Workflow(name={self.name!r}, states={list(self._definition.states)})"

    def _build(
        self,
        document: YamlNode,
        fields: dict[str, YamlNode],
        name: str,
        known: Json,
        settings: Json,
    ) -> None:
        if setting := min(settings.keys() & _NOT_FOR_WORKFLOWS, default=None):
            raise UsageError(f"A workflow has no {setting}. Give that to one of its agents.")
        definition = self._definition = read_definition(
            document, fields, Actions(name, known, Workflow.load)
        )
        called = (
            one.tool for state in definition.states.values() for one in state.actions.values()
        )
        tools = dict.fromkeys([*filter(None, called), QUESTION])
        usual: Json = {"max_steps": _MAX_STEPS, "explain": "off"}
        super().__init__(name=name, tools=tools, **usual | settings)
        plan = WorkflowSpec(definition.written, partial(Machine, definition), definition.models)
        self._runner.config = dataclasses.replace(self._runner.config, plan=plan)


def _used(workflow: Path, uses: YamlNode) -> Json:
    known: Json = {}
    for entry in uses.items("a file"):
        try:
            module = import_file(workflow.parent / entry.text())
        except UsageError as error:
            raise entry.error(str(error)) from None
        known |= {name: one for name, one in vars(module).items() if not name.startswith("_")}
    return known


def _with_names(states: Any, known: Json) -> Any:
    """Replace each object in a state by its name, and add it to `known`."""
    if not isinstance(states, Mapping) or not all(isinstance(s, Mapping) for s in states.values()):
        raise UsageError("states is a mapping of names to states, such as {'done': {'end': 'ok'}}.")

    def each(fields: Any) -> Any:
        """Go through a state, a branch, a route, or a list of routes."""
        if isinstance(fields, list | tuple):
            return [*map(each, fields)]
        return (
            {k: named(k, v) for k, v in fields.items()} if isinstance(fields, Mapping) else fields
        )

    def named(key: str, value: Any) -> Any:
        if key == "parallel" and isinstance(value, Mapping):
            return {branch: each(action) for branch, action in value.items()}
        if key == "next":
            return each(value)
        if key == "model":
            return _model_names(value, known)
        if key not in _NAMING or isinstance(value, str):
            return value
        if known.setdefault(name := _name_of(value), value) is not value:
            raise UsageError(f"Two things that the workflow uses are named {name}. Rename one.")
        return name

    return {name: each(state) for name, state in states.items()}


def _model_names(given: Any, known: Json) -> Any:
    """Name a model object, or each in a list. Two may have one name, as at two addresses."""
    if isinstance(given, list | tuple):
        return [_model_names(one, known) for one in given]
    if not isinstance(given, Model):
        return given
    names = chain([given.name], (f"{given.name} ({number})" for number in count(2)))
    return next(name for name in names if known.setdefault(name, given) is given)


def _name_of(one: Any) -> str:
    own = None if isinstance(one, type) else getattr(one, "name", None)
    return str(own or getattr(one, "__name__", None) or repr(one))
