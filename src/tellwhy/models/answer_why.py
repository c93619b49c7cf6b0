"""An answer's own explanation: how a model is asked for it, and how it is kept from the user.

It follows a text in a tag, and is the last field of a typed answer, whose schema allows no tag.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from tellwhy.events.explanation import WHY
from tellwhy.events.messages import AssistantMessage
from tellwhy.events.model_protocol import Request
from tellwhy.models.streams import start_of
from tellwhy.text.json_text import Json, dumps, rough_tokens

OPENING, _CLOSING = f"<{WHY}>", f"</{WHY}>"
_KEY = f'"{WHY}"'
_BEFORE_VALUE, _AFTER_VALUE = re.compile(r"\s*:\s*"), re.compile(r"\s*,?")
_ABOUT = {
    "reason": "One sentence in the user's language: why this answer, and not another.",
    "confidence": "From 0 to 1: how likely this answer is right.",
    "alternatives": "Other answers that you weighed, if any, each with why it lost.",
}
_SCHEMA = {
    "type": "object",
    "properties": {
        "reason": {"type": "string", "description": _ABOUT["reason"]},
        "confidence": {"type": "number", "description": _ABOUT["confidence"]},
        "alternatives": {
            "type": "array",
            "items": {"type": "string"},
            "description": _ABOUT["alternatives"],
        },
    },
    "required": [*_ABOUT],
}
_IN_A_TAG = (
    "When you reply without calling a tool, end the reply with a short justification for the "
    f'people you work for: {OPENING}{{"reason": "...", "confidence": 0.5, "alternatives": ["..."]}}'
    f"{_CLOSING}. It is removed before the user sees the reply. "
    + " ".join(f"`{name}`: {about}" for name, about in _ABOUT.items())
)


def is_wanted(request: Request) -> bool:
    return request.explain == "full"


def instruction(request: Request) -> str:
    """Return what the system prompt says of it. A typed answer's schema speaks for itself."""
    return _IN_A_TAG if is_wanted(request) and not request.output else ""


def output_schema(request: Request) -> Json | None:
    """Return a typed answer's schema as it is sent. Only an object has room for another field."""
    schema = request.output
    if not (schema and is_wanted(request) and "properties" in schema):
        return schema
    required = [*schema.get("required", ()), WHY]
    return schema | {"properties": schema["properties"] | {WHY: _SCHEMA}, "required": required}


def tokens(request: Request, said: Sequence[AssistantMessage]) -> int:
    """Estimate what it adds to a request."""
    if not is_wanted(request):
        return 0
    return rough_tokens([instruction(request) or _SCHEMA, [one.why for one in said if one.why]])


def joined(text: str, why: Json | None) -> str:
    """Put it back for the history: a model that sees none there stops giving them."""
    return f"{text}\n{OPENING}{dumps(why, spaced=True)}{_CLOSING}" if why else text


def split(text: str, request: Request) -> tuple[str, Any]:
    """Return a reply's text without its explanation, and that as it was written, or None."""
    if not is_wanted(request):
        return text, None
    before, opened, rest = text.rpartition(OPENING)
    why, closed, after = rest.partition(_CLOSING)
    if opened and (closed or why.lstrip().startswith("{")):
        return (before.rstrip() + after.rstrip() if before.strip() else after.strip()), why
    return _without_field(text) if request.output else (text, None)


def _without_field(text: str) -> tuple[str, Any]:
    """Cut the field out of the text, so that the rest stays as it was streamed."""
    before, found, rest = text.rpartition(_KEY)
    if not (found and (colon := _BEFORE_VALUE.match(rest))):
        return text, None
    try:
        why, end = json.JSONDecoder().raw_decode(rest, colon.end())
    except (ValueError, RecursionError):
        return text, None
    before, after = before.rstrip(), rest[end:]
    if before.endswith(","):
        return before[:-1].rstrip() + after, why
    return before + _AFTER_VALUE.sub("", after, count=1), why


class StreamFilter:
    """Passes streamed text on, holding back whatever may turn out to be the explanation."""

    def __init__(self, request: Request, emit: Callable[[str], None]) -> None:
        self._request = request
        self._emit = emit
        self._marks = (OPENING, _KEY) if request.output else (OPENING,)
        self._passed: list[str] = []
        self._held: list[str] = []
        self._marked = False

    def feed(self, piece: str) -> None:
        self._held.append(piece)
        if self._marked:
            return
        text = "".join(self._held)
        self._marked = any(mark in text for mark in self._marks)
        start = min(start_of(mark, text) for mark in self._marks)
        if free := text[:start].rstrip().rstrip(",").rstrip():
            self._passed.append(free)
            self._emit(free)
        self._held = [text[len(free) :]]

    def close(self) -> None:
        passed = "".join(self._passed)
        if rest := split(passed + "".join(self._held), self._request)[0][len(passed) :]:
            self._emit(rest)
