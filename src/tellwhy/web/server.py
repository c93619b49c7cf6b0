"""The viewer's server: its socket, each request's visitor and language, and errors as pages."""

import asyncio
import gc
import logging
import re
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from urllib.parse import quote

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tellwhy.errors import JournalError, RunHeld, TellwhyError, UsageError
from tellwhy.fleet.resumer import Resumer
from tellwhy.importers.otlp_receiver import SpanReceiver
from tellwhy.journal import Journal
from tellwhy.storage import text_search
from tellwhy.storage.store import Store
from tellwhy.text.json_text import encodable
from tellwhy.text.language import LANGUAGES, preferred, speaking
from tellwhy.text.recorded import english
from tellwhy.web import visitor
from tellwhy.web.access import Access
from tellwhy.web.render import POLICY, compile_templates, render
from tellwhy.web.routes import Pages

_FOR_PROGRAMS = re.compile(r"/(metrics|pulse|v1/.*|.*\.(csv|json))")  # which stay in English
_LANGUAGE_COOKIE, _YEAR = "tellwhy-language", 365 * 86_400
_SWEEP_SECONDS = 10
_HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Vary": "Accept-Language, Cookie",
}


def serve(
    journal: Journal,
    host: str,
    port: int,
    access: Access,
    resumer: Resumer | None,
    on_ready: Callable[[str], None],
    label: str = "",
) -> None:
    """`on_ready` gets the address with the full token. A `label` stands on every page."""
    preferred()  # a TELLWHY_LANG that is wrong is refused now
    listening = _listen(host, port)
    port = listening.getsockname()[1]
    journal._store.add([])  # traces may come before any run does
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    on_ready(f"http://{shown}:{port}/?token={quote(access.full, '')}")
    # No access log: an address may hold a token.
    config = uvicorn.Config(
        application(journal, access, port, resumer, label),
        proxy_headers=False,  # or X-Forwarded-For could pass a client off as a trusted proxy
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=3,
    )
    compile_templates()
    gc.freeze()  # or a full garbage collection now and then holds up a long page
    uvicorn.Server(config).run([listening])


def application(
    journal: Journal, access: Access, port: int, resumer: Resumer | None, label: str = ""
) -> Starlette:
    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(_keep_sweeping(SpanReceiver(journal._store)))
        indexing = asyncio.create_task(_index_older_runs(journal._store))
        yield
        sweeping.cancel()
        indexing.cancel()

    return Starlette(
        routes=Pages(journal, resumer, label).routes(),
        middleware=[Middleware(_Guard, access, port)],
        exception_handlers={HTTPException: _refusal, TellwhyError: _refusal},
        lifespan=lifespan,
    )


class _Guard:
    def __init__(self, app: ASGIApp, access: Access, port: int) -> None:
        self._app = app
        self._access = access
        self._cookie = f"tellwhy-{port}"  # a browser sends a cookie to every port of a host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, app, cookies = Request(scope), self._app, list[str]()

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                for cookie in cookies:
                    headers.append("Set-Cookie", cookie)
            await send(message)

        with speaking(_language(request)):
            try:
                visitor.current.set(self._access.visitor(request, self._cookie))
                cookies += self._cookies(request)
            except HTTPException as error:
                app = _refusal(request, error)
            return await app(scope, receive, with_headers)

    def _cookies(self, request: Request) -> list[str]:
        """Keep the token and the language that an address gives."""
        asked, kept = request.query_params, Response()
        if "token" in asked and self._access.holder_of(asked["token"]):
            secure = request.headers.get("x-forwarded-proto") == "https"
            kept.set_cookie(self._cookie, asked["token"], httponly=True, secure=secure)
        if asked.get("lang") in LANGUAGES:
            kept.set_cookie(_LANGUAGE_COOKIE, asked["lang"], _YEAR, httponly=True)
        return kept.headers.getlist("set-cookie")


def _language(request: Request) -> str:
    if _FOR_PROGRAMS.fullmatch(request.scope["path"]):
        return "en"
    chosen = request.query_params.get("lang") or request.cookies.get(_LANGUAGE_COOKIE, "")
    return chosen if chosen in LANGUAGES else preferred(request.headers.get("accept-language"))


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
            english(
                "error",
                "Cannot listen on {host}:{port}: {strerror}. Try another --port.",
                host=host,
                port=port,
                strerror=error.strerror,
            )
        ) from None
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


async def _keep_sweeping(receiver: SpanReceiver) -> None:
    while True:
        try:
            await asyncio.to_thread(receiver.sweep)
        except TellwhyError as error:
            logging.getLogger("tellwhy").warning("%s", error)
        await asyncio.sleep(_SWEEP_SECONDS)


async def _index_older_runs(store: Store) -> None:
    """Make the runs of format 1 searchable, a little at a time, so that the server can stop."""
    try:
        while await asyncio.to_thread(text_search.catch_up, store, 0.5):
            await asyncio.sleep(0.1)  # so that other writers have their turn
    except TellwhyError as error:  # the next search tries again
        logging.getLogger("tellwhy").warning("%s", error)
