"""A run as a file that a test can keep: its events, less what a playback does not need."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tellwhy.core.errors import UsageError
from tellwhy.core.events import AFTERTHOUGHTS, Event
from tellwhy.core.jsontext import Json, dumps
from tellwhy.core.state import RunState
from tellwhy.files.text import read_text

_FORMAT = "tellwhy recording 1"
_UNNEEDED_KINDS = ("request", "vote", "retry", "announced", *AFTERTHOUGHTS)
_UNNEEDED = (
    *("launch", "process", "raw", "opaque", "traceback", "sources", "findings", "duration_ms"),
)


def fixture_of(events: Iterable[Event]) -> str:
    """One event a line, so that it reads well in a review. A child's events name their run."""
    kept = [e for e in events if e.kind not in _UNNEEDED_KINDS and "purpose" not in e.facts]
    lines = ",\n".join(dumps(_entry(event, kept[0].run_id), spaced=True) for event in kept)
    return f'{{"format": "{_FORMAT}", "run": "{kept[0].run_id}", "events": [\n{lines}\n]}}\n'


def read_fixture(path: Path) -> RunState:
    text = read_text(path, "recording", most_megabytes=256)
    try:
        found = json.loads(text)
        if found["format"] == _FORMAT:
            events = defaultdict(list)
            for entry in found["events"]:
                event = Event(**{"run_id": found["run"]} | entry)
                events[event.run_id].append(event)
            return _folded(found["run"], events)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}.") from None
    except (LookupError, TypeError, ValueError, RecursionError):
        pass
    raise UsageError(f"{path} is not a recording that this tellwhy can read. `to-test` writes one.")


def _folded(id: str, events: dict[str, list[Event]]) -> RunState:
    run = RunState.fold(events[id])
    named = (call.child for call in run.calls.values() if call.child in events)
    run.children.update((child, _folded(child, events)) for child in filter(None, named))
    return run


def _entry(event: Event, root: str) -> Json:
    facts, body = (
        {key: value for key, value in part.items() if key not in _UNNEEDED}
        for part in (event.facts, event.body)
    )
    place = {"seq": event.seq, "time": event.time}
    place |= {} if event.run_id == root else {"run_id": event.run_id}
    return {"step": event.step, "kind": event.kind, "facts": facts, "body": body, **place}
