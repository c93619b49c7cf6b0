"""OpenAI's Responses API, stateless: each request holds the history, and nothing is stored."""

from collections.abc import AsyncIterable, Collection
from types import ModuleType
from typing import Any, ClassVar, Literal

from tellwhy.errors import ModelError, UsageError
from tellwhy.events.event import without_empty
from tellwhy.events.messages import AssistantMessage, Attachment, Message, ToolResult
from tellwhy.events.model_protocol import ProposedCall, Reply, Request
from tellwhy.models import answer_why, inline_tags, prompt
from tellwhy.models.hosted import HostedModel, call_id, data_url, pdf_name
from tellwhy.models.streams import stream_cut_error
from tellwhy.text.json_schema import closed
from tellwhy.text.json_text import Json, dumps

_IN_CHAT = {
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning={'effort': ...}",
    "response_format": "the agent's output=",
    "verbosity": "text={'verbosity': ...}",
}
_STATEFUL = {"previous_response_id", "conversation", "background"}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class OpenAIResponsesModel(HostedModel):
    """A model behind the Responses API, at OpenAI, Azure or any other address.

    `base_url` and `api_key` default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`. Other keywords,
    such as `reasoning={"effort": "low"}`, go into every request as they are.
    """

    _provider, _prefix = "openai", "openai-responses"
    _path, _history = "/responses", "input"
    _extras: ClassVar = {
        "temperature": "temperature",
        "include": r"\binclude\b|encrypted content is not supported",
        "format": r"text\.format|json_schema|response_format",
    }
    _reasoning_refusal = r"invalid_encrypted_content|encrypted content.*verified|\brs_\w+"

    @staticmethod
    def _sdk() -> tuple[ModuleType, Any]:
        import openai

        return openai, openai.AsyncOpenAI

    def _check_settings(self, names: Collection[str]) -> None:
        from openai.types.responses.response_create_params import ResponseCreateParamsBase

        for name in names:
            if name in _IN_CHAT:
                raise UsageError(f"The Responses API has no setting {name}. Use {_IN_CHAT[name]}.")
            if name in _STATEFUL:
                raise UsageError(f"tellwhy keeps the history itself. Leave {name} out.")
        if problem := self._unknown_settings(names, ResponseCreateParamsBase.__annotations__):
            raise UsageError(problem)

    def _render_body(self, request: Request) -> Json:
        tools = [
            {
                "type": "function",
                "name": name,
                "description": description,
                "parameters": parameters,
                "strict": False,
            }
            for name, description, parameters in prompt.tools(request)
        ]
        # As a message, unlike `instructions`, it is part of the cached prefix.
        told = {"type": "message", "role": "developer", "content": prompt.system_prompt(request)}
        body: Json = {"model": self._model, "input": [told], "store": False} | without_empty(
            tools=tools,
            stream=True if request.on_text else None,
            temperature=0 if request.steady and self._wants("temperature") else None,
            include=["reasoning.encrypted_content"] if self._wants("include") else None,
        )
        body |= self._settings
        output = answer_why.output_schema(request)
        if output and self._wants("format"):
            strict = closed(output, all_required=True)
            shape = {"name": "answer", "schema": strict or output, "strict": bool(strict)}
            body["text"] = {"format": {"type": "json_schema", **shape}} | body.get("text", {})
        return body

    def _reasoning_from(self, request: Request, body: Json) -> int:
        """Once the server has refused earlier reasoning, that stays out."""
        messages = request.messages
        if not request.with_reasoning:
            return len(messages)
        fresh = (
            at
            for at in range(len(messages) - 1, 0, -1)
            if "afresh" in self._own_state(messages[at])
        )
        return next(fresh, 0)

    def _join(self, messages: list[Any]) -> list[Json]:
        return [item for items in messages for item in items]

    def _render_message(self, message: Message, request: Request, reasoning: bool) -> list[Json]:
        text, files = self._text_and_files(message)
        content = [{"type": "input_text", "text": text}, *map(_part, files)] if files else text
        if isinstance(message, ToolResult):
            id = message.provider_id or call_id(message, message.call_id, request)
            return [{"type": "function_call_output", "call_id": id, "output": content}]
        if not isinstance(message, AssistantMessage):
            return [{"type": "message", "role": "user", "content": content}]
        calls = [
            {
                "type": "function_call",
                "call_id": call.provider_id or call_id(message, call.id, request),
                "name": prompt.wire_name(call.tool),
                "arguments": dumps(prompt.arguments(call), spaced=True),
            }
            for call in message.calls
        ]
        said = [{"type": "message", "role": "assistant", "content": text}] if text else []
        # The items go back in their order. Our record has the text and the calls, masked.
        items, pending = [], iter(calls)
        for item in self._own_state(message).get("items", ()):
            if item["type"] == "reasoning":
                if reasoning:
                    items.append(item)
            elif item["type"] == "function_call":
                items.append(next(pending) | (item if reasoning else {}))
            elif said:
                items.append(said.pop() | without_empty(phase=item.get("phase")))
        return [*items, *said, *pending]

    async def _assemble(self, request: Request, chunks: AsyncIterable[Any]) -> Json:
        assert request.on_text
        gate, items = inline_tags.TextGate(request.on_text), []
        async for event in chunks:
            match event.get("type"):
                case "response.output_text.delta":
                    gate.feed(event["delta"])
                case "response.output_item.done":  # only now has reasoning its encrypted part
                    items.append(event["item"])
                case "error":
                    raise self._connection.error(200, event | {"type": event.get("code")})
                case kind if kind in _LAST_EVENTS:
                    gate.close()
                    response: Json = event["response"]
                    whole = response.get("output") or []
                    return response | {"output": items if len(items) >= len(whole) else whole}
        raise stream_cut_error()

    def _parse_reply(self, reply: Json, request: Request, rendered: Json, url: str) -> Reply:
        if reply.get("status") in ("failed", "cancelled", "queued", "in_progress"):
            raise ModelError(f"The server's response is {reply['status']}.", retryable=True)
        output, cause = reply["output"], (reply.get("incomplete_details") or {}).get("reason")
        is_cut = reply.get("status") == "incomplete" and cause != "content_filter"
        parts = [part for item in output if item["type"] == "message" for part in item["content"]]
        refusal = "".join(part["refusal"] for part in parts if part["type"] == "refusal")
        text = "".join(part["text"] for part in parts if part["type"] == "output_text")
        calls = [
            ProposedCall(
                prompt.original_name(str(item.get("name") or ""), request.tools),
                item.get("arguments"),
                cut=is_cut and item is output[-1],
                id=item.get("call_id"),
            )
            for item in output
            if item["type"] == "function_call"
        ]
        text, calls, repairs = inline_tags.read(text, calls, request.tools)
        phases = [item.get("phase") for item in output if item["type"] == "message"]
        finish: Literal["stop", "length", "paused", "refused"] = "stop"
        if refusal or cause == "content_filter":
            finish = "refused"
        elif is_cut:
            finish = "length"
        elif not calls and phases[-1:] == ["commentary"]:
            finish = "paused"
        return Reply(
            text=refusal or text,
            calls=calls,
            finish=finish,
            usage=self._prices.openai_usage(
                url, reply.get("usage"), "input_tokens", "output_tokens"
            ),
            opaque=without_empty(items=_layout(output), afresh=not request.with_reasoning or None),
            repairs=repairs,
            # A response repeats the request's tools, which would be recorded at every step.
            raw={key: one for key, one in reply.items() if key not in ("tools", "text")},
        )


def _layout(output: list[Json]) -> list[Json]:
    """Return what has to go back besides the text and the calls, each in its place."""
    layout = []
    for item in output:
        if item["type"] == "reasoning":
            # With nothing stored, an id alone would be looked up in vain.
            if item.get("encrypted_content") or item.get("content"):
                kept = ("type", "id", "content", "encrypted_content")
                layout.append(without_empty(**{key: item.get(key) for key in kept}))
                layout[-1]["summary"] = item.get("summary") or []
        elif item["type"] == "function_call":
            after_reasoning = any(one["type"] == "reasoning" for one in layout)
            layout.append(
                without_empty(type="function_call", id=item.get("id") if after_reasoning else None)
            )
        elif item["type"] == "message":
            layout.append(without_empty(type="message", phase=item.get("phase")))
    return layout if any(len(item) > 1 for item in layout) else []


def _part(file: Attachment) -> Json:
    if file.is_image:
        return {"type": "input_image", "detail": "auto", "image_url": data_url(file)}
    return {"type": "input_file", "filename": pdf_name(file), "file_data": data_url(file)}
