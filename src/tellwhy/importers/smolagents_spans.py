"""Put the OpenInference spans of smolagents into the common form."""

from typing import Any

from tellwhy.importers import semconv
from tellwhy.importers.otlp import Span
from tellwhy.importers.transcript import has, structured

# Marks a tool's span. The reply before it may hold code in place of calls.
CALLED_BY_CODE = "smolagents.tool"

# The first only describes the reply before it. The second holds what the code printed.
_ROLES = {"tool-call": "assistant", "tool-response": "tool"}


def translated(span: Span) -> Span:
    fields = span.attributes
    if semconv.role_of(span) == "model":
        roles = {
            key: _ROLES[role]
            for key, role in fields.items()
            if key.endswith(".message.role") and str(role) in _ROLES
        }
        return span._replace(attributes=fields | roles) if roles else span
    given = semconv.tool_arguments(span) if semconv.role_of(span) == "tool" else None
    if not has(given, "args", "kwargs", "sanitize_inputs_outputs"):
        return span
    names = structured(fields.get("tool.parameters"))
    names = [*names.get("properties", names)] if has(names) else []
    positional = {
        names[at] if at < len(names) else f"arg{at}": value
        for at, value in enumerate(given["args"])
    }
    arguments = positional | given["kwargs"]
    return span._replace(attributes=fields | {"input.value": arguments, CALLED_BY_CODE: True})


def is_final_answer(span: Span) -> bool:
    return CALLED_BY_CODE in span.attributes and semconv.tool_name(span) == "final_answer"


def final_answer(tools: list[Span]) -> Any:
    last = next(filter(is_final_answer, reversed(tools)), None)
    return last and semconv.tool_arguments(last).get("answer", semconv.tool_result(last))
