"""Keep each model request as its difference from an earlier one, so the record stays linear.

A run's own request differs from that model's last, which for a turn's first is in the earlier
turn that it names as its `base_run`. With a `base` of 0 it is whole.

A side request, which has a `purpose` such as a summary or a review, differs from the request that
it names as its `base`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeGuard

from tellwhy.errors import UsageError
from tellwhy.events.event import BaseEvent, without_empty
from tellwhy.events.kinds import RequestFailed, RequestSent
from tellwhy.text.json_text import Json
from tellwhy.text.recorded import english
from tellwhy.text.tokenize import common_prefix_length

_GAP = "it goes on from a request that was erased, of run"

_Path = list[str | int]
_Splice = tuple[_Path, int, int, Any]  # a list or text, a start and an end in it, and what is put


class _Sent(NamedTuple):
    run_id: str
    seq: int
    request: Json | None  # None if it goes on from one that was erased


class LastRequests:
    """Each model's last request, in a run or a conversation."""

    def __init__(self, earlier: "LastRequests | None" = None) -> None:
        self._sent: dict[str, _Sent] = dict(earlier._sent) if earlier else {}

    def add(self, event: BaseEvent, request: Json | None = None) -> None:
        """Take in an event, if it is a step's request. Without `request` it is worked out."""
        if not _decides_a_step(event):
            return
        if request is None and (before := self._base_of(event)) is not None:
            request = _patched(before, event)
        self._sent[event.model] = _Sent(event.run_id, event.seq, request)

    def of_run(self, run_id: str) -> "LastRequests":
        """Return those that one run sent."""
        own = LastRequests()
        own._sent = {model: one for model, one in self._sent.items() if one.run_id == run_id}
        return own

    def bases_in(self, run_id: str) -> dict[str, tuple[int, Json]]:
        """Return, by model, the seq and the whole of each that a side request can differ from."""
        own = self.of_run(run_id)._sent.items()
        return {model: (one.seq, one.request) for model, one in own if one.request is not None}

    def update(self, later: "LastRequests") -> None:
        self._sent |= later._sent

    def event_for(self, run_id: str, model: str, request: Json) -> RequestSent:
        """Make the event that records a run's next request."""
        last, facts = self._sent.get(model), {"model": model}
        if not last:
            return RequestSent.of(facts, difference({}, request))
        if last.request is None:
            return RequestSent.of({**facts, "base": 0}, difference({}, request))
        if last.run_id == run_id:
            return RequestSent.of(facts, difference(last.request, request))
        base = {"base_run": last.run_id, "base": last.seq}
        return RequestSent.of({**facts, **base}, _difference_of_turns(last.request, request))

    def _base_of(self, event: RequestSent) -> Json | None:
        last = self._sent.get(event.model)
        if event.base_run:
            return last.request if last and last[:2] == (event.base_run, event.base) else None
        if event.base == 0 or not last:
            return {}
        return last.request if last.run_id == event.run_id else None


def difference(before: Json, after: Json) -> Json:
    """Diff two requests: `set` replaces a field, and `extend` keeps its start and adds to it."""
    replaced, extended = {}, {}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        growing = isinstance(value, list | str) and type(before.get(key)) is type(value)
        if growing and (kept := common_prefix_length(before[key], value)):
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
        if _decides_a_step(event):
            before = {} if event.base == 0 else latest.get(event.model, {})
            gap = _GAP in before
            latest[event.model] = (
                _after_gap(before[_GAP], event) if gap else _patched(before, event)
            )
            yield event, latest[event.model]


def whole_request(event: RequestSent, events_of: Callable[[str], Sequence[BaseEvent]]) -> Json:
    """Rebuild a request that goes on from earlier turns. If one was erased, say so."""
    chain = [event]
    while (last := chain[-1]).base != 0:
        seq = last.base or last.seq - 1
        earlier = (e for e in reversed(events_of(last.base_run or last.run_id)) if e.seq <= seq)
        base = next((e for e in earlier if _decides_a_step(e) and e.model == last.model), None)
        if last.base_run and not (base and base.seq == seq):
            return _after_gap(last.base_run, event)
        if not base:
            break
        chain.append(base)
    return reduce(_patched, reversed(chain), {})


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
        raise UsageError(english("error", "No request is on record for step {step}.", step=step))
    return attempts[-1]


def _decides_a_step(event: BaseEvent) -> TypeGuard[RequestSent]:
    return isinstance(event, RequestSent) and not event.purpose


def _after_gap(run_id: str, event: RequestSent) -> Json:
    return {_GAP: run_id, "added to it": event.body}


def _difference_of_turns(before: Json, after: Json) -> Json:
    """As `difference`, but a list may also differ in one early item, as in its system message."""
    change = difference(before, after)
    changed = {*change.get("set", ()), *change.get("extend", ())}
    for key, new in after.items():
        if not (isinstance(new, list) and isinstance(old := before.get(key), list)):
            continue
        at = change.get("extend", {}).get(key, [0])[0]
        if key in changed and (same := common_prefix_length(old[at + 1 :], new[at + 1 :])):
            end = at + 1 + same
            for part in ("set", "extend"):
                change.get(part, {}).pop(key, None)
            splices = [[[key], at, at + 1, [new[at]]], [[key], end, len(old), new[end:]]]
            change["splice"] = change.get("splice", []) + splices
    return without_empty(**change)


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
        start = common_prefix_length(old, new)
        tail = common_prefix_length(old[start:][::-1], new[start:][::-1])
        return [(path, start, len(old) - tail, new[start : len(new) - tail])]
    return None


def _spliced(value: Any, path: _Path, start: int, end: int, put: Any) -> Any:
    if not path:
        return value[:start] + put + value[end:]
    copy = value.copy()  # other requests share the original
    copy[path[0]] = _spliced(value[path[0]], path[1:], start, end, put)
    return copy
