"""An agent's tools and policy as they are today, or as a recorded run had them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.context import READER
from tellwhy.events.state import RunState
from tellwhy.policy.loader import PolicyGiven, PolicySource, file_of
from tellwhy.policy.policy import Policy
from tellwhy.policy.variables import ConditionTypes
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.subagents import ASK_USER
from tellwhy.text.json_text import Json
from tellwhy.tools.mcp import MCP, served_tool
from tellwhy.tools.tool import Tool, tool

_Ready = tuple[dict[str, Tool], Callable[[], Policy] | None]  # tools, and a reader of the policy


def _name_taken(by: Tool) -> UsageError:
    return UsageError(f"Two tools are named {by.name}. Rename one with tool(..., name=).")


class Toolset:
    def __init__(
        self,
        tools: Iterable[Any],
        policy: PolicyGiven | None,
        functions: Iterable[Any],
        *,
        ask_user: bool,
        built_in: Iterable[Tool] = (),
    ) -> None:
        if not isinstance(tools, Iterable) or isinstance(tools, str):
            name = getattr(tools, "__name__", "...")
            raise UsageError(f"tools is a list, even of one: tools=[{name}].")
        given = [one._runner.as_tool() if hasattr(type(one), "_is_agent") else one for one in tools]
        if ask_user:
            given.append(ASK_USER)
        given += built_in
        self.servers = [one for one in given if isinstance(one, MCP)]
        self._own = named_tools(one for one in given if not isinstance(one, MCP))
        file = None if policy is None else file_of(policy)
        self._policy = file.absolute() if file else policy
        self.functions = ConditionTypes(None, None, functions).own_functions
        self._ready: _Ready | None = None
        self._served: list[list[Tool]] = []  # by server, as `_ready` has them
        self._ever_served: dict[str, Tool] = {}  # a policy may name one that has gone

    @property
    def names(self) -> list[str]:
        return [*self._own, *map(repr, self.servers)]

    def today(self, config: AgentConfig) -> AgentConfig:
        """Add today's tools and policy. It is the same object while they are the same."""
        served = [server.tools() for server in self.servers]
        if not self._ready or served != self._served:
            tools = [one for listed in served for one in listed]
            self._ever_served |= {one.name: one for one in tools}
            self._ready, self._served = self._with(config, tools, self._ever_served), served
        config = _equipped(config, *self._ready)
        notes = tuple(filter(None, (server._notes for server in self.servers)))
        if self.servers and not (config.servers and config.server_notes == notes):
            return replace(config, servers=self, server_notes=notes)
        return config

    def offline(self, config: AgentConfig, run: RunState) -> AgentConfig:
        """As `today`, but take the servers' tools to be as a run recorded them."""
        if not self.servers:
            return self.today(config)
        later = [e for step in run.steps if step.catalogue for e in step.catalogue.served or ()]
        manifest = run.start.manifest if later else run.manifest
        served = [_stand_in(entry) for entry in manifest.get("tools", ()) if "server" in entry]
        ever = {one.name: one for one in (*map(_stand_in, later), *served)}
        notes = tuple(manifest.get("server_notes", ()))
        config = replace(config, servers=None, server_notes=notes)
        return _equipped(config, *self._with(config, served, ever))

    def may_have_changed(self, config: AgentConfig) -> bool:
        """Tell quickly whether `served_now` is worth asking."""
        mine = [one for one in config.tools.values() if one._server]
        known = [one for server in self.servers for one in server._tools or ()]
        return mine != known or any(server._may_have_changed for server in self.servers)

    def served_now(self) -> list[Tool]:
        return [one for server in self.servers for one in server.tools()]

    def _with(self, config: AgentConfig, served: list[Tool], ever: dict[str, Tool]) -> _Ready:
        tools = named_tools([*self._own.values(), *served])
        if self._policy is None:
            return tools, None
        specs = _equipped(config, ever | tools, None).governed_specs
        return tools, PolicySource(self._policy, specs, config.attributes, self.functions).current


def with_served(config: AgentConfig, served: Iterable[Tool | Json]) -> AgentConfig:
    """Replace its MCP servers' tools, by real ones or by their recorded entries."""
    own = [one for one in config.tools.values() if not one._server]
    theirs = [one if isinstance(one, Tool) else _stand_in(one) for one in served]
    tools = named_tools([*own, *theirs])
    return replace(config, tools=tools, all_tools=with_fallbacks(tools))


def _equipped(
    config: AgentConfig, tools: dict[str, Tool], read: Callable[[], Policy] | None
) -> AgentConfig:
    policy = read() if read else None
    if config.tools is tools and config.policy is policy:
        return config
    return replace(config, tools=tools, all_tools=with_fallbacks(tools), policy=policy)


def _stand_in(entry: Json) -> Tool:
    known = {key: value for key, value in entry.items() if key != "server"}
    return served_tool(entry["server"], lambda **_: None, **known)


def named_tools(given: Iterable[Tool | Callable[..., Any]]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for one in given:
        made = one if isinstance(one, Tool) else tool(one)
        if made.name in (*named, READER.name):
            raise _name_taken(made)
        named[made.name] = made
    return named


def with_fallbacks(offered: Mapping[str, Tool]) -> dict[str, Tool]:
    named = dict(offered)
    for one in offered.values():
        while one.fallback:
            one = one.fallback
            if named.setdefault(one.name, one).function is not one.function:
                raise _name_taken(one)
    return named
