"""LangChain's messages, from `model_dump`, `messages_to_dict`, `dumpd` or a callback."""

from collections.abc import Iterator
from typing import Any

from tellwhy.importers.transcript import as_list, first, has
from tellwhy.text.json_text import Json

_TYPES = ("human", "ai", "system", "tool", "function", "chat")


def matches(message: Json) -> bool:
    if "role" not in message:
        return _type(message) in _TYPES and has(_fields(message), "content")
    more = message.get("additional_kwargs")
    hidden = ("tool_calls", "function_call", "tool_call_id")
    if has(more) and any(map(more.get, hidden)) and not any(map(message.get, hidden)):
        return True
    return _is_definition(message)


def translate(message: Json) -> Iterator[Json]:
    if _is_definition(message):
        yield {"type": "tool_definition", "tool": message["content"]}
        return
    fields = _fields(message)
    more, about = fields.get("additional_kwargs") or {}, fields.get("response_metadata") or {}
    calls = as_list(fields.get("tool_calls")) + as_list(fields.get("invalid_tool_calls"))
    yield {
        "role": fields.get("role") or _type(message),
        "content": fields.get("content"),
        "tool_calls": calls or more.get("tool_calls"),
        "function_call": more.get("function_call"),
        "tool_call_id": fields.get("tool_call_id") or more.get("tool_call_id"),
        "name": fields.get("name"),
        "status": fields.get("status"),
        "refusal": more.get("refusal"),
        "usage": fields.get("usage_metadata") or about.get("token_usage"),
        "model": first(about, "model_name", "model"),
        "finish_reason": first(about, "finish_reason", "stop_reason", "stopReason"),
    }


def _type(message: Json) -> str:
    path = as_list(message.get("id")) if "lc" in message else []
    name = path[-1] if path else message.get("type")
    return str(name).lower().removesuffix("chunk").removesuffix("message")


def _fields(message: Json) -> Any:
    return message if "content" in message else first(message, "kwargs", "data") or message


def _is_definition(message: Json) -> bool:
    """Langfuse's callback lists the tools on offer as messages of the role `tool`."""
    if message.get("role") != "tool" or message.get("tool_call_id") or message.get("name"):
        return False
    tool = message.get("content")
    return has(tool, "name", "input_schema") or (
        has(tool, "type", "function") and has(tool["function"], "name")
    )
