"""The pages that set runs beside each other: two of them, the outliers of several, and evals."""

from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from tellwhy.diagnosis.outliers import outliers
from tellwhy.errors import UsageError
from tellwhy.evaluation import history
from tellwhy.explain.changes import marked
from tellwhy.explain.dialogue import turns_to
from tellwhy.explain.diff import around_conversation, compare
from tellwhy.findings.quote import quoted
from tellwhy.storage import run_filters, run_lists
from tellwhy.storage.store import Store
from tellwhy.storage.text_search import Condition
from tellwhy.text.json_text import Json
from tellwhy.text.language import _
from tellwhy.web.render import render


class ComparisonPages:
    def __init__(
        self, store: Store, context: Callable[[Request], Json], find: Callable[[str], str]
    ) -> None:
        self._store = store
        self._context = context
        self._find = find

    def routes(self) -> list[Route]:
        return [
            Route("/compare", self.compare),
            Route("/outliers", self.outliers),
            Route("/evals", self.evals),
        ]

    def compare(self, request: Request) -> Response:
        store, context, ids = self._store, self._context(request), self._ticked(request)
        if len(ids) != 2:
            raise UsageError(_("Tick exactly two runs to compare."))
        load = store.load_alone if context["may_act"] else store.load_facts
        sides = [turns_to(store, load(id), load) for id in ids]
        compared = compare(*sides)
        setup, ending = around_conversation(compared)
        page = {"compared": compared, "setup": setup, "ending": ending, "marked": marked}
        lost = any(turn.lost for turns in sides for turn in turns)
        return HTMLResponse(
            render("compare", runs=[turns[-1] for turns in sides], lost=lost, **page, **context)
        )

    def outliers(self, request: Request) -> Response:
        context, ids = self._context(request), self._ticked(request)
        if not context["may_act"]:
            refusal = _("Outliers are found by their arguments, which this token may not see.")
            raise HTTPException(403, refusal)
        if len({*ids}) < 2:
            raise UsageError(_("Tick at least two runs of one task."))
        standings = sorted(outliers(self._store, ids), key=lambda one: -one.score)
        rows = run_lists.runs(self._store, {}, len(ids), Condition.among("id", ids))[0]
        runs = {row["id"]: row for row in rows}
        return HTMLResponse(
            render("outliers", standings=standings, runs=runs, quoted=quoted, **context)
        )

    def evals(self, request: Request) -> Response:
        store, context = self._store, self._context(request)
        at, before = (run_filters.plain(context["asked"].get(key, "")) for key in ("at", "before"))
        listed, following = history.evaluations(store, before)
        at = at or (listed[0]["began"] if listed else "")
        shown = history.results(store, at, with_content=context["may_act"]) if at else None
        if at and not shown:
            raise HTTPException(404, _("No evaluation began at that time."))
        return HTMLResponse(
            render("evals", listed=listed, following=following, shown=shown, **context)
        )

    def _ticked(self, request: Request) -> list[str]:
        names = (name.strip() for name in request.query_params.getlist("run"))
        return [self._find(name) for name in names if name]
