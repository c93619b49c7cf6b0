"""A conversation, in no provider's format."""

from dataclasses import dataclass
from typing import Any

from tellwhy.core.jsontext import Json, as_text


@dataclass(frozen=True, slots=True)
class UserMessage:
    text: str


@dataclass(frozen=True, slots=True)
class Notice:
    """The runtime's own word to the model, such as a request to correct its answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    tool: str
    arguments: Json  # as the model gave them; empty if they could not be read
    why: Json | None = None  # the reserved `_why` argument
    opaque: Json | None = None


@dataclass(frozen=True, slots=True)
class AssistantMessage:
    """`opaque` holds a provider's reasoning and signatures, which return only to `model`."""

    text: str
    calls: tuple[ToolCall, ...]
    model: str
    opaque: Json | None = None


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    tool: str
    value: Any
    failed: bool

    @property
    def text(self) -> str:
        return as_text(self.value)


Message = UserMessage | Notice | AssistantMessage | ToolResult
