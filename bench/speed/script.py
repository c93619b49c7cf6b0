"""The same work for every peer: a step is one model call, and one tool call that returns 1 KB."""

import asyncio
import base64
import random
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

NO_LIMIT = 1_000_000
# Results differ from step to step, so deduplication cannot flatter a store.
TEXT = base64.b64encode(random.Random(0).randbytes(768 * 1024)).decode()


@dataclass
class Script:
    """What the model does in one run. It never reads the history, so it is O(1)."""

    steps: int
    delay: float
    deadline: float
    asked: int = 0
    tool_calls: int = 0
    moments: list[float] = field(default_factory=list)  # of each decision

    def next(self) -> int | None:
        """Return the next tool argument, or None when it is time to answer."""
        self.moments.append(now := time.perf_counter())
        if self.asked >= self.steps or now > self.deadline:
            return None
        self.asked += 1
        return self.asked


SCRIPT: ContextVar[Script] = ContextVar("script")


def decide() -> int | None:
    script = SCRIPT.get()
    if script.delay:
        time.sleep(script.delay)
    return script.next()


async def adecide() -> int | None:
    script = SCRIPT.get()
    if script.delay:
        await asyncio.sleep(script.delay)
    return script.next()


def lookup(n: int) -> str:
    """Look up a record.

    Args:
        n: The record number.
    """
    SCRIPT.get().tool_calls += 1
    start = n % 1024 * 1024
    return TEXT[start : start + 1024]


async def alookup(n: int) -> str:
    """Look up a record.

    Args:
        n: The record number.
    """
    return lookup(n)
