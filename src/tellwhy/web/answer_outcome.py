"""What became of a person's answer: of its call, and of the run."""

from typing import Literal, NamedTuple

from tellwhy.events.kinds import OPEN, AnswerGiven
from tellwhy.events.pending import has_expired, question_id
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.error_results import failure_of
from tellwhy.fleet.resumer import Resumer
from tellwhy.gate.inbox import requests_of
from tellwhy.storage import wakeups
from tellwhy.storage.store import Store
from tellwhy.text.json_text import as_text

OutcomeStatus = Literal[
    "succeeded",
    "failed",
    "unknown",
    "running",
    "not_yet",
    "lapsed",
    "never",
    "blocked",
    "asked_again",
    "denied",
    "replied",
    "happened",
]
Obstacle = Literal[
    "at_work", "other_request", "framework", "stuck", "soon", "for_workers", "unattended"
]


class Outcome(NamedTuple):
    status: OutcomeStatus
    detail: str = ""  # the call's result, its error, or a rule's reason
    request: str | None = None  # the id of an open request about the same call


class Delay(NamedTuple):
    obstacle: Obstacle
    detail: str = ""  # the other request's id, or the error


def outcome_of(store: Store, run: RunState, answer: AnswerGiven) -> Outcome:
    if answer.answer != "approved" and answer.answer != "not_happened":
        return Outcome(answer.answer)
    call = run.calls[answer.call]
    if not (check := next((one for one in call.checks if one.seq > answer.seq), None)):
        if not run.resumable or call.settled:
            return Outcome("never")
        return Outcome("lapsed" if has_expired(call) else "not_yet")
    if check.verdict == "block":
        return Outcome("blocked", run.unmasked(check.reason or ""))
    if check.verdict and not (check.started or check.stubbed):
        return Outcome("asked_again", run.unmasked(check.reason or ""), question_id(check))
    return _outcome_of_call(store, run, call.last)


def _outcome_of_call(store: Store, run: RunState, call: Call) -> Outcome:
    if call.intent and call.is_writing and not store.is_held(run.id):
        return Outcome("unknown", "", question_id(call.intent))
    if not (result := call.result):
        return Outcome("running")
    if call.status == "unknown":
        return Outcome("unknown", "", question_id(result))
    if result.again:
        return Outcome("not_yet" if run.resumable else "never")
    if call.status != "ok" or failure_of(call):
        return Outcome("failed", run.unmasked(failure_of(call) or "") if result.has_value else "")
    return Outcome("succeeded", as_text(run.unmasked(result.value)) if result.has_value else "")


def delay_of(store: Store, top: RunState, resumer: Resumer | None) -> Delay | None:
    """Say what a team's top run is waiting for, unless it has ended."""
    if top.status not in OPEN:
        return None
    if store.is_held(top.id):
        return Delay("at_work")
    if other := next((one for run in top.team() for one in requests_of(store, run)), None):
        return Delay("other_request", other.id)
    if top.start.framework:
        return Delay("framework")
    is_submitted = wakeups.token_of(store, top.id) is not None
    if resumer and resumer.carries(top.start.agent) and top.status != "queued":
        problem = resumer.obstacles().get(top.id)
        return Delay("stuck", problem) if problem else Delay("soon")
    return Delay("for_workers" if is_submitted else "unattended")
