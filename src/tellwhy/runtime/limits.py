"""How much a run may use. The limits are checked before each request to the model."""

import math
from dataclasses import dataclass

from tellwhy.core.errors import UsageError
from tellwhy.core.state import RunState, total
from tellwhy.core.wording import count, dollars


@dataclass(frozen=True)
class Limits:
    max_steps: int
    max_tokens: int | None
    max_cost: float | None
    max_seconds: float | None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            whole = name in ("max_steps", "max_tokens")
            valid = type(limit) in ((int,) if whole else (int, float)) and 0 < limit < math.inf
            if not valid and (limit is not None or name == "max_steps"):
                wanted = "a whole number from 1 up" if whole else "a positive number"
                raise UsageError(f"{name} is {wanted}, not {limit!r}.")

    def reached(self, state: RunState, seconds: float) -> str | None:
        """The cause to stop with. A limit that cannot be checked counts as reached."""
        if state.next_step > self.max_steps:
            return f"It reached max_steps ({count(self.max_steps, 'step')}) with no answer."
        if self.max_seconds is not None and seconds >= self.max_seconds:
            return self.out_of_time
        return self.spent(state)

    def spent(self, state: RunState) -> str | None:
        """Tokens and cost are those of the run and of all its children."""
        if self.max_tokens is not None:
            if (tokens := total([run.tokens for run in state.team()])) is None:
                return "max_tokens cannot be kept, because the model did not report its tokens."
            if tokens >= self.max_tokens:
                return f"It reached max_tokens ({self.max_tokens:,}), having used {tokens:,}."
        if self.max_cost is not None:
            if (cost := total([run.cost for run in state.team()])) is None:
                return "max_cost cannot be kept, because the model's cost is not known."
            if cost >= self.max_cost:
                return (
                    f"It reached max_cost ({dollars(self.max_cost)}), having spent {dollars(cost)}."
                )
        return None

    @property
    def out_of_time(self) -> str:
        return f"It reached max_seconds ({self.max_seconds:g} s) with no answer."
