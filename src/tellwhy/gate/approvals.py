"""The human in the loop: approve, deny, reply, resolve, cancel and judge a run from outside.

Each act holds the run's lease, so none can race.
"""

import getpass
import time
from collections.abc import Callable
from typing import Any

from tellwhy import agent_locator
from tellwhy.errors import RunHeld, UsageError
from tellwhy.events.approvers import Signer, refusal
from tellwhy.events.causes import Cause
from tellwhy.events.context import schema_in
from tellwhy.events.event import BaseEvent, without_empty
from tellwhy.events.kinds import OPEN, Answer, AnswerGiven, Feedback
from tellwhy.events.pending import (
    answer_to,
    call_named,
    expiry,
    has_expired,
    is_open,
    kind_of,
    question_id,
)
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, failure, killed
from tellwhy.gate import call_events
from tellwhy.gate.recorder import Recorder
from tellwhy.storage.store import Store
from tellwhy.text.display import suggest
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english
from tellwhy.tools.coercion import coerce
from tellwhy.tools.signature import InvalidArguments

PATIENCE = 5.0  # seconds to wait for another holder

_SAID = {
    "approved": NP_("answer", "approved"),
    "denied": NP_("answer", "denied"),
    "replied": NP_("answer", "replied to"),
    "happened": NP_("answer", "resolved as having happened"),
    "not_happened": NP_("answer", "resolved as not having happened"),
}


class TooLate(UsageError):
    """The request was answered, has expired, or no longer waits."""


class NotAllowed(UsageError):
    """A rule does not let this person approve. The request stays open."""


def decide(
    store: Store,
    approval: str,
    approved: bool,
    signer: Signer,
    note: str,
    private_note: str = "",
    changes: Json | None = None,
) -> RunState:
    """Approve or deny a call. `changes` replace some of its arguments."""
    check_signature(by := signer.name, private_note)
    with _holding(store, approval, by, note) as recorder:
        run, call = recorder.state, _asked_about(recorder.state, approval)
        if call.status == "unknown" or call.is_writing:
            raise UsageError(
                english(
                    "error",
                    "{tool} may already have run, so there is nothing to approve or deny. "
                    "Find out, then: tellwhy resolve {approval} --happened (or --not-happened) "
                    "--by NAME",
                    tool=call.tool,
                    approval=approval,
                )
            )
        if call.is_question and approved:
            command = f"tellwhy resume {run.id} --reply TEXT"
            raise UsageError(
                english(
                    "error",
                    "{approval} is a question. Reply with: {command}",
                    approval=approval,
                    command=command,
                )
            )
        if approved:
            _check_approver(run, call, signer)
        edited = _edited(run, call, call.arguments, changes) if changes else None
        word: Answer = "approved" if approved else "denied"
        call_events.answer(
            recorder, call, word, signer, note, private_note=private_note, arguments=edited
        )
        if not approved:
            template = NP_("result", "Denied by {by}, so {tool} did not run.")
            if note:
                template = NP_(
                    "result", "Denied by {by}, so {tool} did not run. Their note: {note}"
                )
            problem = english("result", template, by=by, tool=call.tool, note=note)
            call_events.finish(recorder, call, failure("denied", "denied", problem))
        recorder.commit_and_wake()
        return run


def has_changes(run: RunState, answer: AnswerGiven, changes: Json) -> bool:
    """Tell whether an answer was given with these very changes to its call's arguments."""
    call = run.calls[answer.call]
    if not changes:
        return answer.arguments is None
    try:
        return _edited(run, call, answer.arguments or call.arguments, changes) is None
    except UsageError:
        return False


def _check_approver(run: RunState, call: Call, signer: Signer) -> None:
    matched = call.intent.matched if call.intent else []
    if refused := refusal(matched, signer, run.unmasked(run.start.user)):
        raise NotAllowed(str(refused))


def _edited(run: RunState, call: Call, arguments: Json, changes: Json) -> Json | None:
    """Return a call's arguments with these changes, or None if they change nothing."""
    schema, asked = schema_in(run.manifest, call.tool), run.unmasked(arguments)
    known = schema.get("properties", {})
    for name in changes:
        if name not in known and name not in asked and not schema.get("additionalProperties"):
            raise UsageError(
                english(
                    "error",
                    "{tool} has no argument {name}. {advice:advice}",
                    tool=call.tool,
                    name=name,
                    advice=suggest(name, known),
                )
            )
    try:
        edited = coerce(asked | changes, schema)[0]
    except InvalidArguments as error:
        problem = str(error).rstrip(".")
        raise UsageError(
            english("error", "{tool} cannot take that: {problem}.", tool=call.tool, problem=problem)
        ) from None
    if edited == asked:
        return None
    return arguments | {name: edited[name] for name in changes if name in edited}


def reply(store: Store, approval: str, text: str, signer: Signer) -> RunState:
    """Answer a question. Words in place of a confirmation are a no, and the model reads them."""
    if not isinstance(text, str) or not text.strip():
        raise UsageError(
            english("error", "The reply is empty or not a text. Say what the run asked for.")
        )
    with _holding(store, approval, signer.name, "") as recorder:
        call = _asked_about(recorder.state, approval)
        if call.is_question:
            call_events.reply(recorder, call, text.strip(), signer)
        elif kind_of(call) == "confirmation" and not call.is_writing:
            call_events.answer(recorder, call, "denied", signer, text.strip())
            problem = english(
                "result",
                "Not confirmed, so {tool} did not run. The user said: {text}",
                tool=call.tool,
                text=text.strip(),
            )
            call_events.finish(recorder, call, failure("denied", "denied", problem))
        else:
            raise UsageError(
                english(
                    "error",
                    "{approval} is no question. `tellwhy approvals` says what it needs.",
                    approval=approval,
                )
            )
        recorder.commit_and_wake()
        return recorder.state


