"""A conversation as one sequence of messages and steps, whether it is of many runs or of one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from tellwhy.events.messages import UserMessage
from tellwhy.events.state import RunState
from tellwhy.events.steps import Step
from tellwhy.storage.store import Store


class Entry(NamedTuple):
    role: Literal["user", "agent"]
    run: RunState
    turn: int  # how many messages the user has sent by then
    text: str = ""
    step: Step | None = None


def forked_from(run: RunState) -> str | None:
    return None if run.works_for or run.imported else run.start.parent_id


def turns_to(store: Store, run: RunState, load: Callable[[str], RunState]) -> list[RunState]:
    """Return a run after the turns before it. A fork has those of the turn that it stands for."""
    turn = run
    while (parent := forked_from(turn)) and not turn.start.conversation_key and store.has(parent):
        turn = load(parent)
    ids = store.conversation(key)[::-1] if (key := turn.start.conversation_key) else [turn.id]
    return [*map(load, ids[: ids.index(turn.id)]), run]


def entries_of(turns: Sequence[RunState]) -> Iterator[Entry]:
    number = 0
    for run in turns:
        for role, said in _in_order(run, is_first=run is turns[0]):
            number += role == "user"
            text, step = ("", said) if isinstance(said, Step) else (said, None)
            yield Entry("user" if role == "user" else "agent", run, max(number, 1), text, step)


def _in_order(run: RunState, *, is_first: bool) -> Iterator[tuple[str, str | Step]]:
    if is_first:  # in format 1, a later turn's history is a copy of the turns before it
        for one in (*run.start.earlier, *run.start.history.get("messages", ())):
            if one["role"] in ("user", "assistant") and one.get("text"):
                yield one["role"], one["text"]
    shown = run.steps[0].shown if run.steps else len(run.messages)
    opening = run.messages[run.opening : shown]
    yield from (("user", one.text) for one in opening if isinstance(one, UserMessage))
    for step in run.steps:
        yield "assistant", step
        yield from (("user", one.text) for one in step.heard if one.role == "user")
