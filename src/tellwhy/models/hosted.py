"""What the hosted adapters share: their settings, rendering a history, and one attempt."""

import base64
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

from tellwhy.errors import ModelError, UsageError
from tellwhy.events.messages import (
    MEDIA_TYPES,
    AssistantMessage,
    Attachment,
    Message,
    size_of,
    wire_id,
)
from tellwhy.events.model_protocol import ProposedCall, Reply, Request
from tellwhy.models import answer_why, prompt
from tellwhy.models.connection import SHAPE_ERRORS, Connection, Key
from tellwhy.models.prices import Prices
from tellwhy.models.server_errors import Refused
from tellwhy.text.display import clip, did_you_mean
from tellwhy.text.json_repair import DEEPEST_REPLY, check_depth
from tellwhy.text.json_text import Json, as_text, dumps, encodable, rough_tokens
from tellwhy.text.placeholders import each_text

_RESERVED = {"messages", "input", "tools", "system", "stream"}
_CALL_ID = re.compile(r"[\w-]{1,64}", re.ASCII)


class HostedModel(ABC):
    """A model behind a server.

    Args:
        api_key: A key, or a function, sync or async, that gives a token for each request.
        headers: Sent with each request, and never recorded.
        client: A ready async client of the official SDK, such as that for a cloud.
        context_window: In tokens, where the price list does not know it.
        price: US dollars for a million tokens: `input`, `output`, and if they differ from
            `input`, `cache_read` and `cache_write`.
        settings: Such as `temperature=0`. They go into every request as they are.
    """

    _provider: ClassVar[str]  # as the price list and the variables name it
    _prefix: ClassVar[str]  # of its name
    _path: ClassVar[str]
    _history: ClassVar[str] = "messages"  # the key of a request's body that holds it
    # The fields that we add unasked, each with a pattern that matches a server's refusal of it.
    _extras: ClassVar[dict[str, str]]
    _reasoning_refusal: ClassVar[str] = ""  # the pattern for reasoning that is sent back

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: Key | None = None,
        timeout: float = 600,
        headers: Mapping[str, str] | None = None,
        client: Any = None,
        context_window: int | None = None,
        price: Mapping[str, float] | None = None,
        **settings: Any,
    ) -> None:
        if context_window is not None and (type(context_window) is not int or context_window < 1):
            raise UsageError(f"context_window is a number of tokens, not {context_window!r}.")
        self.name = f"{self._prefix}:{model}"
        self.context_window = context_window
        self._model = model
        self._prices = Prices(model, self._provider, price)
        self._connection = Connection(
            self._sdk,
            f"{self._provider.upper()}_BASE_URL",
            f"{self._provider.upper()}_API_KEY",
            base_url,
            api_key,
            timeout,
            {**(settings.pop("extra_headers", None) or {}), **(headers or {})},
            settings.pop("extra_query", None) or {},
            client,
        )
        unchecked = settings.pop("extra_body", None) or {}
        self._settings: Json = settings | unchecked
        if clash := _RESERVED & self._settings.keys():
            raise UsageError(f"tellwhy sets `{min(clash)}` itself. Leave it out.")
        if settings:
            self._check_settings(settings)
        self._refused: set[str] = set()  # of the extras

    @property
    def media_types(self) -> Collection[str]:
        """The types of file that it can be shown."""
        return MEDIA_TYPES

    @staticmethod
    @abstractmethod
    def _sdk() -> tuple[ModuleType, Any]:
        """Import the SDK, and return it with its async client class."""

    @abstractmethod
    def _check_settings(self, names: Collection[str]) -> None: ...

    @abstractmethod
    def _render_body(self, request: Request) -> Json:
        """Return the request's body, with nothing of the conversation in its history yet."""

    @abstractmethod
    def _render_message(self, message: Message, request: Request, reasoning: bool) -> Any: ...

    @abstractmethod
    def _join(self, messages: list[Any]) -> list[Json]:
        """Make the history of what `_render_message` gave."""

    @abstractmethod
    async def _assemble(self, request: Request, chunks: AsyncIterable[Any]) -> Json:
        """Join a stream into the reply that an unstreamed request would have got."""

    @abstractmethod
    def _parse_reply(self, reply: Json, request: Request, rendered: Json, url: str) -> Reply: ...

    def _reasoning_from(self, request: Request, body: Json) -> int:
        """Return the first message whose reasoning is sent back."""
        return 0

    def render(self, request: Request) -> Json:
        self._connection.check()  # with no key nothing is sent, so nothing is recorded as sent
        body: Json = _sendable(self._render_body(request))
        first = self._reasoning_from(request, body)
        history = self._render_history(request, request.messages, first)
        return body | {self._history: body[self._history] + history}

    async def send(self, request: Request, rendered: Json) -> Reply:
        body = _with_files(rendered, request.files) if request.files else rendered
        connection, stream = self._connection, None
        if request.on_text and answer_why.is_wanted(request):
            stream = answer_why.StreamFilter(request, request.on_text)
        filtered = replace(request, on_text=stream.feed) if stream else request
        assemble = partial(self._assemble, filtered)
        try:
            reply, url, streamed = await connection.post(self._path, body, assemble)
        except Refused as error:
            if not self._drop_refused(error.said, request, rendered):
                raise
            raise ModelError(str(error), retryable=True, retry_after=0) from None
        try:
            check_depth(reply, DEEPEST_REPLY)
        except ValueError as error:
            raise ModelError(f"The reply cannot be recorded: {error}.") from None
        if reply.get("error"):
            raise connection.error(200, reply)
        try:
            parsed = self._parse_reply(reply, request, rendered, url)
        except SHAPE_ERRORS as error:
            shown = clip(connection.scrub(as_text(reply)), 200)
            raise ModelError(f"The server sent no usable reply: {shown}", retryable=True) from error
        if filtered.on_text and parsed.text and not streamed:
            filtered.on_text(parsed.text)
        if stream:
            stream.close()
        usage = parsed.usage
        usage.context_window = self.context_window or usage.context_window
        usage.explain_tokens = prompt.explanation_tokens(request)
        usage.uncounted_tokens = _uncounted(request, usage.input_tokens)
        return replace(parsed, calls=[*_with_usable_ids(parsed, request)])

    def _render_history(
        self, request: Request, messages: Sequence[Message], first: int
    ) -> list[Json]:
        """Render messages. Each remembers its form, as a long history is sent at every step."""
        forms = []
        for at, message in enumerate(messages):
            cached, reasoning = message.rendered, at >= first
            if not (cached and cached[0] is self and cached[1] == reasoning):
                form = _sendable(self._render_message(message, request, reasoning))
                cached = message.rendered = self, reasoning, form
            forms.append(cached[2])
        return self._join(forms)

    def _own_state(self, message: Message) -> Json:
        """Return what this model left in a message for itself. No other's reasoning is sent."""
        if isinstance(message, AssistantMessage) and message.model == self.name:
            return message.opaque or {}
        return {}

    def _wants(self, extra: str) -> bool:
        return extra not in self._refused and extra not in self._settings

    def _drop_refused(self, refusal: str, request: Request, sent: Json) -> bool:
        """Leave out a refused field that we added unasked. Return whether to try again."""
        pattern = self._reasoning_refusal
        if pattern and request.with_reasoning and re.search(pattern, refusal, re.IGNORECASE):
            request.with_reasoning = False
            return True
        for extra, words in self._extras.items():
            if re.search(words, refusal, re.IGNORECASE):
                before = self._refused  # may have it already, from a concurrent request
                self._refused = before | {extra}
                if self.render(request) != sent:
                    return True
                self._refused = before
        return False

    def _text_and_files(self, message: Message) -> tuple[str, list[Attachment]]:
        """Return a message's text, noting each file of an unsupported type, and the rest."""
        if isinstance(message, AssistantMessage):
            return answer_why.joined(message.text, message.why), []
        if not message.files:
            return message.text, []
        unseen = (one for one in message.files if one.media_type not in self.media_types)
        notes = [f"{one} cannot be shown to you." for one in unseen]
        seen = [one for one in message.files if one.media_type in self.media_types]
        return "\n".join([message.text, *notes]), seen

    def _unknown_settings(self, names: Collection[str], known: Collection[str]) -> str | None:
        if not (unknown := [name for name in names if name not in known]):
            return None
        return (
            f"{self.name}: this API has no setting {unknown[0]}.{did_you_mean(unknown[0], known)} "
            "Give a server's own in extra_body={...}."
        )

    def _warn_of_settings(self, names: Collection[str], known: Collection[str]) -> None:
        """Only warn, since a released model class passes any setting on."""
        if problem := self._unknown_settings(names, known):
            logging.getLogger("tellwhy").warning("%s", problem)


