"""One connection to an MCP server, made again when it is lost.

The SDK's client must be opened and closed by one task, and runs come from any event loop. So it
lives on a thread of its own.
"""

import asyncio
import atexit
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp_types import CallToolResult, Tool, ToolListChangedNotification

from tellwhy.errors import ToolError, UsageError
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json
from tellwhy.threads import after_fork

T = TypeVar("T")

_MOST_PAGES = 1_000
_PROBE_SECONDS = 5
_FRESH_SECONDS = 60


class McpClient:
    def __init__(
        self, name: str, server: str | list[str], env: Json, headers: Json, timeout: float
    ) -> None:
        self._name = name
        self._server = server
        self._env = env
        self._headers = headers
        self._timeout = timeout
        self._folder = Path.cwd()
        self._fresh_until = 0.0
        self._status = 0  # of the latest HTTP response, which the SDK's errors leave out
        self.instructions: str | None = None
        self._reset()
        after_fork(self, McpClient._reset)
        atexit.register(self.close)

    def _reset(self) -> None:
        """Start with no connection. A forked child has neither the thread nor the server."""
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._client: asyncio.Future[Client] | None = None
        self._holder: asyncio.Task[None] | None = None

    @property
    def may_have_changed(self) -> bool:
        """Whether to list its tools again. Not every server tells, and a call may change them."""
        return time.monotonic() >= self._fresh_until

    def list_tools(self, *, patient: bool = True) -> list[Tool]:
        self._fresh_until = time.monotonic() + _FRESH_SECONDS
        seconds = max(self._timeout, 10) if patient else min(self._timeout, _PROBE_SECONDS)
        try:
            return self._submit(self._list_tools(seconds)).result()
        except Exception as error:
            if patient:  # else other runs' calls may be under way
                self.close()
            raise UsageError(self._describe(error)) from None

    async def call(
        self, name: str, arguments: Json, *, probe: bool, on_progress: ProgressFnT | None = None
    ) -> CallToolResult:
        """`on_progress` is called on the connection's own event loop."""
        calling = self._call(name, arguments, probe, on_progress)
        return await asyncio.wrap_future(self._submit(calling))

    def ask(self, question: Callable[[Client], Awaitable[T]]) -> Future[T]:
        """Make a request other than a tool call."""

        async def ask() -> T:
            return await question(await self._probe())

        return self._submit(ask())

    def close(self) -> None:
        if self._loop:
            with suppress(Exception):
                self._submit(self._disconnect()).result(timeout=10)

    async def _list_tools(self, seconds: float) -> list[Tool]:
        tools: dict[str, Tool] = {}
        cursor = None
        async with asyncio.timeout(seconds):
            client = await self._connect()
            self.instructions = client.instructions
            for _ in range(_MOST_PAGES):
                page = await client.list_tools(cursor=cursor)
                tools |= {tool.name: tool for tool in page.tools}
                if (cursor := page.next_cursor) is None:
                    return list(tools.values())
        raise ValueError(f"its list of tools has over {_MOST_PAGES:,} pages")

    async def _call(
        self, name: str, arguments: Json, probe: bool, on_progress: ProgressFnT | None
    ) -> CallToolResult:
        try:
            # Give up before the tool's own timeout, which would leave a write's outcome unknown.
            async with asyncio.timeout(self._timeout * 0.9):
                client = await (self._probe() if probe else self._connect())
        except Exception as error:
            await self._disconnect()
            raise ToolError(self._describe(error), retryable=True) from None
        try:
            result = await client.call_tool(name, arguments, progress_callback=on_progress)
        except SessionNotFoundError:
            await self._disconnect()
            raise ToolError(f"The MCP server {self._name} was restarted.", retryable=True) from None
        except ConnectionClosedError:  # it may have acted all the same
            await self._disconnect()
            raise ConnectionResetError(f"the MCP server {self._name} went away") from None
        except MCPError as error:
            raise ToolError(error.message) from None
        self._fresh_until = 0
        return result

    async def _on_message(self, message: object) -> None:
        if isinstance(message, ToolListChangedNotification):
            self._fresh_until = 0

    async def _note_status(self, response: httpx2.Response) -> None:
        self._status = response.status_code

    async def _probe(self) -> Client:
        """Return a client whose server lives. A dead one would make a write's outcome unknown."""
        if self._client:
            with suppress(Exception):
                async with asyncio.timeout(min(_PROBE_SECONDS, self._timeout / 3)):
                    client = await self._connect()
                    await client.list_tools(cache_mode="refresh")
                    return client
            await self._disconnect()
        return await self._connect()

    async def _connect(self) -> Client:
        if not (self._client and self._holder and not self._holder.done()):
            self._client = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._client))
        return await asyncio.shield(self._client)

    async def _hold(self, ready: "asyncio.Future[Client]") -> None:
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack)
                # We keep what a tool returned even if it breaks its schema: it has run by then.
                client = Client(
                    transport, validate_tool_results=False, message_handler=self._on_message
                )
                ready.set_result(await stack.enter_async_context(client))
                await asyncio.Event().wait()
        except BaseException as error:
            if not ready.done():
                ready.set_exception(error if isinstance(error, Exception) else TimeoutError())
                ready.exception()  # marks it as retrieved, since nobody may be waiting

    async def _transport(self, stack: AsyncExitStack) -> Any:
        if isinstance(self._server, str):
            http = httpx2.AsyncClient(
                headers=self._headers,
                timeout=httpx2.Timeout(None, connect=10),
                event_hooks={"response": [self._note_status]},
            )
            await stack.enter_async_context(http)
            return streamable_http_client(
                self._server, http_client=http, keep_open_on_network_error=True
            )
        command, *words = self._server
        process = StdioServerParameters(
            command=command, args=words, env=self._env, cwd=self._folder
        )
        return stdio_client(process, errlog=sys.__stderr__ or sys.stderr)

    async def _disconnect(self) -> None:
        holder, self._holder, self._client = self._holder, None, None
        if holder:
            holder.cancel()
            await asyncio.wait([holder], timeout=5)

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if not self._loop:
                self._loop = loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="tellwhy mcp", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        problem = str(error)
        if isinstance(error, TimeoutError):
            problem = "no answer in time"
        elif isinstance(error, MCPError) and self._status in (401, 403):
            problem = f"it answered {self._status}. Check the credentials in its headers"
        elif isinstance(error, httpx2.HTTPError) or not problem:  # its message may hold the URL
            problem = type(error).__name__
        return f"Cannot reach the MCP server {self._name}: {clip(problem, 200).rstrip('.')}."
