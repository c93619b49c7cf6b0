"""What a waiting run asks of a person, and when an approval expires."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from tellwhy.events.approvers import restrictions
from tellwhy.events.event import BaseEvent, timestamp
from tellwhy.events.kinds import AnswerGiven, CallResult
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, killed, message_of
from tellwhy.text.json_text import Json

ASK_USER = "ask_user"  # the tool with which an agent puts a question

_Kind = Literal["approval", "confirmation", "unknown_outcome", "question"]


@dataclass(frozen=True, slots=True)
class Approval:
    """What waits for a person: a call to approve, an outcome to resolve or a question to reply to.

    A "confirmation" is an approval that the run's own user gives.
    `cause` says why it waits. `reason`, `confidence`, `sources` and `tested` explain the call.
    """

    _INTERNAL = ("reason_parts",)

    id: str
    kind: _Kind
    run_id: str
    agent: str
    user: Json
    prompt: str
    step: int
    tool: str
    arguments: Json
    received: Json  # as the function takes them: with defaults, and after validators
    rule: str | None
    cause: str
    reason: str | None
    reason_method: str | None
    confidence: float | None
    confidence_method: str | None
    sources: Json
    asked_at: str
    expires_at: str | None
    matched: list[Json]  # each rule, with the values that decided it
    limits: list[Json]  # the sums that were read
    tested: Json | None = None  # its step's tested cause, as `Agent.cause` returns it
    reason_parts: list[Json] | None = None  # a derived `reason`, as codes and parameters
    started_at: str | None = None  # of a write of unknown outcome, to look for it by
    idempotency_key: str | None = None  # likewise, if its tool takes one


def pending(state: RunState) -> Approval | None:
    """Return what a person has yet to answer. A write of unknown outcome outlasts its run."""
    return next(all_pending(state), None)


def all_pending(state: RunState) -> Iterator[Approval]:
    """A parallel step may ask several things at once, and so may another framework's."""
    if state.lost:
        return
    for call in state.last_calls:
        if state.awaited and call.in_flight and (child := state.children.get(call.child or "")):
            yield from all_pending(child)
        elif (state.awaited or call.status == "unknown") and (asked := approval_of(state, call)):
            yield asked


def is_held_up(state: RunState) -> bool:
    """Tell whether a run waits, and none of its calls can go on until a person answers."""

    def waits(call: Call) -> bool:
        child = state.children.get(call.child or "")
        return is_held_up(child) if child else approval_of(state, call) is not None

    calls = [call for call in state.all_awaited if not call.settled]
    return bool(calls) and all(map(waits, calls))


def approval_of(state: RunState, call: Call) -> Approval | None:
    if not (call.intent and (question := call.question)) or has_expired(call):
        return None
    why, unknown = state.explanation_of(call), call.status == "unknown"
    has_key = unknown and not (state.start.framework or state.withheld)
    cause: str | None
    if isinstance(question, CallResult):
        rule, cause = None, "" if state.withheld else message_of(question.value)
    else:
        rule, cause = question.rule, question.reason
    return Approval(
        id=question_id(question),
        kind=kind_of(call),
        run_id=state.id,
        agent=state.start.agent,
        user=state.start.user,
        prompt=state.start.prompt,
        step=call.step,
        tool=call.tool,
        arguments=call.arguments,
        received=call.received,
        rule=rule,
        cause=cause or "",
        reason=why.get("reason"),
        reason_method=why.get("reason_method"),
        confidence=why.get("confidence"),
        confidence_method=why.get("confidence_method"),
        sources=call.intent.sources,
        asked_at=question.time,
        expires_at=None if unknown else expiry(call),
        matched=[] if unknown else call.intent.matched,
        limits=[] if unknown else call.intent.limits,
        tested=state.tested_causes().get(call.step),
        reason_parts=why.get("reason_parts"),
        started_at=call.intent.time if unknown else None,
        idempotency_key=call.idempotency_key(state.id) if has_key else None,
    )


