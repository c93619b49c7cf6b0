"""The same work for every peer: a step is one model call, and one tool call that returns 1 KB."""

import asyncio
import base64
import json
import random
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

NO_LIMIT = 1_000_000
MODEL = "gpt-6.1-terra"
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


def without_a_socket(**more_arguments) -> dict:
    """Answer the OpenAI SDK's requests in this process, so that no server's work counts.

    Returns the settings of a client.
    """
    import httpx2

    async def respond(self, request):
        message = {"role": "assistant", "content": "done"}
        if n := await adecide():
            function = {"name": "lookup", "arguments": json.dumps({"n": n, **more_arguments})}
            call = {"id": f"c{n}", "type": "function", "function": function}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if n else "stop"}
        usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
        about = {"id": f"r{n}", "object": "chat.completion", "created": 1, "model": MODEL}
        return httpx2.Response(200, json=about | {"choices": [choice], "usage": usage})

    httpx2.AsyncHTTPTransport.handle_async_request = respond
    return {"base_url": "http://127.0.0.1:9/v1", "api_key": "none"}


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
