"""What a tool knows of the run that calls it."""

from dataclasses import dataclass, field
from typing import Any

from tellwhy.text.json_text import Json


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """A parameter of this type is hidden from the model, and filled in by the run.

    Attributes:
        user: As given to `run`, with nothing masked. It is empty if none was given.
        deps: The application's own object, such as a database handle. It is never recorded.
        run_id: The run that makes the call.
        conversation: The name of its conversation, if it has one.
    """

    user: Json = field(default_factory=dict)
    deps: Any = None
    run_id: str = ""
    conversation: str | None = None
