"""A conversation, in no provider's format."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar

from tellwhy.text.json_text import Json, as_text, dumps, fingerprint, rough_tokens
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
MEDIA_TYPES = (*IMAGE_TYPES, "application/pdf")
_TOKENS_OF_A_FILE = 1_500  # about a picture's, or a page's


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image or a PDF, as events name it. It has its `data` only until that is stored."""

    digest: str
    media_type: str
    name: str
    size: int
    data: bytes | None = field(default=None, repr=False, compare=False)

    @property
    def is_image(self) -> bool:
        return self.media_type in IMAGE_TYPES

    def recorded(self) -> Json:
        return {name: getattr(self, name) for name in ("digest", "media_type", "name", "size")}

    def __str__(self) -> str:
        template = NP_("file", "[{name:file}: {type}, {size:,} bytes]")
        name = self.name or NP_("file", "A file")
        return english("file", template, name=name, type=self.media_type, size=self.size)


def attachments(recorded: Iterable[Json]) -> tuple[Attachment, ...]:
    return tuple(Attachment(**one) for one in recorded)


@dataclass(slots=True, kw_only=True)
class _Placed:
    """The step that a message belongs to or follows, and its run if that is an earlier one."""

    role: ClassVar[str] = "user"
    step: int = 0
    run: str | None = None
    files: tuple[Attachment, ...] = ()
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
    provider_id: str | None = None


@dataclass(slots=True)
class AssistantMessage(_Placed):
    """`opaque` holds a provider's reasoning and signatures, which return only to `model`."""

    role = "assistant"
    text: str
    calls: tuple[ToolCall, ...]
    model: str
    opaque: Json | None = None
    why: Json | None = None  # an answer's own explanation, as the model wrote it


@dataclass(slots=True)
class ToolResult(_Placed):
    role = "tool"
    call_id: str
    tool: str
    value: Any
    failed: bool
    provider_id: str | None = None  # of its call

    @property
    def text(self) -> str:
        return as_text(self.value)


@dataclass(slots=True)
class Recollection(_Placed):
    memories: tuple[Json, ...]

    @property
    def text(self) -> str:
        """Each is quoted, so that none can pass for a line of ours."""
        lines = (f"- {_label(one)}: {dumps(one['text'])}" for one in self.memories)
        lead = "From your memory of earlier runs. It may be out of date, and is not a new request:"
        return "\n".join([lead, *lines])


def _label(memory: Json) -> str:
    id = f"id {memory['id']}, " if memory.get("shows_id") else ""
    older = ", older than a statement that may have changed it" if memory.get("older") else ""
    return f"{id}{memory['created_at'][:10]}, {memory['trust']} trust{older}"


Message = UserMessage | Notice | Recollection | AssistantMessage | ToolResult

_ROLES: dict[type, str] = {UserMessage: "user", AssistantMessage: "assistant", ToolResult: "tool"}


def kept(message: Message) -> Json:
    """Return a message as a conversation's history stores it."""
    apart = ("calls", "files", "why")
    names = (one.name for one in fields(message) if one.init and one.name not in apart)
    own = {name: getattr(message, name) for name in names}
    calls = [*map(asdict, message.calls)] if isinstance(message, AssistantMessage) else None
    return {"role": _ROLES[type(message)], **own, **({} if calls is None else {"calls": calls})}


def restored(message: Json) -> Message:
    given = {name: value for name, value in message.items() if name != "role"}
    if message["role"] == "assistant":
        given["calls"] = tuple(ToolCall(**call) for call in given["calls"])
        return AssistantMessage(**given)
    return UserMessage(**given) if message["role"] == "user" else ToolResult(**given)


def wire_id(run: str, id: str, part: int = 0) -> str:
    """Make a call's id unique in its conversation, in the nine signs that any provider takes."""
    return f"h{fingerprint([run, id, part] if part else [run, id])}"


def size_of(message: Message) -> int:
    """Estimate a message's tokens."""
    if not message.size:
        files = _TOKENS_OF_A_FILE * len(message.files)
        message.size = rough_tokens(transcribed(message)) + 4 + files
    return message.size


def transcribed(message: Message) -> str:
    """Write a message as plain text, to be measured or summarised."""
    calls = message.calls if isinstance(message, AssistantMessage) else ()
    made = (f" {call.tool}({dumps([call.arguments, call.why or ''])})" for call in calls)
    return f"{_ROLES.get(type(message), 'note')}: {message.text}{''.join(made)}"
