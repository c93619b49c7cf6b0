"""Begin a run where the last one of its conversation ended, in whichever process that was."""

from dataclasses import replace

from tellwhy.core.context import visible
from tellwhy.core.errors import RunHeld, UsageError
from tellwhy.core.events import present
from tellwhy.core.jsontext import Json, fingerprint
from tellwhy.core.messages import AssistantMessage, Message, Notice, Recollection, ToolResult, kept
from tellwhy.core.state import RunState
from tellwhy.evidence.working_memory import WorkingMemory
from tellwhy.journal.store import Store


def next_turn(store: Store, conversation: str, scope: str | None) -> tuple[Json, Json]:
    """What the run's first event adds to its facts and its body.

    It holds a copy of the history, so that the run can be explained and replayed by itself.
    """
    if not (latest := store.conversation(conversation, 1)):
        return {"conversation": conversation, "turn": 1}, present(scope=scope)
    last = store.record(latest[0])
    if scope not in (None, last.scope):
        raise UsageError(f"The conversation {conversation} belongs to another scope or user.")
    if last.status in ("queued", "running", "waiting"):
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
    facts = {"conversation": conversation, "turn": last.start.facts["turn"] + 1}
    return facts, body | {"history": history}


def _shown(run: RunState) -> list[Message]:
    """Notices were for that run. Memories are recalled anew, so one that is forgotten is gone."""
    shown = visible(run, run.window)
    messages: list[Message] = [m for m in shown if not isinstance(m, Notice | Recollection)]
    if run.steps and not run.steps[-1].settled:  # it ended on a write of unknown outcome
        messages += (c.shown for c in run.steps[-1].calls if "instead_of" not in c.decided)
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
