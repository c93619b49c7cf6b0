"""An agent's tools and policy as they are today. A server is asked when it is first needed."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json
from tellwhy.policy.rules import Policy
from tellwhy.runtime import settings
from tellwhy.runtime.setup import Setup
from tellwhy.tools.mcp import MCP
from tellwhy.tools.tool import Tool


class Equipment:
    def __init__(self, tools: Iterable[Any], policy: str | os.PathLike[str] | None) -> None:
        if not isinstance(tools, Iterable) or isinstance(tools, str):
            name = getattr(tools, "__name__", "...")
            raise UsageError(f"tools is a list, even of one: tools=[{name}].")
        given = [one._runner.as_tool() if hasattr(type(one), "_is_agent") else one for one in tools]
        self.servers = [one for one in given if isinstance(one, MCP)]
        self._own = settings.tools(one for one in given if not isinstance(one, MCP))
        self._file = None if policy is None else settings.policy_path(policy)
        self._ready: tuple[dict[str, Tool], Callable[[], Policy] | None] | None = None

    @property
    def names(self) -> list[str]:
        return [*self._own, *map(repr, self.servers)]

    def today(self, setup: Setup) -> Setup:
        """The same object for as long as the policy's file says the same."""
        if not self._ready:
            self._ready = self._with(setup, [t for server in self.servers for t in server.tools()])
        return _equipped(setup, *self._ready)

    def offline(self, setup: Setup, manifest: Json) -> Setup:
        """With no server asked: their tools are taken to be as a run recorded them."""
        if not self.servers:
            return self.today(setup)
        served = (entry for entry in manifest.get("tools", ()) if "server" in entry)
        return _equipped(setup, *self._with(setup, [*map(_stand_in, served)]))

    def _with(
        self, setup: Setup, served: list[Tool]
    ) -> tuple[dict[str, Tool], Callable[[], Policy] | None]:
        tools = settings.tools([*self._own.values(), *served])
        if not self._file:
            return tools, None
        from tellwhy.policy.reading import PolicyFile  # an agent without one does without YAML

        specs = _equipped(setup, tools, None).governed_specs
        return tools, PolicyFile(self._file, specs, setup.attributes).current


def _equipped(setup: Setup, tools: dict[str, Tool], read: Callable[[], Policy] | None) -> Setup:
    policy = read() if read else None
    if setup.tools is tools and setup.policy is policy:
        return setup
    return replace(setup, tools=tools, all_tools=settings.with_fallbacks(tools), policy=policy)


def _stand_in(entry: Json) -> Tool:
    known = {key: value for key, value in entry.items() if key != "server"}
    made = Tool(**known, function=lambda **_: None)
    made._server = entry["server"]
    return made