def killed_writes(state: RunState) -> Iterator[Approval]:
    """Yield the writes in flight of a run that no process holds. Nothing has recorded that yet.

    Each goes by the id of its intent.
    """
    if state.lost or state.imported:
        return
    for call in state.last_calls:
        if (intent := call.intent) and call.is_writing:
            result = CallResult(call=call.id, status="unknown", value=killed(call.tool).value)
            result.placed(state.id, intent.seq, intent.time, call.step)
            if approval := approval_of(state, replace(call, result=result)):
                yield approval


def kind_of(call: Call) -> _Kind:
    """Say what a waiting call needs."""
    if call.status == "unknown":
        return "unknown_outcome"
    if call.is_question:
        return "question"
    return "confirmation" if call.asked and call.asked.verdict == "confirm" else "approval"


def is_for_the_user(approval: Approval) -> bool:
    """Tell whether the run's own user is to answer, and not an operator."""
    asks_user = approval.kind == "question" and approval.tool == ASK_USER
    return asks_user or approval.kind == "confirmation"


def pending_unmasked(state: RunState) -> Approval | None:
    """Return `pending` for the person who has to decide, who sees what masking hides."""
    approval = pending(state)
    return approval and unmasked_approval(state, approval)


def unmasked_approval(state: RunState, approval: Approval) -> Approval:
    run = next(one for one in state.team() if one.id == approval.run_id)
    names = ["user", "prompt", "arguments", "received", "cause", "reason", "sources"]
    names += ["matched", "tested", "reason_parts"]
    return replace(approval, **{name: run.unmasked(getattr(approval, name)) for name in names})


def commands(approval: Json) -> list[str]:
    """List what a person can type to answer."""
    if approval["kind"] in ("approval", "confirmation"):
        approve, deny = (
            f"tellwhy {verb} {approval['id']} --by NAME" for verb in ("approve", "deny")
        )
        needs_a_login = any("verified" in one for one in restrictions(approval.get("matched", ())))
        return ["tellwhy serve --tokens FILE" if needs_a_login else approve, deny]
    if approval["kind"] == "question":
        return [f"tellwhy resume {approval['run_id']} --reply TEXT"]
    flags = ("--happened", "--not-happened")
    return [f"tellwhy resolve {approval['id']} {flag} --by NAME" for flag in flags]


def next_commands(
    run_id: str, approval: Json | None, others: Sequence[Json] = (), *, resumable: bool = True
) -> list[str]:
    """List what a person can type to get a run going again. `others` wait beside `approval`."""
    asked = [approval, *others] if approval else []
    answering = [*dict.fromkeys(command for one in asked for command in commands(one))]
    replying = bool(asked) and all(one["kind"] == "question" for one in asked)
    return [*answering, f"tellwhy resume {run_id}"] if resumable and not replying else answering


def question_id(question: BaseEvent) -> str:
    return f"{question.run_id}-{question.seq}"


def call_named(state: RunState, request_id: str) -> Call | None:
    """Find the call that a request is or was about."""
    for call in state.calls.values():
        asked = (one for one in call.checks if one.expires_in or one is call.asked)
        begun = (one for one in call.checks if one.started and one.effect == "write")
        ids = {*map(question_id, filter(None, (*asked, *begun, call.question)))}
        if request_id in ids or answer_to(call, request_id):
            return call
    return None


def answer_to(call: Call, request_id: str) -> AnswerGiven | None:
    """Find a request's answer. An unknown outcome also goes by the id of its write's intent."""
    for answer in call.answers:
        latest_check = max(one.seq for one in call.checks if one.seq <= answer.to)
        if request_id in (f"{answer.run_id}-{answer.to}", f"{answer.run_id}-{latest_check}"):
            return answer
    return None


def is_open(call: Call, request_id: str) -> bool:
    """Tell whether a request has no answer yet. It may have expired, or its write be at work."""
    is_unsettled = call.question is not None or call.is_writing
    return is_unsettled and request_id in map(
        question_id, filter(None, (call.question, call.intent))
    )


def expiry(call: Call) -> str:
    """Return when a question expires, or once it is approved, when the approval does."""
    assert call.asked
    since = datetime.fromisoformat((call.approval or call.asked).time)
    return timestamp(since + timedelta(seconds=call.asked.expires_in or 0))


def has_expired(call: Call) -> bool:
    return call.asked is not None and call.status != "unknown" and expiry(call) <= timestamp()
