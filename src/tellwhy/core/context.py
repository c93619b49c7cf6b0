"""What a model is shown of a run's messages, once some have been cut."""

from collections.abc import Sequence

from tellwhy.core.events import Event
from tellwhy.core.messages import Message, Notice, Recollection, UserMessage
from tellwhy.core.model import ToolSpec
from tellwhy.core.state import RunState

READER = ToolSpec(
    "read_clipped_result",
    "Read on in a result that was clipped.",
    {
        "type": "object",
        "properties": {"result": {"type": "string"}, "start": {"type": "integer"}},
        "required": ["result", "start"],
    },
    "read",
)


def stays(message: Message) -> bool:
    """The run's own request is never cut, nor what was recalled for it."""
    return isinstance(message, UserMessage | Recollection) and not (message.run or message.step)


def visible(state: RunState, window: Event | None, end: int | None = None) -> Sequence[Message]:
    """Working memory stands in for what was left out."""
    if not window:
        return state.messages if end is None else state.messages[:end]
    start = window.facts["kept_from"]
    opening = state.messages[state.opening : min(start, state.opening + 2)]
    pinned = filter(stays, opening)
    return [*pinned, Notice(window.body["text"], step=window.step - 1), *state.messages[start:end]]
