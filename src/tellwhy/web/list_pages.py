"""The list of runs or of conversations, and its CSV."""

from collections.abc import Callable
from math import inf
from typing import get_args

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from tellwhy.events.kinds import Status
from tellwhy.explain.wording import status_word
from tellwhy.storage import run_filters, run_lists, text_search
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json
from tellwhy.text.language import _
from tellwhy.text.placeholders import PLACEHOLDER
from tellwhy.web.render import render
from tellwhy.web.run_csv import as_csv

_MOST_IN_CSV = 100_000
_PATIENCE = 3  # seconds that a page waits for older runs to be read
_HIDDEN = {"request": "", "user": None, "conversation": None}


class ListPages:
    def __init__(self, store: Store, context: Callable[[Request], Json]) -> None:
        self._store = store
        self._context = context

    def routes(self) -> list[Route]:
        return [Route("/", self.runs), Route("/runs", self.runs), Route("/runs.csv", self.csv)]

    def runs(self, request: Request) -> Response:
        store, context = self._store, self._context(request)
        asked, grouped = context["asked"], context["asked"].get("view") == "conversations"
        unread = self._prepare(context, _PATIENCE, grouped=grouped)
        among, partly = run_filters.sought(store, asked)
        listed = run_lists.conversations if grouped else run_lists.runs
        rows, following = listed(store, asked, among=among)
        page = {
            "rows": self._named(rows, context),
            "following": following,
            "total": run_lists.how_many(store, asked, among, of_conversations=grouped),
            "filters": {key: value for key, value in asked.items() if value and key != "before"},
            "statuses": [(one, status_word(one)) for one in get_args(Status)],
            "is_masked": PLACEHOLDER.search,
        }
        return HTMLResponse(
            render("runs", grouped=grouped, partly=partly, unread=unread, **page, **context)
        )

    def csv(self, request: Request) -> Response:
        context = self._context(request)
        self._prepare(context, inf, grouped=False)
        among = run_filters.sought(self._store, context["asked"])[0]
        every_page = context["asked"] | {"before": ""}
        rows = run_lists.runs(self._store, every_page, _MOST_IN_CSV, among)[0]
        saved = {"Content-Disposition": 'attachment; filename="runs.csv"'}
        return Response(as_csv(self._named(rows, context)), media_type="text/csv", headers=saved)

    def _prepare(self, context: Json, seconds: float, *, grouped: bool) -> int:
        """Refuse what the token may not ask, and return how many runs the answer may lack."""
        asked = context["asked"]
        if not context["may_act"] and any(map(asked.get, run_filters.BY_CONTENT)):
            refusal = _("A search would tell what was said, which this token may not see.")
            raise HTTPException(403, refusal)
        return text_search.catch_up(self._store, seconds) if grouped or asked.get("q") else 0

    def _named(self, rows: list[Json], context: Json) -> list[Json]:
        hidden = {} if context["may_act"] else _HIDDEN
        return [row | hidden for row in run_lists.with_names(self._store, rows)]
