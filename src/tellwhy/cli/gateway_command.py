"""The command that puts a policy in front of an MCP server."""

import asyncio
import os
import socket
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from tellwhy.cli.options import Conversation, Db, EnvFile, User, attributes_of
from tellwhy.cli.output import hint
from tellwhy.errors import UsageError
from tellwhy.events.kinds import Effect
from tellwhy.external.gate import Gate
from tellwhy.tools.mcp import MCP


def gateway(
    server: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND", help="What starts the MCP server, or else its URL."),
    ],
    policy: Annotated[Path, typer.Option(metavar="FILE", help="The policy that judges each call.")],
    read: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Tools that only read. Every other is a write."),
    ] = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="Names its runs in the journal.")
    ] = "gateway",
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="N", help="Serve HTTP on this port of 127.0.0.1, not stdio."
        ),
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="'NAME: VALUE'", help="A header for a server at a URL."),
    ] = None,
    inbox_only: Annotated[
        bool, typer.Option("--inbox-only", help="Never let the client's user approve a call.")
    ] = False,
    user: User = None,
    conversation: Conversation = None,
    db: Db = None,
    env_file: EnvFile = None,
) -> None:
    """Put a policy and the journal in front of an MCP server.

    A call that must wait is put to the client's user where it can be asked. Else it is an error
    result, and runs when the client makes it again after `tellwhy approve`.
    """
    try:
        from tellwhy.external.gateway import Gateway
    except ImportError:
        raise UsageError("MCP needs its SDK. Install tellwhy with the extra [mcp].") from None
    effects: dict[str, Effect] = dict.fromkeys(read or (), "read")
    gate = Gate(name=name, policy=policy, effects=effects, db=db)
    is_url = len(server) == 1 and server[0].startswith(("http://", "https://"))
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith("TELLWHY_")
    }
    upstream = MCP(
        server[0] if is_url else server,
        effects=effects,
        env=environment,
        headers=_headers(header or []),
    )
    with closing(upstream), suppress(KeyboardInterrupt):
        front = Gateway(
            gate,
            upstream,
            user=attributes_of(user),
            conversation=conversation,
            asks_client=not inbox_only,
        )
        asyncio.run(front.over_stdio() if port is None else front.over_http(_listen(port)))


def _headers(lines: list[str]) -> dict[str, str]:
    parts = [line.partition(":") for line in lines]
    if not all(name.strip() and colon for name, colon, _ in parts):
        raise UsageError("A header is written 'NAME: VALUE'.")
    if not all(line.isascii() and line.isprintable() for line in lines):
        raise UsageError("A header is one line of ASCII. Check what --header was given.")
    return {name.strip(): value.strip() for name, _, value in parts}


def _listen(port: int) -> socket.socket:
    try:
        listening = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {error.strerror}.") from None
    hint(f"http://127.0.0.1:{listening.getsockname()[1]}/mcp")
    return listening
