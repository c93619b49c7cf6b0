"""Traces as Jaeger's page downloads them, and as its `/api/traces` gives them."""

from collections.abc import Iterator
from typing import Any

from tellwhy.importers.otlp import Span, nanoseconds
from tellwhy.importers.transcript import as_list, has, head, text_or_none
from tellwhy.text.json_text import Json


def matches(value: Any) -> bool:
    return has(value) and has(head(value.get("data")) or value, "traceID", "spans")


def read(record: Json) -> Iterator[Span]:
    for trace in record.get("data") or [record]:
        processes = trace.get("processes") or {}
        for span in trace["spans"]:
            yield _span(span, span.get("process") or processes.get(span.get("processID")) or {})


def _span(span: Json, process: Json) -> Span:
    tags = _pairs(span.get("tags"))
    failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
    above = [one for one in as_list(span.get("references")) if one["traceID"] == span["traceID"]]
    above.sort(key=lambda one: one.get("refType") != "CHILD_OF")
    logs = [_pairs(log.get("fields")) for log in as_list(span.get("logs"))]
    start = nanoseconds(int(span["startTime"]) * 1000)
    return Span(
        str(span["traceID"]).zfill(32),
        str(span["spanID"]),
        str(above[0]["spanID"]) if above else "",
        str(span.get("operationName", "")),
        start,
        nanoseconds(start + int(span.get("duration", 0)) * 1000),
        str(tags.get("otel.status_description", "")) if failed else None,
        tags,
        [log | {"name": log.get("event")} for log in logs],
        text_or_none(process.get("serviceName")),
    )


def _pairs(listed: Any) -> Json:
    return {str(pair["key"]): pair.get("value") for pair in as_list(listed)}
