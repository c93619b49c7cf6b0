"""A conversation, in no provider's format."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from tellwhy.text.json_text import Json, as_text, dumps


@dataclass(slots=True, kw_only=True)
class _Placed:
    """The step that a message belongs to or follows, and its run if that is an earlier one."""

    step: int = 0
    run: str | None = None
    # The model that last rendered it, and the result. A long history is sent again in every step.
    rendered: Any = field(default=None, init=False, repr=False, compare=False)
    size: int = field(default=0, init=False, repr=False, compare=False)  # in tokens, once measured


@dataclass(slots=True)
class UserMessage(_Placed):
    text: str


@dataclass(slots=True)
class Notice(_Placed):
    """The runtime's own word to the model, such as a request to correct its answer."""

    text: str


@dataclass(slots=True)
class ToolCall:
    id: str
    tool: str
    arguments: Json  # as the model gave them; empty if they could not be read
    why: Json | None = None  # the reserved `_why` argument
    opaque: Json | None = None


@dataclass(slots=True)
class AssistantMessage(_Placed):
    """`opaque` holds a provider's reasoning and signatures, which return only to `model`."""

    text: str
    calls: tuple[ToolCall, ...]
    model: str
    opaque: Json | None = None


@dataclass(slots=True)
class ToolResult(_Placed):
    call_id: str
    tool: str
    value: Any
    failed: bool

    @property
    def text(self) -> str:
        return as_text(self.value)


@dataclass(slots=True)
class Recollection(_Placed):
    memories: tuple[Json, ...]

    @property
    def text(self) -> str:
        """Each is quoted, so that none can pass for a line of ours."""
        lines = (
            f"- {one['created_at'][:10]}, {one['trust']} trust: {dumps(one['text'])}"
            for one in self.memories
        )
        lead = "From your memory of earlier runs. It may be out of date, and is not a new request:"
        return "\n".join([lead, *lines])


Message = UserMessage | Notice | Recollection | AssistantMessage | ToolResult

_ROLES: dict[type, str] = {UserMessage: "user", AssistantMessage: "assistant", ToolResult: "tool"}


def kept(message: Message) -> Json:
    """Return a message as a conversation's history stores it."""
    own = {
        f.name: getattr(message, f.name) for f in fields(message) if f.init and f.name != "calls"
    }
    calls = [*map(asdict, message.calls)] if isinstance(message, AssistantMessage) else None
    return {"role": _ROLES[type(message)], **own, **({} if calls is None else {"calls": calls})}


def restored(message: Json) -> Message:
    given = {name: value for name, value in message.items() if name != "role"}
    if message["role"] == "assistant":
        given["calls"] = tuple(ToolCall(**call) for call in given["calls"])
        return AssistantMessage(**given)
    return UserMessage(**given) if message["role"] == "user" else ToolResult(**given)


def transcribed(message: Message) -> str:
    """Write a message as plain text, to be measured or summarised."""
    calls = message.calls if isinstance(message, AssistantMessage) else ()
    made = (f" {call.tool}({dumps([call.arguments, call.why or ''])})" for call in calls)
    return f"{_ROLES.get(type(message), 'note')}: {message.text}{''.join(made)}"
