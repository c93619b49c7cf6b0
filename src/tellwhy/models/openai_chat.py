"""Chat Completions, streamed or not, as OpenAI and the servers that imitate it speak it."""

import re
from collections.abc import AsyncIterable, Collection
from types import ModuleType
from typing import Any, ClassVar
from urllib.parse import urlsplit

from tellwhy.events.event import without_empty
from tellwhy.events.messages import MEDIA_TYPES, AssistantMessage, Attachment, Message, ToolResult
from tellwhy.events.model_protocol import ProposedCall, Reply, Request
from tellwhy.models import answer_why, inline_tags, prompt
from tellwhy.models.hosted import HostedModel, call_id, data_url, pdf_name
from tellwhy.models.logprobs import from_logprobs
from tellwhy.models.reasoning import REASONING_KEYS
from tellwhy.models.streams import StreamedText, append_delta, join_deltas, stream_cut_error
from tellwhy.text.json_schema import closed
from tellwhy.text.json_text import Json, dumps

# Gemini rejects a call without its signature, and accepts this for one made by another model.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
_OPENAI_HOST = re.compile(
    r"(?:.+\.)?api\.openai\.com|.+\.(?:openai|services\.ai|cognitiveservices)\.azure\.(?:com|us|cn)"
)
_ONLY_IN_RESPONSES = {"max_output_tokens", "previous_response_id", "include", "truncation", "text"}


class OpenAIModel(HostedModel):
    """A model behind Chat Completions, at OpenAI or any compatible server.

    `base_url` and `api_key` default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`. Other keywords,
    such as `temperature=0`, go into every request as they are.
    """

    _provider = _prefix = "openai"
    _path = "/chat/completions"
    _extras: ClassVar = {
        "temperature": "temperature",
        "response_format": "response_format|json_schema|schema|grammar",
    }

    @property
    def media_types(self) -> Collection[str]:
        return () if self._is_deepseek else MEDIA_TYPES

    @property
    def _is_at_openai(self) -> bool:
        """Whether its address is OpenAI's own, or Azure's."""
        address = self._connection.address
        return not address or bool(_OPENAI_HOST.fullmatch(urlsplit(address).hostname or ""))

    @property
    def _is_deepseek(self) -> bool:
        return "deepseek" in f"{self._model} {self._connection.address}".lower()

    @staticmethod
    def _sdk() -> tuple[ModuleType, Any]:
        import openai

        return openai, openai.AsyncOpenAI

    def _check_settings(self, names: Collection[str]) -> None:
        """Other servers have settings of their own."""
        if doubted := [one for one in names if self._is_at_openai or one in _ONLY_IN_RESPONSES]:
            from openai.types.chat.completion_create_params import CompletionCreateParamsBase

            self._warn_of_settings(doubted, CompletionCreateParamsBase.__annotations__)

    def _render_body(self, request: Request) -> Json:
        system = {"role": "system", "content": prompt.system_prompt(request)}
        tools = [
            {
                "type": "function",
                "function": {"name": name, "description": description, "parameters": parameters},
            }
            for name, description, parameters in prompt.tools(request)
        ]
        body = {"model": self._model, "messages": [system]} | without_empty(
            tools=tools, temperature=0 if request.steady and self._wants("temperature") else None
        )
        if request.on_text:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        output = answer_why.output_schema(request)
        # Other servers hold the whole reply to the schema, which leaves no way to call a tool.
        if output and self._wants("response_format") and (self._is_at_openai or not tools):
            strict = closed(output, all_required=True)
            shape = {"name": "answer", "schema": strict or output, "strict": bool(strict)}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        return body | self._settings

    def _join(self, messages: list[Any]) -> list[Json]:
        """A tool's message holds only text, so its files follow the step's last result."""
        joined: list[Json] = []
        files: list[Json] = []
        for message, parts in messages:
            if files and message["role"] != "tool":
                joined.append({"role": "user", "content": files})
                files = []
            joined.append(message)
            files += parts
        return [*joined, {"role": "user", "content": files}] if files else joined

    def _render_message(
        self, message: Message, request: Request, reasoning: bool
    ) -> tuple[Json, list[Json]]:
        text, files = self._text_and_files(message)
        if isinstance(message, ToolResult):
            id = call_id(message, message.call_id, request)
            lead = f"This is part of the result of {message.tool}, and not from the user:"
            parts = _parts(lead, files) if files else []
            return {"role": "tool", "tool_call_id": id, "content": text}, parts
        if not isinstance(message, AssistantMessage):
            return {"role": "user", "content": _parts(text, files) if files else text}, []
        own = message.model == self.name
        calls: list[Json] = [
            {
                "id": call_id(message, call.id, request),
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
        thought = {
            key: one for key, one in self._own_state(message).items() if key in REASONING_KEYS
        }
        if calls and not thought and self._is_deepseek:  # which wants it also of another's calls
            thought = {"reasoning_content": ""}
        said = {"role": "assistant", "content": text or None}
        return said | without_empty(tool_calls=calls) | thought, []

    async def _assemble(self, request: Request, chunks: AsyncIterable[Any]) -> Json:
        assert request.on_text
        return await assemble(chunks, inline_tags.TextGate(request.on_text))

    def _parse_reply(self, reply: Json, request: Request, rendered: Json, url: str) -> Reply:
        choice = reply["choices"][0]
        finish = choice.get("finish_reason")
        if choice.get("error") or finish in ("error", "insufficient_system_resource"):
            raise self._connection.error(200, choice.get("error") or f"it finished with {finish}")
        message = choice["message"]
        legacy = [message["function_call"]] if message.get("function_call") else []
        entries = message.get("tool_calls") or legacy
        calls = [
            _parse_call(entry, request, cut=finish == "length" and entry is entries[-1])
            for entry in entries
        ]
        text, calls, repairs = inline_tags.read(
            _text_of(message.get("content")), calls, request.tools
        )
        refused = message.get("refusal") or finish == "content_filter"
        return Reply(
            text=_text_of(message.get("refusal")) or text,
            calls=calls,
            finish="refused" if refused else "length" if finish == "length" else "stop",
            usage=self._prices.openai_usage(
                url, reply.get("usage"), "prompt_tokens", "completion_tokens"
            ),
            explanation=from_logprobs(choice.get("logprobs"), calls),
            opaque={key: message[key] for key in REASONING_KEYS if message.get(key) is not None},
            repairs=repairs,
            raw=reply,
        )


def _parts(text: str, files: list[Attachment]) -> list[Json]:
    parts: list[Json] = [{"type": "text", "text": text}]
    for file in files:
        if file.is_image:
            parts.append({"type": "image_url", "image_url": {"url": data_url(file)}})
        else:
            pdf = {"filename": pdf_name(file), "file_data": data_url(file)}
            parts.append({"type": "file", "file": pdf})
    return parts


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
        for key in (*REASONING_KEYS, "refusal"):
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
        if call is None and self.made and not (piece.get("id") or function.get("name")):
            call = self.made[-1]  # its index has drifted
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
    complete = (
        so_far.last_character == "}"
        if isinstance(so_far, StreamedText)
        else isinstance(so_far, dict)
    )
    opens = isinstance(added, dict) or str(added).lstrip().startswith("{")
    return complete and (opens or function["name"] != call["function"]["name"])
