"""Fold a run whose bodies are gone, or may not be shown. Its facts still tell what it did."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tellwhy.events.event import Event
from tellwhy.text.json_text import Json

_BLANKS: dict[str, Json] = {
    "run_started": {"prompt": "", "manifest": {}},
    "request_failed": {"error": ""},
    "retry": {"error": ""},
    "call": {"reason": ""},
    "notice": {"text": ""},
    "message": {"text": ""},
    "recall": {"query": "", "memories": []},
    "answer": {"by": "somebody"},
    "feedback": {"by": "somebody"},
}
_ALL_BODY = ("request", "cut", "cause", "reflection", "correction")


def blanked(events: Sequence[Event], gone: Collection[int]) -> Iterator[Event]:
    """`gone` holds the seq of each event that is to have an empty body."""
    calls: dict[int, Json] = defaultdict(dict)
    for event in events:
        if event.kind == "call" and not (id := event.facts["call"]).endswith("f"):
            calls[event.step][id] = {"id": id, "tool": event.facts["tool"]}
    for event in events:
        if event.seq not in gone:
            yield event
        elif event.kind == "decision":
            yield replace(event, body={"calls": [*calls[event.step].values()]})
        elif event.kind not in _ALL_BODY:
            yield replace(event, body=_BLANKS.get(event.kind, {}))
