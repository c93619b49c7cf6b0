"""Ollama, which speaks Chat Completions but drops in silence what it cannot take."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tellwhy.errors import ContextOverflow, ModelError
from tellwhy.events.messages import IMAGE_TYPES
from tellwhy.events.model_protocol import Reply, Request
from tellwhy.models.connection import Connection
from tellwhy.models.openai_chat import OpenAIModel
from tellwhy.text.json_schema import inlined
from tellwhy.text.json_text import Json, encoded

_REPLY_RESERVE = 256  # tokens
_BARE_HOST = re.compile(r"(?!.*://)([^/]*?)(?::(\d+))?(/.*)?")  # host:port/path, each optional


class _OllamaConnection(Connection):
    @property
    def address(self) -> str:
        url = super().address or ""
        if bare := _BARE_HOST.fullmatch(url):  # with no scheme, Ollama assumes its own port
            host, port, path = bare.groups("")
            url = f"http://{host or '127.0.0.1'}:{port or 11434}{path}"
        return url.rstrip("/").removesuffix("/v1") + "/v1"

    @property
    def _fixed_key(self) -> str:
        return super()._fixed_key or "ollama"


class OllamaModel(OpenAIModel):
    """A model served by Ollama at `OLLAMA_HOST`, which needs no key."""

    _provider = _prefix = "ollama"

    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model, **options)
        self._connection = _OllamaConnection(**vars(self._connection))
        self._connection.address_variable = "OLLAMA_HOST"

    @property
    def media_types(self) -> Collection[str]:
        return IMAGE_TYPES

    def _render_body(self, request: Request) -> Json:
        tools = [replace(tool, parameters=inlined(tool.parameters)) for tool in request.tools]
        return super()._render_body(replace(request, tools=tools))

    async def send(self, request: Request, rendered: Json) -> Reply:
        window = self.context_window or await self._window()
        # Estimate the tokens high while history can still be compacted, and low once it cannot.
        tokens = len(encoded(rendered)) // (3 if request.may_be_cut else 5)
        if window and tokens > window - _REPLY_RESERVE:
            raise ContextOverflow(
                f"The request would not fit into Ollama's context of {window:,} tokens, so it was "
                "not sent. Start Ollama with a larger OLLAMA_CONTEXT_LENGTH.",
                window,
            )
        if any(file.is_image for message in request.messages for file in message.files):
            shown = await self._ask("show", {"model": self._model})
            if "vision" not in shown.get("capabilities", ["vision"]):
                raise ModelError("It cannot read images. Choose a model with vision.")
        reply = await super().send(request, rendered)
        reply.usage.context_window = window
        return reply

    async def _window(self) -> int | None:
        """Ask for the context window, which is set each time the model is loaded."""
        names = self._model.lower(), f"{self._model}:latest".lower()
        for loaded_now in (False, True):
            if not isinstance(loaded := (await self._ask("ps")).get("models"), list):
                return None
            for one in loaded:
                if one.get("name", "").lower() in names:
                    window = one.get("context_length")
                    return window if type(window) is int else None
            if not loaded_now:  # a request with no prompt only loads it
                await self._ask("generate", {"model": self._model, "stream": False})
        return None

    async def _ask(self, what: str, body: Json | None = None) -> Json:
        root = str(self._connection.address).removesuffix("/v1")
        answer = await self._connection.ask(f"{root}/api/{what}", body)
        return answer if isinstance(answer, dict) else {}
