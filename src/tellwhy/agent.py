"""`Agent`: instructions, a model and tools, wired to the loop and the journal."""

import copy
import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

from pydantic import BaseModel, PydanticUserError

from tellwhy.core.errors import UsageError
from tellwhy.core.events import present
from tellwhy.core.explanation import Detail
from tellwhy.core.jsontext import Json, dumps, encodable
from tellwhy.db.sqlite import locate
from tellwhy.journal.store import Journal
from tellwhy.models.naming import Models, resolve
from tellwhy.run import Run, Stream
from tellwhy.runtime.background import Job
from tellwhy.runtime.loop import Loop
from tellwhy.runtime.recorder import Listener, Recorder
from tellwhy.runtime.setup import Setup
from tellwhy.tools.tool import Tool, tool


class Agent:
    """An agent whose every step is recorded and can be explained.

    Args:
        name: Names its runs in the journal.
        instructions: What it is for and how it should work.
        model: A name such as "openai:gpt-5" or a model object, or a list of them in which each
            stands in for the one before. Default: `TELLWHY_MODEL`, else "local".
        tools: Typed functions, sync or async, and `Tool` objects.
        db: The journal's file. Default: `TELLWHY_DB`, else tellwhy.db.
        max_steps: The most model decisions in a run, its answer included.
        explain: How much each decision says about itself.
        output: A pydantic model. The answer is then an instance of it.
    """

    def __init__(
        self,
        *,
        name: str = "agent",
        instructions: str = "",
        model: Models | None = None,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        db: str | os.PathLike[str] | None = None,
        max_steps: int = 20,
        explain: Detail = "brief",
        output: type[BaseModel] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or encodable(name) != name:
            raise UsageError(f"An agent's name is a short text, not {name!r}.")
        if not isinstance(instructions, str):
            raise UsageError(f"instructions is a text, not a {type(instructions).__name__}.")
        if type(max_steps) is not int or max_steps < 1:
            raise UsageError(f"max_steps is a whole number from 1 up, not {max_steps!r}.")
        if explain not in get_args(Detail):
            raise UsageError(f"explain is full, brief, confidence or off, not {explain!r}.")
        self._setup = Setup(
            name,
            instructions,
            resolve(model),
            _by_name(tools),
            max_steps,
            explain,
            _checked(output),
        )
        self._journal = Journal(locate(db), write=True)

    @property
    def name(self) -> str:
        return self._setup.name

    def run(self, prompt: str, *, user: Mapping[str, Any] | None = None) -> Run:
        """Run to the end, and return however it ends. `user` says for whom, and is recorded."""
        return Job(self.arun(prompt, user=user)).result()

    async def arun(self, prompt: str, *, user: Mapping[str, Any] | None = None) -> Run:
        """`run`, on the caller's event loop."""
        return await self._run(self._opening(prompt, user), None)

    def stream(self, prompt: str, *, user: Mapping[str, Any] | None = None) -> Stream:
        """`run`, as events and pieces of text while they happen. Use `for` or `async for`."""
        opening = self._opening(prompt, user)
        return Stream(lambda listener: self._run(opening, listener))

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r}, tools={list(self._setup.tools)})"

    async def _run(self, opening: Json, listener: Listener | None) -> Run:
        recorder = Recorder(self._journal, {"agent": self.name}, opening, listener)
        await Loop(self._setup, recorder).run()
        return Run(recorder.state, self._setup.output)

    def _opening(self, prompt: str, user: Mapping[str, Any] | None) -> Json:
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError("The prompt is empty or not a text. Say what the agent should do.")
        try:
            attributes = json.loads(dumps(dict(user or {})))
        except (TypeError, ValueError) as error:
            raise UsageError(f"user is a mapping of plain JSON values: {error}.") from None
        return present(prompt=prompt, user=attributes, manifest=self._setup.manifest)

    def _overridden(self, model: Models | None, db: str | None) -> "Agent":
        """A copy that obeys the command line's options."""
        agent = copy.copy(self)
        if model:
            agent._setup = dataclasses.replace(self._setup, models=resolve(model))
        if db:
            agent._journal = Journal(locate(db), write=True)
        return agent


def _by_name(tools: Iterable[Tool | Callable[..., Any]]) -> dict[str, Tool]:
    if not isinstance(tools, Iterable) or isinstance(tools, str):
        raise UsageError(
            f"tools is a list, even of one: tools=[{getattr(tools, '__name__', '...')}]."
        )
    named: dict[str, Tool] = {}
    for given in tools:
        made = given if isinstance(given, Tool) else tool(given)
        if made.name in named:
            raise UsageError(f"Two tools are named {made.name}. Rename one with tool(..., name=).")
        named[made.name] = made
    return named


def _checked(output: type[BaseModel] | None) -> type[BaseModel] | None:
    if output is None:
        return None
    if not (isinstance(output, type) and issubclass(output, BaseModel)):
        raise UsageError(f"output is a pydantic model's class, not {output!r}.")
    try:
        output.model_json_schema()
    except PydanticUserError as error:
        raise UsageError(f"A model cannot write {output.__name__}: {error.message}.") from None
    return output
