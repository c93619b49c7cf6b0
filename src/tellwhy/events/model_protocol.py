"""What the loop gives a model, and what it expects back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from tellwhy.events.explanation import Detail, Explanation, Source
from tellwhy.events.kinds import Effect
from tellwhy.events.messages import AssistantMessage, Message
from tellwhy.text.json_text import Json


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model sees it."""

    name: str
    description: str
    parameters: Json
    effect: Effect


@dataclass(slots=True)
class Request:
    """What a model is asked. Each message has a `role`, a `text` and `files`.

    An assistant's has `calls`, each with `id`, `tool` and `arguments`. A tool's has `call_id`.
    """

    _INTERNAL = ("trace", "steady", "turn_id", "may_be_cut", "with_reasoning")

    step: int
    instructions: str
    tools: Sequence[ToolSpec]
    messages: Sequence[Message]
    explain: Detail
    output: Json | None  # the schema of a typed answer
    trace: Callable[[Json, Json], Mapping[str, Source]]  # (arguments, their schema) -> sources
    on_text: Callable[[str], None] | None  # set only when the caller wants a stream
    steady: bool = False  # the same request should get the same reply
    turn: int = 1  # of its conversation
    turn_id: str | None = None  # its run, if that is a turn
    files: Mapping[str, bytes] = field(default_factory=dict)  # the messages' own, by digest
    may_be_cut: bool = False  # if it is too long, a shorter one will follow
    with_reasoning: bool = True  # earlier reasoning is sent back, until a server refuses it


@dataclass(slots=True)
class Usage:
    """None means that the provider did not say. Input tokens include cached ones."""

    _INTERNAL = ("explain_tokens", "cache_saving", "uncounted_tokens")

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None  # US dollars
    context_window: int | None = None
    explain_tokens: int | None = None  # an estimate of what asking for an explanation added
    cached_tokens: int | None = None  # of the input, those read from the provider's cache
    cache_saving: float | None = None  # US dollars, less what writing to the cache cost
    uncounted_tokens: int | None = None  # an estimate of what the server seems to have dropped


@dataclass(slots=True)
class ProposedCall:
    """A call as the model wrote it. Nothing about it has been checked."""

    _INTERNAL = ("cut", "opaque", "id")

    tool: str
    arguments: Any
    cut: bool = False  # the reply ended before this call did
    opaque: Json | None = None
    id: str | None = None  # the provider's own, if it wants that back


@dataclass(slots=True)
class Reply:
    """A model's answer, or its calls."""

    _INTERNAL = ("explanation", "opaque", "repairs", "raw", "try_another")

    text: str = ""
    calls: Sequence[ProposedCall] = ()
    finish: Literal["stop", "length", "paused", "refused"] = "stop"
    usage: Usage = field(default_factory=Usage)
    explanation: Explanation | None = None  # measured by the model's adapter, not stated
    opaque: Json | None = None
    repairs: Sequence[str] = ()
    raw: Any = None  # the provider's reply as it arrived
    try_another: bool = False  # it is a refusal that another model may not share


@runtime_checkable
class Model(Protocol):
    """A model of your own. It may also have `context_window`, and the `media_types` it reads."""

    @property
    def name(self) -> str: ...

    def render(self, request: Request) -> Json:
        """The request as it will be sent, so that the journal can keep it first."""

    async def send(self, request: Request, rendered: Json) -> Reply:
        """Make one attempt, or raise `ModelError`. The loop does the retrying."""


@runtime_checkable
class Scorer(Protocol):
    """A model that can say how likely it is to make a given decision."""

    async def score(self, request: Request, decision: AssistantMessage) -> tuple[float, Usage]:
        """The logarithm of that probability, and what it took to find."""
