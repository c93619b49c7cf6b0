"""Why a run waits, or ended without an answer: a code and its parameters, and their sentence."""

from typing import Any, Literal

from tellwhy.text.display import count, dollars
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_, speaking
from tellwhy.text.recorded import worded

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
    "abandoned": NP_("cause", "Its agent went on without ending it."),
    "approval": NP_("cause", "{call} needs approval ({id})."),
    "confirmation": NP_("cause", "{call} needs its user's confirmation ({id})."),
    "question": NP_("cause", "It asks: {question}"),
    "unknown_outcome": NP_("cause", "The outcome of {call} is unknown ({id})."),
    "child_waits": NP_("cause", "{tool}: {cause:cause}"),
    "max_steps": NP_("cause", "It reached max_steps ({limit:count}) with no answer."),
    "max_seconds": NP_("cause", "It reached max_seconds ({limit:g} s) with no answer."),
    "max_tokens": NP_("cause", "It reached max_tokens ({limit:,}), having used {used:,}."),
    "max_cost": NP_("cause", "It reached max_cost ({limit}), having spent {used}."),
    "tokens_unknown": NP_(
        "cause", "max_tokens cannot be kept, because the model did not report its tokens."
    ),
    "cost_unknown": NP_("cause", "max_cost cannot be kept, because the model's cost is not known."),
    "shared_budget": NP_("cause", "It shares the budget of {agent}. {cause:cause}"),
    "loop": NP_("cause", "It was in a loop: {description:loop}."),
    "state_removed": NP_("cause", "The workflow no longer has the state {state}."),
    "record_ends": NP_("cause", "It would now go on, but the record ends here."),
    "left_record": NP_("cause", "It left the record. {difference}"),
    "error": NP_("cause", "{message:failure|result|error}"),
    "worker_crashes": (
        NP_(
            "cause",
            "Its worker died {times} times in a row at the same step, so it was not tried "
            "again. Once the cause is put right, `tellwhy resume` goes on from there.",
        )
    ),
    "interrupted": NP_("cause", "It was interrupted."),
    "cancelled": NP_("cause", "It was cancelled by {by}."),
}


_CANCELLED_WITH_NOTE = NP_("cause", "It was cancelled by {by}: {note}")
_LEFT_IN_STEP = NP_("cause", "It left the record in step {step:d}. {difference}")


class Cause:
    def __init__(self, code: CauseCode, **params: Any) -> None:
        self.code = code
        self.params: Json = params

    def __str__(self) -> str:
        """The sentence that is stored."""
        with speaking("en"):
            return self.words()

    def words(self) -> str:
        """The sentence in the language that is spoken."""
        template, params = _SENTENCES[self.code], self.params
        if self.code == "max_steps":
            params = {"limit": count(params["limit"], "step")}
        elif self.code == "max_cost":
            params = {name: dollars(amount) for name, amount in params.items()}
        elif self.code == "cancelled" and "note" in params:
            template = _CANCELLED_WITH_NOTE
        elif self.code == "left_record" and "step" in params:
            template = _LEFT_IN_STEP
        return worded("cause", template, params)


def code_in_format_1(sentence: str) -> CauseCode | None:
    """Recover the code of a cause that was stored with none, where any behaviour depends on it."""
    codes: tuple[CauseCode, ...] = ("loop", "max_seconds")
    for code in codes:
        if sentence.startswith(_SENTENCES[code].partition("{")[0]):
            return code
    return None
