"""What a tool knows of the run that calls it."""

from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from tellwhy.text.json_text import Json

Deps = TypeVar("Deps", default=Any)


@dataclass(frozen=True, kw_only=True)
class Context(Generic[Deps]):
    """A parameter of this type is hidden from the model, and filled in by the run.

    Attributes:
        user: As given to `run`, with nothing masked. It is empty if none was given.
        deps: The application's own object, such as a database handle. It is never recorded.
            `Context[Database]` gives it a type.
        run_id: The run that makes the call.
        conversation: The name of its conversation, if it has one.
    """

    user: Json = field(default_factory=dict)
    deps: Deps = field(default=None, repr=False)  # type: ignore[assignment]
    run_id: str = ""
    conversation: str | None = None


def first_given(*deps: Any) -> Any:
    """Choose a run's deps: its caller's, then its agent's own, then those of the agent above."""
    return next((one for one in deps if one is not None), None)
