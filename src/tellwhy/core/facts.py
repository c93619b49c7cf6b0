"""Keep what was said out of an event's facts, which outlast erasure and which any token sees."""

from collections.abc import Collection

from tellwhy.core.events import Event
from tellwhy.core.jsontext import Json

UNKNOWN_TOOL = "(unknown)"  # stands for a name that a model made up


def content_in_body(facts: Json, body: Json, tools: Collection[str]) -> tuple[Json, Json]:
    """Move to the body a workflow's situation, and a `tool` or `action` not among the `tools`."""
    facts, body = dict(facts), dict(body)
    if "situation" in facts:  # a digest, against which guesses can be tested
        body["situation"] = facts.pop("situation")
    if "tool" in facts and facts["tool"] not in tools:
        body["tool"], facts["tool"] = body.get("tool", facts["tool"]), UNKNOWN_TOOL
    called = [call["tool"] for call in body.get("calls", ())]
    # A workflow's own file names its tools.
    if "state" not in facts and any(name not in tools for name in called):
        body["action"] = ", ".join(called)
        facts["action"] = ", ".join(name if name in tools else UNKNOWN_TOOL for name in called)
    return facts, body


def as_said(event: Event, name: str) -> str | None:
    """The `tool` or `action` as the model gave it, for as long as the body is there."""
    said: str | None = event.body.get(name, event.facts.get(name))
    return said
