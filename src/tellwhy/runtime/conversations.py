"""Find where a conversation stands, in whichever process it was, and take its next turn.

Turns and resumptions form one line: each names the one that it `follows`, and a unique index
lets only one do so.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from tellwhy.errors import RunHeld, UsageError
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import OPEN, TurnsKept
from tellwhy.events.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResult,
    UserMessage,
    kept,
)
from tellwhy.events.state import RunState
from tellwhy.gate.conversation import Conversation
from tellwhy.gate.recorder import Recorder
from tellwhy.importers import chat_logs
from tellwhy.importers.to_events import read_arguments
from tellwhy.importers.transcript import Turn as ImportedTurn
from tellwhy.runtime.config import AgentConfig
from tellwhy.storage import conversation_keys
from tellwhy.storage.records import Records
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json, fingerprint
from tellwhy.text.recorded import english


class Turn(NamedTuple):
    """A run's first event but for its agent, and what comes before it."""

    facts: Json
    body: Json
    earlier: Conversation | None = None


def next_turn(store: Store, config: AgentConfig, opening: Json) -> Turn:
    """Prepare a run, which is the next turn if its `opening` names a conversation."""
    if "conversation" not in opening:
        return Turn({}, opening)
    name = opening["conversation"]
    key = conversation_keys.find_or_add(store, name, masked=config.mask is not None)
    latest = next(map(store.load, store.conversation(key, 1)), None)
    facts: Json = {"conversation": key, "turn": (latest.start.turn or 0) + 1 if latest else 1}
    if not latest or not latest.start.manifest:  # its opening was erased or pruned
        return Turn(facts, opening)
    if not _may_continue(opening, latest):
        raise UsageError(
            english(
                "error",
                "The conversation {name} belongs to another scope or user. Give the user and "
                "the scope that it began with.",
                name=name,
            )
        )
    last = _last_to_work(store, latest)
    if last.status in OPEN and not (config.talk_while_waiting and _awaits_an_answer(last)):
        raise RunHeld(
            english(
                "error",
                "The conversation {name} cannot go on while its run {id} is {status:status}. "
                "Let that end, or resume or cancel it.",
                name=name,
                id=last.id,
                status=last.status,
            )
        )
    earlier = _up_to(store, key, last, config)
    facts |= {"follows": _position(last), "after": earlier.after}
    tried = [
        *latest.start.earlier_calls,
        *(c.tool for r in (latest, last) for c in r.calls.values()),
    ]
    body = without_empty(scope=latest.start.scope, earlier_calls=[*dict.fromkeys(tried)])
    own = {key: value for key, value in opening.items() if key not in ("history", "earlier_calls")}
    return Turn(facts, own | body, earlier)


def resumed_turn(recorder: Recorder, config: AgentConfig) -> Json:
    """Give a reopened run its conversation, and return the facts with which to resume it."""
    store, run = recorder.store, recorder.state
    assert store
    records, key, facts = Records(store), run.start.conversation_key, Json()
    if key and run.status in ("waiting", "failed"):
        (latest,) = store.conversation(key, 1)
        last = _last_to_work(store, run if latest == run.id else store.load(latest))
        facts["follows"] = _position(last)
        if last.id != run.id:
            _check_may_go_on(run, last)
            recorder.continue_from(earlier := _up_to(store, key, last, config))
            return facts | {"after": earlier.after}
    after, mask = records.before(recorder.past), config.mask_settings
    if key and after and not run.noted(TurnsKept):
        recorder.continue_from(Conversation.take(store, key, after, mask))
    else:
        records.add_kept_by(run.annotations)
        recorder.continue_from(Conversation.load(records, after, mask) if after else None)
    return facts


def given_history(messages: list[Any], run_id: str, *, lenient: bool = False) -> Json:
    """Return what a run's first event holds of an application's own earlier messages.

    If `lenient`, no model of ours is to read them, and what cannot be sent is left out.
    """
    log = chat_logs.Conversation()
    try:
        log.add_all(messages)
        turns = [*map(_readable, log.turns)] if lenient else log.turns
        read = [one for at, turn in enumerate(turns) for one in _messages(turn, at, run_id)]
    except ValueError as error:
        raise UsageError(f"history: {error}.") from None
    return without_empty(
        history=without_empty(messages=[*map(kept, read)]),
        earlier_calls=[*dict.fromkeys(call.tool for call in log.calls)],
    )


