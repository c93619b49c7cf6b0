"""A connection to a provider's server through its official SDK: address, key and headers."""

import asyncio
import inspect
import json
import os
import re
import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from tellwhy.errors import ModelError, UsageError
from tellwhy.models.server_errors import server_error
from tellwhy.text import known_secrets
from tellwhy.text.display import describe_error
from tellwhy.text.json_text import Json, encoded
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english
from tellwhy.threads import in_thread

Key = str | Callable[[], str | Awaitable[str]]
Assemble = Callable[[AsyncIterable[Any]], Awaitable[Json]]

SHAPE_ERRORS = (AttributeError, LookupError, TypeError)
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie", re.IGNORECASE)


@dataclass(repr=False)
class Connection:
    """`sdk` imports the SDK, and returns it with its async client class."""

    sdk: Callable[[], tuple[ModuleType, Any]]
    address_variable: str
    key_variable: str
    base_url: str | None
    api_key: Key | None
    timeout: float
    headers: Mapping[str, str]
    query: Mapping[str, object]
    ready_client: Any
    _token: str = ""  # the latest that a function gave
    _clients: dict[tuple[asyncio.AbstractEventLoop, str | None], Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.ready_client is not None:
            if not inspect.iscoroutinefunction(getattr(self.ready_client, "post", None)):
                kind = type(self.ready_client).__name__
                raise UsageError(f"client is an async client of the official SDK, not {kind}.")
            if self.base_url or self.api_key:
                raise UsageError("A client has its own address and key. Leave the other two out.")
        for name, value in self.headers.items():
            if not (isinstance(value, str) and value.isascii() and value.isprintable()):
                raise UsageError(f"The header {name} must be one line of ASCII text.")
        for secret in self._secrets:
            known_secrets.note(secret)

    @property
    def address(self) -> str | None:
        """The server's address, or None for the provider's own."""
        if self.ready_client:
            return str(self.ready_client.base_url)
        return (self.base_url or os.environ.get(self.address_variable, "")).strip() or None

    def check(self) -> None:
        """Raise if nothing could be sent."""
        if self.address and urlsplit(self.address).scheme not in ("http", "https"):
            raise ModelError(
                "The server's address must begin with http:// or https://. "
                f"Fix {self.address_variable}."
            )
        if not (self.ready_client or callable(self.api_key)):
            self._checked(self._fixed_key)

    async def post(self, path: str, body: Json, assemble: Assemble) -> tuple[Json, str, bool]:
        """Make one attempt. Return the reply, the server's address, and whether it streamed."""
        import httpx2

        sdk, client = self.sdk()[0], await self._client()
        url = str(client.base_url.copy_with(userinfo=b"", query=None)).rstrip("/")
        httpx = sys.modules.get("httpx", httpx2)  # which a ready client of openai 2 uses
        try:
            reply, streamed = await self._send(client, path, body, assemble)
        except sdk.APIStatusError as error:
            raise self.error(error.status_code, error.body, error.response.headers) from None
        except (sdk.APIConnectionError, httpx2.HTTPError, httpx.HTTPError) as error:
            problem = describe_error(error.__cause__ or error).rstrip(".")
            message = english(
                "failure",
                "Cannot reach {url} ({problem}). Check that the server is running, and "
                "{address_variable}.",
                url=url,
                problem=problem,
                address_variable=self.address_variable,
            )
            raise ModelError(self.scrub(message), retryable=True) from None
        except sdk.APIError as error:  # sent in the middle of a stream
            raise self.error(200, error.body) from None
        except (json.JSONDecodeError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            message = english(
                "failure",
                "The reply from {url} is not JSON. Check {address_variable}.",
                url=url,
                address_variable=self.address_variable,
            )
            raise ModelError(message, retryable=True)
        return reply, url, streamed

    async def ask(self, url: str, body: Json | None = None) -> Any:
        """Put a side question to the same server. Return None if it has no answer."""
        sdk, client = self.sdk()[0], await self._client()
        try:
            if body is None:
                return await client.get(url, cast_to=object, options=self._options)
            return await client.post(url, cast_to=object, body=body, options=self._options)
        except (sdk.APIError, ValueError):
            return None

    def error(self, status: int, body: Any, headers: Any = None) -> ModelError:
        key = "the client's credentials" if self.ready_client else self.key_variable
        address = "the client's address" if self.ready_client else self.address_variable
        templates = {
            401: NP_("failure", "{lead:failure} Authentication failed: check {key}."),
            403: NP_("failure", "{lead:failure} Check that {key} may use this model."),
            404: NP_("failure", "{lead:failure} Check the model's name and {address}."),
        }
        said = partial(english, "failure", key=key, address=address)
        advice = {code: partial(said, template) for code, template in templates.items()}
        return server_error(status, body, headers or {}, advice, self.scrub)

    def scrub(self, text: str) -> str:
        for secret in self._secrets:
            if len(secret) >= 8:  # a shorter one is a dummy, and may be an ordinary word
                text = text.replace(secret, "[key]")
        return text

    @property
    def _secrets(self) -> list[str]:
        headers = [value for name, value in self.headers.items() if _SECRET_HEADER.search(name)]
        own = getattr(self.ready_client, "api_key", None)
        found = (self._fixed_key, self._token, own, *(one.rpartition(" ")[2] for one in headers))
        return [one for one in found if one and isinstance(one, str)]

    @property
    def _fixed_key(self) -> str:
        given = self.api_key if isinstance(self.api_key, str) else ""
        key = (given or os.environ.get(self.key_variable, "")).strip()
        # A gateway may take its key in a header, and the SDK wants one all the same.
        return key or ("unused" if any(map(_SECRET_HEADER.search, self.headers)) else "")

    @property
    def _options(self) -> Json:
        return {"max_retries": 0, "headers": dict(self.headers), "params": dict(self.query)}

    def _checked(self, key: object) -> str:
        variable = self.key_variable
        if not (key and isinstance(key, str)):
            raise ModelError(
                english(
                    "failure",
                    "There is no API key. Set {variable} (to anything, if the server needs none).",
                    variable=variable,
                )
            )
        if not (key.isascii() and key.isprintable()):
            raise ModelError(
                english(
                    "failure",
                    "The API key has a character that no key has. Set {variable} again.",
                    variable=variable,
                )
            )
        return key

    async def _send(
        self, client: Any, path: str, body: Json, assemble: Assemble
    ) -> tuple[Any, bool]:
        import httpx2

        # The SDK is slow to write a long conversation, but a cloud's client has to edit the body.
        given: Json = {"body": body} if self.ready_client else {"content": encoded(body)}
        given["options"] = self._options
        if body.get("stream"):
            kind = self.sdk()[0].AsyncStream[object]
            stream = await client.post(path, cast_to=object, stream=True, stream_cls=kind, **given)
            async with stream:
                if "json" not in stream.response.headers.get("content-type", ""):
                    try:
                        return await assemble(stream), True
                    except SHAPE_ERRORS as error:
                        problem = "The server sent a stream that does not add up to a reply."
                        raise ModelError(problem, retryable=True) from error
                content = await stream.response.aread()  # the server does not stream
        else:
            content = (await client.post(path, cast_to=httpx2.Response, **given)).content
        reply = json.loads(content.decode("utf-8-sig", errors="replace"))
        return (reply[0] if isinstance(reply, list) and reply else reply), False

    async def _client(self) -> Any:
        """Return this event loop's client. A connection belongs to the loop that opened it."""
        if self.ready_client:
            return self.ready_client
        key, place = await self._key(), (asyncio.get_running_loop(), self.address)
        if place not in self._clients:
            sdk, kind = self.sdk()
            # openai 2 uses httpx2 only when asked to.
            http = getattr(sdk, "DefaultAsyncHttpx2Client", sdk.DefaultAsyncHttpxClient)()
            client = kind(base_url=place[1], api_key=key, timeout=self.timeout, http_client=http)
            for other in list(self._clients):  # pruned in place, as other threads add to it
                if other[0].is_closed():
                    self._clients.pop(other, None)
            self._clients[place] = client, (closing := _closed_with_its_loop(client))
            await anext(closing)
        client = self._clients[place][0]
        return client if client.api_key == key else client.with_options(api_key=key)

    async def _key(self) -> str:
        if not callable(self.api_key):
            return self._checked(self._fixed_key)
        try:
            token = await in_thread(self.api_key)
            token = await token if inspect.isawaitable(token) else token
        except Exception as error:
            problem = f"The api_key function failed: {describe_error(error)}"
            raise ModelError(problem, retryable=True) from None
        self._token = self._checked(token)
        return self._token


async def _closed_with_its_loop(client: Any) -> AsyncIterator[None]:
    """Hold a client. An event loop ends its async generators while it can still run them."""
    try:
        yield
    finally:
        await client.close()
