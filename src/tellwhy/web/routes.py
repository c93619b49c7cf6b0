"""What each address answers, and what may be posted. The caller's role is checked by then."""

import io
import json
import re
import zlib
from dataclasses import asdict
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl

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
from tellwhy.events.pending import pending
from tellwhy.events.state import RunState
from tellwhy.explain.diff import compare
from tellwhy.importers import otlp
from tellwhy.importers.importer import MISSHAPEN
from tellwhy.importers.otlp_receiver import SpanReceiver
from tellwhy.journal import Journal
from tellwhy.monitoring.prometheus import exposition
from tellwhy.storage import files, run_lists
from tellwhy.storage.records import Records
from tellwhy.storage.request_diffs import request_of, side_attempts
from tellwhy.storage.store import skip_damaged
from tellwhy.text.json_text import Json, encodable
from tellwhy.web.overview import SPANS, overview
from tellwhy.web.render import render
from tellwhy.web.run_page import indented, run_page
from tellwhy.web.turn_cache import TurnCache

_MOST_IN_CSV = 100_000
_MOST_WAITING = 100  # on one page


class Pages:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._store = journal._store
        self._turns = TurnCache(self._store)

    def routes(self) -> list[Route]:
        return [
            Route("/", self.runs),
            Route("/runs", self.runs),
            Route("/runs.csv", self.csv),
            Route("/runs/{run}", self.run),
            Route("/runs/{run}/steps/{step:int}/sent", self.sent),
            Route("/runs/{run}/sent", self.side_requests),
            Route("/runs/{run}/calls/{call}", self.call),
            Route("/runs/{run}/files/{digest}", self.file),
            Route("/runs/{run}/feedback", self.feedback, methods=["POST"]),
            Route("/approvals", self.approvals),
            Route("/approvals/{id}", self.answer, methods=["POST"]),
            Route("/compare", self.compare),
            Route("/failures", self.failures),
            Route("/overview", self.overview),
            Route("/pulse", self.pulse),
            Route("/metrics", self.metrics),
            Route("/v1/traces", self.traces, methods=["POST"]),
        ]

    def runs(self, request: Request) -> Response:
        context = self._context(request)
        rows, following = self._listed(request, {})
        return HTMLResponse(render("runs", rows=rows, following=following, **context))

    def csv(self, request: Request) -> Response:
        rows, _ = self._listed(request, {}, _MOST_IN_CSV)
        saved = {"Content-Disposition": 'attachment; filename="runs.csv"'}
        return Response(run_lists.as_csv(rows), media_type="text/csv", headers=saved)

    def failures(self, request: Request) -> Response:
        context = self._context(request)
        rows, following = self._listed(request, {"only": "faults"})
        for row in rows:
            row["fault"] = run_lists.fault_in(self._store, row) if context["may_act"] else None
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
            raise HTTPException(404, "That run has no such call.")
        result = call.result.value if call.result else None
        return _text(indented({"tool": call.tool, "arguments": call.arguments, "result": result}))

    def file(self, request: Request) -> Response:
        run, digest = self._store.load(self._own(request)), request.path_params["digest"]
        results = (call.result.files for call in run.calls.values() if call.result)
        for file in attachments(chain(run.start.files, *results)):
            if file.digest == digest:  # a PDF may hold a script, so it is saved and not shown
                saved = {} if file.is_image else {"Content-Disposition": "attachment"}
                return Response(files.read(self._store, digest), 200, saved, file.media_type)
        raise HTTPException(404, "That run has no such file.")

    def approvals(self, request: Request) -> Response:
        context, store = self._context(request), self._store
        damaged: list[str] = []
        if context["may_act"]:
            waiting = self._journal._approvals(damaged)
        else:
            outlines = skip_damaged(store.load_facts, store.awaiting_human(), damaged)
            waiting = [*{one.id: one for one in map(pending, outlines) if one}.values()]
        shown, more = [*map(asdict, waiting[:_MOST_WAITING])], len(waiting[_MOST_WAITING:])
        return HTMLResponse(
            render("approvals", approvals=shown, more=more, damaged=damaged, **context)
        )

    def compare(self, request: Request) -> Response:
        names = [name.strip() for name in request.query_params.getlist("run") if name.strip()]
        if len(names) != 2:
            raise UsageError("Tick exactly two runs to compare.")
        runs = [self._run(request, self._find(name)) for name in names]
        return HTMLResponse(
            render("compare", runs=runs, compared=compare(*runs), **self._context(request))
        )

    def overview(self, request: Request) -> Response:
        span, agent = (request.query_params.get(name) for name in ("span", "agent"))
        span = span if span in SPANS else "24h"
        figures = overview(self._store, span, encodable(agent or "").replace("\0", "") or None)
        return HTMLResponse(
            render("overview", span=span, spans=SPANS, **figures, **self._context(request))
        )

    def pulse(self, request: Request) -> Response:
        name = request.query_params.get("run")
        return _text(run_lists.change_marker(self._store, name and self._find(name)))

    def metrics(self, request: Request) -> Response:
        return Response(exposition(self._store), media_type="text/plain; version=0.0.4")

    async def traces(self, request: Request) -> Response:
        data = await body_of(request, MOST_OF_SPANS)
        return await run_in_threadpool(take_spans, SpanReceiver(self._store), request, data)

    async def answer(self, request: Request) -> Response:
        form, journal, id = await form_of(request), self._journal, request.path_params["id"]
        word, signed = form.get("answer"), _signed(form)
        private = form.get("private_note", "").strip()
        changes = {key[4:]: text for key, text in form.items() if key.startswith("set ")}
        answers = {
            "approve": lambda: journal.approve(
                id, **signed, private_note=private, arguments=changes
            ),
            "deny": lambda: journal.deny(id, **signed, private_note=private),
            "reply": lambda: journal.reply(id, signed["note"], by=signed["by"]),
            "happened": lambda: journal.resolve(id, happened=True, **signed),
            "not_happened": lambda: journal.resolve(id, happened=False, **signed),
        }
        if word not in answers:
            raise UsageError(f"The answer is one of {', '.join(answers)}.")
        run = await run_in_threadpool(answers[word])
        return RedirectResponse(f"/runs/{self._store.root(run.id)}#ending", 303)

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
            "may_act": _may_act(request),
            "asked": {key: value for key, value in request.query_params.items() if key != "token"},
            "agents": self._store.agents(),
            "waiting": run_lists.waiting(self._store),
            "pulse": run_lists.change_marker(self._store, run_id),
        }

    def _listed(
        self, request: Request, fixed: Json, limit: int = run_lists.PAGE
    ) -> tuple[list[Json], str | None]:
        if request.query_params.get("q") and not _may_act(request):
            raise HTTPException(
                403, "A search would tell what was said, which this token may not see."
            )
        rows, following = run_lists.runs(self._store, {**request.query_params, **fixed}, limit)
        hidden = {} if _may_act(request) else {"request": "", "words": ""}
        return [row | hidden for row in rows], following

    def _run(self, request: Request, id: str) -> RunState:
        return self._store.load(id) if _may_act(request) else self._store.load_facts(id)

    def _own(self, request: Request) -> str:
        if not _may_act(request):
            raise HTTPException(403, "This token may not see what was said.")
        return self._find(request.path_params["run"])

    def _find(self, name: str) -> str:
        try:
            return self._store.find(name)
        except UsageError:
            raise HTTPException(404, "No run, or more than one, goes by that id.") from None


def _may_act(request: Request) -> bool:
    return bool(request.state.role == "operator")


def _signed(form: dict[str, str]) -> dict[str, Any]:
    if not (by := form.get("by", "").strip()):
        raise UsageError("Give your name. It is recorded with what you say.")
    return {"by": by, "note": form.get("note", "").strip()}


def _text(text: str) -> Response:
    return PlainTextResponse(encodable(text))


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
        raise _too_large(MOST_OF_SPANS)
    if not unzipper.eof:
        raise HTTPException(400, "The body is cut off.")
    return whole


def _too_large(most: int) -> HTTPException:
    return HTTPException(413, f"The body is over {most // 1024:,} KB. Send less at a time.")
