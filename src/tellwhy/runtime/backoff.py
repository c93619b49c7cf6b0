"""How long to wait before trying again."""

import random

FIRST_WAIT = 0.5  # seconds; it doubles each time
_LONGEST = 30


def backoff(attempt: int) -> float:
    """Spread a little, so that runs which failed together do not return together."""
    wait = min(FIRST_WAIT * 2.0 ** min(attempt - 1, 20), _LONGEST)
    return round(wait * random.uniform(0.75, 1), 3)
