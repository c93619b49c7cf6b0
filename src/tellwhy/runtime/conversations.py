"""Begin a run where the last one of its conversation ended, in whichever process that was."""

from dataclasses import replace
from typing import NamedTuple

from tellwhy.core.context import visible
from tellwhy.core.errors import RunHeld, UsageError
from tellwhy.core.events import OPEN, conversation_key, present
from tellwhy.core.jsontext import Json, fingerprint
from tellwhy.core.messages import AssistantMessage, Message, Notice, Recollection, ToolResult, kept
from tellwhy.core.state import RunState
from tellwhy.evidence.working_memory import WorkingMemory
from tellwhy.journal.store import Store


class Turn(NamedTuple):
    """What a run's first event adds to its facts and its body, and its vault."""

    facts: Json
    body: Json
    originals: Json


def next_turn(store: Store, conversation: str, scope: str | None) -> Turn:
    """It holds a copy of the history, so that the run can be explained and replayed by itself."""
    key = conversation_key(conversation)
    latest = [store.checked(id) for id in store.conversation(key, 1)]
    facts = {"conversation": key, "turn": latest[0].start.facts["turn"] + 1 if latest else 1}
    if not latest or ((last := latest[0]).lost and "through" in last.lost.facts):
        return Turn(facts, present(scope=scope), {})
    if scope not in (None, last.scope):
        raise UsageError(f"The conversation {conversation} belongs to another scope or user.")
    if last.status in OPEN:
        raise RunHeld(
            f"The conversation {conversation} cannot go on while its run {last.id} is "
            f"{last.status}. Let that end, or resume or cancel it."
        )
    working = WorkingMemory(last)
    for step in last.steps:
        working.take_in(step)
    history = present(
        messages=[kept(_carried(message, last.id)) for message in _shown(last)],
        working=working.carried(),
        cut=bool(last.window or last.history.get("cut")) or None,
        summary=last.window.body.get("summary") if last.window else last.history.get("summary"),
        context_window=last.context_window,
    )
    tried = [*last.start.body.get("earlier_calls", ()), *(c.tool for c in last.calls.values())]
    body = present(scope=last.start.body.get("scope"), earlier_calls=[*dict.fromkeys(tried)])
    return Turn(facts, body | {"history": history}, last.originals)


def _shown(run: RunState) -> list[Message]:
    """Notices were for that run. Memories are recalled anew, so one that is forgotten is gone."""
    shown = visible(run, run.window)
    messages: list[Message] = [m for m in shown if not isinstance(m, Notice | Recollection)]
    if run.steps and not run.steps[-1].settled:  # it ended on a write of unknown outcome
        messages += run.steps[-1].results
    return messages


def _carried(message: Message, run: str) -> Message:
    """Every run numbers its calls alike, and providers want no id twice."""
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
