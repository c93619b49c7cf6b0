"""What each address answers, and what may be posted. The caller's role is checked by then."""

import re
from functools import partial
from itertools import chain

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
)
from starlette.routing import Route

from tellwhy.errors import UsageError
from tellwhy.events.messages import attachments
from tellwhy.fleet.resumer import Resumer
from tellwhy.gate.recorder import catch_up
from tellwhy.journal import Journal
from tellwhy.monitoring.prometheus import exposition
from tellwhy.storage import files, run_lists
from tellwhy.storage.records import Records
from tellwhy.storage.request_diffs import request_of, side_attempts
from tellwhy.text.json_text import Json, encodable
from tellwhy.text.language import _
from tellwhy.web import visitor
from tellwhy.web.bodies import form_of
from tellwhy.web.comparison_pages import ComparisonPages
from tellwhy.web.failures import what_is_wrong
from tellwhy.web.inbox import InboxPages
from tellwhy.web.list_pages import ListPages
from tellwhy.web.overview import SPANS, overview
from tellwhy.web.render import render
from tellwhy.web.run_page import indented, run_page
from tellwhy.web.traces import receive_traces
from tellwhy.web.turn_cache import TurnCache

_IN_COOKIES = ("token", "lang")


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
            Route("/v1/traces", partial(receive_traces, self._store), methods=["POST"]),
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
        events = Records(self._store).events_with_whole_requests(self._readable_run(request))
        return _text(indented(request_of(events, request.path_params["step"])))

    def side_requests(self, request: Request) -> Response:
        events = Records(self._store).events_with_whole_requests(self._readable_run(request))
        return _text(indented(side_attempts(events)))

    def call(self, request: Request) -> Response:
        call = self._store.load(self._readable_run(request)).calls.get(request.path_params["call"])
        if not call:
            raise HTTPException(404, _("That run has no such call."))
        result = call.result.value if call.result else None
        return _text(indented({"tool": call.tool, "arguments": call.arguments, "result": result}))

    def file(self, request: Request) -> Response:
        run, digest = self._store.load(self._readable_run(request)), request.path_params["digest"]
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

    async def feedback(self, request: Request) -> Response:
        return await run_in_threadpool(self._record_feedback, request, await form_of(request))

    def _record_feedback(self, request: Request, form: dict[str, str]) -> Response:
        id = self._find(request.path_params["run"])
        word, _, digits = form.get("judgement", "").partition(" ")
        if word not in ("good", "bad") or not re.fullmatch(r"\d{0,9}", digits):
            raise UsageError("A judgement is good or bad, with a step's number after it or not.")
        step = int(digits) if digits else None
        by, note = visitor.signer_of(form).name, form.get("note", "").strip()
        self._journal.feedback(id, good=word == "good", step=step, by=by, note=note)
        anchor = f"step-{step}" if step else "feedback"
        return RedirectResponse(f"/runs/{id}#{anchor}", 303)

    def _context(self, request: Request, run_id: str | None = None) -> Json:
        """Return a page's context. Its change marker is read first, so that no change is missed."""
        return {
            "offline": False,
            "label": self._label and _(self._label),
            "may_act": visitor.may_act(),
            "asked": {key: value for key, value in request.query_params.items() if key != "token"},
            "query": [
                one for one in request.query_params.multi_items() if one[0] not in _IN_COOKIES
            ],
            "agents": self._store.agents(),
            **self._live(run_id),
        }

    def _live(self, run_id: str | None) -> Json:
        """Return the badge's number, and a marker that changes whenever the page would."""
        changed = run_lists.change_marker(self._store, run_id)
        waiting, marker = self._inbox.state()
        return {"waiting": waiting, "pulse": f"{changed} {marker}"}

    def _readable_run(self, request: Request) -> str:
        """Return the id of the run in the address, if the visitor may see its content."""
        if not visitor.may_act():
            raise HTTPException(403, _("This token may not see what was said."))
        return self._find(request.path_params["run"])

    def _find(self, name: str) -> str:
        try:
            return self._store.find(name)
        except UsageError:
            raise HTTPException(404, _("No run, or more than one, goes by that id.")) from None


def _text(text: str) -> Response:
    return PlainTextResponse(encodable(text))
