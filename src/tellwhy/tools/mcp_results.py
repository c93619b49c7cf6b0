"""Turn an MCP server's result into a tool's: its structured content, and all that adds to it."""

import base64
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tellwhy.errors import ToolError
from tellwhy.text.json_text import flatten
from tellwhy.text.placeholders import each_text
from tellwhy.tools.file import File

if TYPE_CHECKING:
    from mcp_types import CallToolResult


def value_of(result: "CallToolResult", tool: str) -> Any:
    """Return what the model is shown, or raise `ToolError`."""
    texts, files, encoded = [], [], set()
    for block in result.content:
        inner = getattr(block, "resource", block)
        data = getattr(inner, "data", None) or getattr(inner, "blob", None)
        encoded.add(data)
        if file := _file_of(inner, data):
            files.append(file)
        else:
            texts.append(_text_of(block.type, inner))
    if result.is_error:
        raise ToolError("\n".join(texts) or f"{tool} failed.")
    if (value := result.structured_content) is None:
        text = "\n".join(texts)
        return [*filter(None, [text]), *files] if files else text
    texts = [text for text in texts if not _repeats(text, value)]
    if isinstance(value, dict) and value.keys() == {"result"}:  # how servers wrap what is no object
        value = value["result"]
    if encoded - {None}:
        value = each_text(value, lambda text: "(not text)" if text in encoded else text)
    more = {key: part for key, part in (("text", "\n".join(texts)), ("files", files)) if part}
    return {"result": value, **more} if more else value


def _file_of(block: Any, data: str | None) -> File | None:
    with suppress(ValueError):  # a sound, say, or one that is too large
        if data:
            name = str(getattr(block, "uri", "")).rpartition("/")[2]
            return File(data=base64.b64decode(data), name=name)
    return None


def _text_of(kind: str, block: Any) -> str:
    if isinstance(text := getattr(block, "text", None), str):
        return text
    details = (getattr(block, name, None) for name in ("uri", "mime_type"))
    return f"[{' '.join([kind, *map(str, filter(None, details))])}]"


def _repeats(text: str, structured: Any) -> bool:
    """Tell whether a text is only the structured content again, or one of its parts."""
    if not text.strip() or any(text == leaf for _, leaf in flatten(structured)):
        return True
    try:
        said = json.loads(text)
    except (ValueError, RecursionError):
        return False
    parts = [*structured.values()] if isinstance(structured, dict) else [structured]
    items = (item for part in parts if isinstance(part, list) for item in part)
    return bool(said == structured or said in parts or said in items)
