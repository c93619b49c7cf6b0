"""What the hosted adapters share: one attempt through the official SDK, and plain errors."""

import asyncio
import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable
from dataclasses import replace
from email.utils import parsedate_to_datetime
from types import ModuleType
from typing import Any, ClassVar
from urllib.parse import urlsplit

from tellwhy.errors import ModelError, UsageError
from tellwhy.events.messages import Message
from tellwhy.events.model_protocol import Reply, Request
from tellwhy.models import prompt
from tellwhy.text import known_secrets
from tellwhy.text.display import clip, describe_error
from tellwhy.text.json_repair import DEEPEST_REPLY, check_depth
from tellwhy.text.json_text import Json, as_text, dumps, encodable, encoded

_RESERVED = {"messages", "tools", "system", "stream"}
_SHAPE_ERRORS = (AttributeError, LookupError, TypeError)
_TRANSIENT_TYPES = ("overloaded", "rate_limit", "server_error", "api_error", "timeout")


class HostedModel(ABC):
    """`settings`, such as `temperature=0`, go into every request as they are."""

    _provider: ClassVar[str]
    _path: ClassVar[str]

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float = 600,
        **settings: Any,
    ) -> None:
        if clash := _RESERVED & settings.keys():
            raise UsageError(f"tellwhy sets `{min(clash)}` itself. Leave it out.")
        self.name = f"{self._provider}:{model}"
        self._model = model
        self._base_url = base_url
        self._api_key = api_key
        known_secrets.note(api_key)
        self._timeout = timeout
        self._settings = settings
        self._clients: dict[tuple[asyncio.AbstractEventLoop, str | None, str], Any] = {}

    @abstractmethod
    def _sdk(self) -> tuple[ModuleType, Any]:
        """Import the SDK, and return it with its async client class."""

    @abstractmethod
    def _render_body(self, request: Request) -> Json:
        """Return the request's body, with nothing of the conversation in `messages` yet."""

    @abstractmethod
    def _render_message(self, message: Message) -> Any: ...

    def _join_messages(self, messages: list[Any]) -> list[Any]:
        return messages

    @abstractmethod
    async def _assemble(self, chunks: AsyncIterable[Any], request: Request) -> Json:
        """Join a stream into the reply that an unstreamed request would have got."""

    @abstractmethod
    def _parse_reply(self, reply: Json, request: Request, url: str) -> Reply: ...

    def render(self, request: Request) -> Json:
        self._key()  # with no key nothing is sent, so nothing is recorded as sent
        for message in request.messages:
            if not message.rendered or message.rendered[0] is not self:
                message.rendered = self, _sendable(self._render_message(message))
        body: Json = _sendable(self._render_body(request))
        messages = self._join_messages([message.rendered[1] for message in request.messages])
        return body | {"messages": body["messages"] + messages}

    async def send(self, request: Request, rendered: Json) -> Reply:
        import httpx2

        sdk, _ = self._sdk()
        client = self._client()
        url = str(client.base_url.copy_with(userinfo=b"", query=None)).rstrip("/")
        try:
            reply, streamed = await self._post(client, request, rendered)
        except sdk.APIStatusError as error:
            raise self._server_error(
                error.status_code, error.body, error.response.headers
            ) from None
        except (sdk.APIConnectionError, httpx2.HTTPError) as error:
            problem = describe_error(error.__cause__ or error).rstrip(".")
            advice = f"Check that the server is running, and {self._variable('BASE_URL')}."
            message = f"Cannot reach {url} ({problem}). {advice}"
            raise ModelError(self._without_key(message), retryable=True) from None
        except sdk.APIError as error:  # sent in the middle of a stream
            raise self._server_error(200, error.body, {}) from None
        except (json.JSONDecodeError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            message = f"The reply from {url} is not JSON. Check {self._variable('BASE_URL')}."
            raise ModelError(message, retryable=True)
        try:
            check_depth(reply, DEEPEST_REPLY)
        except ValueError as error:
            raise ModelError(f"The reply cannot be recorded: {error}.") from None
        if reply.get("error"):
            raise self._server_error(200, reply, {})
        try:
            parsed = self._parse_reply(reply, request, url)
        except _SHAPE_ERRORS as error:
            shown = self._without_key(clip(as_text(reply), 200))
            raise ModelError(f"The server sent no usable reply: {shown}", retryable=True) from error
        if request.on_text and parsed.text and not streamed:
            request.on_text(parsed.text)
        usage = replace(parsed.usage, explain_tokens=prompt.explanation_tokens(request))
        return replace(parsed, usage=usage)

    async def _post(self, client: Any, request: Request, rendered: Json) -> tuple[Any, bool]:
        """Return the reply, and whether it came as a stream."""
        import httpx2

        sdk, _ = self._sdk()
        body = encoded(rendered)  # the SDK is slow to write a long conversation
        if request.on_text:
            stream = await client.post(
                self._path,
                content=body,
                cast_to=object,
                stream=True,
                stream_cls=sdk.AsyncStream[object],
            )
            async with stream:
                if "json" not in stream.response.headers.get("content-type", ""):
                    try:
                        return await self._assemble(stream, request), True
                    except _SHAPE_ERRORS as error:
                        problem = "The server sent a stream that does not add up to a reply."
                        raise ModelError(problem, retryable=True) from error
                content = await stream.response.aread()  # the server does not stream
        else:
            content = (await client.post(self._path, content=body, cast_to=httpx2.Response)).content
        reply = json.loads(content.decode("utf-8-sig", errors="replace"))
        return (reply[0] if isinstance(reply, list) and reply else reply), False

    def _client(self) -> Any:
        """Return this event loop's client. A connection belongs to the loop that opened it."""
        loop, address, key = asyncio.get_running_loop(), self._address(), self._key()
        if (loop, address, key) not in self._clients:
            _, client = self._sdk()
            self._clients = {k: v for k, v in list(self._clients.items()) if not k[0].is_closed()}
            self._clients[loop, address, key] = client(
                base_url=address, api_key=key, timeout=self._timeout, max_retries=0
            )
        return self._clients[loop, address, key]

    def _address(self) -> str | None:
        variable = self._variable("BASE_URL")
        address = (self._base_url or os.environ.get(variable, "")).strip() or None
        if address and urlsplit(address).scheme not in ("http", "https"):
            raise ModelError(
                f"The server's address must begin with http:// or https://. Fix {variable}."
            )
        return address

    def _key(self) -> str:
        variable = self._variable("API_KEY")
        key = (self._api_key or os.environ.get(variable, "")).strip()
        if not key:
            raise ModelError(
                f"There is no API key. Set {variable} (to anything, if the server needs none)."
            )
        if not (key.isascii() and key.isprintable()):
            raise ModelError(f"The API key has a character that no key has. Set {variable} again.")
        return key

    def _variable(self, setting: str) -> str:
        return f"{self._provider.upper()}_{setting}"

    def _without_key(self, text: str) -> str:
        key = self._key()
        return text.replace(key, "[key]") if len(key) >= 8 else text

    def _server_error(self, status: int, body: Any, headers: Any) -> ModelError:
        error = body[0] if isinstance(body, list) and body else body
        error = error.get("error", error) if isinstance(error, dict) else error
        details = error if isinstance(error, dict) else {"message": error}
        code, kind = str(details.get("code")), str(details.get("type"))
        if status == 200 and re.fullmatch("[45][0-9][0-9]", code):
            status = int(code)
        detail = as_text(details.get("message") or error or "")
        detail = "" if detail.lstrip().startswith("<") else clip(self._without_key(detail), 300)

        retryable = status in (408, 409, 429) or status >= 500
        if status == 200:
            retryable = not details.get("type") or any(word in kind for word in _TRANSIENT_TYPES)
        if "insufficient_quota" in (code, kind):
            retryable = False
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry"), retryable)
        wait = _retry_after(headers)
        advice = {
            401: f"Authentication failed: check {self._variable('API_KEY')}.",
            403: f"Check that {self._variable('API_KEY')} may use this model.",
            404: f"Check the model's name and {self._variable('BASE_URL')}.",
        }.get(status, f"It asks to wait {wait:g} s." if wait else "")
        lead = "The server reported an error" if status == 200 else f"The server answered {status}"
        if detail:
            lead += f": {detail.rstrip('.')}"
        return ModelError(f"{lead}. {advice}".strip(), retryable=retryable, retry_after=wait)


def stream_cut_error() -> ModelError:
    return ModelError("The stream ended before the reply did.", retryable=True)


class StreamedText:
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.last_character = ""  # other than a space

    def __str__(self) -> str:
        """Join the pieces. An emoji may arrive as two halves, each escaped in its own chunk."""
        halves = "".join(self.pieces).encode("utf-16-le", "surrogatepass")
        return halves.decode("utf-16-le", "surrogatepass")


def append_delta(target: Json, key: str, piece: Any) -> None:
    """Add a streamed piece to `target[key]`. Text is joined once, by `join_deltas`."""
    old = target.get(key)
    if isinstance(piece, str) and (piece or old is None):
        if not isinstance(old, StreamedText):
            target[key] = StreamedText()
            if isinstance(old, str):
                target[key].pieces.append(old)
        target[key].pieces.append(piece)
        target[key].last_character = piece.rstrip()[-1:] or target[key].last_character
    elif isinstance(old, list) and isinstance(piece, list):
        old += piece
    elif piece or (old is None and piece is not None):
        target[key] = piece


def join_deltas(target: Json) -> Json:
    return {key: str(one) if isinstance(one, StreamedText) else one for key, one in target.items()}


def _sendable(value: Any) -> Any:
    """Replace what providers reject: NaN, and half a surrogate pair, escaped or not."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return _sendable(json.loads(dumps(value)))
    return value if (clean := encodable(text)) == text else json.loads(clean)


def _retry_after(headers: Any) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if (value := headers.get(name)) is None:
            continue
        try:
            seconds = float(value) * unit
        except ValueError:
            try:
                seconds = parsedate_to_datetime(value).timestamp() - time.time()
            except ValueError:
                continue
        if seconds >= 0:
            return seconds
    return None
