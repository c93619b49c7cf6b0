"""An MCP server's tools, as tools of ours. The official SDK does the talking."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

from tellwhy.errors import UsageError
from tellwhy.events.kinds import Effect
from tellwhy.text.display import suggest
from tellwhy.tools.effects import checked_effects, declared_effect
from tellwhy.tools.mcp_results import value_of
from tellwhy.tools.signature import SchemaParameters
from tellwhy.tools.tool import Tool

if TYPE_CHECKING:
    from mcp_types import Tool as McpTool

    from tellwhy.tools.mcp_client import McpClient

_URL = re.compile(r"https?://(?:[^/?#]*@)?(?P<host>[^/?#]+)")


class MCP:
    """An MCP server's tools. `server` is a URL or a command, and is reached when first needed.

    Every tool counts as a `write`, whatever the server claims, unless `effects` says otherwise of
    its name or a glob. `only` picks tools in the same way, and `prefix` goes before their names.
    `env` is for a command, and `headers` for a URL. `timeout` is in seconds.
    """

    def __init__(
        self,
        server: str | Sequence[str],
        *,
        effects: Mapping[str, Effect] | None = None,
        only: Sequence[str] = ("*",),
        prefix: str = "",
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 30,
    ) -> None:
        self.name, self._server = _parse_server(server)
        self._effects = checked_effects(effects)
        self._only = [only] if isinstance(only, str) else [*only]
        self._prefix = prefix
        self._settings = {"env": dict(env or {}), "headers": dict(headers or {})}
        self._timeout = timeout
        self._client: McpClient | None = None
        self._tools: list[Tool] | None = None
        self._listed: list[McpTool] = []

    def tools(self) -> list[Tool]:
        """Return the server's tools. It is asked again only if they may have changed."""
        client = self._get_client()
        if self._tools is None:
            listed = client.list_tools()
            self._check_patterns([one.name for one in listed])
            self._update_tools(listed)
        elif client.may_have_changed:
            with suppress(UsageError):  # its next call will say what is wrong
                self._update_tools(client.list_tools(patient=False))
        assert self._tools is not None
        return self._tools

    def close(self) -> None:
        """End the connection, and the server if we started it. Exiting does the same."""
        if self._client:
            self._client.close()

    def __repr__(self) -> str:
        return f"MCP({self.name!r})"

    @property
    def _may_have_changed(self) -> bool:
        return self._client is not None and self._client.may_have_changed

    @property
    def _notes(self) -> str | None:
        """What the server says about using its tools."""
        said = self._client.instructions if self._client else None
        whose = f" whose names begin with {self._prefix}" if self._prefix else ""
        return f"The server of some of your tools{whose} says of them:\n{said}" if said else None

    def _check_patterns(self, names: list[str]) -> None:
        for pattern in (*self._effects, *self._only):
            if pattern != "*" and not any(fnmatchcase(name, pattern) for name in names):
                problem = f"The MCP server {self.name} has no tool {pattern}."
                raise UsageError(f"{problem} {suggest(pattern, names)}")

    def _update_tools(self, listed: list["McpTool"]) -> None:
        """Keep the same list object while the server's tools are unchanged."""
        chosen = [one for one in listed if any(fnmatchcase(one.name, p) for p in self._only)]
        if self._tools is None or chosen != self._listed:
            self._tools, self._listed = [*map(self._tool, chosen)], chosen

    def _tool(self, listed: "McpTool") -> Tool:
        name = listed.name
        effect = declared_effect(self._effects, name)
        return served_tool(
            self.name,
            partial(self._call, name, effect != "read"),
            name=self._prefix + re.sub(r"\s+", "_", name),
            description=listed.description or "",
            parameters=listed.input_schema,
            effect=effect,
            timeout=self._timeout,
        )

    async def _call(self, name: str, changes: bool, /, **arguments: Any) -> Any:
        return value_of(await self._get_client().call(name, arguments, probe=changes), name)

    def _get_client(self) -> "McpClient":
        if not self._client:
            try:
                from tellwhy.tools.mcp_client import McpClient
            except ImportError:
                raise UsageError(
                    "MCP needs its SDK. Install tellwhy with the extra [mcp]."
                ) from None
            self._client = McpClient(
                self.name, self._server, timeout=self._timeout, **self._settings
            )
        return self._client


def _parse_server(server: str | Sequence[str]) -> tuple[str, str | list[str]]:
    """Return its name, and its URL or command. The name leaves out all that may be secret."""
    if isinstance(server, str) and (url := _URL.match(server.strip())):
        return url["host"], server.strip()
    try:
        words = shlex.split(server) if isinstance(server, str) else [*map(str, server)]
    except ValueError as error:
        raise UsageError(f"Cannot read the MCP server's command: {error}.") from None
    if not words:
        raise UsageError("An MCP server is a URL, or the command that starts it.")
    return words[0], words


def served_tool(server: str | None, function: Callable[..., Any], **entry: Any) -> Tool:
    schema = SchemaParameters(entry["name"], entry.get("parameters"), function, of_mcp=True)
    entry["parameters"] = schema
    tool = Tool(**entry, function=function)
    tool._server = server
    return tool
