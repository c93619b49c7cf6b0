"""How long to wait before trying again."""

import random

FIRST_WAIT = 0.5  # seconds; it doubles each time


def backoff(attempt: int, first: float | None = None, longest: float = 30) -> float:
    """Spread a little, so that runs which failed together do not return together."""
    first = FIRST_WAIT if first is None else first
    wait = min(first * 2.0 ** min(attempt - 1, 20), max(longest, first))
    return round(wait * random.uniform(0.75, 1), 3)
