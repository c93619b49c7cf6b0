"""What a step had before it: the messages that were not cut, and the manifest's tools."""

from collections.abc import Sequence

from tellwhy.events.kinds import ContextCut
from tellwhy.events.messages import Message, Notice, Recollection, UserMessage
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.events.state import RunState
from tellwhy.text.json_text import Json

READER = ToolSpec(
    "read_clipped_result",
    "Read on in a result that was clipped.",
    {
        "type": "object",
        "properties": {"result": {"type": "string"}, "start": {"type": "integer"}},
        "required": ["result", "start"],
    },
    "read",
)


def stays(message: Message) -> bool:
    """Tell whether a message is never cut: the run's request, and what was recalled for it."""
    return isinstance(message, UserMessage | Recollection) and not (message.run or message.step)


def visible(
    state: RunState, window: ContextCut | None, end: int | None = None
) -> Sequence[Message]:
    """Return what a model is shown. Working memory stands in for what was cut."""
    if not window:
        if state.earlier.lead:
            return [*state.earlier.lead, *state.messages[state.earlier.kept_from : end]]
        return state.messages if end is None else state.messages[:end]
    start = window.kept_from
    opening = state.messages[state.opening : min(start, state.opening + 2)]
    pinned = filter(stays, opening)
    return [*pinned, Notice(window.text, step=window.step - 1), *state.messages[start:end]]


def tools_in(manifest: Json) -> list[Json]:
    """List every tool that a call may name, fallbacks included."""
    return [*manifest.get("tools", ()), *manifest.get("fallbacks", ())]


def instructions_of(text: str, server_notes: Sequence[str]) -> str:
    """Return an agent's instructions, followed by those of its MCP servers."""
    return "\n\n".join(filter(None, [text, *server_notes]))


def tool_names(manifest: Json) -> set[str]:
    return {entry["name"] for entry in tools_in(manifest)}


def schema_in(manifest: Json, tool: str) -> Json:
    """Return a tool's schema, which is empty if none was recorded."""
    schemas = (entry.get("parameters") for entry in tools_in(manifest) if entry["name"] == tool)
    return next(schemas, None) or {}


def is_governed(manifest: Json) -> bool:
    """Tell whether calls were judged, and so recorded as their functions take them too."""
    return "policy" in manifest or "min_confidence" in manifest