def _readable(turn: ImportedTurn) -> ImportedTurn:
    calls = [call for call in turn.calls if call.ended]
    role = "system" if turn.role == "tool" else turn.role
    return replace(turn, role=role, calls=calls, withheld=False)


def _messages(turn: ImportedTurn, at: int, run: str) -> list[Message]:
    if turn.withheld:
        raise ValueError("a message holds something other than text and tool calls")
    if turn.role == "tool":
        raise ValueError("a tool's result answers no call")
    if turn.role == "system" or not (turn.text or turn.calls):  # the agent has its instructions
        return []
    if turn.role == "user":
        return [UserMessage(turn.text, run=run)]
    calls, results = [], []
    for number, call in enumerate(turn.calls):
        if not call.ended:
            raise ValueError(f"the call to {call.tool} has no result")
        id = f"h{fingerprint([run, at, number])}"
        calls.append(ToolCall(id, call.tool, read_arguments(call).get("arguments", {})))
        results.append(ToolResult(id, call.tool, call.result, call.failed, run=run))
    return [AssistantMessage(turn.text, tuple(calls), "", run=run), *results]


def last_turn(store: Store, key: str) -> RunState | None:
    """Return the run that last began or was resumed in a conversation."""
    latest = next(map(store.load, store.conversation(key, 1)), None)
    return latest and _last_to_work(store, latest)


def _position(run: RunState) -> str:
    """Name a run's latest stretch of work."""
    return f"{run.id}-{run.versions.seq}"


def _last_to_work(store: Store, latest: RunState) -> RunState:
    """Find the run that last began or was resumed, given the conversation's latest turn."""
    run = latest
    while id := store.successor(run.id, run.versions.seq):
        run = store.load(id)
    return run


def _up_to(store: Store, key: str, last: RunState, config: AgentConfig) -> Conversation:
    """Fold the conversation up to a run, with any overtaken turn that was cancelled meanwhile."""
    mask = config.mask_settings
    conversation = Conversation.take(store, key, {last.id: last.last.seq}, mask)
    conversation.add_cancelled(Records(store))
    return conversation


def _awaits_an_answer(run: RunState) -> bool:
    """Tell whether it only waits. After a write of unknown outcome, nothing may go on."""
    calls = (call for one in run.team() for call in one.last_calls)
    return run.status == "waiting" and not any(call.status == "unknown" for call in calls)


def _check_may_go_on(run: RunState, last: RunState) -> None:
    if run.status == "failed":
        raise UsageError(
            english(
                "error",
                "Run {id} cannot be resumed: its conversation has gone on in run {last}, "
                "which may have done the same work. Ask again in a new turn.",
                id=run.id,
                last=last.id,
            )
        )
    if last.status in OPEN and not _awaits_an_answer(last):
        raise RunHeld(
            english(
                "error",
                "Run {id} cannot go on while run {last} of its conversation is "
                "{status:status}. Try again once that has ended.",
                id=run.id,
                last=last.id,
                status=last.status,
            )
        )


def _may_continue(opening: Json, last: RunState) -> bool:
    """Tell whether the caller is the conversation's user, or names its users' shared scope."""
    scope = opening.get("scope")
    if scope not in (None, last.scope):
        return False
    caller, owner = (
        _user_id(opening.get("user", {})),
        _user_id(last.unmasked(last.start.user)),
    )
    if owner is not None:
        shared = scope is not None and scope != owner  # as a team's or a group chat's is
        return caller == owner or (shared and caller is not None)
    # One that names a scope and no user is open to that scope's users.
    return caller is None or last.start.scope is not None


def _user_id(user: Json) -> str | None:
    id = user.get("id")
    return None if id is None else str(id)
