"""Name the texts of a run, as a source's `at` does. A result goes by its call's id.

These names are on record, so they never change. None holds a seq, which a fork would not keep.
"""

from typing import Any

from tellwhy.events.steps import Call
from tellwhy.text.json_text import flatten

REQUEST = "request"
INSTRUCTIONS = "instructions"
MEMORY = "memory"  # the source's own `memory` says which


def message(step: int, index: int) -> str:
    """Name one of the messages that followed a step."""
    return f"message-{step}-{index}"


def cut(step: int, index: int) -> str:
    return f"cut-{step}-{index}"


def note(call: str, index: int) -> str:
    """Name the note of one of a call's answers."""
    return f"{call}-note-{index}"


def edits(call: str) -> str:
    """Name the list of `edited_values`."""
    return f"{call}-edits"


def history(index: int) -> str:
    """Name a message of the `history` in a run's first event."""
    return f"history-{index}"


def earlier(index: int, call: int | None = None) -> str:
    """Name a message from before an imported run, or the result of one of its calls."""
    return f"earlier-{index}" if call is None else f"earlier-{index}-{call}"


def edited_values(call: Call) -> list[Any]:
    """Return the values that an approver put into a call."""
    written = dict(flatten(call.decided.get("arguments", {})))
    return [value for path, value in flatten(call.edited or {}) if written.get(path) != value]
