"""The journal's unit, and how a kind of event declares its fields."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from time import time_ns
from typing import Literal

from tellwhy.text.json_text import Json

Kind = Literal[
    "run_started",
    "request",
    "request_failed",
    "vote",
    "decision",
    "call",
    "retry",
    "result",
    "notice",
    "recall",
    "cut",
    "message",
    "queued",
    "waiting",
    "announced",
    "answer",
    "resumed",
    "run_ended",
    "feedback",
    "cause",
    "reflection",
    "correction",
    "remembered",
    "erased",
    "pruned",
]
TOMBSTONES = ("erased", "pruned")  # each says whose bodies are gone
# These are about a run, and no part of it.
ANNOTATION_KINDS = ("feedback", "cause", "reflection", "correction", "remembered", *TOMBSTONES)
CallStatus = Literal[
    "ok", "error", "invalid", "blocked", "denied", "waiting", "running", "cancelled", "unknown"
]
Status = Literal["queued", "running", "waiting", "done", "failed", "stopped", "cancelled"]
OPEN = ("queued", "running", "waiting")

VERSION = 1  # of every kind so far; a kind only ever gains fields
LONGEST_TEXT = 32_000_000  # characters of a prompt or a result; far more than a model can read

_LETTERS = "abcdefghjkmnpqrstvwxyz"  # none that looks like a digit; so no id begins with "last"


@dataclass(slots=True)
class Event:
    """One thing that happened in a run.

    `facts` are names, statuses and numbers. Whatever a person or a model wrote is in `body`.
    """

    run_id: str
    seq: int
    kind: str
    time: str
    step: int
    facts: Json
    body: Json

    @property
    def text(self) -> str:
        """The new piece of text in a stream's `text` event; empty for every other kind."""
        return str(self.body["text"]) if self.kind == "text" else ""


def run_id(seed: bytes) -> str:
    """Twelve characters, the first a letter, so that no spreadsheet takes it for a number."""
    number, letter = divmod(int.from_bytes(seed), len(_LETTERS))
    signs = _LETTERS + "0123456789"
    return _LETTERS[letter] + "".join(
        signs[number // len(signs) ** at % len(signs)] for at in range(11)
    )


def timestamp(moment: datetime | None = None) -> str:
    """A time as events hold it, by default now. Such texts sort as their times do."""
    if moment:
        return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    seconds, microseconds = divmod(time_ns() // 1000, 1_000_000)
    return f"{_second(seconds)}{microseconds:06}Z"


@lru_cache(1)
def _second(seconds: int) -> str:
    return timestamp(datetime.fromtimestamp(seconds, UTC))[:-7]


def without_empty(**fields: object) -> Json:
    """The fields that have a value. What is unknown or empty is left out of the record."""
    known = {}
    for name, value in fields.items():
        if value is not None and (value or value == 0):
            known[name] = value
    return known


UNKNOWN_TOOL = "(unknown)"  # stands for a name that a model made up


def content_in_body(facts: Json, body: Json, tools: Collection[str]) -> tuple[Json, Json]:
    """Move to the body a workflow's situation, and a `tool` or `action` not among the `tools`."""
    facts, body = dict(facts), dict(body)
    if "situation" in facts:  # a digest, against which guesses can be tested
        body["situation"] = facts.pop("situation")
    if "tool" in facts and facts["tool"] not in tools:
        body["tool"], facts["tool"] = body.get("tool", facts["tool"]), UNKNOWN_TOOL
    called = [call["tool"] for call in body.get("calls", ())]
    # A workflow's own file names its tools.
    if "state" not in facts and any(name not in tools for name in called):
        body["action"] = ", ".join(called)
        facts["action"] = ", ".join(name if name in tools else UNKNOWN_TOOL for name in called)
    return facts, body


def as_said(event: Event, name: str) -> str | None:
    """The `tool` or `action` as the model gave it, for as long as the body is there."""
    said: str | None = event.body.get(name, event.facts.get(name))
    return said
