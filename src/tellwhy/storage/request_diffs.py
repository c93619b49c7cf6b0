"""Keep each model request as its difference from an earlier one, so the record stays linear.

A run's own request differs from that model's last. A side request, which has a `purpose` such as
a summary or a review, differs from the request that it names as its `base`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.event import BaseEvent, without_empty
from tellwhy.events.kinds import RequestSent
from tellwhy.text.json_text import Json

_Path = list[str | int]
_Splice = tuple[_Path, int, int, Any]  # a list or text, a start and an end in it, and what is put


def difference(before: Json, after: Json) -> Json:
    """`set` replaces a field, `extend` keeps the start of a list or text and adds to it."""
    replaced, extended = {}, {}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        growing = isinstance(value, list | str) and type(before.get(key)) is type(value)
        if growing and (kept := _shared(before[key], value)):
            extended[key] = [kept, value[kept:]]
        else:
            replaced[key] = value
    return without_empty(
        set=replaced, extend=extended, drop=[key for key in before if key not in after]
    )


def inner_difference(before: Json, after: Json) -> Json:
    """Like `difference`, for changes in the middle: `splice` replaces a part at any depth."""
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
    """Each of a run's own request events, with the whole request as it was sent."""
    latest: dict[str, Json] = {}
    for event in events:
        if isinstance(event, RequestSent) and not event.purpose:
            model = event.facts["model"]
            latest[model] = _changed(latest.get(model, {}), event.body)
            yield event, latest[model]


def side_requests(events: Sequence[BaseEvent]) -> Iterator[tuple[BaseEvent, Json]]:
    """Each request event that has a `purpose`, with the whole request."""
    side = [event for event in events if event.kind == "request" and "purpose" in event.facts]
    bases = {event.facts.get("base") for event in side}
    whole = {event.seq: request for event, request in requests(events) if event.seq in bases}
    for event in side:
        base = whole[event.facts["base"]] if "base" in event.facts else {}
        whole[event.seq] = _changed(base, event.body)
        yield event, whole[event.seq]


def side_attempts(events: Sequence[BaseEvent]) -> list[Json]:
    """The side requests as a user is shown them, each with its error if it failed."""
    whole = {event.seq: request for event, request in side_requests(events)}
    attempts: list[Json] = []
    latest: dict[tuple[object, ...], Json] = {}
    for event in events:
        facts = event.facts
        key = facts.get("purpose"), facts.get("model"), event.step
        if event.seq in whole:
            latest[key] = {
                "purpose": facts["purpose"],
                "step": event.step or None,
                "model": facts["model"],
                "time": event.time,
                "request": whole[event.seq],
                "error": None,
            }
            attempts.append(latest[key])
        elif event.kind == "request_failed" and key in latest:
            latest.pop(key)["error"] = event.body["error"]
    return attempts


def request_of(events: Iterable[BaseEvent], step: int) -> Json:
    """The last attempt of that step."""
    attempts = [request for event, request in requests(events) if event.step == step]
    if not attempts:
        raise UsageError(f"No request is on record for step {step}.")
    return attempts[-1]


def _changed(before: Json, change: Json) -> Json:
    request = {key: value for key, value in before.items() if key not in change.get("drop", ())}
    request |= change.get("set", {})
    for key, (kept, added) in change.get("extend", {}).items():
        request[key] = request[key][:kept] + added
    for splice in change.get("splice", ()):
        request = _spliced(request, *splice)
    return request


def _splices(old: Any, new: Any, path: _Path) -> list[_Splice] | None:
    """What turns `old` into `new`, or None if it has to be replaced whole."""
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
        start = _shared(old, new)
        tail = _shared(old[start:][::-1], new[start:][::-1])
        return [(path, start, len(old) - tail, new[start : len(new) - tail])]
    return None


def _spliced(value: Any, path: _Path, start: int, end: int, put: Any) -> Any:
    if not path:
        return value[:start] + put + value[end:]
    copy = value.copy()  # other requests share the original
    copy[path[0]] = _spliced(value[path[0]], path[1:], start, end, put)
    return copy


def _shared(old: Sequence[object], new: Sequence[object]) -> int:
    if new[: len(old)] == old:
        return len(old)
    return next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(new))
