"""Pydantic AI's messages, as `all_messages_json()` writes them."""

from collections.abc import Iterator
from typing import Any

from tellwhy.importers.chat_logs import Conversation
from tellwhy.importers.transcript import (
    Transcript,
    as_list,
    call_part,
    first,
    has,
    head,
    result_part,
)
from tellwhy.text.json_text import Json, as_text

_SAID_BY_THE_FRAMEWORK = ("system-prompt", "retry-prompt", "retry-feedback", "instruction-delta")
_NOT_SAID = (
    *("instruction-baseline", "tool-availability-delta"),
    *("capability-load-delta", "model-settings-delta"),
)


def is_message(value: Any) -> bool:
    return has(value, "kind", "parts") and value["kind"] in ("request", "response")


def matches(value: Any) -> bool:
    return has(value, "messages") and is_message(head(value["messages"]))


def read(record: Any) -> Transcript:
    messages = record["messages"] if has(record) else record
    conversation, instructions = Conversation(), None
    for message in messages:
        if not is_message(message):
            conversation.skip(message)
        elif message["kind"] == "response":
            conversation.add(_reply(message))
        else:
            # Every request repeats them.
            if message.get("instructions") not in (None, instructions):
                instructions = message["instructions"]
                conversation.add({"role": "system", "content": instructions})
            conversation.add_all(_request(message), skipping=True)
    named = record.get("id") if has(record) else None
    return conversation.transcript("pydantic-ai", named or messages[0].get("run_id"))


def _request(message: Json) -> Iterator[Json]:
    for part in message["parts"]:
        kind, content = part["part_kind"], part.get("content")
        if kind == "user-prompt":
            parts = [*map(_user_part, as_list(content))]
            yield {"role": "user", "content": parts, "timestamp": part.get("timestamp")}
        elif part.get("tool_name") and kind in ("tool-return", "retry-prompt"):
            # The framework made these two up, for a call that gave no result.
            if part.get("outcome") not in ("interrupted", "skipped"):
                yield {"role": "tool", "content": [_result(part)]}
        elif kind in _SAID_BY_THE_FRAMEWORK or (kind == "capability" and content):
            yield {"role": "system", "content": as_text(content or "")}
        elif kind not in _NOT_SAID:
            yield {"kind": kind}


def _user_part(item: Any) -> Any:
    if not has(item, "kind"):
        return item
    if item["kind"] in ("text-content", "structured-content", "cache-point"):
        return as_text(item.get("content", ""))
    return {"type": "file"}


def _result(part: Json) -> Json:
    failed = part["part_kind"] == "retry-prompt" or part.get("outcome", "success") != "success"
    return result_part(part.get("tool_call_id"), part["tool_name"], part["content"], failed=failed)


def _reply(message: Json) -> Json:
    usage = message.get("usage") or {}
    return {
        "role": "assistant",
        "content": [*map(_reply_part, message["parts"])],
        "timestamp": message.get("timestamp"),
        "model": message.get("model_name"),
        "finish_reason": message.get("finish_reason"),
        "usage": {
            "input_tokens": first(usage, "input_tokens", "request_tokens"),
            "output_tokens": first(usage, "output_tokens", "response_tokens"),
        },
    }


def _reply_part(part: Json) -> Json:
    kind = part["part_kind"]
    if kind.endswith("tool-call"):
        return call_part(part.get("tool_call_id"), part["tool_name"], part.get("args"))
    if kind.endswith("tool-return"):
        return _result(part)
    # A compaction only sums up what the record holds whole.
    return {"type": "thinking" if kind == "compaction" else kind, "text": part.get("content")}
