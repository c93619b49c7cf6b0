"""Join the chunks of a Chat Completions stream into one reply."""

from collections.abc import AsyncIterable
from typing import Any

from tellwhy.core.jsontext import Json
from tellwhy.models.hosted.base import cut_stream
from tellwhy.models.hosted.pieces import Text, extend, joined
from tellwhy.models.hosted.tags import TextGate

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
