"""Put the attributes of Google's Agent Development Kit into the GenAI vocabulary."""

from typing import Any

from tellwhy.importers import payloads, semconv
from tellwhy.importers.otlp import Span
from tellwhy.importers.transcript import as_list, first, has, structured
from tellwhy.text.json_text import Json


def translated(spans: list[Span]) -> list[Span]:
    # Its span of a request lasts until the tools have run, but the reply came before them.
    acted: dict[str, int] = {}
    for span in spans:
        if semconv.role_of(span) in ("tool", "agent"):
            acted[span.parent] = min(span.start, acted.get(span.parent, span.start))
    return [
        _translated(span, acted.get(span.id, span.end))
        if "gcp.vertex.agent.llm_request" in span.attributes
        else span
        for span in spans
    ]


def _translated(span: Span, replied: int) -> Span:
    if semconv.tool_name(span) == "(merged tools)":  # it only repeats parallel calls
        return span._replace(attributes={})
    if semconv.role_of(span) == "tool":
        # With content capture off, both are empty objects.
        if not (result := _own(span, "tool_response")):
            return span
        fields = {"input.value": _own(span, "tool_call_args"), "output.value": result}
        return span._replace(attributes=fields | span.attributes)
    request, response = _own(span, "llm_request"), _own(span, "llm_response")
    if semconv.outputs(span) or not (has(request, "contents") and has(response)):
        return span
    for message in request["contents"]:
        _drop_own_ids(message)
    fields = {
        "gen_ai.input.messages": payloads.request_messages(request),
        "gen_ai.output.messages": payloads.reply_messages(response),
        "gen_ai.tool.definitions": payloads.request_tools(request),
    }
    return span._replace(attributes=span.attributes | fields, end=max(replied, span.start))


def _own(span: Span, name: str) -> Any:
    return structured(span.attributes.get(f"gcp.vertex.agent.{name}"))


def _drop_own_ids(message: Json) -> None:
    """Drop the ids that it gave to calls afterwards, by which they would look like new ones."""
    for part in as_list(message.get("parts")):
        inner = first(part, "function_call", "function_response")
        if has(inner, "id") and str(inner["id"]).startswith("adk-"):
            del inner["id"]
