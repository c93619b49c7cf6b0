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
from tellwhy.tools.tool import Tool

if TYPE_CHECKING:
    from mcp_types import Tool as McpTool

    from tellwhy.tools.mcp_client import McpClient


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
        url = isinstance(server, str) and re.match(
            r"https?://(?:[^/@]*@)?([^/?#]+)", server.strip()
        )
        words = shlex.split(server) if isinstance(server, str) else [*map(str, server)]
        if not words:
            raise UsageError("An MCP server is a URL, or the command that starts it.")
        if unknown := set((effects or {}).values()) - {*get_args(Effect)}:
            raise UsageError(f"An effect is read, idempotent or write, not {unknown.pop()!r}.")
        self.name = url[1] if url else words[0]  # a URL's path or a command's words may be secret
        self._server = str(server).strip() if url else words
        self._effects = dict(effects or {})
        self._only = [only] if isinstance(only, str) else [*only]
        self._prefix = prefix
        self._settings = {"env": dict(env or {}), "headers": dict(headers or {})}
        self._timeout = timeout
        self._client: McpClient | None = None
        self._tools: list[Tool] | None = None

    def tools(self) -> list[Tool]:
        """Return the server's tools. It is asked once."""
        if self._tools is None:
            listed = self._get_client().list_tools()
            names = [one.name for one in listed]
            for pattern in (*self._effects, *self._only):
                if pattern != "*" and not any(fnmatchcase(name, pattern) for name in names):
                    problem = f"The MCP server {self.name} has no tool {pattern}."
                    raise UsageError(f"{problem} {suggest(pattern, names)}")
            chosen = (one for one in listed if any(fnmatchcase(one.name, p) for p in self._only))
            self._tools = [*map(self._tool, chosen)]
        return self._tools

    def close(self) -> None:
        """End the connection, and the server if we started it. Exiting does the same."""
        if self._client:
            self._client.close()

    def __repr__(self) -> str:
        return f"MCP({self.name!r})"

    def _tool(self, listed: "McpTool") -> Tool:
        name = listed.name
        matching = (effect for glob, effect in self._effects.items() if fnmatchcase(name, glob))
        effect = self._effects.get(name) or next(matching, "write")
        tool = Tool(
            name=self._prefix + re.sub(r"\s+", "_", name),
            description=listed.description or "",
            parameters=listed.input_schema,
            function=partial(self._call, name, effect != "read"),
            effect=effect,
            timeout=self._timeout,
        )
        tool._server = self.name
        return tool

    async def _call(self, name: str, changes: bool, /, **arguments: Any) -> Any:
        result = await self._get_client().call(name, arguments, probe=changes)
        texts = [_block_text(block) for block in result.content]
        if result.is_error:
            raise ToolError("\n".join(texts) or f"{name} failed.")
        match result.structured_content:
            case None:
                return "\n".join(texts)
            case {"result": value, **others} if not others:  # how servers wrap what is no object
                return value
            case whole:
                return whole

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


def _block_text(block: Any) -> str:
    inner = getattr(block, "resource", block)
    if isinstance(text := getattr(inner, "text", None), str):
        return text
    details = (getattr(inner, name, None) for name in ("uri", "mime_type"))
    return f"[{' '.join([block.type, *map(str, filter(None, details))])}]"
