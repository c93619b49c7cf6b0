"""Quote a call, and say how it ended."""

from tellwhy.events.steps import Call
from tellwhy.findings.error_results import failure_of
from tellwhy.text.display import call_text, clip
from tellwhy.text.json_text import as_text
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

# Notices and memories tell these to a model, so they never change.
_ENDINGS = {
    "failed": NP_("went", "{tool} failed"),
    "blocked": NP_("went", "{tool} was blocked"),
    "denied": NP_("went", "{tool} was denied"),
    "unknown": NP_("went", "{tool} had no known outcome"),
    "invalid": NP_("went", "{tool} never ran"),
    "cancelled": NP_("went", "{tool} was cancelled"),
}


def quoted(call: Call, result: str | None = None) -> str:
    text = clip(call_text(call.tool, call.arguments, 60), 200)
    if not result:
        return text
    return english("evidence", "{call} → {result:result}", call=text, result=clip(result, 200))


def quoted_with_result(call: Call) -> str:
    return quoted(call, failure_of(call) or as_text(call.result.value if call.result else None))


def failure_status(call: Call) -> str:
    """Return the status of a call that did not succeed. Any error is `failed`."""
    return call.status if call.status in _ENDINGS else "failed"


def how_it_went(call: Call) -> str:
    """Say how a call that did not succeed ended."""
    return english("went", _ENDINGS[failure_status(call)], tool=call.tool)
