"""What each address answers. `request.state.role` has been checked by then."""

from dataclasses import asdict
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from tellwhy.core.approvals import in_the_clear, pending
from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json, encodable
from tellwhy.core.state import RunState
from tellwhy.explain.differences import compare
from tellwhy.interop.inbox import Inbox
from tellwhy.journal.chain import unsealed
from tellwhy.journal.requests import request_of, side_attempts
from tellwhy.journal.store import skipping_damaged
from tellwhy.monitoring.metrics import exposition
from tellwhy.oversight import Journal
from tellwhy.web import listing, uploads
from tellwhy.web.overview import SPANS, overview
from tellwhy.web.rendering import render
from tellwhy.web.story import indented, run_page

_MOST_IN_CSV = 100_000
_MOST_WAITING = 100  # on one page


class Pages:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._store = journal._store

    def routes(self) -> list[Route]:
        return [
            Route("/", self.runs),
            Route("/runs", self.runs),
            Route("/runs.csv", self.csv),
            Route("/runs/{run}", self.run),
            Route("/runs/{run}/steps/{step:int}/sent", self.sent),
            Route("/runs/{run}/sent", self.side_requests),
            Route("/runs/{run}/calls/{call}", self.call),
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
        return Response(listing.as_csv(rows), media_type="text/csv", headers=saved)

    def failures(self, request: Request) -> Response:
        context = self._context(request)
        rows, following = self._listed(request, {"only": "faults"})
        for row in rows:
            row["fault"] = listing.fault_in(self._store, row) if context["may_act"] else None
        return HTMLResponse(render("failures", rows=rows, following=following, **context))

    def run(self, request: Request) -> Response:
        id = self._find(request.path_params["run"])
        context, run = self._context(request, id), self._run(request, id)
        approval = in_the_clear(run)
        return HTMLResponse(
            run_page(run, sent=None, approval=approval and asdict(approval), **context)
        )

    def sent(self, request: Request) -> Response:
        events = unsealed(self._store.undamaged(self._own(request)))
        return _text(indented(request_of(events, request.path_params["step"])))

    def side_requests(self, request: Request) -> Response:
        return _text(indented(side_attempts(unsealed(self._store.undamaged(self._own(request))))))

    def call(self, request: Request) -> Response:
        call = self._store.checked(self._own(request)).calls.get(request.path_params["call"])
        if not call:
            raise HTTPException(404, "That run has no such call.")
        result = call.result and call.result.body.get("value")
        return _text(indented({"tool": call.tool, "arguments": call.arguments, "result": result}))

    def approvals(self, request: Request) -> Response:
        context, store = self._context(request), self._store
        damaged: list[str] = []
        if context["may_act"]:
            waiting = self._journal._approvals(damaged)
        else:
            outlines = skipping_damaged(store.outline, store.needing_a_person(), damaged)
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
        return _text(listing.pulse(self._store, name and self._find(name)))

    def metrics(self, request: Request) -> Response:
        return Response(exposition(self._store), media_type="text/plain; version=0.0.4")

    async def traces(self, request: Request) -> Response:
        data = await uploads.body_of(request, uploads.MOST_OF_SPANS)
        return await run_in_threadpool(uploads.take_spans, Inbox(self._store), request, data)

    async def answer(self, request: Request) -> Response:
        form, journal, id = await uploads.form_of(request), self._journal, request.path_params["id"]
        word, signed = form.get("answer"), _signed(form)
        answers = {
            "approve": lambda: journal.approve(id, **signed),
            "deny": lambda: journal.deny(id, **signed),
            "reply": lambda: journal.reply(id, signed["note"], by=signed["by"]),
            "happened": lambda: journal.resolve(id, happened=True, **signed),
            "not_happened": lambda: journal.resolve(id, happened=False, **signed),
        }
        if word not in answers:
            raise UsageError(f"The answer is one of {', '.join(answers)}.")
        run = await run_in_threadpool(answers[word])
        return RedirectResponse(f"/runs/{self._store.root(run.id)}#ending", 303)

    async def feedback(self, request: Request) -> Response:
        form, id = await uploads.form_of(request), self._find(request.path_params["run"])
        word, _, step = form.get("judgement", "").partition(" ")
        if word not in ("good", "bad") or not (step.isdecimal() or not step) or len(step) > 9:
            raise UsageError("A judgement is good or bad, with a step's number after it or not.")
        said: Json = {"good": word == "good", "step": int(step) if step else None, **_signed(form)}
        await run_in_threadpool(lambda: self._journal.feedback(id, **said))
        return RedirectResponse(f"/runs/{id}#{f'step-{int(step)}' if step else 'feedback'}", 303)

    def _context(self, request: Request, run_id: str | None = None) -> Json:
        """The pulse is taken before the page's data, so that no change can fall between them."""
        return {
            "offline": False,
            "may_act": _may_act(request),
            "asked": {key: value for key, value in request.query_params.items() if key != "token"},
            "agents": self._store.agents(),
            "waiting": listing.waiting(self._store),
            "pulse": listing.pulse(self._store, run_id),
        }

    def _listed(
        self, request: Request, fixed: Json, limit: int = listing.PAGE
    ) -> tuple[list[Json], str | None]:
        if request.query_params.get("q") and not _may_act(request):
            raise HTTPException(
                403, "A search would tell what was said, which this token may not see."
            )
        rows, following = listing.runs(self._store, {**request.query_params, **fixed}, limit)
        hidden = {} if _may_act(request) else {"request": "", "words": ""}
        return [row | hidden for row in rows], following

    def _run(self, request: Request, id: str) -> RunState:
        return self._store.checked(id) if _may_act(request) else self._store.outline(id)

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
