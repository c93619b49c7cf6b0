"""Why a step was taken and where its values came from, each with how that is known."""

from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict

Detail = Literal["full", "brief", "confidence", "off"]
SourceKind = Literal["user", "instructions", "tool", "schema", "derived", "composed", "none"]

WHY = "_why"  # the reserved argument in which a hosted model explains a call


class Alternative(TypedDict):
    action: str
    probability: NotRequired[float]
    passed_over: NotRequired[str]  # why a guard refused it


class Explanation(TypedDict, total=False):
    """What is not known is left out."""

    reason: str
    reason_method: Literal["stated", "derived"]
    confidence: float
    confidence_method: Literal["self_report", "logprob"]
    alternatives: list[Alternative]
    alternatives_method: Literal["stated", "logprob"]
    understanding: str
    plan: list[str]


_CONFIDENCE = ("confidence", "confidence_method")
_BRIEF = (*_CONFIDENCE, "reason", "reason_method", "alternatives", "alternatives_method")
FIELDS: dict[Detail, tuple[str, ...]] = {
    "off": (),
    "confidence": _CONFIDENCE,
    "brief": _BRIEF,
    "full": (*_BRIEF, "understanding", "plan"),
}


@dataclass(frozen=True, slots=True)
class Source:
    """Where a value came from. A `derived` value is another spelling of `quote` in `origin`."""

    kind: SourceKind
    origin: Literal["user", "instructions", "tool"] | None = None
    step: int | None = None
    tool: str | None = None
    field: str | None = None
    quote: str | None = None
