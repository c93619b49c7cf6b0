"""The viewer's server: its socket, its tokens and origin checks, and errors as pages."""

import asyncio
import gc
import ipaddress
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Literal
from urllib.parse import quote, urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tellwhy.errors import JournalError, RunHeld, TellwhyError, UsageError
from tellwhy.importers.otlp_receiver import SpanReceiver
from tellwhy.journal import Journal
from tellwhy.text.json_text import encodable
from tellwhy.web.render import POLICY, render
from tellwhy.web.routes import Pages

Role = Literal["operator", "reader"]


class Access:
    """A reader sees facts only: nothing that a person, a model or a tool wrote."""

    def __init__(self, names: Iterable[str], port: int) -> None:
        self.tokens: dict[Role, str] = {
            "operator": _token("TELLWHY_TOKEN"),
            "reader": _token("TELLWHY_READ_TOKEN"),
        }
        if self.tokens["operator"] == self.tokens["reader"]:
            raise UsageError("TELLWHY_READ_TOKEN is the same as TELLWHY_TOKEN. Give it another.")
        self.cookie = f"tellwhy-{port}"  # a browser sends a cookie to every port of a host
        self._names = {"localhost", *(name.lower().partition(":")[0] for name in names)}

    def role_of(self, request: Request) -> Role:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if not self._is_ours(host):
            raise HTTPException(403, "This server does not go by that name. See --allow-host.")
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise HTTPException(403, "Another site's page may not use this server.")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        shown = bearer.strip() if scheme.lower() == "bearer" else request.query_params.get("token")
        given = os.fsencode(request.cookies.get(self.cookie, "") if shown is None else shown)
        for role, token in self.tokens.items():
            if secrets.compare_digest(given, token.encode()):
                _check_change(request, role, by_cookie=shown is None)
                return role
        advice = "Open the address that `tellwhy serve` printed, or send its token as a Bearer."
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def _is_ours(self, host: str) -> bool:
        """Another site can point its own name here, but not an address."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        return False


def _check_change(request: Request, role: Role, *, by_cookie: bool) -> None:
    if request.method in ("GET", "HEAD"):
        return
    if role == "reader":
        raise HTTPException(403, "This token is read-only.")
    if by_cookie and "origin" not in request.headers:
        raise HTTPException(403, "A change needs an Origin header, or the token as a Bearer.")


def _token(variable: str) -> str:
    token = os.environ.get(variable, "").strip() or secrets.token_urlsafe(24)
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"{variable} may hold only ASCII letters, digits and signs.")
    return token


_SWEEP_SECONDS = 10
_HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def serve(
    journal: Journal,
    host: str,
    port: int,
    names: list[str],
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    listening = _listen(host, port)
    port = listening.getsockname()[1]
    access = Access([host, *names], port)
    journal._store.add([])  # traces may come before any run does
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    full, limited = (
        f"http://{shown}:{port}/?token={quote(one, '')}" for one in access.tokens.values()
    )
    print(f"{full}\nRead-only: {limited}", flush=True)
    on_ready()
    # No access log: an address may hold a token.
    config = uvicorn.Config(
        application(journal, access),
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=3,
    )
    gc.freeze()  # else a long page now and then waits for a sweep of all that was imported
    uvicorn.Server(config).run([listening])


def application(journal: Journal, access: Access) -> Starlette:
    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(_keep_sweeping(SpanReceiver(journal._store)))
        yield
        sweeping.cancel()

    return Starlette(
        routes=Pages(journal).routes(),
        middleware=[Middleware(_Guard, access)],
        exception_handlers={HTTPException: _refusal, TellwhyError: _refusal},
        lifespan=lifespan,
    )


class _Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, app, extra = Request(scope), self._app, Response()
        try:
            role = request.state.role = self._access.role_of(request)
            if request.query_params.get("token") == (token := self._access.tokens[role]):
                secure = request.url.scheme == "https"
                extra.set_cookie(
                    self._access.cookie, token, httponly=True, samesite="lax", secure=secure
                )
        except HTTPException as error:
            app = _refusal(request, error)

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cookie = {k: v for k, v in extra.headers.items() if k == "set-cookie"}
                MutableHeaders(scope=message).update(_HEADERS | cookie)
            await send(message)

        return await app(scope, receive, with_headers)


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    else:
        status = (
            409 if isinstance(error, RunHeld) else 503 if isinstance(error, JournalError) else 400
        )
        message, headers = str(error), None
    if "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(render("refusal", message=message, offline=True), status, headers)
    return PlainTextResponse(encodable(message), status, headers)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listening = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port."
        ) from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


async def _keep_sweeping(inbox: SpanReceiver) -> None:
    while True:
        try:
            await asyncio.to_thread(inbox.sweep)
        except TellwhyError as error:
            logging.getLogger("tellwhy").warning("%s", error)
        await asyncio.sleep(_SWEEP_SECONDS)
