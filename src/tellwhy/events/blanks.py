"""Fold a run whose bodies are erased, or may not be shown. Its facts still tell what it did."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import MISSING

from tellwhy.events.event import BaseEvent
from tellwhy.events.kinds import CallChecked, Decision
from tellwhy.events.steps import FALLBACK_MARK
from tellwhy.text.json_text import Json


def blanked(events: Sequence[BaseEvent], gone: Collection[int]) -> Iterator[BaseEvent]:
    """Yield the events, with a blank body for each whose seq is in `gone`."""
    calls: dict[int, Json] = defaultdict(dict)
    for event in events:
        if isinstance(event, CallChecked) and not event.call.endswith(FALLBACK_MARK):
            calls[event.step][event.call] = {"id": event.call, "tool": event.tool}
    for event in events:
        if event.seq not in gone:
            yield event
        elif isinstance(event, Decision):
            yield event.replace(body={"calls": [*calls[event.step].values()]})
        elif not event.needs_body:
            blanks = (field for field in event.fields.values() if field.erased is not MISSING)
            yield event.replace(body={field.key: field.erased for field in blanks})
