"""Anthropic's Messages API."""

import json
from collections.abc import AsyncIterable
from contextlib import suppress
from types import ModuleType
from typing import Any, Literal

from tellwhy.errors import ModelError
from tellwhy.events.event import without_empty
from tellwhy.events.messages import AssistantMessage, Message, ToolResult
from tellwhy.events.model_protocol import ProposedCall, Reply, Request, Usage
from tellwhy.models import prompt
from tellwhy.models.http import HostedModel, append_delta, join_deltas, stream_cut_error
from tellwhy.models.prices import price_usage, token_count, usage_fields
from tellwhy.text.json_text import Json

_FINISHES: dict[str, Literal["length", "paused", "refused"]] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "paused",
    "refusal": "refused",
}
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json")


class AnthropicModel(HostedModel):
    """A Claude model.

    `base_url` and `api_key` default to `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`. Other
    keywords, such as `max_tokens=16000`, go into every request as they are.
    """

    _provider = "anthropic"
    _path = "/v1/messages"

    def _sdk(self) -> tuple[ModuleType, Any]:
        try:
            import anthropic
        except ImportError:
            raise ModelError(
                "Its SDK is missing. Install tellwhy with the extra [anthropic]."
            ) from None
        return anthropic, anthropic.AsyncAnthropic

    def _render_body(self, request: Request) -> Json:
        tools = [
            {
                "name": prompt.wire_name(tool.name),
                "description": prompt.description(tool),
                "input_schema": prompt.parameters(tool, request.explain),
            }
            for tool in request.tools
        ]
        return {
            "model": self._model,
            "max_tokens": 8192,
            "system": prompt.system_prompt(request),
            "messages": [],
            **without_empty(tools=tools, stream=True if request.on_text else None),
            **self._settings,
        }

    def _join_messages(self, messages: list[Any]) -> list[Json]:
        """Merge neighbours of one role into a turn, so that a step's results follow its calls."""
        turns: list[Json] = []
        for role, blocks in messages:
            if not blocks:
                continue
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            turns[-1]["content"] += blocks
        return turns

    def _render_message(self, message: Message) -> tuple[str, list[Json]]:
        role = "assistant" if isinstance(message, AssistantMessage) else "user"
        return role, self._blocks(message)

    def _blocks(self, message: Message) -> list[Json]:
        if isinstance(message, ToolResult):
            details = without_empty(content=message.text, is_error=message.failed or None)
            return [{"type": "tool_result", "tool_use_id": message.call_id, **details}]
        text = [{"type": "text", "text": message.text}] if message.text.strip() else []
        if not isinstance(message, AssistantMessage):
            return text
        uses = [
            {
                "type": "tool_use",
                "id": call.id,
                "name": prompt.wire_name(call.tool),
                "input": prompt.arguments(call),
            }
            for call in message.calls
        ]
        if message.model != self.name or not message.opaque:
            return [*text, *uses]
        # Thinking must come back unchanged, and in its place among the other blocks.
        pending = iter(uses)
        return [next(pending) if b["type"] == "tool_use" else b for b in message.opaque["blocks"]]

    async def _assemble(self, chunks: AsyncIterable[Any], request: Request) -> Json:
        reply: Json = {}
        blocks: dict[int, Json] = {}
        async for event in chunks:
            match event.get("type"):
                case "message_start":
                    reply = event["message"]
                case "content_block_start":
                    blocks[event["index"]] = event["content_block"]
                case "content_block_delta":
                    block, delta = blocks[event["index"]], event["delta"]
                    for field in _DELTA_FIELDS:
                        append_delta(block, field, delta.get(field))
                    if isinstance(text := delta.get("text"), str) and text and request.on_text:
                        request.on_text(text)
                case "message_delta":
                    usage = usage_fields(reply.get("usage")) | without_empty(
                        **usage_fields(event.get("usage"))
                    )
                    reply |= event["delta"] | {"usage": usage}
        if not reply.get("stop_reason"):
            raise stream_cut_error()
        content = [*map(join_deltas, blocks.values())]
        for block in content:
            if written := block.pop("partial_json", ""):
                block["input"] = written
                with suppress(ValueError, RecursionError):  # left for the loop to read or refuse
                    block["input"] = json.loads(written)
        return reply | {"content": content}

    def _parse_reply(self, reply: Json, request: Request, url: str) -> Reply:
        if reply.get("stop_reason") == "schema_enforcement_failed":
            raise ModelError("The server could not make the reply fit its schema.", retryable=True)
        finish = _FINISHES.get(reply.get("stop_reason") or "")
        blocks = [b for b in reply["content"] if b["type"] != "text" or b["text"].strip()]
        plain = all(block["type"] in ("text", "tool_use") for block in blocks)
        layout = [{"type": "tool_use"} if b["type"] == "tool_use" else b for b in blocks]
        return Reply(
            text="".join(block["text"] for block in reply["content"] if block["type"] == "text"),
            calls=[
                ProposedCall(
                    prompt.original_name(str(block["name"] or ""), request.tools),
                    block.get("input"),
                    cut=finish == "length" and block is blocks[-1],
                )
                for block in blocks
                if block["type"] == "tool_use"
            ],
            finish=finish or "stop",
            usage=self._usage(reply.get("usage"), url),
            opaque=None if plain else {"blocks": layout},
            raw=reply,
        )

    def _usage(self, usage: Any, url: str) -> Usage:
        fresh = token_count(usage, "input_tokens")
        read = token_count(usage, "cache_read_input_tokens") or 0
        written = token_count(usage, "cache_creation_input_tokens") or 0
        return price_usage(
            self._model,
            url,
            self._provider,
            input_tokens=None if fresh is None else fresh + read + written,
            output_tokens=token_count(usage, "output_tokens"),
            cache_read_tokens=read,
            cache_write_tokens=written,
        )
