"""Chat Completions, streamed or not, as OpenAI and the servers that imitate it speak it."""

import os
from collections.abc import AsyncIterable
from types import ModuleType
from typing import Any

from tellwhy.errors import ModelError
from tellwhy.events.event import without_empty
from tellwhy.events.messages import AssistantMessage, Message, ToolResult
from tellwhy.events.model_protocol import ProposedCall, Reply, Request, Usage
from tellwhy.models import inline_tags, prompt
from tellwhy.models.http import (
    HostedModel,
    StreamedText,
    append_delta,
    join_deltas,
    stream_cut_error,
)
from tellwhy.models.logprobs import from_logprobs
from tellwhy.models.prices import price_usage, token_count
from tellwhy.text.json_text import Json, dumps

# Gemini rejects a call without its signature, and accepts this for one made by another model.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
# Where DeepSeek, vLLM and OpenRouter put reasoning that must come back to them.
_REASONING = ("reasoning_content", "reasoning", "reasoning_details")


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

    def _render_body(self, request: Request) -> Json:
        system = {"role": "system", "content": prompt.system_prompt(request)}
        tools = [
            {
                "type": "function",
                "function": {
                    "name": prompt.wire_name(tool.name),
                    "description": prompt.description(tool),
                    "parameters": prompt.parameters(tool, request.explain),
                },
            }
            for tool in request.tools
        ]
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return {
            "model": self._model,
            "messages": [system],
            **without_empty(tools=tools),
            **(streaming if request.on_text else {}),
            **({"temperature": 0} if request.steady and self._has_temperature else {}),
            **self._settings,
        }

    async def send(self, request: Request, rendered: Json) -> Reply:
        """Send a request, and stop setting a temperature if it is refused.

        Reasoning models refuse any, and no list of them stays right.
        """
        try:
            return await super().send(request, rendered)
        except ModelError as error:
            ours = "temperature" in rendered and "temperature" not in self._settings
            if not (ours and "temperature" in str(error).lower()):
                raise
            self._has_temperature = False
            raise ModelError(str(error), retryable=True, retry_after=0) from None

    def _render_message(self, message: Message) -> Json:
        if isinstance(message, ToolResult):
            return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
        if not isinstance(message, AssistantMessage):
            return {"role": "user", "content": message.text}
        own = message.model == self.name  # only its own reasoning goes back to a model
        calls: list[Json] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": prompt.wire_name(call.tool),
                    "arguments": dumps(prompt.arguments(call), spaced=True),
                },
                **(call.opaque if own and call.opaque else {}),
            }
            for call in message.calls
        ]
        if calls and not own and "gemini" in self._model:
            calls[0] |= _UNSIGNED
        reasoning = message.opaque if own and message.opaque else {}
        return {
            "role": "assistant",
            "content": message.text or None,
            **without_empty(tool_calls=calls),
            **reasoning,
        }

    async def _assemble(self, chunks: AsyncIterable[Any], request: Request) -> Json:
        assert request.on_text
        return await assemble(chunks, inline_tags.TextGate(request.on_text))

    def _parse_reply(self, reply: Json, request: Request, url: str) -> Reply:
        choice = reply["choices"][0]
        finish = choice.get("finish_reason")
        if choice.get("error") or finish in ("error", "insufficient_system_resource"):
            raise self._server_error(200, choice.get("error") or f"it finished with {finish}", {})
        message = choice["message"]
        text = inline_tags.without_thinking(_text_of(message.get("content")))
        legacy = [message["function_call"]] if message.get("function_call") else []
        entries = message.get("tool_calls") or legacy
        calls = [
            _parse_call(entry, request, cut=finish == "length" and entry is entries[-1])
            for entry in entries
        ]
        repairs = []
        if not calls and request.tools:
            text, tagged = inline_tags.take_calls(text)
            calls = [
                ProposedCall(
                    prompt.original_name(call.tool, request.tools), call.arguments, call.cut
                )
                for call in tagged
            ]
            if calls:
                repairs.append("took the calls out of the reply's text")
        refused = message.get("refusal") or finish == "content_filter"
        return Reply(
            text=_text_of(message.get("refusal")) or text,
            calls=calls,
            finish="refused" if refused else "length" if finish == "length" else "stop",
            usage=self._usage(reply.get("usage"), url),
            explanation=from_logprobs(choice.get("logprobs"), calls),
            opaque={key: message[key] for key in _REASONING if message.get(key) is not None},
            repairs=repairs,
            raw=reply,
        )

    def _usage(self, usage: Any, url: str) -> Usage:
        return price_usage(
            self._model,
            url,
            self._provider if self._provider == "openai" else None,
            input_tokens=token_count(usage, "prompt_tokens"),
            output_tokens=token_count(usage, "completion_tokens"),
            cache_read_tokens=token_count(usage, "prompt_tokens_details", "cached_tokens"),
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


async def assemble(chunks: AsyncIterable[Any], gate: inline_tags.TextGate) -> Json:
    message: Json = {"role": "assistant"}
    choice: Json = {}
    reply: Json = {}
    calls = _StreamedCalls()
    async for chunk in chunks:
        reply |= {key: value for key, value in chunk.items() if value}
        if not chunk.get("choices"):
            continue
        part = chunk["choices"][0]
        choice |= {key: part[key] for key in ("finish_reason", "error") if part.get(key)}
        if isinstance(odds := part.get("logprobs"), dict):
            choice.setdefault("logprobs", {"content": []})["content"] += odds.get("content") or ()
        delta = part.get("delta") or {}
        if text := _text_of(delta.get("content")):
            gate.feed(text)
            append_delta(message, "content", text)
        for key in (*_REASONING, "refusal"):
            append_delta(message, key, delta.get(key))
        legacy = [{"function": delta["function_call"]}] if delta.get("function_call") else []
        for piece in delta.get("tool_calls") or legacy:
            calls.add(piece)
    if "finish_reason" not in choice:
        raise stream_cut_error()
    gate.close()
    if calls.made:
        message["tool_calls"] = [
            one | {"function": join_deltas(one["function"])} for one in calls.made
        ]
    return reply | {"choices": [{"message": join_deltas(message)} | choice]}


def _parse_call(entry: Json, request: Request, *, cut: bool) -> ProposedCall:
    function = entry.get("function") or entry  # llama.cpp has sent calls with no wrapper
    return ProposedCall(
        prompt.original_name(str(function.get("name") or ""), request.tools),
        function.get("arguments"),
        cut=cut,
        opaque=without_empty(extra_content=entry.get("extra_content")),
    )


def _text_of(content: Any) -> str:
    """Return the text of content, which is a string or a list of parts."""
    if isinstance(content, list):
        return "".join(map(_text_of, content))
    if isinstance(content, dict):
        is_text = content.get("type", "text") in ("text", "output_text")
        return _text_of(content.get("text")) if is_text else ""
    return "" if content is None else str(content)


class _StreamedCalls:
    def __init__(self) -> None:
        self.made: list[Json] = []
        self._open: dict[Any, Json] = {}

    def add(self, piece: Json) -> None:
        function = piece.get("function") or piece
        call = self._open.get(piece.get("index"))
        if call is None or _begins_another(call, piece, function):
            call = self._open[piece.get("index")] = {"type": "function", "function": {}}
            self.made.append(call)
        call |= {key: piece[key] for key in ("id", "extra_content") if piece.get(key)}
        name = call["function"].get("name", "")
        if (more := _text_of(function.get("name"))) != name and more:  # some servers repeat it
            call["function"]["name"] = name + more
        append_delta(call["function"], "arguments", function.get("arguments"))


def _begins_another(call: Json, piece: Json, function: Json) -> bool:
    """Tell whether a piece begins a new call. Some servers give all one index, or none."""
    if not (function.get("name") and call["function"].get("name")):
        return False
    if piece.get("id") and piece["id"] != call.get("id"):
        return True
    so_far, added = call["function"].get("arguments"), function.get("arguments")
    closed = (
        so_far.last_character == "}"
        if isinstance(so_far, StreamedText)
        else isinstance(so_far, dict)
    )
    opens = isinstance(added, dict) or str(added).lstrip().startswith("{")
    return closed and (opens or function["name"] != call["function"]["name"])
