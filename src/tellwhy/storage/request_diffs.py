"""Keep each model request as its difference from an earlier one, so the record stays linear.

A run's own request differs from that model's last. A side request, which has a `purpose` such as
a summary or a review, differs from the request that it names as its `base`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.event import BaseEvent, without_empty
from tellwhy.events.kinds import RequestFailed, RequestSent
from tellwhy.text.json_text import Json

_Path = list[str | int]
_Splice = tuple[_Path, int, int, Any]  # a list or text, a start and an end in it, and what is put


def difference(before: Json, after: Json) -> Json:
    """Diff two requests: `set` replaces a field, and `extend` keeps its start and adds to it."""
    replaced, extended = {}, {}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        growing = isinstance(value, list | str) and type(before.get(key)) is type(value)
        if growing and (kept := _common_prefix_length(before[key], value)):
            extended[key] = [kept, value[kept:]]
        else:
            replaced[key] = value
    return without_empty(
        set=replaced, extend=extended, drop=[key for key in before if key not in after]
    )


def inner_difference(before: Json, after: Json) -> Json:
    """Diff two requests that differ in the middle: `splice` replaces a part at any depth."""
    replaced, spliced = {}, []
    for key, value in after.items():
        if key in before and (found := _splices(before[key], value, [key])) is not None:
            spliced += found
        else:
            replaced[key] = value
    return without_empty(
        set=replaced, splice=spliced, drop=[key for key in before if key not in after]
    )


def requests(events: Iterable[BaseEvent]) -> Iterator[tuple[RequestSent, Json]]:
    """Yield each of a run's own request events, with the whole request as it was sent."""
    latest: dict[str, Json] = {}
    for event in events:
        if isinstance(event, RequestSent) and not event.purpose:
            latest[event.model] = _patched(latest.get(event.model, {}), event)
            yield event, latest[event.model]


def side_requests(events: Sequence[BaseEvent]) -> Iterator[tuple[RequestSent, Json]]:
    """Yield each request event that has a `purpose`, with the whole request."""
    side = [event for event in events if isinstance(event, RequestSent) and event.purpose]
    bases = {event.base for event in side}
    whole = {event.seq: request for event, request in requests(events) if event.seq in bases}
    for event in side:
        whole[event.seq] = _patched(whole[event.base] if event.base else {}, event)
        yield event, whole[event.seq]


def side_attempts(events: Sequence[BaseEvent]) -> list[Json]:
    """Return the side requests as a user is shown them, each with its error if it failed."""
    whole = {event.seq: request for event, request in side_requests(events)}
    attempts: list[Json] = []
    latest: dict[tuple[object, ...], Json] = {}
    for event in events:
        if not isinstance(event, RequestSent | RequestFailed):
            continue
        key = event.purpose, event.model, event.step
        if event.seq in whole:
            latest[key] = {
                "purpose": event.purpose,
                "step": event.step or None,
                "model": event.model,
                "time": event.time,
                "request": whole[event.seq],
                "error": None,
            }
            attempts.append(latest[key])
        elif isinstance(event, RequestFailed) and key in latest:
            latest.pop(key)["error"] = event.error
    return attempts


def request_of(events: Iterable[BaseEvent], step: int) -> Json:
    """Return the whole request of a step's last attempt."""
    attempts = [request for event, request in requests(events) if event.step == step]
    if not attempts:
        raise UsageError(f"No request is on record for step {step}.")
    return attempts[-1]


def _patched(before: Json, change: RequestSent) -> Json:
    request = {key: value for key, value in before.items() if key not in change.drop}
    request |= change.set
    for key, (kept, added) in change.extend.items():
        request[key] = request[key][:kept] + added
    for splice in change.splice:
        request = _spliced(request, *splice)
    return request


def _splices(old: Any, new: Any, path: _Path) -> list[_Splice] | None:
    """Find what turns `old` into `new`, or None if it has to be replaced whole."""
    if old == new:
        return []
    if type(old) is not type(new):
        return None
    found: list[_Splice] = []
    if isinstance(new, dict) and list(old) == list(new):
        for key in new:
            if (inner := _splices(old[key], new[key], [*path, key])) is None:
                return None
            found += inner
        return found
    if isinstance(new, list) and len(old) == len(new):
        for at, item in enumerate(new):
            inner = _splices(old[at], item, [*path, at])
            found += [(path, at, at + 1, [item])] if inner is None else inner
        return found
    if isinstance(new, list | str):
        start = _common_prefix_length(old, new)
        tail = _common_prefix_length(old[start:][::-1], new[start:][::-1])
        return [(path, start, len(old) - tail, new[start : len(new) - tail])]
    return None


def _spliced(value: Any, path: _Path, start: int, end: int, put: Any) -> Any:
    if not path:
        return value[:start] + put + value[end:]
    copy = value.copy()  # other requests share the original
    copy[path[0]] = _spliced(value[path[0]], path[1:], start, end, put)
    return copy


def _common_prefix_length(old: Sequence[object], new: Sequence[object]) -> int:
    if new[: len(old)] == old:
        return len(old)
    return next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(new))
