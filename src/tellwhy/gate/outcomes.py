"""What a session answers to a proposed call. Only `Allowed` lets its tool run."""

from dataclasses import dataclass

from tellwhy.events.steps import Call
from tellwhy.text.json_text import Json
from tellwhy.tools.arguments import with_fresh_iterators
from tellwhy.tools.tool import Tool


@dataclass(slots=True)
class Allowed:
    """Its intent is recorded. Have the session `start` it, run it, and `finish` it."""

    call: Call
    tool: Tool
    validated: Json
    repeated: bool  # a process died while running it

    @property
    def keywords(self) -> Json:
        """What to call the function with. Each attempt gets iterators that nobody has read."""
        return {name: with_fresh_iterators(value) for name, value in self.validated.items()}


@dataclass(slots=True)
class Blocked:
    """The policy forbids it, or nobody approved it in time. Its result says so."""

    call: Call


@dataclass(slots=True)
class Invalid:
    """There is no such tool, or the arguments do not fit it. Its result says so."""

    call: Call


@dataclass(slots=True)
class NeedsApproval:
    """A person has to approve it, or reply to it. Check it again once they have."""

    call: Call


@dataclass(slots=True)
class AlreadyDone:
    """It has its result: from earlier, from a person, or from a fork's stub."""

    call: Call


@dataclass(slots=True)
class OutcomeUnknown:
    """It may have had its effect, so it does not run until someone has found out."""

    call: Call


CheckOutcome = Allowed | Blocked | Invalid | NeedsApproval | AlreadyDone | OutcomeUnknown
