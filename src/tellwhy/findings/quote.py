"""A call as a finding quotes it."""

from tellwhy.events.steps import Call
from tellwhy.text.display import call_text, clip

_ENDINGS = {
    "blocked": "was blocked",
    "denied": "was denied",
    "unknown": "had no known outcome",
    "invalid": "never ran",
    "cancelled": "was cancelled",
}


def quoted(call: Call, result: str | None = None) -> str:
    text = clip(call_text(call.tool, call.arguments, 60), 200)
    return f"{text} → {clip(result, 200)}" if result else text


def how_it_went(call: Call) -> str:
    """Of one that did not succeed."""
    return f"{call.tool} {_ENDINGS.get(call.status, 'failed')}"
