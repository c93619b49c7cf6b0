"""What came of a call, in the form that the model and the journal take."""

from dataclasses import dataclass, replace
from typing import Any

from tellwhy.core.events import CallStatus


@dataclass(frozen=True, slots=True)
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


def interrupted(tool: str, effect: str, kind: str, what: str) -> Outcome:
    """A call that began and did not finish. If it writes, nobody knows whether it took effect."""
    if effect == "write":
        return failure("unknown", kind, f"{tool} {what}. It may or may not have taken effect.")
    status: CallStatus = "cancelled" if kind == "cancelled" else "error"
    return replace(failure(status, kind, f"{tool} {what}.", retryable=True), sure=False)
