"""Tell whether a failed call is the decision's fault or the tool's.

Structure decides first: the kind of error, an exit code, a status. Words come last, and where
they do not tell either, nobody is blamed.
"""

import re
from typing import Any, Literal

from tellwhy.events.steps import Call
from tellwhy.findings import commands
from tellwhy.findings.finding import Layer
from tellwhy.findings.word_lists import word_lists
from tellwhy.provenance.normalize import normalize
from tellwhy.text.json_text import as_text, flatten

Fault = Literal["refused", "outage", "access", "defect", "command", "unclear"]
LAYERS: dict[Fault, Layer] = {
    "refused": "decision",
    "outage": "tool",
    "access": "tool",
    "defect": "tool",
    "command": "unknown",
    "unclear": "unknown",
}

_WORDS = word_lists("blame")
_READ = 600  # characters at each end of an error: a traceback says it last
_NO_SUCH_COMMAND = (126, 127)
_INTERNAL_ERROR = "-32603"  # of JSON-RPC
# A bare number may be an amount, so a status needs a word beside it.
_STATUS = re.compile(
    r"(?:http(?:/[\d.]+)?|status|code|error|returned|responded with|状态码)\W{0,4}"
    r"([45]\d\d|-3260[23])(?![\w-]|[.,]\d)"
    r"|(?<![\w$.,-])([45]\d\d)\W{1,3}(?:client|server|bad|not found|un[a-z]+|forbidden|conflict)"
)


def fault_of(call: Call, failure: str) -> Fault:
    """Say why a call failed that its tool was given."""
    value = call.result.value if call.result else None
    error = _error_in(value)
    if error.get("retryable") is True or error.get("kind") in ("timeout", "crash"):
        return "outage"
    if (code := commands.exit_code(value)) and commands.is_command(call):
        return "refused" if code in _NO_SUCH_COMMAND else "command"
    whole = failure if "kind" in error else as_text(value)
    text = whole if len(whole) < 2 * _READ else f"{whole[:_READ]}\n{whole[-_READ:]}"
    given = {str(item) for _, item in flatten(call.arguments)}
    if key := re.search(r"KeyError: ['\"]?([^'\"\n]*)", text):
        return "refused" if key[1] in given else "defect"
    # What it only repeats of the call tells nothing: "no product 'DNS timeout monitor'".
    for repeated in sorted(
        (one for one in given if len(one) > 3 and one in text), key=len, reverse=True
    ):
        text = re.sub(rf"(?<![A-Za-z]){re.escape(repeated)}(?![A-Za-z])", "x", text)
    return fault_in(text)


def fault_in(text: str) -> Fault:
    """Say what fault the text of an error tells of."""
    return _by_status(normalize(text)) or _by_words(text)


def _error_in(value: Any) -> dict[str, Any]:
    error = value.get("error", value) if isinstance(value, dict) else None
    return error if isinstance(error, dict) else {}


def _by_status(folded: str) -> Fault | None:
    if not (match := _STATUS.search(folded)):
        return None
    status = match[1] or match[2]
    if status.startswith("5") or status in ("408", "429", _INTERNAL_ERROR):
        return "outage"
    if status in ("401", "407"):
        return "access"
    return None if status == "403" else "refused"  # which may be about the tool or the request


def _by_words(text: str) -> Fault:
    # Codes are read as words: ConnectionError, rate_limited.
    words = normalize(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", text))
    if _WORDS["bad_arguments"].search(words):
        return "refused"
    if _WORDS["outage"].search(words):
        return "outage"
    if _WORDS["access"].search(words):
        return "access"
    if _WORDS["defect"].search(words):
        return "defect"
    return "refused" if _WORDS["refusal"].search(words) else "unclear"
