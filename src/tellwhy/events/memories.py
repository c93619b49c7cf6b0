"""A long-term memory, and one as a search returns it."""

from dataclasses import dataclass, field
from typing import Literal

from tellwhy.text.json_text import Json

Kind = Literal["conversation", "entity", "skill"]
Trust = Literal["low", "medium", "high"]

DEFAULT_SCOPE = "default"
LONGEST = 8_000  # characters
SEARCH_TOOL = "search_memory"
MEMORY_TOOLS = ("remember", "correct_memory", "forget", SEARCH_TOOL)


@dataclass(frozen=True)
class Entry:
    """`trust` is that in its source. `about` names the fact, which a newer one then supersedes.

    A `standing` fact is shown in every run. `amended_by` are later ones that may have changed it.
    `quote` is the words that a model took it from.
    """

    id: str
    scope: str
    kind: Kind
    text: str
    summary: str
    entities: list[str]
    metadata: Json
    conversation: str | None
    about: str | None
    trust: Trust
    source_run: str | None
    source_step: int | None
    created_at: str
    content_hash: str
    times_written: int
    access_count: int
    superseded_by: str | None
    forgotten_at: str | None
    standing: bool = field(default=False, kw_only=True)
    amended_by: list[str] = field(default_factory=list, kw_only=True)
    quote: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Hit(Entry):
    """`parts` add up to `score`, which compares the hits of one search. `why` says it in words."""

    score: float
    parts: dict[str, float]
    why: str
