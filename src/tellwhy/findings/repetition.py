"""Notice a run that is going nowhere. A call whose result changes is progress, as in polling."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tellwhy.events.steps import Call, message_of
from tellwhy.text.display import call_text, clip

WARN_AT, STOP_AT = 3, 6

_NEVER = object()


@dataclass(frozen=True, slots=True)
class Repetition:
    times: int
    description: str


class RepetitionDetector:
    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}  # the latest of each distinct call
        self._errors: set[Hashable] = set()
        self._repeats: Counter[Hashable] = Counter()  # since the last progress
        self._examples: dict[Hashable, Call] = {}

    @property
    def progressing(self) -> bool:
        return not self._repeats

    def see(self, calls: Sequence[Call]) -> Repetition | None:
        """Take in a finished step. It is part of a loop if none of its calls brought news."""
        repeated = {self._repeated(call): call for call in calls}
        if None in repeated and self._repeats:
            self._repeats.clear()
            self._examples.clear()
        if None in repeated or not repeated:
            return None
        self._repeats.update(repeated.keys())
        self._examples |= repeated
        worst = max(repeated, key=self._repeats.__getitem__)
        times = self._repeats[worst] + 1
        return Repetition(times, self._describe(worst, times)) if times >= WARN_AT else None

    def _repeated(self, call: Call) -> Hashable | None:
        """What the call repeats: an earlier call and its result, or an earlier failure."""
        if (
            not call.result
            or "value" not in call.result.body
            or "arguments" not in (call.intent.body if call.intent else ())
        ):
            return None  # an imported record may lack them
        value = call.result.body["value"]
        same_call = call.tool, repr(_in_order(call.arguments))
        before, self._results[same_call] = self._results.get(same_call, _NEVER), value
        if before == value:
            return same_call
        if call.status != "error":
            return None
        same_error = call.tool, "error", message_of(value)
        known = same_error in self._errors
        self._errors.add(same_error)
        return same_error if known else None

    def _describe(self, worst: Any, times: int) -> str:
        if len(worst) == 3:
            return f"{worst[0]} failed {times} times with no progress: {clip(worst[2], 120)}"
        texts = [clip(call_text(c.tool, c.arguments, 40), 120) for c in self._examples.values()]
        if len(texts) == 1:
            return f"{texts[0]} was called {times} times with the same result"
        cycle = " → ".join(texts[:4] + ["…"] * (len(texts) > 4))
        return f"the cycle {cycle} came round {times} times with the same results"


def _in_order(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _in_order(value[key]) for key in sorted(value)}
    return [*map(_in_order, value)] if isinstance(value, list) else value
