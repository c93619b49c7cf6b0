"""Something that looks wrong in a run. `evidence/findings/` finds them."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "invented_argument",
    "invented_detail",
    "false_success",
    "loop",
    "unrecovered_error",
    "low_confidence",
    "context_limit",
    "no_content",
]
Layer = Literal["decision", "tool", "memory", "policy", "record"]


@dataclass(frozen=True, slots=True)
class Finding:
    """`layer` is where the fault lies. `evidence` is quoted from the run."""

    run_id: str
    step: int
    kind: Kind
    layer: Layer
    message: str
    evidence: list[str]
    advice: str
