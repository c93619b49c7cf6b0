"""OTLP's two encodings, read into plain spans. Tempo exports the JSON under other names."""

import base64
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import IO, Any, NamedTuple

from tellwhy.importers.json_stream import MOST_MEGABYTES
from tellwhy.importers.transcript import first, has, head
from tellwhy.text.json_text import Json

_RESOURCE_SPANS = b"\n"  # the tag of a request's only field
_RESOURCES = ("resourceSpans", "resource_spans")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Span(NamedTuple):
    trace: str
    id: str
    parent: str
    name: str
    start: int  # nanoseconds
    end: int
    error: str | None  # None unless it failed
    attributes: Json
    events: list[Json]  # each with its name and attributes
    service: str | None


def is_otlp(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if has(batch := head(value.get("batches"))):
        return bool(batch.keys() & _SCOPES)
    return bool(_unwrapped(value).keys() & _RESOURCES)


def _unwrapped(record: Json) -> Json:
    """Take a request out of the reply of Tempo's or Jaeger's HTTP API."""
    inner = first(record, "trace", "result")
    return inner if has(inner, "resourceSpans") and "messages" not in record else record


def is_protobuf(start: bytes) -> bool:
    """Detect protobuf, even after the four bytes of length that a collector's files have."""
    tag = start[4:5] if start[:1] < b"\t" else start[:1]
    return tag == _RESOURCE_SPANS and b"\x12" in start


def from_json(request: Json) -> Iterator[Span]:
    for resource in first(_unwrapped(request), *_RESOURCES, "batches") or ():
        service = _attributes(resource.get("resource") or {}).get("service.name")
        scopes = first(resource, *_SCOPES)
        for span in (span for scope in scopes or () for span in scope.get("spans") or ()):
            status = span.get("status") or {}
            failed = str(status.get("code")) in ("2", "STATUS_CODE_ERROR")
            if not (trace := _hex(first(span, "traceId", "trace_id"))):
                raise ValueError("a span has no trace id")
            yield Span(
                trace,
                _hex(first(span, "spanId", "span_id")),
                _hex(first(span, "parentSpanId", "parent_span_id")),
                str(span.get("name", "")),
                nanoseconds(first(span, "startTimeUnixNano", "start_time_unix_nano")),
                nanoseconds(first(span, "endTimeUnixNano", "end_time_unix_nano")),
                str(status.get("message", "")) if failed else None,
                _attributes(span),
                [_attributes(e) | {"name": e.get("name")} for e in span.get("events") or ()],
                service if isinstance(service, str) else None,
            )


def from_protobuf(stream: IO[bytes]) -> Iterator[Json]:
    """Yield one request for each resource, so that no file is held whole."""
    try:
        from google.protobuf.json_format import MessageToDict
        from google.protobuf.message import DecodeError
        from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans
    except ImportError:
        raise ValueError("it is protobuf. Install tellwhy with the extra [otlp]") from None
    while tag := stream.read(1):
        if tag < b"\t" and len(stream.read(3)) == 3:
            continue
        size = _varint(stream)
        if size > MOST_MEGABYTES * 2**20:
            raise ValueError(f"a batch of spans is over {MOST_MEGABYTES} MB")
        try:
            if tag != _RESOURCE_SPANS or len(data := stream.read(size)) < size:
                raise DecodeError
            yield {"resourceSpans": [MessageToDict(ResourceSpans.FromString(data))]}
        except DecodeError:
            raise ValueError("it is cut off, or is not OTLP traces") from None


def _varint(stream: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 64, 7):
        byte = (stream.read(1) or b"\x7f")[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number


def _hex(identifier: Any) -> str:
    """Return an id in hex, as the standard has it. Protobuf's own JSON writer gives base64."""
    text = str(identifier or "")
    if text.endswith("="):
        text = base64.b64decode(text).hex()
    return text.lower() if text.strip("0") else ""


def nanoseconds_at(time: Any) -> int:
    """Read the time of a trace store, which is in UTC: as text, or as pandas' milliseconds."""
    if not isinstance(time, str):
        return nanoseconds((time or 0) * 10**6)
    moment = datetime.fromisoformat(time)
    since = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - EPOCH
    return nanoseconds(since // timedelta(microseconds=1) * 1000)


def nanoseconds(value: Any) -> int:
    if not 0 <= (number := int(value or 0)) < 2**63:
        raise ValueError(f"a span has the impossible time {str(value)[:30]}")
    return number


def _attributes(owner: Json, key: str = "attributes") -> Json:
    return {str(pair["key"]): _value(pair.get("value")) for pair in owner.get(key) or ()}


def _value(wrapped: Json | None) -> Any:
    if not wrapped:
        return None
    kind, value = next(iter(wrapped.items()))
    if kind.startswith("array"):
        return [_value(item) for item in value.get("values") or ()]
    if kind.startswith("kvlist"):
        return _attributes(value, "values")
    return int(value) if kind.startswith("int") else value
