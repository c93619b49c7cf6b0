"""Why a run waits, or ended without an answer: a code and its parameters, and their sentence."""

from typing import Any, Literal

from tellwhy.text.display import count, dollars
from tellwhy.text.json_text import Json

CauseCode = Literal[
    "abandoned",
    "approval",
    "confirmation",
    "question",
    "unknown_outcome",
    "child_waits",
    "max_steps",
    "max_seconds",
    "max_tokens",
    "max_cost",
    "tokens_unknown",
    "cost_unknown",
    "shared_budget",
    "loop",
    "state_removed",
    "record_ends",
    "left_record",
    "error",
    "worker_crashes",
    "interrupted",
    "cancelled",
]

# A parent's model is told its child's cause, and replays compare it, so these never change.
_SENTENCES: dict[CauseCode, str] = {
    "abandoned": "Its agent went on without ending it.",
    "approval": "{call} needs approval ({id}).",
    "confirmation": "{call} needs its user's confirmation ({id}).",
    "question": "It asks: {question}",
    "unknown_outcome": "The outcome of {call} is unknown ({id}).",
    "child_waits": "{tool}: {cause}",
    "max_steps": "It reached max_steps ({limit}) with no answer.",
    "max_seconds": "It reached max_seconds ({limit:g} s) with no answer.",
    "max_tokens": "It reached max_tokens ({limit:,}), having used {used:,}.",
    "max_cost": "It reached max_cost ({limit}), having spent {used}.",
    "tokens_unknown": "max_tokens cannot be kept, because the model did not report its tokens.",
    "cost_unknown": "max_cost cannot be kept, because the model's cost is not known.",
    "shared_budget": "It shares the budget of {agent}. {cause}",
    "loop": "It was in a loop: {description}.",
    "state_removed": "The workflow no longer has the state {state}.",
    "record_ends": "It would now go on, but the record ends here.",
    "left_record": "It left the record{where}. {difference}",
    "error": "{message}",
    "worker_crashes": (
        "Its worker died {times} times in a row at the same step, so it was not tried again. "
        "Once the cause is put right, `tellwhy resume` goes on from there."
    ),
    "interrupted": "It was interrupted.",
    "cancelled": "It was cancelled by {by}{note}",
}


class Cause:
    def __init__(self, code: CauseCode, **params: Any) -> None:
        self.code = code
        self.params: Json = params

    def __str__(self) -> str:
        params = self.params
        if self.code == "max_steps":
            params = {"limit": count(params["limit"], "step")}
        elif self.code == "max_cost":
            params = {name: dollars(amount) for name, amount in params.items()}
        elif self.code == "cancelled":
            params = params | {"note": f": {params['note']}" if "note" in params else "."}
        elif self.code == "left_record":
            params = params | {"where": f" in step {params['step']}" if "step" in params else ""}
        return _SENTENCES[self.code].format(**params)


def code_in_format_1(sentence: str) -> CauseCode | None:
    """Recover the code of a cause that was stored with none, where any behaviour depends on it."""
    codes: tuple[CauseCode, ...] = ("loop", "max_seconds")
    for code in codes:
        if sentence.startswith(_SENTENCES[code].partition("{")[0]):
            return code
    return None
