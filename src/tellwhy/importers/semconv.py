"""What a span says, in OpenTelemetry's GenAI vocabulary, its older form, or OpenInference's."""

from datetime import timedelta
from typing import Any, Literal

from tellwhy.events.event import timestamp, without_empty
from tellwhy.importers.chat_logs import result_of
from tellwhy.importers.otlp import EPOCH, Span
from tellwhy.importers.tool_definitions import read_tools
from tellwhy.importers.transcript import (
    REDACTED,
    cost_or_none,
    count_or_none,
    finish_of,
    first,
    structured,
    text_or_none,
)
from tellwhy.text.json_text import Json

Role = Literal["model", "tool", "agent"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("llm", "chat", "text_completion", "generate_content", "completion"), "model"),
    **dict.fromkeys(("tool", "execute_tool"), "tool"),
    **dict.fromkeys(("agent", "invoke_agent"), "agent"),
}
KINDS = (
    "openinference.span.kind",
    "gen_ai.operation.name",
    "traceloop.span.kind",
    "llm.request.type",
)
_ARGUMENTS = (
    "gen_ai.tool.call.arguments",
    "tool_arguments",
    "input.value",
    "traceloop.entity.input",
)
_RESULTS = ("gen_ai.tool.call.result", "tool_response", "output.value", "traceloop.entity.output")


def role_of(span: Span) -> Role | None:
    if kind := first(span.attributes, *KINDS):
        return _ROLES.get(str(kind).lower())
    if "gen_ai.tool.name" in span.attributes:
        return "tool"
    return "model" if "gen_ai.request.model" in span.attributes else None


def inputs(span: Span) -> list[Any]:
    fields = span.attributes
    system_prompt = structured(fields.get("gen_ai.system_instructions"))
    messages = _messages(
        fields, "gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt", "user"
    )
    events = [
        _from_event(event, role)
        for event in span.events
        for role in ("system", "user", "assistant", "tool")
        if event["name"] == f"gen_ai.{role}.message"
    ]
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return opening + (messages or events)


def outputs(span: Span) -> list[Any]:
    names = ("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion")
    choices = (structured(e.get("message")) for e in span.events if e["name"] == "gen_ai.choice")
    events = [
        _from_event(c if isinstance(c, dict) else {"content": c}, "assistant") for c in choices
    ]
    return _messages(span.attributes, *names, "assistant") or events


def usage(span: Span) -> Json:
    fields = span.attributes
    reasons = structured(first(fields, "gen_ai.response.finish_reasons", "llm.finish_reason"))
    cost = first(fields, "operation.cost", "llm.cost.total", "gen_ai.usage.cost")
    model = first(fields, "gen_ai.response.model", "gen_ai.request.model", "llm.model_name")
    given = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
    written = (
        "gen_ai.usage.output_tokens",
        "gen_ai.usage.completion_tokens",
        "llm.token_count.completion",
    )
    return without_empty(
        model=text_or_none(model),
        finish=finish_of(reasons[0] if isinstance(reasons, list) and reasons else reasons),
        input_tokens=count_or_none(first(fields, *given)),
        output_tokens=count_or_none(first(fields, *written)),
        cost=cost_or_none(cost),
    )


def tools(span: Span) -> list[Json]:
    schemas = [
        entry.get("tool", {}).get("json_schema")
        for entry in _unflatten(span.attributes, "llm.tools")
    ]
    return read_tools(structured(span.attributes.get("gen_ai.tool.definitions")) or schemas)


def agent_name(span: Span) -> str | None:
    named = first(span.attributes, "gen_ai.agent.name", "agent.name")
    return text_or_none(named) or (span.name if role_of(span) == "agent" else None)


def tool_name(span: Span) -> str:
    named = first(span.attributes, "gen_ai.tool.name", "tool.name", "traceloop.entity.name")
    return str(named or span.name.removeprefix("execute_tool ") or "unnamed")


def call_id(span: Span) -> str | None:
    named = first(span.attributes, "gen_ai.tool.call.id", "tool_call.id", "tool.id")
    return text_or_none(named or tool_message(span).get("tool_call_id"))


def tool_arguments(span: Span) -> Any:
    return _content(span, *_ARGUMENTS)


def tool_result(span: Span) -> Any:
    return result_of(tool_message(span).get("content", _content(span, *_RESULTS)))


def error_of(span: Span) -> str | None:
    """Return a span's error: None if it did not fail, and empty if it does not say how."""
    if span.error is None and "error.type" not in span.attributes:
        return "" if tool_message(span).get("status") == "error" else None
    raised = next((event for event in span.events if event["name"] == "exception"), {})
    said = raised.get("exception.message") or span.error or span.attributes.get("error.type")
    return str(said or "").partition("Traceback (most recent call last)")[0].strip()


def time_of(nanoseconds: int) -> str | None:
    moment = EPOCH + timedelta(microseconds=nanoseconds // 1000)
    return timestamp(moment) if nanoseconds else None


def milliseconds(span: Span) -> float | None:
    return round((span.end - span.start) / 1e6, 2) if 0 < span.start <= span.end else None


def tool_message(span: Span) -> Json:
    """Return the message in which LangChain wraps a tool's result, if there is one."""
    output = _content(span, *_RESULTS) if role_of(span) == "tool" else None
    inner = first(output, "data", "kwargs") or output if isinstance(output, dict) else None
    return inner if isinstance(inner, dict) and "tool_call_id" in inner else {}


def _content(span: Span, *names: str) -> Any:
    value = first(span.attributes, *names)
    return None if value == REDACTED else structured(value)


def _messages(fields: Json, whole: str, flattened: str, old: str, role: str) -> list[Any]:
    found = structured(first(fields, whole, old))
    if isinstance(found, str):  # JSON that a limit on attributes has cut is no message
        return [] if found.lstrip()[:1] in "[{" else [{"role": role, "content": found}]
    found = found.get("messages", [found]) if isinstance(found, dict) else found
    found = found or _unflatten(fields, flattened) or _unflatten(fields, old)
    messages = [entry.get("message", entry) for entry in found]
    return [message if "type" in message else {"role": role} | message for message in messages]


def _from_event(event: Json, role: str) -> Json:
    return event | {"role": role, "tool_calls": structured(event.get("tool_calls")), "name": None}


def _unflatten(fields: Json, prefix: str) -> list[Json]:
    """Turn keys such as `prefix.0.a.b` into a list of nested objects."""
    tree: Json = {}
    for key, value in fields.items():
        if key.startswith(f"{prefix}."):
            *path, last = key[len(prefix) + 1 :].split(".", 20)
            node = tree
            for name in path:
                node = node.setdefault(name, {})
            node[last] = value
    listed = _with_lists(tree)
    return listed if isinstance(listed, list) else []


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(map(str.isdecimal, node)):
        return [_with_lists(node[key]) for key in sorted(node, key=int)]
    return {key: _with_lists(value) for key, value in node.items()}
