"""The pages of whoever answers: the inbox, and each request before and after its answer."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from tellwhy.errors import UsageError
from tellwhy.events.approvers import Signer
from tellwhy.events.event import timestamp
from tellwhy.events.kinds import AnswerGiven
from tellwhy.events.pending import ASK_USER, answer_to, call_named, expiry, has_expired, is_open
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.fleet.resumer import Resumer
from tellwhy.gate import approvals, inbox
from tellwhy.storage.store import Store, skip_damaged
from tellwhy.text.display import call_text
from tellwhy.text.json_text import Json, dumps, fingerprint
from tellwhy.text.language import _
from tellwhy.web import visitor
from tellwhy.web.answer_outcome import delay_of, outcome_of
from tellwhy.web.bodies import form_of
from tellwhy.web.render import render
from tellwhy.web.request_card import card

_MOST_WAITING, _MOST_ANSWERED = 100, 10  # on one page
_RECENTLY = timedelta(days=7)
_WORDS = {
    "approve": "approved",
    "deny": "denied",
    "reply": "replied",
    "happened": "happened",
    "not_happened": "not_happened",
}
# Without what users said in their own chats, which would crowd out the rest.
_ANSWERS = f"""SELECT a.run_id, a.seq FROM events a
    JOIN events q ON q.run_id = a.run_id AND q.seq = json_extract(a.facts, '$.to')
    WHERE a.kind = 'answer' AND a.time >= ? AND instr(a.body, ?) > 0
    AND (json_extract(a.facts, '$.known_by') IN ('token', 'proxy', 'shared_token')
        OR json_extract(a.facts, '$.known_by') = 'typed'
        AND coalesce(json_extract(q.facts, '$.verdict'), '') != 'confirm'
        AND json_extract(a.facts, '$.tool') != '{ASK_USER}')
    ORDER BY a.time DESC LIMIT {_MOST_ANSWERED}"""


class InboxPages:
    def __init__(
        self, store: Store, resumer: Resumer | None, context: Callable[[Request], Json]
    ) -> None:
        self._store = store
        self._resumer = resumer
        self._context = context
        self._open = inbox.OpenRequests(store)

    def routes(self) -> list[Route]:
        return [
            Route("/approvals", self.inbox),
            Route("/approvals/{id}", self.request),
            Route("/approvals/{id}", self.answer, methods=["POST"]),
        ]

    def state(self) -> tuple[int, str]:
        """Return how many requests are open, and a mark of what changes with no new event."""
        ids = self._open.ids()
        return len(ids), fingerprint([ids, self._resumer.obstacles() if self._resumer else {}])

    def inbox(self, request: Request) -> Response:
        context, damaged = self._context(request), list[str]()
        waiting = inbox.requests(self._store, self._load, damaged)
        page = render(
            "approvals",
            approvals=[card(*one) for one in waiting[:_MOST_WAITING]],
            more=len(waiting[_MOST_WAITING:]),
            answered=[*self._recent_answers()],
            damaged=damaged,
            **context,
        )
        return HTMLResponse(page)

    def request(self, request: Request) -> Response:
        return HTMLResponse(self._page(request))

    async def answer(self, request: Request) -> Response:
        return await run_in_threadpool(self._answer, request, await form_of(request))

    def _answer(self, request: Request, form: dict[str, str]) -> Response:
        id = _id(request)
        if "reply" in form:  # one of its fixed choices
            form = form | {"answer": "reply", "note": form["reply"]}
        try:
            self._record(id, form)
        except UsageError as error:
            late = isinstance(error, approvals.TooLate)
            if not (late and self._was_given(id, form)):  # else it was a double click
                status = 409 if late else 403 if isinstance(error, approvals.NotAllowed) else 400
                if "text/html" not in request.headers.get("accept", ""):
                    raise HTTPException(status, str(error)) from None
                return HTMLResponse(self._page(request, late, str(error)), status)
        return RedirectResponse(f"/approvals/{id}", 303)

    def _record(self, id: str, form: dict[str, str]) -> None:
        store, signer, word = self._store, visitor.signer_of(form), form.get("answer")
        note, private_note, changes = _said(form)
        if word in ("approve", "deny"):
            approvals.decide(store, id, word == "approve", signer, note, private_note, changes)
        elif word in ("happened", "not_happened"):
            approvals.resolve(store, id, word == "happened", None, signer, note)
        elif word == "reply":
            approvals.reply(store, id, note, signer)
        else:
            raise UsageError(_("The answer is one of {words}.").format(words=", ".join(_WORDS)))

    def _was_given(self, id: str, form: dict[str, str]) -> bool:
        """Tell whether the answer on record is this very one."""
        run, call = self._find(id)
        if not (answer := answer_to(call, id)):
            return False
        *notes, changes = _said(form)
        return (
            Signer(answer.by or "", answer.known_by) == visitor.signer_of(form)
            and answer.answer == _WORDS[form["answer"]]
            and run.unmasked([answer.note or "", answer.private_note or ""]) == notes
            and approvals.has_changes(run, answer, changes)
        )

    def _page(self, request: Request, too_late: bool = False, problem: str = "") -> str:
        """Render a request as it stands. `problem` is why an answer was not recorded."""
        context, id = self._context(request), _id(request)
        run, call = self._find(id)
        answer, unanswered = answer_to(call, id), is_open(call, id)
        asked = inbox.requests_of(self._store, run)
        # Its call may have been put to a person anew, and an old link must not answer that.
        same = (one for one in asked if call_named(run, one.id) is call)
        approval, newer = (next(same, None), None) if unanswered else (None, next(same, None))
        is_expired = call.asked and not (answer or newer or call.ran) and has_expired(call)
        return render(
            "request",
            one=approval and card(run, approval),
            answer=answer and self._answered(run, answer),
            about=_about(run, call),
            expired_at=expiry(call) if is_expired else None,
            newer=newer and newer.id,
            too_late=too_late,
            problem=problem,
            **context,
        )

    def _recent_answers(self) -> Iterator[Json]:
        """Yield the visitor's latest answers, or everybody's if the token names nobody."""
        known = visitor.known_as()
        since = timestamp(datetime.now(UTC) - _RECENTLY)
        signed = f'"by":{dumps(known.name) if known else ""}'
        for id, seq in self._store.select(_ANSWERS, since, signed):
            for run in skip_damaged(self._load, [id], []):
                answers = (one for call in run.calls.values() for one in call.answers)
                yield from (self._answered(run, one) for one in answers if one.seq == seq)

    def _answered(self, run: RunState, answer: AnswerGiven) -> Json:
        above = [self._store.root(run.id)] if run.works_for else []
        top = next(skip_damaged(self._load, above, []), run)
        return _about(run, run.calls[answer.call], answer.arguments) | {
            "id": f"{run.id}-{answer.to}",
            "event": answer,
            "note": run.unmasked(answer.note),
            "outcome": outcome_of(self._store, run, answer),
            "top": top,
            "delay": delay_of(self._store, top, self._resumer),
        }

    def _find(self, id: str) -> tuple[RunState, Call]:
        try:
            run = self._load(approvals.run_of(self._store, id))
        except UsageError as error:
            raise HTTPException(404, str(error)) from None
        if not (call := call_named(run, id)):
            raise HTTPException(404, str(approvals.no_such(id)))
        return run, call

    def _load(self, run_id: str) -> RunState:
        return self._store.load(run_id) if visitor.may_act() else self._store.load_facts(run_id)


def _id(request: Request) -> str:
    return str(request.path_params["id"]).replace("\0", "").strip().lower()


def _said(form: dict[str, str]) -> tuple[str, str, Json]:
    """Return an answer's note, its private note, and its changes to the arguments."""
    changes = {key[4:]: text for key, text in form.items() if key.startswith("set ")}
    note, private_note = (form.get(name, "").strip() for name in ("note", "private_note"))
    return note, private_note, changes if form.get("answer") == "approve" else {}


def _about(run: RunState, call: Call, changed: Json | None = None) -> Json:
    made = call_text(call.tool, run.unmasked(changed or call.arguments), 200)
    if call.is_question:
        made = run.unmasked(call.arguments.get("question", ""))
    shown = call.tool if run.withheld or run.lost else made
    return {"run_id": run.id, "agent": run.start.agent, "step": call.step, "call": shown}
