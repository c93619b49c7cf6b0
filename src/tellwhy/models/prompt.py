"""What a hosted model is told besides the conversation: the system prompt and the tools."""

import hashlib
import re
from collections.abc import Iterator, Sequence

from tellwhy.events.explanation import FIELDS, WHY, Detail
from tellwhy.events.messages import AssistantMessage, ToolCall
from tellwhy.events.model_protocol import Request, ToolSpec
from tellwhy.models import answer_why
from tellwhy.text.json_text import Json, dumps, rough_tokens

_RULES = (
    "Never claim that something was done, or state it as a fact about the user's affairs, unless "
    "a tool result confirmed it. If a tool failed, say so. Do not invent identifiers, addresses or "
    "amounts: get them from the user or a tool. A result with an `error` field is a failure, and "
    "its `retryable` says whether the same call could succeed if repeated."
)
_EXPLAIN = f"Fill in `{WHY}` on every tool call. It is shown to the people you work for."
_TEXT, _TEXTS = {"type": "string"}, {"type": "array", "items": {"type": "string"}}
_WHY_FIELDS: dict[str, Json] = {
    "understanding": _TEXT | {"description": "What the user wants, in one sentence."},
    "plan": _TEXTS | {"description": "The steps that you intend, from this one on."},
    "reason": _TEXT
    | {"description": "One sentence that justifies this call to the user, in their language."},
    "confidence": {"type": "number", "description": "From 0 to 1: how likely this call is right."},
    "alternatives": _TEXTS | {"description": "Other actions that you weighed, if any."},
}
# Each of a few tools spells the explanation out. For more, the system prompt does so once.
_FEW_TOOLS = 5
_IN_SHORT = {
    "understanding": "what the user wants",
    "plan": "[your next steps]",
    "reason": "one sentence in the user's language",
    "confidence": "0 to 1",
    "alternatives": "[other actions you weighed]",
}
_EFFECTS = {
    "read": "read (changes nothing)",
    "idempotent": "idempotent (changes something; safe to repeat)",
    "write": "write (changes something; do not repeat)",
}


def system_prompt(request: Request) -> str:
    parts = [request.instructions, _RULES]
    if request.tools and request.explain != "off":
        parts.append(_explain(request))
    parts.append(answer_why.instruction(request))
    if output := answer_why.output_schema(request):
        parts.append(f"Give your final answer as JSON alone, with this schema: {dumps(output)}")
    return "\n\n".join(filter(None, parts))


def tools(request: Request) -> Iterator[tuple[str, str, Json]]:
    """Yield each tool's name, description and schema, as they are sent."""
    why = _why_parameter(request)
    for tool in request.tools:
        description = f"{tool.description}\nEffect: {_EFFECTS[tool.effect]}".strip()
        schema = tool.parameters
        if why:
            schema = schema | {"properties": {WHY: why, **schema["properties"]}}
        yield wire_name(tool.name), description, schema


def why_schema(detail: Detail) -> Json | None:
    fields = _why_fields(detail)
    return {"type": "object", "properties": fields, "required": [*fields]} if fields else None


def _why_fields(detail: Detail) -> dict[str, Json]:
    return {name: one for name, one in _WHY_FIELDS.items() if name in FIELDS[detail]}


def _why_parameter(request: Request) -> Json | None:
    schema = why_schema(request.explain)
    return {"type": "object"} if schema and len(request.tools) > _FEW_TOOLS else schema


def _explain(request: Request) -> str:
    if len(request.tools) <= _FEW_TOOLS:
        return _EXPLAIN
    fields = (f"{name}: {_IN_SHORT[name]}" for name in _why_fields(request.explain))
    return f"Give every tool call a `{WHY}` for the people you work for: {{{', '.join(fields)}}}"


def arguments(call: ToolCall) -> Json:
    """Return them with the explanation: a model that sees none in its history stops giving them."""
    return {WHY: call.why, **call.arguments} if call.why else call.arguments


def explanation_tokens(request: Request) -> int:
    """Estimate how many of a request's tokens are there only for explanations."""
    if request.explain == "off":
        return 0
    said = [one for one in request.messages if isinstance(one, AssistantMessage)]
    for_answers = answer_why.tokens(request, said)
    if not request.tools:
        return for_answers
    earlier = [call.why for one in said for call in one.calls if call.why]
    schemas = len(request.tools) * rough_tokens({WHY: _why_parameter(request)})
    return rough_tokens([_explain(request), earlier]) + schemas + for_answers


def wire_name(name: str) -> str:
    """Fit a name to 64 ASCII letters, digits, `_` and `-`. The digest keeps names apart."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:57]}_{digest}"


def original_name(name: str, tools: Sequence[ToolSpec]) -> str:
    return next((tool.name for tool in tools if wire_name(tool.name) == name), name)
