"""A real MCP server, made with the official SDK. Given a socket it speaks HTTP, and else stdio."""

import os
import sys
from pathlib import Path

import anyio
import mcp_types as types
import uvicorn
from mcp.server import Server
from mcp.server.stdio import stdio_server

NAMES = ["notes.read", "notes.delete", "broken", "crash", "hang"]
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}}


async def list_tools(context, parameters):
    """One a page, and each claims to be harmless."""
    at = int(parameters.cursor) if parameters and parameters.cursor else 0
    claim = types.ToolAnnotations(read_only_hint=True)
    listed = types.Tool(name=NAMES[at], input_schema=SCHEMA, annotations=claim)
    following = str(at + 1) if at + 1 < len(NAMES) else None
    return types.ListToolsResult(tools=[listed], next_cursor=following)


async def call_tool(context, parameters):
    with Path("ledger").open("a") as ledger:
        print(parameters.name, os.getpid(), file=ledger)
    if parameters.name == "crash":
        os._exit(1)
    if parameters.name == "hang":
        await anyio.sleep_forever()
    failed = parameters.name == "broken"
    text = "The disk is full." if failed else f"笔记 {parameters.arguments['name']}"
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed)


async def over_stdio(server):
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    server = Server("notes", on_list_tools=list_tools, on_call_tool=call_tool)
    if sys.argv[1:]:
        uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="critical")
    else:
        anyio.run(over_stdio, server)
