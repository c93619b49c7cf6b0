"""Begin a run where the last one of its conversation ended, in whichever process that was."""

from dataclasses import replace
from typing import NamedTuple

from tellwhy.errors import RunHeld, UsageError
from tellwhy.events.context import visible
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import OPEN
from tellwhy.events.messages import (
    AssistantMessage,
    Message,
    Notice,
    Recollection,
    ToolResult,
    kept,
)
from tellwhy.events.state import RunState
from tellwhy.memory.working_memory import WorkingMemory
from tellwhy.storage import conversation_keys
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json, fingerprint


class Turn(NamedTuple):
    """What a run's first event adds to its facts and its body, and its vault."""

    facts: Json
    body: Json
    originals: Json


def next_turn(store: Store, opening: Json, *, masked: bool) -> Turn:
    """Prepare the next turn. It copies the history, so it can be explained and replayed alone."""
    conversation = opening["conversation"]
    key = conversation_keys.find_or_add(store, conversation, masked=masked)
    last = next(map(store.load, store.conversation(key, 1)), None)
    facts: Json = {"conversation": key, "turn": (last.start.turn or 0) + 1 if last else 1}
    if not last or not last.start.manifest:  # its opening was erased or pruned
        return Turn(facts, {}, {})
    if not _may_continue(opening, last):
        raise UsageError(
            f"The conversation {conversation} belongs to another scope or user. Give the user "
            "and the scope that it began with."
        )
    facts |= _following(last)
    if last.status in OPEN:
        raise RunHeld(
            f"The conversation {conversation} cannot go on while its run {last.id} is "
            f"{last.status}. Let that end, or resume or cancel it."
        )
    working = WorkingMemory(last)
    for step in last.steps:
        working.add_step(step)
    history = without_empty(
        messages=[kept(_carried(message, last.id)) for message in _shown(last)],
        working=working.carried(),
        cut=bool(last.window or last.history.get("cut")) or None,
        summary=last.window.summary if last.window else last.history.get("summary"),
        context_window=last.context_window,
    )
    tried = [*last.start.earlier_calls, *(c.tool for c in last.calls.values())]
    body = without_empty(scope=last.start.scope, earlier_calls=[*dict.fromkeys(tried)])
    return Turn(facts, body | {"history": history}, last.originals)


def resumed_turn(store: Store, run: RunState) -> Json:
    """Return the facts with which to resume a run, unless a later turn has overtaken it."""
    if run.status != "failed" or not (key := run.start.conversation_key):
        return {}
    (latest,) = store.conversation(key, 1)
    if latest != run.id:
        raise UsageError(
            f"Run {run.id} cannot be resumed: its conversation has gone on in run {latest}, which "
            "may have done the same work. Ask again in a new turn."
        )
    return _following(run)


def _following(run: RunState) -> Json:
    """A unique index lets only one event follow a failure: a resumption, or the next turn."""
    return {"follows": f"{run.id}-{run.turn.seq}"} if run.status == "failed" else {}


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


def _shown(run: RunState) -> list[Message]:
    """List the messages to carry over. Memories are recalled anew, so a forgotten one is gone."""
    shown = visible(run, run.window)
    messages: list[Message] = [m for m in shown if not isinstance(m, Notice | Recollection)]
    if run.steps and not run.steps[-1].settled:  # it ended on a write of unknown outcome
        messages += run.steps[-1].results
    return messages


def _carried(message: Message, run: str) -> Message:
    """Mark a message with its run, and make its call ids unique, as providers want."""
    if message.run:
        return message

    def unique(id: str) -> str:
        return f"h{fingerprint([run, id])}"

    if isinstance(message, AssistantMessage):
        calls = tuple(replace(call, id=unique(call.id)) for call in message.calls)
        return replace(message, calls=calls, run=run)
    if isinstance(message, ToolResult):
        return replace(message, call_id=unique(message.call_id), run=run)
    return replace(message, run=run)
