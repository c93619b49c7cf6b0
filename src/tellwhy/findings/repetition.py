"""Notice a run that is going nowhere. A call whose result changes is progress, as in polling."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tellwhy.events.steps import Call, message_of
from tellwhy.findings.error_results import failure_of
from tellwhy.text.display import call_text, clip
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

MAX_REPEATS = 6  # unless the agent sets its own

_NEVER = object()
# These are told to a model, and replays compare them, so they never change.
_DESCRIPTIONS = {
    "same_error": NP_("loop", "{tool} failed {times} times with no progress: {error:result}"),
    "same_call": NP_("loop", "{call} was called {times} times with the same result"),
    "cycle": NP_("loop", "the cycle {calls} came round {times} times with the same results"),
}


@dataclass(frozen=True, slots=True)
class Repetition:
    times: int
    form: Literal["same_error", "same_call", "cycle"]
    params: Json

    @property
    def description(self) -> str:
        return english("loop", _DESCRIPTIONS[self.form], times=self.times, **self.params)


class RepetitionDetector:
    """Reports a loop at half of `max_repeats`, but not before 3 unless the limit is lower."""

    def __init__(self, max_repeats: int) -> None:
        self._loop_at = min(max(max_repeats // 2, 3), max_repeats)
        self._results: dict[Hashable, Any] = {}  # the latest of each distinct call
        self._errors: set[Hashable] = set()
        self._repeats: Counter[Hashable] = Counter()  # since the last progress
        self._examples: dict[Hashable, Call] = {}

    @property
    def progressing(self) -> bool:
        return not self._repeats

    def see(self, calls: Sequence[Call]) -> Repetition | None:
        """Add a finished step, and return the loop that it is part of, if all its calls repeat."""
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
        return self._repetition(worst, times) if times >= self._loop_at else None

    def _repeated(self, call: Call) -> Hashable | None:
        """Return what the call repeats: an earlier call and its result, or an earlier failure."""
        if not (
            call.result and call.result.has_value and call.intent and call.intent.has_arguments
        ):
            return None  # an imported record may lack them
        value = call.result.value
        same_call = identity(call)
        before, self._results[same_call] = self._results.get(same_call, _NEVER), value
        if before == value:
            return same_call
        if call.status != "error" or not failure_of(call):
            return None
        same_error = call.tool, "error", message_of(value)
        known = same_error in self._errors
        self._errors.add(same_error)
        return same_error if known else None

    def _repetition(self, repeated: Any, times: int) -> Repetition:
        if len(repeated) == 3:
            tool, _, error = repeated
            params = {"tool": tool, "error": clip(error, 120).rstrip(".")}
            return Repetition(times, "same_error", params)
        texts = [clip(call_text(c.tool, c.arguments, 40), 120) for c in self._examples.values()]
        if len(texts) == 1:
            return Repetition(times, "same_call", {"call": texts[0]})
        shown = texts if len(texts) <= 4 else [*texts[:4], "…"]
        return Repetition(times, "cycle", {"calls": " → ".join(shown)})


def identity(call: Call) -> Hashable:
    """Return a key that is equal for calls of one tool with the same arguments."""
    return call.tool, repr(_in_order(call.arguments))


def _in_order(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _in_order(value[key]) for key in sorted(value)}
    return [*map(_in_order, value)] if isinstance(value, list) else value
