"""An MCP server's tools, as tools of ours. The official SDK does the talking."""

import re
import shlex
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from tellwhy.errors import ToolError, UsageError
from tellwhy.events.kinds import Effect
from tellwhy.text.display import suggest
from tellwhy.text.json_text import Json
from tellwhy.tools.tool import Tool

if TYPE_CHECKING:
    from tellwhy.tools.mcp_client import McpClient


class MCP:
    """`server` is a URL, or the command that starts it. It is first reached when it is needed.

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
        url = isinstance(server, str) and re.match(
            r"https?://(?:[^/@]*@)?([^/?#]+)", server.strip()
        )
        words = shlex.split(server) if isinstance(server, str) else [*map(str, server)]
        if not words:
            raise UsageError("An MCP server is a URL, or the command that starts it.")
        for effect in set((effects or {}).values()) - {*get_args(Effect)}:
            raise UsageError(f"An effect is read, idempotent or write, not {effect!r}.")
        self.name = url[1] if url else words[0]  # a URL's path or a command's words may be secret
        self._server = str(server).strip() if url else words
        self._effects = dict(effects or {})
        self._only = [only] if isinstance(only, str) else [*only]
        self._prefix = prefix
        self._settings = {"env": dict(env or {}), "headers": dict(headers or {})}
        self._timeout = timeout
        self._link: McpClient | None = None
        self._tools: list[Tool] | None = None

    def tools(self) -> list[Tool]:
        """Every page of them. The server is asked once."""
        if self._tools is None:
            listed = self._linked().listing()
            names = [one["name"] for one in listed]
            for pattern in (*self._effects, *self._only):
                if pattern != "*" and not any(fnmatchcase(name, pattern) for name in names):
                    problem = f"The MCP server {self.name} has no tool {pattern}."
                    raise UsageError(f"{problem} {suggest(pattern, names)}")
            chosen = (one for one in listed if any(fnmatchcase(one["name"], p) for p in self._only))
            self._tools = [*map(self._tool, chosen)]
        return self._tools

    def close(self) -> None:
        """End the connection, and the server if we started it. Exiting does the same."""
        if self._link:
            self._link.close()

    def __repr__(self) -> str:
        return f"MCP({self.name!r})"

    def _tool(self, listed: Json) -> Tool:
        name = listed["name"]
        fitting = (effect for glob, effect in self._effects.items() if fnmatchcase(name, glob))
        effect = self._effects.get(name) or next(fitting, "write")
        made = Tool(
            name=self._prefix + re.sub(r"\s+", "_", name),
            description=listed["description"] or "",
            parameters=listed["parameters"],
            function=partial(self._call, name, effect != "read"),
            effect=effect,
            timeout=self._timeout,
        )
        made._server = self.name
        return made

    async def _call(self, name: str, changes: bool, /, **arguments: Any) -> Any:
        result = await self._linked().call(name, arguments, probe=changes)
        texts = [_shown(block) for block in result.content]
        if result.is_error:
            raise ToolError("\n".join(texts) or f"{name} failed.")
        match result.structured_content:
            case None:
                return "\n".join(texts)
            case {"result": value, **others} if not others:  # how servers wrap what is no object
                return value
            case whole:
                return whole

    def _linked(self) -> "McpClient":
        if not self._link:
            try:
                from tellwhy.tools.mcp_client import McpClient
            except ImportError:
                raise UsageError(
                    "MCP needs its SDK. Install tellwhy with the extra [mcp]."
                ) from None
            self._link = McpClient(self.name, self._server, timeout=self._timeout, **self._settings)
        return self._link


def _shown(block: Any) -> str:
    inner = getattr(block, "resource", block)
    if isinstance(text := getattr(inner, "text", None), str):
        return text
    details = (getattr(inner, name, None) for name in ("uri", "mime_type"))
    return f"[{' '.join([block.type, *map(str, filter(None, details))])}]"
