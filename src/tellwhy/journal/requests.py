"""Keep each model request as its difference from that model's last, so the record stays linear."""

from collections.abc import Iterable, Iterator, Sequence

from tellwhy.core.errors import UsageError
from tellwhy.core.events import Event, present
from tellwhy.core.jsontext import Json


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
    return present(set=replaced, extend=extended, drop=[key for key in before if key not in after])


def requests(events: Iterable[Event]) -> Iterator[tuple[Event, Json]]:
    """Each request event of a run, with the whole request as it was sent."""
    latest: dict[str, Json] = {}
    for event in events:
        if event.kind == "request":
            change, request = event.body, latest.get(event.facts["model"], {})
            request = {k: v for k, v in request.items() if k not in change.get("drop", ())}
            request |= change.get("set", {})
            for key, (kept, added) in change.get("extend", {}).items():
                request[key] = request[key][:kept] + added
            latest[event.facts["model"]] = request
            yield event, request


def request_of(events: Iterable[Event], step: int) -> Json:
    """The last attempt of that step."""
    attempts = [request for event, request in requests(events) if event.step == step]
    if not attempts:
        raise UsageError(f"No request is on record for step {step}.")
    return attempts[-1]


def _shared(old: Sequence[object], new: Sequence[object]) -> int:
    if new[: len(old)] == old:
        return len(old)
    return next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(new))
