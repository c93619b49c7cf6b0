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
from tellwhy.models.http import HostedModel, Text, cut_stream, extend, joined
from tellwhy.models.inline_tags import TextGate
from tellwhy.models.logprobs import from_logprobs
from tellwhy.models.prices import priced, tokens
from tellwhy.text.json_text import Json, dumps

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
                    "name": prompt.wire_name(call.tool),
                    "arguments": dumps(prompt.arguments(call), spaced=True),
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
            **without_empty(tool_calls=calls),
            **reasoning,
        }

    async def _assemble(self, chunks: AsyncIterable[Any], request: Request) -> Json:
        assert request.on_text
        return await assemble(chunks, inline_tags.TextGate(request.on_text))

    def _read(self, reply: Json, request: Request, url: str) -> Reply:
        choice = reply["choices"][0]
        finish = choice.get("finish_reason")
        if choice.get("error") or finish in ("error", "insufficient_system_resource"):
            raise self._refusal(200, choice.get("error") or f"it finished with {finish}", {})
        message = choice["message"]
        text = inline_tags.without_thinking(text_of(message.get("content")))
        legacy = [message["function_call"]] if message.get("function_call") else []
        entries = message.get("tool_calls") or legacy
        calls = [
            _proposed(entry, request, cut=finish == "length" and entry is entries[-1])
            for entry in entries
        ]
        repairs = []
        if not calls and request.tools:
            text, tagged = inline_tags.take_calls(text)
            calls = [
                ProposedCall(prompt.own_name(call.tool, request.tools), call.arguments, call.cut)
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
        prompt.own_name(str(function.get("name") or ""), request.tools),
        function.get("arguments"),
        cut=cut,
        opaque=without_empty(extra_content=entry.get("extra_content")),
    )


# Where DeepSeek, vLLM and OpenRouter put reasoning that must come back to them.
REASONING = ("reasoning_content", "reasoning", "reasoning_details")


def text_of(content: Any) -> str:
    """Content is a string, or a list of parts of which some are text."""
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if isinstance(content, dict):
        is_text = content.get("type", "text") in ("text", "output_text")
        return text_of(content.get("text")) if is_text else ""
    return "" if content is None else str(content)


async def assemble(chunks: AsyncIterable[Any], gate: TextGate) -> Json:
    message: Json = {"role": "assistant"}
    choice: Json = {}
    reply: Json = {}
    calls = _Calls()
    async for chunk in chunks:
        reply |= {key: value for key, value in chunk.items() if value}
        for part in (chunk.get("choices") or [])[:1]:
            choice |= {key: part[key] for key in ("finish_reason", "error") if part.get(key)}
            if isinstance(odds := part.get("logprobs"), dict):
                choice.setdefault("logprobs", {"content": []})["content"] += (
                    odds.get("content") or ()
                )
            delta = part.get("delta") or {}
            if text := text_of(delta.get("content")):
                gate.feed(text)
                extend(message, "content", text)
            for key in (*REASONING, "refusal"):
                extend(message, key, delta.get(key))
            legacy = [{"function": delta["function_call"]}] if delta.get("function_call") else []
            for piece in delta.get("tool_calls") or legacy:
                calls.add(piece)
    if "finish_reason" not in choice:
        raise cut_stream()
    gate.close()
    if calls.made:
        message["tool_calls"] = [one | {"function": joined(one["function"])} for one in calls.made]
    return reply | {"choices": [{"message": joined(message)} | choice]}


class _Calls:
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
        if (more := text_of(function.get("name"))) != name and more:  # some servers repeat it
            call["function"]["name"] = name + more
        extend(call["function"], "arguments", function.get("arguments"))


def _begins_another(call: Json, piece: Json, function: Json) -> bool:
    """Some servers give every call the same index, or none."""
    if not (function.get("name") and call["function"].get("name")):
        return False
    if piece.get("id") and piece["id"] != call.get("id"):
        return True
    so_far, added = call["function"].get("arguments"), function.get("arguments")
    closed = so_far.last_sign == "}" if isinstance(so_far, Text) else isinstance(so_far, dict)
    opens = isinstance(added, dict) or str(added).lstrip().startswith("{")
    return closed and (opens or function["name"] != call["function"]["name"])
