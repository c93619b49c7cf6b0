"""Chat Completions, as OpenAI and the many servers that imitate it speak it."""

import os
from collections.abc import AsyncIterable
from types import ModuleType
from typing import Any

from tellwhy.core.errors import ModelError
from tellwhy.core.events import present
from tellwhy.core.jsontext import Json, dumps
from tellwhy.core.messages import AssistantMessage, Message, ToolResult
from tellwhy.core.model import ProposedCall, Reply, Request, Usage
from tellwhy.models.hosted import briefing, tags
from tellwhy.models.hosted.base import HostedModel
from tellwhy.models.hosted.logprobs import from_logprobs
from tellwhy.models.hosted.openai_stream import REASONING, assemble, text_of
from tellwhy.models.hosted.prices import priced, tokens

# Gemini rejects a call without its signature, and accepts this for one made by another model.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


class OpenAIModel(HostedModel):
    """A model behind any OpenAI-compatible server.

    `base_url` and `api_key` default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`. Other keywords,
    such as `temperature=0`, go into every request as they are.
    """

    _provider = "openai"
    _path = "/chat/completions"
    _has_temperature = True

    def _sdk(self) -> tuple[ModuleType, Any]:
        import openai

        return openai, openai.AsyncOpenAI

    def _body(self, request: Request) -> Json:
        system = {"role": "system", "content": briefing.system_prompt(request)}
        tools = [
            {
                "type": "function",
                "function": {
                    "name": briefing.wire_name(tool.name),
                    "description": briefing.description(tool),
                    "parameters": briefing.parameters(tool, request.explain),
                },
            }
            for tool in request.tools
        ]
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return {
            "model": self._model,
            "messages": [system],
            **present(tools=tools),
            **(streaming if request.on_text else {}),
            **({"temperature": 0} if request.steady and self._has_temperature else {}),
            **self._settings,
        }

    async def send(self, request: Request, rendered: Json) -> Reply:
        """Reasoning models refuse any temperature, and no list of them stays right."""
        try:
            return await super().send(request, rendered)
        except ModelError as error:
            ours = "temperature" in rendered and "temperature" not in self._settings
            if not (ours and "temperature" in str(error).lower()):
                raise
            self._has_temperature = False
            raise ModelError(str(error), retryable=True, retry_after=0) from None

    def _message(self, message: Message) -> Json:
        if isinstance(message, ToolResult):
            return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
        if not isinstance(message, AssistantMessage):
            return {"role": "user", "content": message.text}
        own = message.model == self.name
        calls: list[Json] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": briefing.wire_name(call.tool),
                    "arguments": dumps(briefing.arguments(call), spaced=True),
                },
                **((own and call.opaque) or {}),
            }
            for call in message.calls
        ]
        if calls and not own and "gemini" in self._model:
            calls[0] |= _UNSIGNED
        reasoning = (own and message.opaque) or {}
        return {
            "role": "assistant",
            "content": message.text or None,
            **present(tool_calls=calls),
            **reasoning,
        }

    async def _assemble(self, chunks: AsyncIterable[Any], request: Request) -> Json:
        assert request.on_text
        return await assemble(chunks, tags.TextGate(request.on_text))

    def _read(self, reply: Json, request: Request, url: str) -> Reply:
        choice = reply["choices"][0]
        finish = choice.get("finish_reason")
        if choice.get("error") or finish in ("error", "insufficient_system_resource"):
            raise self._refusal(200, choice.get("error") or f"it finished with {finish}", {})
        message = choice["message"]
        text = tags.without_thinking(text_of(message.get("content")))
        legacy = [message["function_call"]] if message.get("function_call") else []
        entries = message.get("tool_calls") or legacy
        calls = [
            _proposed(entry, request, cut=finish == "length" and entry is entries[-1])
            for entry in entries
        ]
        repairs = []
        if not calls and request.tools:
            text, tagged = tags.take_calls(text)
            calls = [
                ProposedCall(briefing.own_name(call.tool, request.tools), call.arguments, call.cut)
                for call in tagged
            ]
            repairs = ["took the calls out of the reply's text"] * bool(calls)
        refused = message.get("refusal") or finish == "content_filter"
        return Reply(
            text=text_of(message.get("refusal")) or text,
            calls=calls,
            finish="refused" if refused else "length" if finish == "length" else "stop",
            usage=self._usage(reply.get("usage"), url),
            explanation=from_logprobs(choice.get("logprobs"), calls),
            opaque={key: message[key] for key in REASONING if message.get(key) is not None},
            repairs=repairs,
            raw=reply,
        )

    def _usage(self, usage: Any, url: str) -> Usage:
        return priced(
            self._model,
            url,
            self._provider if self._provider == "openai" else None,
            input_tokens=tokens(usage, "prompt_tokens"),
            output_tokens=tokens(usage, "completion_tokens"),
            cache_read_tokens=tokens(usage, "prompt_tokens_details", "cached_tokens"),
        )


class OllamaModel(OpenAIModel):
    """A model served by Ollama at `OLLAMA_HOST`, which needs no key."""

    _provider = "ollama"

    def _address(self) -> str:
        host = (self._base_url or os.environ.get("OLLAMA_HOST", "")).strip() or "127.0.0.1"
        if "://" not in host:  # as Ollama reads it: no scheme means its own port
            has_port = host.rpartition(":")[2].rstrip("/").isdigit() and ":" in host
            host = f"http://{host}" if has_port else f"http://{host}:11434"
        return host.rstrip("/").removesuffix("/v1") + "/v1"

    def _key(self) -> str:
        return self._api_key or os.environ.get("OLLAMA_API_KEY") or "ollama"

    def _variable(self, setting: str) -> str:
        return "OLLAMA_HOST" if setting == "BASE_URL" else super()._variable(setting)


def _proposed(entry: Json, request: Request, *, cut: bool) -> ProposedCall:
    function = entry.get("function") or entry  # llama.cpp has sent calls with no wrapper
    return ProposedCall(
        briefing.own_name(str(function.get("name") or ""), request.tools),
        function.get("arguments"),
        cut=cut,
        opaque=present(extra_content=entry.get("extra_content")),
    )
