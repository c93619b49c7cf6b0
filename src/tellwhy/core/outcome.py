"""What came of a call, in the form that the model and the journal take."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tellwhy.core.events import CallStatus
from tellwhy.core.jsontext import Json, as_text


@dataclass(slots=True)
class Outcome:
    status: CallStatus
    value: Any  # what the model is shown
    traceback: str | None = None
    sure: bool = True  # false for a failure that may have had its effect all the same

    @property
    def error(self) -> dict[str, Any]:
        return {} if self.status == "ok" else dict(self.value["error"])


def failure(status: CallStatus, kind: str, message: str, *, retryable: bool = False) -> Outcome:
    """`retryable` says whether the very same call could succeed if it were made again."""
    return Outcome(status, {"error": {"kind": kind, "message": message, "retryable": retryable}})


def message_of(value: Any) -> str:
    """Of a failure, whether it is in our form or in a tool's own."""
    error = value.get("error") if isinstance(value, dict) else None
    if isinstance(error, dict) and isinstance(error.get("message"), str):
        return str(error["message"]) or "The call failed."
    return as_text(value) or "The call failed."


def stub(tool: str, arguments: Json, known: Iterable[Json]) -> Outcome:
    """What stands in for a write: how the very same call went before, or else a plain success."""
    for call in known:
        if (call["tool"], call["arguments"]) == (tool, arguments):
            return Outcome(call["status"], call["value"])
    return Outcome("ok", {"status": "ok"})


def interrupted(tool: str, effect: str, kind: str, what: str) -> Outcome:
    """A call that began and did not finish. If it writes, nobody knows whether it took effect."""
    if effect == "write":
        return failure("unknown", kind, f"{tool} {what}. It may or may not have taken effect.")
    status: CallStatus = "cancelled" if kind == "cancelled" else "error"
    return replace(failure(status, kind, f"{tool} {what}.", retryable=True), sure=False)
