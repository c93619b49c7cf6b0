"""A foreign run, in no framework's format. What its record does not say stays None."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from tellwhy.text.json_repair import read_json
from tellwhy.text.json_text import Json

REDACTED = "__REDACTED__"


@dataclass(slots=True)
class ImportedCall:
    tool: str
    id: str | None = None
    arguments: Any = None
    answered: bool = False
    result: Any = None
    failed: bool = False  # by the record's own word
    ended: bool = False  # it is known to have finished, though perhaps not with what
    time: str | None = None
    duration_ms: float | None = None


@dataclass(slots=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    calls: list[ImportedCall] = field(default_factory=list)
    withheld: bool = False  # something of it is not in the record, or is not text
    error: str | None = None  # the request to the model failed
    time: str | None = None
    usage: Json = field(default_factory=dict)  # the model, its tokens and the like


@dataclass(slots=True)
class Transcript:
    format: str
    turns: list[Turn]
    external_id: str | None = None
    agent: str | None = None
    tools: list[Json] = field(default_factory=list)
    earlier: list[Turn] = field(default_factory=list)  # of the conversation, before this run
    error: str | None = None
    started: str | None = None
    ended: str | None = None
    children: list["Transcript"] = field(default_factory=list)  # agents that were used as tools


class OpenCalls:
    """An index of calls, each under several keys, that skips those that are `done`."""

    def __init__(self, done: Callable[[ImportedCall], bool]) -> None:
        self._done = done
        self._by_key: dict[Hashable, list[ImportedCall]] = defaultdict(list)
        self._skipped: dict[Hashable, int] = defaultdict(int)

    def add(self, call: ImportedCall, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._by_key[key].append(call)

    def earliest(self, *keys: Hashable) -> ImportedCall | None:
        """Return the earliest open call under the first of `keys` that has one."""
        for key in filter(self._by_key.__contains__, keys):
            calls = self._by_key[key]
            while self._skipped[key] < len(calls):
                if not self._done(call := calls[self._skipped[key]]):
                    return call
                self._skipped[key] += 1
        return None

    def latest(self, key: Hashable) -> ImportedCall | None:
        calls = self._by_key.get(key, [])
        while calls and self._done(calls[-1]):
            calls.pop()
        return calls[-1] if calls else None


def structured(value: Any) -> Any:
    """Parse a text that is a JSON object or list. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            found, repairs = read_json(value)
        except ValueError:
            return value
        return value if repairs else found
    return value


def first(fields: Json, *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def count_or_none(value: Any) -> int | None:
    return int(value) if re.fullmatch("[0-9]{1,15}", str(value)) else None


def cost_or_none(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 1e9 else None


def finish_of(reason: Any) -> str | None:
    cut = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
    return "length" if str(reason).lower() in cut else None


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
