"""What kind of error a state has met, which decides the way on."""

from tellwhy.core.steps import Call
from tellwhy.workflow.chart import ErrorKind

# An exception that says something about the world, and not about the code.
_OF_THE_WORLD = ("OSError", "HTTP", "Connect", "Timeout", "Unavailable", "FileNotFound", "SMTP")


def kind_of(call: Call) -> ErrorKind:
    assert call.result
    error = call.result.body["value"]["error"]
    if call.status in ("blocked", "denied"):
        return "refused"
    if call.status == "invalid":
        return "logic"
    if error["kind"] == "needs_person" or error["message"].startswith("PermissionError"):
        return "person"
    if error["retryable"]:
        return "retriable"
    raised = error["message"].partition(":")[0] if "traceback" in call.result.body else None
    return "degradable" if not raised or any(w in raised for w in _OF_THE_WORLD) else "logic"


def last_of(call: Call) -> Call:
    """The call itself, or the tool's own fallback that stood in for it."""
    return last_of(call.fallback) if call.fallback else call
