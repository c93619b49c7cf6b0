"""Read what a server says went wrong: whether to try again, and what to tell the user."""

import re
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from tellwhy.errors import ContextOverflow, ModelError
from tellwhy.text.display import clip
from tellwhy.text.json_text import as_text
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

_TRANSIENT_TYPES = ("overloaded", "rate_limit", "server_error", "api_error", "timeout")
_OUT_OF_MONEY = re.compile(r"insufficient_quota|spend_limit_reached|billing_hard_limit")
# As OpenAI, vLLM and DeepSeek; llama.cpp; Anthropic and Bedrock; Gemini; and Qwen put it.
_TOO_LONG = re.compile(
    r"context_length_exceeded|maximum context length|exceeds? (?:the|its) (?:\w+ )?context"
    r"|exceed_context_size"
    r"|(?:prompt|input) is too long|exceed context limit|request_too_large"
    r"|exceeds the maximum number of tokens"
    r"|range of input length",
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r'(?:context length is |n_ctx": ?|tokens > |tokens allowed \(|should be \[1, ?)(\d{3,9})'
)


class Refused(ModelError):
    """The server will not take the request as it is. `said` has all of its words."""

    def __init__(self, message: str, said: str) -> None:
        super().__init__(message)
        self.said = said


def server_error(
    status: int,
    body: Any,
    headers: Any,
    advice: Mapping[int, Callable[..., str]],
    scrub: Callable[[str], str],
) -> ModelError:
    """Make the error for a reply. `advice` adds to its `lead` by status. `scrub` takes keys out."""
    error = body[0] if isinstance(body, list) and body else body
    error = error.get("error", error) if isinstance(error, dict) else error
    details = error if isinstance(error, dict) else {"message": error}
    code, kind, said = str(details.get("code")), str(details.get("type")), as_text(error)
    if status == 200 and re.fullmatch("[45][0-9][0-9]", code):
        status = int(code)
    detail = as_text(details.get("message") or error or "")
    detail = "" if detail.lstrip().startswith("<") else clip(scrub(detail), 300)
    lead = english("server", "The server answered {status:d}", status=status)
    if status == 200:
        lead = NP_("server", "The server reported an error")
    template = (
        NP_("failure", "{lead:server}: {detail}.") if detail else NP_("failure", "{lead:server}.")
    )
    lead = english("failure", template, lead=lead, detail=detail.rstrip("."))

    if status == 413 or (status != 429 and _TOO_LONG.search(said)):
        window = _WINDOW.search(said)
        return ContextOverflow(lead, int(window[1]) if window else None)
    if _OUT_OF_MONEY.search(said):
        return ModelError(
            english(
                "failure",
                "{lead:failure} Waiting will not help: raise the account's spending limit.",
                lead=lead,
            )
        )
    retryable = status in (408, 409, 429) or status >= 500
    if status == 200:
        retryable = not details.get("type") or any(word in kind for word in _TRANSIENT_TYPES)
    retryable = {"true": True, "false": False}.get(headers.get("x-should-retry"), retryable)
    if status in (400, 422) and not retryable:
        return Refused(lead, said)
    wait = _retry_after(headers)
    if status in advice:
        lead = advice[status](lead=lead)
    elif wait:
        lead = english(
            "failure", "{lead:failure} It asks to wait {wait:g} s.", lead=lead, wait=wait
        )
    return ModelError(lead, retryable=retryable, retry_after=wait)


def _retry_after(headers: Any) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if (value := headers.get(name)) is None:
            continue
        try:
            seconds = float(value) * unit
        except ValueError:
            try:
                seconds = parsedate_to_datetime(value).timestamp() - time.time()
            except ValueError:
                continue
        if seconds >= 0:
            return seconds
    return None
