"""What is posted: a form, or a batch of spans. Too much or the wrong thing is refused at once."""

import io
import json
import re
import zlib
from urllib.parse import parse_qsl

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tellwhy.interop import otlp
from tellwhy.interop.importing import MISSHAPEN
from tellwhy.interop.inbox import Inbox

MOST_OF_SPANS = 16 * 2**20  # bytes, also once unzipped
_MOST_OF_A_FORM = 2**18
_PROTOBUF = "application/x-protobuf"
_ID = re.compile("[0-9a-f]{1,64}")


async def body_of(request: Request, most: int) -> bytes:
    declared, data = request.headers.get("content-length", "0"), bytearray()
    if len(declared) > 12 or int(declared) > most:
        raise _too_large(most)
    async for chunk in request.stream():
        data += chunk
        if len(data) > most:
            raise _too_large(most)
    return bytes(data)


async def form_of(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await body_of(request, _MOST_OF_A_FORM)).decode(errors="replace")))


def take_spans(inbox: Inbox, request: Request, data: bytes) -> Response:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind not in (_PROTOBUF, "application/json"):
        raise HTTPException(415, f"Send OTLP traces as {_PROTOBUF} or application/json.")
    data = _unzipped(data, request.headers.get("content-encoding", "").lower())
    try:
        batches = otlp.from_protobuf(io.BytesIO(data)) if kind == _PROTOBUF else [json.loads(data)]
        spans = [span for batch in batches for span in otlp.from_json(batch)]
        if not all(_ID.fullmatch(span.trace) and _ID.fullmatch(span.id) for span in spans):
            raise ValueError("a span's ids are not hexadecimal")
        problem = " ".join(inbox.receive(spans)[:5])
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
        whole = (unzipper := zlib.decompressobj(wbits=47)).decompress(data, MOST_OF_SPANS + 1)
    except zlib.error:
        raise HTTPException(400, f"The body is not {encoding}.") from None
    if len(whole) > MOST_OF_SPANS:
        raise _too_large(MOST_OF_SPANS)
    if not unzipper.eof:
        raise HTTPException(400, "The body is cut off.")
    return whole


def _too_large(most: int) -> HTTPException:
    return HTTPException(413, f"The body is over {most // 1024:,} KB. Send less at a time.")
