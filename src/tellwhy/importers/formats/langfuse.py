"""Langfuse's observations: of a downloaded trace, from its API, or one to a line."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tellwhy.events.event import without_empty
from tellwhy.importers import payloads, semconv
from tellwhy.importers.chat_logs import ROLES, is_message
from tellwhy.importers.otlp import Span, nanoseconds_at
from tellwhy.importers.transcript import as_list, first, has, head, structured, text_or_none
from tellwhy.text.json_text import Json

_OPERATIONS = {"GENERATION": "chat", "TOOL": "execute_tool", "AGENT": "invoke_agent"}


def matches(value: Any) -> bool:
    observation = head(_observations(value)) if has(value) else None
    return has(observation, "type", "traceId", "startTime") or has(
        observation, "type", "trace_id", "start_time", "parent_observation_id"
    )


def read(record: Json) -> Iterator[Span]:
    trace = record.get("trace") or (record if "observations" in record else {})
    for observation in _observations(record):
        yield _span(observation, text_or_none(trace.get("name")))


def _observations(record: Json) -> Any:
    trace = record["trace"] if has(record.get("trace")) else {}
    return record.get("observations") or trace.get("observations") or record.get("data") or [record]


def _span(given: Json, trace_name: str | None) -> Span:
    """Where Langfuse kept the attributes of an OpenTelemetry span, those come first."""
    metadata = _decoded(given.get("metadata"))
    kept = _decoded(metadata.get("attributes")) if has(metadata) else None
    asked, said = _decoded(given.get("input")), _decoded(given.get("output"))
    attributes = {"input.value": asked, "output.value": said} | (kept if has(kept) else {})
    reason = first(given, "statusMessage", "status_message") or ""
    span = Span(
        str(first(given, "traceId", "trace_id")),
        str(given["id"]),
        str(first(given, "parentObservationId", "parent_observation_id") or ""),
        str(given.get("name") or ""),
        nanoseconds_at(first(given, "startTime", "start_time")),
        nanoseconds_at(first(given, "endTime", "end_time")),
        str(reason) if given.get("level") == "ERROR" else None,
        attributes,
        [],
        trace_name,
    )
    # Older callbacks trace a LangChain tool as a plain span, which ends in a tool's message.
    kind = "TOOL" if given["type"] == "SPAN" and has(said, "tool_call_id") else given["type"]
    if kind in _OPERATIONS and not first(attributes, *semconv.KINDS):
        attributes["gen_ai.operation.name"] = _OPERATIONS[kind]
    if semconv.role_of(span) != "model":
        return span
    added: Json = {}
    if not any(message.get("role") != "system" for message in semconv.inputs(span)):
        added["gen_ai.input.messages"] = [*map(_with_known_role, _request(asked))]
        added["gen_ai.tool.definitions"] = payloads.request_tools(asked) if has(asked) else []
        if has(said, "instructions", "output"):  # only a response of the Responses API has them
            added["gen_ai.system_instructions"] = said["instructions"]
    if not semconv.outputs(span):
        added["gen_ai.output.messages"] = _reply(said)
    return span._replace(attributes=_usage(given) | attributes | without_empty(**added))


def _decoded(value: Any) -> Any:
    """Decode a field, which an export may have written as JSON once or twice."""
    if isinstance(value, str) and value.startswith('"'):
        with suppress(ValueError):
            value = json.loads(value)
    return structured(value)


def _request(asked: Any) -> list[Any]:
    if isinstance(asked, str):
        return [{"role": "user", "content": asked}]
    if has(asked) and isinstance(first(asked, *payloads.MESSAGES), list):
        return payloads.request_messages(asked)
    return [*filter(has, as_list(asked))] if any(map(is_message, as_list(asked))) else []


def _with_known_role(message: Json) -> Json:
    """The callback for JavaScript gives a result the name of its tool as its role."""
    role = message.get("role")
    if role is None or str(role).lower() in ROLES:
        return message
    return message | {"role": "tool", "name": role}


def _reply(said: Any) -> list[Any]:
    if not said:
        return []
    if is_message(head(said)):
        return list(said)
    if has(said) and (messages := payloads.reply_messages(said)) and all(map(has, messages)):
        return messages
    if has(said, "tool_calls") or has(said, "content"):
        return [said | {"role": "assistant"}]
    # An object may be structured output or an unknown reply. As a part, it is kept and marked.
    return [{"role": "assistant", "content": said if isinstance(said, str) else as_list(said)}]


def _usage(given: Json) -> Json:
    """Langfuse sums the counts whose names hold `input`, and likewise `output`."""
    counts = _decoded(first(given, "usageDetails", "usage_details")) or given.get("usage") or {}
    costs = _decoded(first(given, "costDetails", "cost_details")) or {}
    tokens = {name: n or 0 for name, n in counts.items() if not name.endswith("Cost")}
    totals = {
        f"gen_ai.usage.{way}_tokens": sum(n for name, n in tokens.items() if way in name)
        for way in ("input", "output")
    }
    model = first(given, "model", "providedModelName", "provided_model_name")
    fields = {"gen_ai.request.model": model, "gen_ai.usage.cost": costs.get("total")}
    return fields | (totals if any(totals.values()) else {})
