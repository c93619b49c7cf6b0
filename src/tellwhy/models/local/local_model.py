"""The local model as the loop sees it. Its engine is imported and loaded on first use."""

import asyncio
import dataclasses
import threading
from typing import TYPE_CHECKING

from tellwhy.errors import ModelError
from tellwhy.events.messages import AssistantMessage
from tellwhy.events.model_protocol import Reply, Request, Usage
from tellwhy.models.local.plain_prompt import transcript
from tellwhy.text.json_text import Json
from tellwhy.threads import Lock, in_thread

if TYPE_CHECKING:
    from tellwhy.models.local.llama_engine import Engine

DEFAULT = "HuggingFaceTB/SmolLM3-3B"

_engines: dict[str, "Engine"] = {}  # agents that name the same weights share their gigabytes
_loading = Lock()


class LocalModel:
    def __init__(self, source: str | None) -> None:
        self._source = source or DEFAULT
        self.name = f"local:{self._source}"

    def render(self, request: Request) -> Json:
        return {"prompt": transcript(request)}

    async def send(self, request: Request, rendered: Json) -> Reply:
        loop, stop, on_text = asyncio.get_running_loop(), threading.Event(), request.on_text
        if on_text:

            def from_engine_thread(text: str) -> None:
                loop.call_soon_threadsafe(on_text, text)

            request = dataclasses.replace(request, on_text=from_engine_thread)
        try:
            return await in_thread(lambda: self._decide(request, rendered["prompt"], stop))
        finally:
            stop.set()

    async def score(self, request: Request, decision: AssistantMessage) -> tuple[float, Usage]:
        return await in_thread(lambda: self._score(request, decision))

    def _score(self, request: Request, decision: AssistantMessage) -> tuple[float, Usage]:
        engine = self._engine()
        from tellwhy.models.local.likelihood import log_likelihood

        with engine.lock:
            read = len(engine.tokenize(transcript(request)))
            return log_likelihood(engine, request, decision), Usage(read, 0, 0)

    def _decide(self, request: Request, prompt: str, stop: threading.Event) -> Reply:
        engine = self._engine()
        from tellwhy.models.local.decide import Decider

        with engine.lock:
            return Decider(engine, request, prompt, stop).decide()

    def _engine(self) -> "Engine":
        try:
            from tellwhy.models.local.find_weights import find_weights
            from tellwhy.models.local.llama_engine import Engine
            from tellwhy.weights.hub import cache_folder
        except ImportError as error:
            raise ModelError(
                f"Its engine is missing ({error}). Install tellwhy with the extra [local], "
                "or name a hosted model with --model or TELLWHY_MODEL."
            ) from None
        with _loading:
            if self._source not in _engines or _engines[self._source].inherited:
                _engines[self._source] = Engine(
                    find_weights(self._source), cache_folder() / "prompts"
                )
        return _engines[self._source]
