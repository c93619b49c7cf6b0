"""Why a step was taken, and where its values came from."""

from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

Detail = Literal["full", "brief", "confidence", "off"]
SourceKind = Literal[
    "user",
    "instructions",
    "tool",
    "memory",
    "schema",
    "derived",
    "composed",
    "file",
    "unknown",
    "none",
]

WHY = "_why"  # the reserved argument in which a hosted model explains a call


class Alternative(TypedDict):
    action: str
    probability: NotRequired[float]
    passed_over: NotRequired[str]  # why a guard refused it


class Explanation(TypedDict, total=False):
    """What is not known is left out."""

    reason: str
    reason_method: Literal["stated", "derived", "rule"]
    reason_parts: list[dict[str, Any]]  # a derived reason's sentences, as codes and parameters
    confidence: float
    confidence_method: Literal["self_report", "logprob", "vote"]
    alternatives: list[Alternative]
    alternatives_method: Literal["stated", "logprob", "vote"]
    understanding: str
    plan: list[str]


_CONFIDENCE = ("confidence", "confidence_method")
_REASON = ("reason", "reason_method", "reason_parts")
_BRIEF = (*_CONFIDENCE, *_REASON, "alternatives", "alternatives_method")
FIELDS: dict[Detail, tuple[str, ...]] = {
    "off": (),
    "confidence": _CONFIDENCE,
    "brief": _BRIEF,
    "full": (*_BRIEF, "understanding", "plan"),
}


class Source(NamedTuple):
    """Where a value came from.

    A `derived` value is another spelling of `quote` in `origin`, or the result of `formula`.
    One of the kind `file` was not found, and may be in an image or a PDF, which is not searched.
    One that is `unknown` was not found by a gateway, which sees nothing that was said.
    Where there is no source, `near` is a known identifier that it misses by one character, and the
    place is that one's. In free text, `quote` is then the word that misses it.
    An `untrusted` value is only in running text, of which `passage` is the part around it.

    `at` names the message or result (see `provenance/places.py`). `span` is where the value begins
    and ends in the recorded text of `field`, or with `in_key` in its key. With none, it fills that.
    """

    kind: SourceKind
    origin: Literal["user", "instructions", "tool", "memory"] | None = None
    step: int | None = None
    tool: str | None = None
    field: str | None = None
    quote: str | None = None
    formula: str | None = None
    near: str | None = None
    run: str | None = None  # an earlier one of the conversation, or the one that wrote the memory
    memory: str | None = None
    trust: str | None = None
    turn: int | None = None  # of `run` in the conversation
    untrusted: Literal[True] | None = None
    passage: str | None = None
    at: str | None = None
    span: list[int] | None = None
    in_key: Literal[True] | None = None

    def recorded(self) -> dict[str, Any]:
        known = {name: one for name, one in zip(self._fields, self, strict=True) if one or one == 0}
        if self.origin == self.kind:
            del known["origin"]
        return known