def resolve(
    store: Store, approval: str, happened: bool, result: Any, signer: Signer, note: str
) -> RunState:
    with _holding(store, approval, signer.name, note) as recorder:
        call = _asked_about(recorder.state, approval)
        if call.is_writing:
            _record_death(recorder, call)
        if call.status != "unknown":
            raise UsageError(
                english(
                    "error",
                    "{tool} has not run. Approve or deny {approval} instead.",
                    tool=call.tool,
                    approval=approval,
                )
            )
        if not happened:  # which makes the call again
            _check_approver(recorder.state, call, signer)
        if not happened and recorder.state_of_caller(call) == "frozen":
            raise UsageError(
                english(
                    "error",
                    "The process that began {tool} is stopped, and may still make the call. "
                    "End that process or let it go on, and then find out again.",
                    tool=call.tool,
                )
            )
        call_events.settle(recorder, call, happened, result, signer, note)
        recorder.commit_and_wake()
        return recorder.state


def _record_death(recorder: Recorder, call: Call) -> None:
    """Record what a resume would find: the lease was free, so nobody is making its writes."""
    assert call.intent
    cause = call_events.cause_of_wait("unknown_outcome", call, question_id(call.intent))
    call_events.wait(recorder, call, cause)
    for one in recorder.state.last_calls:
        if one.is_writing:
            call_events.finish(recorder, one, killed(one.tool))


def cancel(store: Store, run_id: str, by: str, note: str) -> RunState:
    """Cancel a run. One that is at work is told and ends itself, and its state says if it has."""
    check_signature(by, note)
    request, deadline = without_empty(by=by, note=note), time.monotonic() + PATIENCE
    told = False
    while True:
        try:
            with Recorder.reopen(store, run_id) as recorder:
                state = recorder.state
                if state.status in ("done", "stopped") or state.imported:
                    raise UsageError(
                        english(
                            "error",
                            "Run {run_id} is {status:status}: there is nothing to cancel.",
                            run_id=run_id,
                            status=state.status,
                        )
                    )
                if state.status != "cancelled":
                    first = recorder.lease.cancel or request
                    call_events.end(recorder, "cancelled", Cause("cancelled", **first))
                    recorder.commit_and_wake()
            for child in state.children.values():
                if child.works_for == run_id and child.status in OPEN:
                    state.children[child.id] = cancel(store, child.id, by, note)
            return state
        except RunHeld:
            told = told or store.ask_to_cancel(run_id, request)
            if told and time.monotonic() > deadline:
                return store.load(run_id)
            time.sleep(0.05)


def judge(store: Store, run_id: str, step: int | None, good: bool, by: str, note: str) -> RunState:
    check_signature(by, note)
    if not isinstance(good, bool):
        raise UsageError(f"good is True or False, not {good!r}.")
    if step is not None:
        store.load(run_id).step(step)
    return add_annotation(store, run_id, step or 0, Feedback(good=good, by=by, note=note))


def add_annotation(store: Store, run_id: str, step: int, event: BaseEvent) -> RunState:
    with _patiently(store, run_id, lambda: None) as recorder:
        recorder.record(step, event)
        recorder.commit(last=True)
        return recorder.state


def _holding(store: Store, approval: str, by: str, note: str) -> Recorder:
    check_signature(by, note)
    run_id = run_of(store, approval)
    # The holder may be answering the very same question.
    return _patiently(store, run_id, lambda: _asked_about(store.load(run_id), approval))


def _patiently(store: Store, run_id: str, meanwhile: Callable[[], object]) -> Recorder:
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return Recorder.reopen(store, run_id)
        except RunHeld:
            meanwhile()
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def run_of(store: Store, approval: str) -> str:
    """Find an approval's run. A run's own id will not do: it could approve an unseen call."""
    run_id = str(approval).strip().lower().rpartition("-")[0]
    if not run_id or not store.has(run_id):
        raise no_such(approval)
    return run_id


def _asked_about(state: RunState, approval: str) -> Call:
    id = approval.strip().lower()
    if not (call := call_named(state, id)):
        raise no_such(approval)
    if answer := answer_to(call, id):
        raise TooLate(
            english(
                "error",
                "{id} was already {answered:answer} by {by}, at {time}Z.",
                id=id,
                answered=_SAID[answer.answer],
                by=answer.by,
                time=answer.time[:19],
            )
        )
    if not is_open(call, id):
        raise TooLate(
            english(
                "error",
                "{id} no longer waits: the call is {status:status}.",
                id=id,
                status=call.status,
            )
        )
    if has_expired(call) and not call.is_writing:
        raise TooLate(
            english(
                "error",
                "{approval} expired at {time}Z, which counts as a denial. "
                "`tellwhy resume {id}` tells the model.",
                approval=id,
                time=expiry(call)[:19],
                id=state.id,
            )
        )
    return call


def no_such(approval: str) -> UsageError:
    return UsageError(
        english(
            "error",
            "There is no approval {approval}. An answer names one call, never a whole run. "
            "`tellwhy approvals` lists their ids.",
            approval=repr(approval),
        )
    )


def login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "an unnamed user"


def check_signature(by: object, note: object) -> None:
    agent_locator.stop_if_loading()
    if not isinstance(by, str) or not by.strip():
        raise UsageError(english("error", "Say who decides, with --by NAME (in Python, by=)."))
    if not isinstance(note, str):
        raise UsageError(f"A note is a text, not a {type(note).__name__}.")
