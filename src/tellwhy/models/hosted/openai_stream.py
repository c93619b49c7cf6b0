"""Join the chunks of a Chat Completions stream into one reply."""

from collections.abc import AsyncIterable
from typing import Any

from tellwhy.core.jsontext import Json
from tellwhy.models.hosted.base import cut_stream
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
    choice: Json = {"message": message}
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
                _extend(message, "content", text)
            for key in (*REASONING, "refusal"):
                _extend(message, key, delta.get(key))
            legacy = [{"function": delta["function_call"]}] if delta.get("function_call") else []
            for piece in delta.get("tool_calls") or legacy:
                calls.add(piece)
    if "finish_reason" not in choice:
        raise cut_stream()
    gate.close()
    if calls.joined:
        message["tool_calls"] = calls.joined
    return reply | {"choices": [choice]}


class _Calls:
    def __init__(self) -> None:
        self.joined: list[Json] = []
        self._open: dict[Any, Json] = {}

    def add(self, piece: Json) -> None:
        function = piece.get("function") or piece
        call = self._open.get(piece.get("index"))
        if call is None or _begins_another(call, piece, function):
            call = self._open[piece.get("index")] = {"type": "function", "function": {}}
            self.joined.append(call)
        call |= {key: piece[key] for key in ("id", "extra_content") if piece.get(key)}
        if function.get("name") != call["function"].get("name"):  # some servers repeat it
            _extend(call["function"], "name", function.get("name"))
        _extend(call["function"], "arguments", function.get("arguments"))


def _begins_another(call: Json, piece: Json, function: Json) -> bool:
    """Some servers give every call the same index, or none."""
    if not (function.get("name") and call["function"].get("name")):
        return False
    if piece.get("id") and piece["id"] != call.get("id"):
        return True
    so_far, added = call["function"].get("arguments"), function.get("arguments")
    closed = isinstance(so_far, dict) or str(so_far).rstrip().endswith("}")
    opens = isinstance(added, dict) or str(added).lstrip().startswith("{")
    return closed and (opens or function["name"] != call["function"]["name"])


def _extend(target: Json, key: str, piece: Any) -> None:
    if piece is None:
        return
    old = target.get(key)
    if isinstance(old, str) and isinstance(piece, str):
        target[key] = _join(old, piece)
    elif isinstance(old, list) and isinstance(piece, list):
        old += piece
    elif piece or old is None:
        target[key] = piece


def _join(left: str, right: str) -> str:
    """An emoji may arrive as two halves, each escaped in its own chunk."""
    if "\ud800" <= left[-1:] <= "\udbff" and "\udc00" <= right[:1] <= "\udfff":
        pair = (left[-1] + right[0]).encode("utf-16", "surrogatepass").decode("utf-16")
        return left[:-1] + pair + right[1:]
    return left + right
