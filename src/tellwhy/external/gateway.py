"""An MCP server in front of another, whose calls pass a gate.

A gateway sees no messages, so each call is a run, and its calls are the turns of one conversation.
Until its client has been told what came of a call, the same call is the same run, in any process.
"""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import mcp_types as types
import uvicorn
from mcp import Client
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from tellwhy.errors import TellwhyError, UsageError
from tellwhy.events.approvers import Signer, restrictions
from tellwhy.events.pending import Approval
from tellwhy.external.gate import Gate, core_of
from tellwhy.external.turn_core import Result, TurnCore, canonical
from tellwhy.gate import approvals
from tellwhy.storage import aliases
from tellwhy.text.json_text import Json, dumps
from tellwhy.threads import in_thread
from tellwhy.tools.mcp import MCP
from tellwhy.tools.mcp_results import value_of

_Context = ServerRequestContext[Any]
_NOTE = {"type": "object", "properties": {"note": {"type": "string", "title": "Note (optional)"}}}


class Gateway:
    def __init__(
        self,
        gate: Gate,
        upstream: MCP,
        *,
        user: Mapping[str, Any] | None,
        conversation: str | None,
        asks_client: bool,
    ) -> None:
        self._gate, self._upstream, self._client = core_of(gate), upstream, upstream._get_client()
        self._user, self._asks_client = user, asks_client
        self._whose = conversation, (user or {}).get("id")
        self._conversation = conversation or f"gateway-{secrets.token_hex(6)}"
        self._one_call = asyncio.Lock()  # so that each is judged after all those before it
        self._gate.has_turns = False
        self._list()
        self._server = self._as_upstream()

    async def over_stdio(self) -> None:
        options = self._server.create_initialization_options(
            NotificationOptions(tools_changed=True)
        )
        async with stdio_server() as (reading, writing):
            await self._server.run(reading, writing, options)

    async def over_http(self, listening: socket.socket) -> None:
        config = uvicorn.Config(
            self._server.streamable_http_app(), log_level="error", timeout_graceful_shutdown=5
        )
        await uvicorn.Server(config).serve([listening])

    def _list(self) -> list[types.Tool]:
        self._upstream.tools()
        listed = self._upstream._listed
        self._gate.add_tools(
            [(one.name, one.description or "", one.input_schema) for one in listed]
        )
        return listed

    def _as_upstream(self) -> Server[Any]:
        """Make a server with the name and the instructions of the other, and all that it offers."""

        async def describe(client: Client) -> tuple[Any, types.ServerCapabilities]:
            return client.server_info, client.server_capabilities

        info, offers = self._client.ask(describe).result()
        passed: dict[str, Callable[[Client, Any], Awaitable[Any]]] = {}
        if offers.resources:
            passed |= {
                "on_list_resources": lambda c, p: c.list_resources(cursor=p and p.cursor),
                "on_list_resource_templates": lambda c, p: c.list_resource_templates(
                    cursor=p and p.cursor
                ),
                "on_read_resource": lambda c, p: c.read_resource(p.uri),
            }
        if offers.prompts:
            passed |= {
                "on_list_prompts": lambda c, p: c.list_prompts(cursor=p and p.cursor),
                "on_get_prompt": lambda c, p: c.get_prompt(p.name, p.arguments),
            }
        handlers: Json = {name: partial(self._pass_on, ask) for name, ask in passed.items()}
        return Server(
            info.name if info else self._gate.name,
            version=info.version if info else "",
            instructions=self._client.instructions,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            **handlers,
        )

    async def _pass_on(
        self, ask: Callable[[Client, Any], Awaitable[Any]], _: _Context, parameters: Any
    ) -> Any:
        return await asyncio.wrap_future(self._client.ask(lambda client: ask(client, parameters)))

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=await in_thread(self._list))

    async def _call_tool(
        self, context: _Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        try:
            reply, approval = await self._attempt(context, call)
            if not (approval and self._can_ask(context, approval)):
                return reply
            question = _question(approval)
            if context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                if not (answer := (call.input_responses or {}).get(approval.id)):
                    return types.InputRequiredResult(input_requests={approval.id: question})
            else:
                answer = await context.session.elicit_form(
                    question.params.message, _NOTE, context.request_id
                )
            if not isinstance(answer, types.ElicitResult) or answer.action == "cancel":
                return reply
            with suppress(UsageError):  # somebody was quicker in the inbox
                await in_thread(lambda: self._answer(approval, answer))
            return (await self._attempt(context, call))[0]
        except TellwhyError as error:
            return _text_result(str(error), failed=True)

    def _can_ask(self, context: _Context, approval: Approval) -> bool:
        may_approve = self._asks_client and not restrictions(approval.matched)
        kinds = ("confirmation", "approval") if may_approve else ("confirmation",)
        offers = context.session.client_capabilities
        forms = offers and offers.elicitation
        return bool(approval.kind in kinds and forms and (forms.form or not forms.url))

    def _answer(self, approval: Approval, answer: types.ElicitResult) -> None:
        note = str((answer.content or {}).get("note") or "")
        by = Signer(f"{self._whose[1] or 'the user'}, in the MCP client", "client")
        approvals.decide(self._gate.store, approval.id, answer.action == "accept", by, note, "")

    async def _attempt(
        self, context: _Context, call: types.CallToolRequestParams
    ) -> tuple[types.CallToolResult, Approval | None]:
        """Make the call in a task of its own, so that a cancellation can still be recorded.

        In the handler's task, the SDK would cancel again at every await.
        """
        attempt = asyncio.create_task(self._through_the_gate(context, call))
        try:
            reply, approval, tools_changed = await asyncio.shield(attempt)
        except asyncio.CancelledError:
            attempt.cancel()
            raise
        if tools_changed and context.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            await context.session.send_tool_list_changed()
        return reply, approval

    async def _through_the_gate(
        self, context: _Context, call: types.CallToolRequestParams
    ) -> tuple[types.CallToolResult, Approval | None, bool]:
        gate, tool, arguments, reply = self._gate, call.name, call.arguments or {}, None
        alias = gate.digest("gateway", *self._whose, canonical(tool, arguments))

        loop = asyncio.get_running_loop()

        async def pass_on(progress: float, total: float | None, message: str | None) -> None:
            told = context.session.report_progress(progress, total, message)
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(told, loop))

        async def run(**judged: Any) -> Any:
            nonlocal reply
            writes = not gate.only_reads(tool)
            reply = await self._client.call(tool, judged, probe=writes, on_progress=pass_on)
            return value_of(reply, tool)

        async with self._one_call:
            listed = self._upstream._listed
            _, key = await in_thread(lambda: aliases.find(gate.store, alias)) or (None, None)
            turn = TurnCore(gate, "mcp", "", None, self._conversation, self._user, list, key=key)
            proposals = turn.propose(1, [(tool, arguments)])
            await turn.record(proposals, {alias: turn.key})
            result = await turn.acall(proposals[0], run)
            if not result.approval:
                await turn.end()
                await in_thread(lambda: aliases.remove(gate.store, alias))
            with suppress(TellwhyError):  # its next listing will say so
                await in_thread(self._list)
            return _reply(result, reply), result.approval, self._upstream._listed is not listed


def _reply(result: Result, upstream: types.CallToolResult | None) -> types.CallToolResult:
    if upstream is None:
        said = _text_result(result.text, failed=result.status != "ok")
        if result.status == "ok" and isinstance(result.value, dict):  # as it was recorded
            said.structured_content = result.value
        return said
    if result.was_changed:
        change = {key: value for key, value in result.value.items() if key != "result"}
        upstream.content.append(types.TextContent(text=dumps(change)))
    return upstream


def _text_result(text: str, *, failed: bool) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed)


def _question(approval: Approval) -> types.ElicitRequest:
    message = f"Allow {approval.tool} with {dumps(approval.arguments)}?\n{approval.cause}"
    return types.ElicitRequest(
        params=types.ElicitRequestFormParams(message=message, requested_schema=_NOTE)
    )
