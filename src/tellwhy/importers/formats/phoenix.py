"""Phoenix's spans, from its REST API or as a data frame's records.

OpenTelemetry's console exporter for Python writes nearly the same.
"""

from collections.abc import Iterator
from typing import Any

from tellwhy.importers.otlp import Span, nanoseconds_at
from tellwhy.importers.transcript import as_list, has, head, text_or_none
from tellwhy.text.json_text import Json

# The ends of the keys whose values are data, and not further attributes.
_WHOLE = (
    *(".value", ".content", "arguments", "parameters", "json_schema", ".result", ".messages"),
    *("instructions", "definitions", "_request", "_response", "_args"),
)


def matches(value: Any) -> bool:
    span = head(value.get("data")) or value if has(value) else None
    return has(span, "start_time") and (
        "context.trace_id" in span or has(span.get("context"), "trace_id")
    )


def read(record: Json) -> Iterator[Span]:
    for span in record.get("data") or [record]:
        fields = dict(_flattened(span))
        attributes = {
            key.removeprefix("attributes."): value
            for key, value in fields.items()
            if key.startswith("attributes.")
        }
        if span.get("span_kind") not in (None, "UNKNOWN"):
            attributes.setdefault("openinference.span.kind", span["span_kind"])
        failed = "ERROR" in (span.get("status_code"), fields.get("status.status_code"))
        reason = span.get("status_message") or fields.get("status.description") or ""
        yield Span(
            _id(fields["context.trace_id"]),
            _id(fields["context.span_id"]),
            _id(span.get("parent_id")),
            str(span.get("name", "")),
            nanoseconds_at(span["start_time"]),
            nanoseconds_at(span.get("end_time")),
            str(reason) if failed else None,
            attributes,
            [
                dict(_flattened(event.get("attributes") or {})) | {"name": event.get("name")}
                for event in as_list(span.get("events"))
            ],
            text_or_none(fields.get("resource.attributes.service.name")),
        )


def _id(value: Any) -> str:
    return str(value or "").removeprefix("0x")


def _flattened(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield attributes under their dotted keys, however far Phoenix has nested them."""
    if path.endswith(_WHOLE) or not (has(value) or has(head(value))):
        if value is not None:
            yield path, value
        return
    for key, item in value.items() if has(value) else enumerate(value):
        yield from _flattened(item, f"{path}.{key}" if path else str(key))
