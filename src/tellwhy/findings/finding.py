"""A finding: something that looks wrong in one step of a run."""

from dataclasses import dataclass, field
from typing import Any, Literal, cast

from tellwhy.events.state import RunState
from tellwhy.findings.sentences import advice_for, message_for
from tellwhy.text.json_text import Json
from tellwhy.text.language import speaking

Kind = Literal[
    "invented_argument",
    "invented_detail",
    "untrusted_source",
    "false_success",
    "loop",
    "repeated_write",
    "wrong_result_type",
    "unrecovered_error",
    "low_confidence",
    "context_limit",
    "no_content",
    "custom",
    "instruction_broken",
]
Layer = Literal["decision", "tool", "memory", "policy", "record", "unknown"]


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that looks wrong. `layer` is where the fault lies. `evidence` quotes the run.

    `message` and `advice` are made from `code` and `params`, which are what to branch on.
    `method` is `reviewed` for a model's opinion.
    """

    run_id: str
    step: int
    kind: Kind
    layer: Layer
    message: str
    evidence: list[str]
    advice: str
    code: str = field(default="", compare=False)
    params: Json = field(default_factory=dict, compare=False)
    method: Literal["recorded", "reviewed"] = field(default="recorded", compare=False)


def make_finding(
    state: RunState, step: int, code: str, layer: Layer, evidence: list[str], /, **params: Any
) -> Finding:
    """Make a finding with its sentences. `params` may hold only what the finding shows."""
    kind = cast(Kind, code.partition(".")[0])
    with speaking("en"):
        message = message_for(code, params)
        advice = advice_for(code, params, imported=bool(state.imported))
    return Finding(state.id, step, kind, layer, message, evidence, advice, code, params)
