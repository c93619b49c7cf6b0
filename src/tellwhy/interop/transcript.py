"""A foreign run, in no framework's format. What its record does not say stays None."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tellwhy.core.jsontext import Json


@dataclass(slots=True)
class Use:
    """A call of a tool."""

    tool: str
    id: str | None = None
    arguments: Any = None
    answered: bool = False
    result: Any = None
    failed: bool = False  # by the record's own word
    ended: bool = False  # it is known to have finished, though perhaps not with what
    time: str | None = None
    duration_ms: float | None = None


@dataclass(slots=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    uses: list[Use] = field(default_factory=list)
    withheld: bool = False  # something of it is not in the record, or is not text
    error: str | None = None  # the request to the model failed
    time: str | None = None
    facts: Json = field(default_factory=dict)  # the model, its tokens and the like


@dataclass(slots=True)
class Transcript:
    format: str
    turns: list[Turn]
    external_id: str | None = None
    agent: str | None = None
    tools: list[Json] = field(default_factory=list)
    earlier: list[Turn] = field(default_factory=list)  # of the conversation, before this run
    error: str | None = None
    started: str | None = None
    ended: str | None = None
    children: list["Transcript"] = field(default_factory=list)  # agents that were used as tools
