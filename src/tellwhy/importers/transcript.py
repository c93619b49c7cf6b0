"""A foreign run, in no framework's format. What its record does not say stays None."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeGuard

from tellwhy.events.event import timestamp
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
    stated: bool = False  # the record says how it went, so its result's words do not count
    withheld: bool = False  # the model saw more of its result than the record holds as text
    time: str | None = None
    duration_ms: float | None = None

    def exited(self, code: int, output: Any) -> None:
        """Set the result of a command, whose exit code alone tells whether it failed."""
        self.result = {"exit_code": code, "output": output}
        self.failed, self.stated = code != 0, True


@dataclass(slots=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    calls: list[ImportedCall] = field(default_factory=list)
    withheld: bool = False  # something of it is not in the record, or is not text
    after_gap: bool = False  # something before it was not understood
    error: str | None = None  # the request to the model failed
    time: str | None = None
    reasoning: str = field(default="", kw_only=True, compare=False)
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
    instructions: str = ""  # given beside the messages, and no part of the run's id
    answer: Any = None  # if it is not the last reply's text
    unread: list[str] = field(default_factory=list)  # the kinds of what was not understood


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


def has(value: Any, *keys: str) -> TypeGuard[Json]:
    """Tell whether a value is an object with all these keys."""
    return isinstance(value, dict) and all(key in value for key in keys)


def head(value: Any) -> Any:
    """Return a list's first item, or None for anything else."""
    return value[0] if isinstance(value, list) and value else None


def first(fields: Json, *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def count_or_none(value: Any) -> int | None:
    return int(value) if re.fullmatch("[0-9]{1,15}", str(value)) else None


def cost_or_none(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 1e9 else None


def time_or_none(text: Any) -> str | None:
    """Read a time. One without a zone could be any of 26 hours, so it is left out."""
    try:
        moment = datetime.fromisoformat(text)
        return timestamp(moment) if moment.tzinfo else None
    except (TypeError, ValueError, OverflowError):
        return None


def finish_of(reason: Any) -> str | None:
    cut = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
    return "length" if str(reason).lower() in cut else None


def call_part(id: Any, tool: Any, arguments: Any) -> Json:
    """Write a call as a part of a message, for `Conversation`."""
    return {"type": "tool_use", "id": id, "name": tool, "input": arguments}


def result_part(id: Any, tool: Any, content: Any, *, failed: bool = False) -> Json:
    """Write a result likewise. Without an id, it answers its tool's next open call."""
    return {"type": "tool_result", "id": id, "name": tool, "content": content, "is_error": failed}


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
