"""The effects that a user declares for tools that are not ours, by name or by glob."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import get_args

from tellwhy.errors import UsageError
from tellwhy.events.kinds import Effect


def checked_effects(given: Mapping[str, Effect] | None) -> dict[str, Effect]:
    effects = dict(given or {})
    if unknown := set(effects.values()) - {*get_args(Effect)}:
        raise UsageError(f"An effect is read, idempotent or write, not {unknown.pop()!r}.")
    return effects


def declared_effect(effects: Mapping[str, Effect], tool: str) -> Effect | None:
    """Its own name wins, and then the first glob that matches."""
    matching = (effect for glob, effect in effects.items() if fnmatchcase(tool, glob))
    return effects.get(tool) or next(matching, None)
