"""The messages of Bedrock's Converse API, which Strands keeps too. A block's key is its type."""

from collections.abc import Iterator
from typing import Any

from tellwhy.importers.transcript import as_list, call_part, has, result_part
from tellwhy.text.json_text import Json, as_text

_OWN = (
    *("toolUse", "toolResult", "reasoningContent", "cachePoint", "guardContent"),
    *("citationsContent", "image", "document", "video", "audio"),
)


def matches(message: Json) -> bool:
    content = message.get("content")
    if "role" not in message or message["role"] == "tool":
        return False
    return isinstance(content, list) and any(map(_kind, content))


def translate(message: Json) -> Iterator[Json]:
    yield message | {"content": [*map(_part, message["content"])]}


def _kind(block: Any) -> str | None:
    if not has(block) or "type" in block:
        return None
    return next((key for key in _OWN if isinstance(block.get(key), dict)), None)


def _part(block: Any) -> Any:
    if not (kind := _kind(block)):
        return block
    inner = block[kind]
    if kind == "toolUse":
        return call_part(inner.get("toolUseId"), inner.get("name"), inner.get("input"))
    if kind == "toolResult":
        content = [*map(_result_block, as_list(inner.get("content")))] or ""
        failed = inner.get("status") == "error"
        return result_part(inner.get("toolUseId"), None, content, failed=failed)
    if kind == "guardContent" and "text" in inner:
        return {"type": "text", "text": inner["text"]["text"]}
    if kind == "citationsContent":
        return {"type": "text", "text": "".join(one["text"] for one in inner["content"])}
    return {"type": "thinking" if kind in ("reasoningContent", "cachePoint") else kind}


def _result_block(block: Any) -> Any:
    for key in ("text", "json"):
        if has(block, key):
            return {"type": "text", "text": as_text(block[key])}
    return _part(block)
