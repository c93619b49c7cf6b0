"""Only a write of which nothing can have been sent is handed to its fallback."""

import asyncio
import socket
import threading
import urllib.request
from contextlib import ExitStack

import httpx2
import openai
import pytest
import requests
from support.journal import errors
from support.provider import Loopback, respond
from support.shop import scripted

from tellwhy import ToolError, tool
from tellwhy.testing import call, outcomes

UNKNOWN, UNSURE, SURE = ["unknown"], ["error"], ["error", "ok"]
PATIENCE = 0.2


class ConnectTimeout(Exception): ...


class ReadTimeout(Exception): ...


def statuses(function):
    backup = tool(lambda: "paid", name="backup")
    agent = scripted(call("pay"), "Done.", tools=[tool(function, name="pay", fallback=backup)])
    return [status for _, _, status in outcomes(agent.run("Pay"))]


def after(earlier, error):
    error.__context__ = earlier
    return error


def wrapping(cause, error=None, times=1):
    for _ in range(times):
        outer = error or RuntimeError("wrapped")
        outer.__cause__, cause = cause, outer
    return cause


def group(*members):
    return BaseExceptionGroup("several", members)


def circular():
    one = ValueError()
    return wrapping(wrapping(one), one)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (after(ConnectTimeout(), ReadTimeout()), UNKNOWN),
        (after(ReadTimeout(), ConnectTimeout()), UNKNOWN),
        (after(TimeoutError(), ConnectTimeout()), UNKNOWN),
        (wrapping(ConnectTimeout(), TimeoutError()), UNKNOWN),
        (wrapping(ReadTimeout(), ConnectTimeout()), UNKNOWN),
        (wrapping(TimeoutError(), ConnectionRefusedError()), UNKNOWN),
        (after(ReadTimeout(), wrapping(ConnectionRefusedError())), UNKNOWN),
        (wrapping(ReadTimeout(), times=30), UNKNOWN),
        (RuntimeError("aborted", ConnectionResetError()), UNKNOWN),
        (group(ConnectTimeout(), group(wrapping(TimeoutError()))), UNKNOWN),
        (group(ToolError("No."), ReadTimeout()), UNKNOWN),
        (group(ConnectionRefusedError(), asyncio.CancelledError()), UNKNOWN),
        (BrokenPipeError(), UNKNOWN),
        (asyncio.CancelledError(), UNKNOWN),
        (after(ConnectionRefusedError(), ValueError("The reply is no JSON.")), UNSURE),
        (after(ValueError("The reply is no JSON."), ConnectionRefusedError()), UNSURE),
        (group(ToolError("No.")), UNSURE),
        (circular(), UNSURE),
        (after(ConnectTimeout(), ConnectionRefusedError()), SURE),
        (wrapping(socket.gaierror(), times=30), SURE),
        (wrapping(group(ConnectionRefusedError(), ConnectionRefusedError()), OSError()), SURE),
        (after(ReadTimeout(), ToolError("I looked, and it was not paid.")), SURE),
    ],
    ids=repr,
)
def test_an_error_is_judged_by_all_that_led_to_it(error, expected):
    async def pay():
        raise error

    assert statuses(pay) == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [(TimeoutError("late"), UNKNOWN), (ConnectionRefusedError("down"), UNSURE)],
)
def test_a_task_group_may_have_cancelled_a_payment_midway(error, expected):
    async def fail():
        raise error

    async def pay():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(asyncio.Event().wait())
            tasks.create_task(fail())

    assert statuses(pay) == expected and str(error) in errors()[0]["message"]


class Gateway(Loopback):
    """Takes each request, and answers as its path says."""

    def __init__(self):
        self.over = threading.Event()

    def answer(self, handler):
        handler.rfile.read(int(handler.headers.get("content-length", 0)))
        if handler.path.startswith("/silent"):
            self.over.wait(30)
        elif handler.path.startswith("/504"):
            respond(handler, 504, {}, b"{}")
        elif handler.path.startswith("/short"):
            respond(handler, 200, {}, b"{", length=100)


@pytest.fixture
def urls(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:
        gateway = stack.enter_context(Gateway())
        stack.callback(gateway.over.set)
        found = {name: f"{gateway.url}/{name}" for name in ("silent", "504", "short", "dropped")}
        for name in ("refused", "full"):
            server = stack.enter_context(socket.socket())
            server.bind(("127.0.0.1", 0))
            found[name] = f"http://127.0.0.1:{server.getsockname()[1]}"
        # With its queue of connections full, Linux lets the next one time out.
        server.listen(0)
        stack.enter_context(socket.create_connection(server.getsockname()))
        yield found


def by_httpx(url):
    httpx2.post(url, content=b"80", timeout=PATIENCE).raise_for_status()


def by_async_httpx(url):
    async def post():
        async with httpx2.AsyncClient(timeout=PATIENCE) as client:
            (await client.post(url, content=b"80")).raise_for_status()

    asyncio.run(post())


def by_requests(url):
    requests.post(url, data=b"80", timeout=PATIENCE).raise_for_status()


def by_urllib(url):
    with urllib.request.urlopen(url, b"80", PATIENCE) as response:
        response.read()


def by_an_sdk(url):
    with openai.OpenAI(base_url=url, api_key="none", timeout=PATIENCE, max_retries=0) as client:
        client.models.list()


@pytest.mark.parametrize("post", [by_httpx, by_async_httpx, by_requests, by_urllib, by_an_sdk])
@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        (["refused"], SURE),
        (["full"], SURE),
        (["full", "refused"], SURE),
        (["silent"], UNKNOWN),
        (["dropped"], UNKNOWN),
        (["short"], UNKNOWN),
        (["504"], UNKNOWN),
        (["full", "silent"], UNKNOWN),
        (["silent", "full"], UNKNOWN),
        (["504", "refused"], UNKNOWN),
    ],
    ids=str,
)
def test_the_errors_of_real_clients(post, hosts, expected, urls):
    def pay():
        try:
            post(urls[hosts[0]])
        except Exception:
            if len(hosts) == 1:
                raise
            post(urls[hosts[1]])

    # urllib raises the same error for a timeout in connecting as for one in sending.
    assert statuses(pay) == (UNKNOWN if post is by_urllib and "full" in hosts else expected)
