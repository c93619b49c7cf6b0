"""What each address answers, and what may be posted. The caller's role is checked by then."""

import io
import json
import re
import zlib
from itertools import chain
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
)
from starlette.routing import Route

from tellwhy.errors import UsageError
from tellwhy.events.messages import attachments
from tellwhy.fleet.resumer import Resumer
from tellwhy.gate.recorder import catch_up
from tellwhy.importers import otlp
from tellwhy.importers.importer import MISSHAPEN
from tellwhy.importers.otlp_receiver import SpanReceiver
from tellwhy.journal import Journal
from tellwhy.monitoring.prometheus import exposition
from tellwhy.storage import files, run_lists
from tellwhy.storage.records import Records
from tellwhy.storage.request_diffs import request_of, side_attempts
from tellwhy.text.json_text import Json, encodable
from tellwhy.text.language import _
from tellwhy.web.bodies import body_of, form_of, too_large
from tellwhy.web.comparison_pages import ComparisonPages
from tellwhy.web.failures import what_is_wrong
from tellwhy.web.inbox import InboxPages
from tellwhy.web.list_pages import ListPages
from tellwhy.web.overview import SPANS, overview
from tellwhy.web.render import render
from tellwhy.web.run_page import indented, run_page
from tellwhy.web.turn_cache import TurnCache
from tellwhy.web.visitor import signer_of

_KEPT = ("token", "lang")  # in cookies


class Pages:
    def __init__(self, journal: Journal, resumer: Resumer | None, label: str) -> None:
        self._label = label
        self._journal = journal
        self._store = journal._store
        self._inbox = InboxPages(self._store, resumer, self._context)
        self._turns = TurnCache(self._store)

    def routes(self) -> list[Route]:
        return [
            *ListPages(self._store, self._context).routes(),
            *ComparisonPages(self._store, self._context, self._find).routes(),
            Route("/runs/{run}", self.run),
            Route("/runs/{run}/steps/{step:int}/sent", self.sent),
            Route("/runs/{run}/sent", self.side_requests),
            Route("/runs/{run}/calls/{call}", self.call),
            Route("/runs/{run}/files/{digest}", self.file),
            Route("/runs/{run}/feedback", self.feedback, methods=["POST"]),
            *self._inbox.routes(),
            Route("/failures", self.failures),
            Route("/overview", self.overview),
            Route("/pulse", self.pulse),
            Route("/metrics", self.metrics),
            Route("/v1/traces", self.traces, methods=["POST"]),
        ]

    def failures(self, request: Request) -> Response:
        context = self._context(request)
        rows, following = run_lists.runs(self._store, context["asked"] | {"only": "faults"})
        for row in rows:
            row |= what_is_wrong(self._store, row) if context["may_act"] else {"request": ""}
        return HTMLResponse(render("failures", rows=rows, following=following, **context))

    def run(self, request: Request) -> Response:
        id = self._find(request.path_params["run"])
        return HTMLResponse(run_page(self._turns, id, **self._context(request, id)))

    def sent(self, request: Request) -> Response:
        events = Records(self._store).events_with_whole_requests(self._own(request))
        return _text(indented(request_of(events, request.path_params["step"])))

    def side_requests(self, request: Request) -> Response:
        return _text(
            indented(
                side_attempts(Records(self._store).events_with_whole_requests(self._own(request)))
            )
        )

    def call(self, request: Request) -> Response:
        call = self._store.load(self._own(request)).calls.get(request.path_params["call"])
        if not call:
            raise HTTPException(404, _("That run has no such call."))
        result = call.result.value if call.result else None
        return _text(indented({"tool": call.tool, "arguments": call.arguments, "result": result}))

    def file(self, request: Request) -> Response:
        run, digest = self._store.load(self._own(request)), request.path_params["digest"]
        results = (call.result.files for call in run.calls.values() if call.result)
        for file in attachments(chain(run.start.files, *results)):
            if file.digest == digest:  # a PDF may hold a script, so it is saved and not shown
                saved = {} if file.is_image else {"Content-Disposition": "attachment"}
                return Response(files.read(self._store, digest), 200, saved, file.media_type)
        raise HTTPException(404, _("That run has no such file."))

    def overview(self, request: Request) -> Response:
        span, agent = (request.query_params.get(name) for name in ("span", "agent"))
        span = span if span in SPANS else "24h"
        catch_up(self._store)
        figures = overview(self._store, span, encodable(agent or "").replace("\0", "") or None)
        return HTMLResponse(
            render("overview", span=span, spans=SPANS, **figures, **self._context(request))
        )

    def pulse(self, request: Request) -> Response:
        name = request.query_params.get("run")
        return _text(self._live(name and self._find(name))["pulse"])

    def metrics(self, request: Request) -> Response:
        catch_up(self._store)
        return Response(exposition(self._store), media_type="text/plain; version=0.0.4")

    async def traces(self, request: Request) -> Response:
        data = await body_of(request, MOST_OF_SPANS)
        return await run_in_threadpool(take_spans, SpanReceiver(self._store), request, data)

    async def feedback(self, request: Request) -> Response:
        form, id = await form_of(request), self._find(request.path_params["run"])
        word, _, step = form.get("judgement", "").partition(" ")
        if word not in ("good", "bad") or not (step.isdecimal() or not step) or len(step) > 9:
            raise UsageError("A judgement is good or bad, with a step's number after it or not.")
        said: Json = {"good": word == "good", "step": int(step) if step else None, **_signed(form)}
        await run_in_threadpool(lambda: self._journal.feedback(id, **said))
        return RedirectResponse(f"/runs/{id}#{f'step-{int(step)}' if step else 'feedback'}", 303)

    def _context(self, request: Request, run_id: str | None = None) -> Json:
        """Return a page's context. Its change marker is read first, so that no change is missed."""
        return {
            "offline": False,
            "label": self._label and _(self._label),
            "may_act": _may_act(request),
            "asked": {key: value for key, value in request.query_params.items() if key != "token"},
            "query": [one for one in request.query_params.multi_items() if one[0] not in _KEPT],
            "agents": self._store.agents(),
            **self._live(run_id),
        }

    def _live(self, run_id: str | None) -> Json:
        """Return the badge's number, and a marker that changes whenever the page would."""
        changed = run_lists.change_marker(self._store, run_id)
        waiting, marker = self._inbox.state()
        return {"waiting": waiting, "pulse": f"{changed} {marker}"}

    def _own(self, request: Request) -> str:
        if not _may_act(request):
            raise HTTPException(403, _("This token may not see what was said."))
        return self._find(request.path_params["run"])

    def _find(self, name: str) -> str:
        try:
            return self._store.find(name)
        except UsageError:
            raise HTTPException(404, _("No run, or more than one, goes by that id.")) from None


def _may_act(request: Request) -> bool:
    return bool(request.state.role == "operator")


def _signed(form: dict[str, str]) -> dict[str, Any]:
    return {"by": signer_of(form).name, "note": form.get("note", "").strip()}


def _text(text: str) -> Response:
    return PlainTextResponse(encodable(text))


MOST_OF_SPANS = 16 * 2**20  # bytes, also once unzipped
_PROTOBUF = "application/x-protobuf"
_ID = re.compile("[0-9a-f]{1,64}")


def take_spans(inbox: SpanReceiver, request: Request, data: bytes) -> Response:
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
        raise too_large(MOST_OF_SPANS)
    if not unzipper.eof:
        raise HTTPException(400, "The body is cut off.")
    return whole
