"""Anthropic's Messages API."""

import hashlib
import json
from collections.abc import AsyncIterable, Collection
from contextlib import suppress
from types import ModuleType
from typing import Any, ClassVar, Literal

from tellwhy.errors import ModelError
from tellwhy.events.event import without_empty
from tellwhy.events.messages import AssistantMessage, Attachment, Message, ToolResult
from tellwhy.events.model_protocol import ProposedCall, Reply, Request, Usage
from tellwhy.models import answer_why, prompt
from tellwhy.models.hosted import HostedModel, call_id, content_marker
from tellwhy.models.prices import token_count, usage_fields
from tellwhy.models.streams import append_delta, join_deltas, stream_cut_error
from tellwhy.text.json_schema import closed
from tellwhy.text.json_text import Json, encoded

_FINISHES: dict[str, Literal["length", "paused", "refused"]] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "paused",
    "refusal": "refused",
}
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json")
_THINKING = ("thinking", "redacted_thinking")
_MOST_UNSTREAMED = 21_333  # tokens; a longer reply may outlast an idle connection
_CACHEABLE = 2_000  # characters, below which no model caches


class AnthropicModel(HostedModel):
    """A Claude model.

    `base_url` and `api_key` default to `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`. Other
    keywords, such as `max_tokens=32000`, go into every request as they are. `cache_control=None`
    turns prompt caching off.
    """

    _provider = _prefix = "anthropic"
    _path = "/v1/messages"
    _extras: ClassVar = {"cache_control": "cache_control", "format": "output_config|schema"}
    _reasoning_refusal = (
        r"signature.*thinking|thinking.*(?:signature|different conversation|modified)"
    )

    @staticmethod
    def _sdk() -> tuple[ModuleType, Any]:
        try:
            import anthropic
        except ImportError:
            raise ModelError(
                "Its SDK is missing. Install tellwhy with the extra [anthropic]."
            ) from None
        return anthropic, anthropic.AsyncAnthropic

    def _check_settings(self, names: Collection[str]) -> None:
        with suppress(ImportError):
            from anthropic.types.message_create_params import MessageCreateParamsBase

            self._warn_of_settings(names, MessageCreateParamsBase.__annotations__)

    def _render_body(self, request: Request) -> Json:
        tools = [
            {"name": name, "description": description, "input_schema": parameters}
            for name, description, parameters in prompt.tools(request)
        ]
        system = prompt.system_prompt(request)
        body: Json = {"model": self._model, "max_tokens": 16_000, "system": system, "messages": []}
        body |= without_empty(tools=tools) | self._settings
        cache = {"type": "ephemeral"} if self._wants("cache_control") else None
        if cache := body.pop("cache_control", cache):
            body["cache_control"] = cache  # which marks the last block
            # One more mark lets other conversations share the start.
            if len(system) >= _CACHEABLE:
                body["system"] = [{"type": "text", "text": system, "cache_control": cache}]
            elif tools:
                tools[-1]["cache_control"] = cache
        if request.on_text or body["max_tokens"] > _MOST_UNSTREAMED:
            body["stream"] = True
        output = answer_why.output_schema(request)
        if output and self._wants("format") and closed(output):
            with suppress(ValueError):  # it cannot hold a model to every schema
                shape = {
                    "type": "json_schema",
                    "schema": self._sdk()[0].transform_schema(output),
                }
                body["output_config"] = {"format": shape} | body.get("output_config", {})
        return body

    def _reasoning_from(self, request: Request, body: Json) -> int:
        """Thinking is signed together with all before it. After any edit of that, none goes back.

        The latest reply knows how far back thinking was sent for it, and a digest of its request.
        """
        messages = request.messages
        own = (at for at in range(len(messages) - 1, -1, -1) if self._own_state(messages[at]))
        last = next(own, None)
        if last is None:
            return 0
        bound = self._own_state(messages[last]).get("bound")
        if bound and request.with_reasoning and (first := last - bound["reach"]) >= 0:
            before = self._render_history(request, messages[:last], first)
            if _digest(body | {"messages": before}) == bound["digest"]:
                return int(first)
        return len(messages)

    def _join(self, messages: list[Any]) -> list[Json]:
        """Merge neighbours of one role into a turn, so that a step's results follow its calls."""
        turns: list[Json] = []
        for role, blocks in messages:
            if not blocks:
                continue
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            turns[-1]["content"] += blocks
        return turns

    def _render_message(
        self, message: Message, request: Request, reasoning: bool
    ) -> tuple[str, list[Json]]:
        said, files = self._text_and_files(message)
        text = [{"type": "text", "text": said}] if said.strip() else []
        if isinstance(message, ToolResult):
            content = [*text, *map(_block, files)] if files else said
            details = without_empty(content=content, is_error=message.failed or None)
            id = message.provider_id or call_id(message, message.call_id, request)
            return "user", [{"type": "tool_result", "tool_use_id": id, **details}]
        if not isinstance(message, AssistantMessage):
            return "user", [*map(_block, files), *text]
        uses = [
            {
                "type": "tool_use",
                "id": call.provider_id or call_id(message, call.id, request),
                "name": prompt.wire_name(call.tool),
                "input": prompt.arguments(call),
            }
            for call in message.calls
        ]
        if not (layout := self._own_state(message).get("blocks")):
            return "assistant", [*text, *uses]
        # Thinking must come back unchanged, and in its place among the other blocks.
        pending = iter(uses)
        kept = (block for block in layout if reasoning or block["type"] not in _THINKING)
        blocks = [next(pending, None) if one["type"] == "tool_use" else one for one in kept]
        return "assistant", [*filter(None, blocks)]

    async def _assemble(self, request: Request, chunks: AsyncIterable[Any]) -> Json:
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

    def _parse_reply(self, reply: Json, request: Request, rendered: Json, url: str) -> Reply:
        if reply.get("stop_reason") == "schema_enforcement_failed":
            raise ModelError("The server could not make the reply fit its schema.", retryable=True)
        finish = _FINISHES.get(reply.get("stop_reason") or "")
        usage = self._usage(reply.get("usage"), url)
        text = "".join(block["text"] for block in reply["content"] if block["type"] == "text")
        if finish == "refused":
            details = usage_fields(reply.get("stop_details"))
            kind, why = details.get("category"), details.get("explanation") or text
            return Reply(
                text=f"{why} ({kind})".strip() if kind else why,
                finish=finish,
                usage=usage,
                raw=reply,
                try_another=kind != "reasoning_extraction",  # for which the prompt has to change
            )
        blocks = [b for b in reply["content"] if b["type"] != "text" or b["text"].strip()]
        plain = all(block["type"] in ("text", "tool_use") for block in blocks)
        layout = [{"type": "tool_use"} if b["type"] == "tool_use" else b for b in blocks]
        bound = None
        if not plain or any(map(self._own_state, request.messages)):
            reach = len(request.messages) - self._reasoning_from(request, rendered)
            bound = {"reach": reach, "digest": _digest(rendered)}
        return Reply(
            text=text,
            calls=[
                ProposedCall(
                    prompt.original_name(str(block["name"] or ""), request.tools),
                    block.get("input"),
                    cut=finish == "length" and block is blocks[-1],
                    id=block.get("id"),
                )
                for block in blocks
                if block["type"] == "tool_use"
            ],
            finish=finish or "stop",
            usage=usage,
            opaque=without_empty(blocks=None if plain else layout, bound=bound),
            raw=reply,
        )

    def _usage(self, usage: Any, url: str) -> Usage:
        fresh = token_count(usage, "input_tokens")
        read = token_count(usage, "cache_read_input_tokens") or 0
        written = token_count(usage, "cache_creation_input_tokens") or 0
        return self._prices.usage(
            url,
            None if fresh is None else fresh + read + written,
            token_count(usage, "output_tokens"),
            cache_read=read,
            cache_write=written,
            cache_write_1h=token_count(usage, "cache_creation", "ephemeral_1h_input_tokens"),
        )


def _digest(body: Json) -> str:
    prefix = [body["system"], body.get("tools"), body["messages"]]
    return hashlib.sha256(encoded(prefix)).hexdigest()[:16]


def _block(file: Attachment) -> Json:
    source = {"type": "base64", "media_type": file.media_type, "data": content_marker(file)}
    return {"type": "image" if file.is_image else "document", "source": source}
