"""Receive OTLP traces over HTTP."""

import io
import json
import re
import zlib

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tellwhy.importers import otlp
from tellwhy.importers.importer import MISSHAPEN
from tellwhy.importers.otlp_receiver import SpanReceiver
from tellwhy.storage.store import Store
from tellwhy.web.bodies import body_of, too_large

_MAX_BYTES = 16 * 2**20  # of a request, also once unzipped
_PROTOBUF = "application/x-protobuf"
_ID = re.compile("[0-9a-f]{1,64}")


async def receive_traces(store: Store, request: Request) -> Response:
    data = await body_of(request, _MAX_BYTES)
    return await run_in_threadpool(_receive, SpanReceiver(store), request, data)


def _receive(receiver: SpanReceiver, request: Request, data: bytes) -> Response:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind not in (_PROTOBUF, "application/json"):
        raise HTTPException(415, f"Send OTLP traces as {_PROTOBUF} or application/json.")
    data = _unzipped(data, request.headers.get("content-encoding", "").lower())
    try:
        batches = otlp.from_protobuf(io.BytesIO(data)) if kind == _PROTOBUF else [json.loads(data)]
        spans = [span for batch in batches for span in otlp.from_json(batch)]
        if not all(_ID.fullmatch(span.trace) and _ID.fullmatch(span.id) for span in spans):
            raise ValueError("a span's ids are not hexadecimal")
        problem = " ".join(receiver.receive(spans)[:5])
    except (ValueError, *MISSHAPEN) as error:
        raise HTTPException(400, f"That is not a batch of OTLP traces: {error!s:.200}.") from None
    if kind != _PROTOBUF:
        return JSONResponse({"partialSuccess": {"errorMessage": problem}} if problem else {})
    reply = ExportTraceServiceResponse()
    if problem:
        reply.partial_success.error_message = problem
    return Response(reply.SerializeToString(), media_type=_PROTOBUF)


def _unzipped(data: bytes, encoding: str) -> bytes:
    if encoding in ("", "identity"):
        return data
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, "Compress with gzip or deflate, or not at all.")
    try:
        whole = (unzipper := zlib.decompressobj(wbits=47)).decompress(data, _MAX_BYTES + 1)
    except zlib.error:
        raise HTTPException(400, f"The body is not {encoding}.") from None
    if len(whole) > _MAX_BYTES:
        raise too_large(_MAX_BYTES)
    if not unzipper.eof:
        raise HTTPException(400, "The body is cut off.")
    return whole
