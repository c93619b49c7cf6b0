"""ShareGPT's conversations, with calls as LLaMA-Factory or Hermes writes them."""

from contextlib import suppress
from typing import Any

from tellwhy.importers.chat_logs import Conversation
from tellwhy.importers.formats.messages import note_missed_calls
from tellwhy.importers.tool_definitions import read_tools
from tellwhy.importers.transcript import Transcript, as_list, first, has, head, structured
from tellwhy.text.json_repair import read_json
from tellwhy.text.json_text import Json, as_text

_REPLIES = ("gpt", "chatgpt", "assistant", "model", "bing", "bard")
_RESULTS = ("observation", "tool", "function", "function_response")


def matches(value: Any) -> bool:
    entry = head(value.get("conversations")) if has(value) else None
    return has(entry, "from", "value") or has(entry, "role", "content")


def read(record: Json) -> Transcript:
    conversation = Conversation()
    if record.get("system"):
        conversation.add({"role": "system", "content": record["system"]})
    messages: list[Json] = []
    for entry in record["conversations"]:
        role, value = first(entry, "from", "role"), first(entry, "value", "content")
        if role in _RESULTS:
            calls = messages[-1].get("tool_calls") if messages else None
            messages += _results(value, len(calls or ()))
        elif role == "function_call":
            calls = read_json(_tagged("think", as_text(value))[0])[0]
            messages.append({"role": "assistant", "tool_calls": as_list(calls)})
        elif role in _REPLIES:
            text, tagged = _tagged("tool_call", as_text(value or ""))
            calls = [read_json(call)[0] for call in tagged] or entry.get("tool_calls")
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        else:
            messages.append({"role": role, "content": value})
    conversation.add_all(messages)
    note_missed_calls(conversation)
    tools = read_tools(structured(record.get("tools")))
    return conversation.transcript("sharegpt", record.get("id"), tools=tools)


def _tagged(tag: str, text: str) -> tuple[str, list[str]]:
    """Split a text into what is outside a tag, and what each such tag holds."""
    outside, *opened = text.split(f"<{tag}>")
    inside = []
    for piece in opened:
        held, _, after = piece.partition(f"</{tag}>")
        inside.append(held)
        outside += after
    return outside.strip(), inside


def _results(value: Any, calls: int) -> list[Json]:
    if tagged := _tagged("tool_response", as_text(value))[1]:
        return [*map(_hermes_result, tagged)]
    several = structured(value)
    if calls > 1 and isinstance(several, list) and len(several) == calls:
        return [{"role": "tool", "content": one} for one in several]
    return [{"role": "tool", "content": value}]


def _hermes_result(text: str) -> Json:
    with suppress(ValueError):
        if has(result := read_json(text)[0], "name", "content"):
            return {"role": "tool", "name": result["name"], "content": result["content"]}
    return {"role": "tool", "content": text.strip()}