def call_id(message: Message, id: str, request: Request) -> str:
    """Return one of our ids as it will stay in later turns, so that a cached prefix lasts."""
    return id if message.run or not request.turn_id else wire_id(request.turn_id, id)


def content_marker(file: Attachment) -> str:
    """Return the marker that is recorded for a file's content. `send` puts the content there."""
    return _marker(file.digest)


def data_url(file: Attachment) -> str:
    return f"data:{file.media_type};base64,{content_marker(file)}"


def pdf_name(file: Attachment) -> str:
    return file.name if file.name.lower().endswith(".pdf") else f"{file.name or 'document'}.pdf"


def _marker(digest: str) -> str:
    return f"[the file with the SHA-256 {digest}]"


def _with_files(rendered: Json, files: Mapping[str, bytes]) -> Json:
    contents = {_marker(digest): data for digest, data in files.items()}

    def filled(text: str) -> str:
        start, comma, marker = text.rpartition(",") if text.startswith("data:") else ("", "", text)
        if marker not in contents:
            return text
        return start + comma + base64.b64encode(contents[marker]).decode()

    body: Json = each_text(rendered, filled)
    return body


def _with_usable_ids(reply: Reply, request: Request) -> Iterator[ProposedCall]:
    """Keep a provider's id for a call only if no other has it, and any provider would take it."""
    if not any(call.id for call in reply.calls):  # spares a pass over the history
        yield from reply.calls
        return
    said = (one.calls for one in request.messages if isinstance(one, AssistantMessage))
    taken = {call.provider_id for calls in said for call in calls}
    for call in reply.calls:
        is_usable = isinstance(call.id, str) and _CALL_ID.fullmatch(call.id)
        yield call if is_usable and call.id not in taken else replace(call, id=None)
        taken.add(call.id if is_usable else None)


def _uncounted(request: Request, counted: int | None) -> int | None:
    """Estimate what a server has dropped, if it counts under a third of what it was sent."""
    if not counted:
        return None
    sent = rough_tokens(request.instructions) + sum(map(size_of, request.messages))
    return sent - counted if counted > 500 and sent > 3 * counted else None


def _sendable(value: Any) -> Any:
    """Replace what providers reject: NaN, and half a surrogate pair, escaped or not."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return _sendable(json.loads(dumps(value)))
    return value if (clean := encodable(text)) == text else json.loads(clean)
