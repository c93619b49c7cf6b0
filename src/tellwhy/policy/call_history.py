"""Earlier calls, as conditions see them. No question reads a finished call twice."""

import json
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from tellwhy.cel.parser import ConditionError
from tellwhy.cel.values import hashable
from tellwhy.events.event import BaseEvent, without_empty
from tellwhy.events.kinds import CallResult
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.text.json_text import Json, flatten

# Fields that no condition can name.
_COUNTS_AS = "@counts as"
_PLACE = "@place"
HIDDEN_FIELDS = (_COUNTS_AS, _PLACE)
_MAY_HAVE_HAPPENED = ("ok", "running", "unknown")
_ERROR_TEXT = re.compile(r"\s*(?:error|错误)\s*[:：]", re.IGNORECASE)


class Found(NamedTuple):
    """An object in a result. `place` has the `tool` and `step`, and in a conversation more."""

    value: Json
    place: Json


class CallHistory:
    """Answers a condition's questions about earlier calls.

    Args:
        returned: Says whether a tool's results, as shown to the model, held a value.
        unmasked: Gives a recorded value as it really was.
        as_data: Read a result that is JSON text as parsed, and one that is an error as a failure.
            A policy without `history: conversation` sees results as they were returned.
        earlier: The calls of the conversation's earlier turns, which are never added to from here.
    """

    def __init__(
        self,
        returned: Callable[[Any, str], bool],
        unmasked: Callable[[Any], Any],
        *,
        as_data: bool = False,
        earlier: "CallHistory | None" = None,
    ) -> None:
        self._returned = returned
        self._unmasked = unmasked
        self._as_data = as_data
        self._earlier = earlier
        self._finished: list[Json] = []
        self._current: list[Json] = []
        self._unread: list[tuple[Call, Json]] = []  # most policies never ask
        self._running: list[Call] = []
        self._running_place: Json = {}
        self._running_entries: dict[int, tuple[Call, BaseEvent | None, BaseEvent | None, Json]] = {}
        # Each question is answered for the past when it is first asked, and then kept up to date.
        self._totals: dict[tuple[str, str | None], Decimal] = {}
        self._succeeded: dict[tuple[str, tuple[str, ...]], set[Hashable]] = {}
        self._objects: dict[str, dict[Hashable, Found]] = {}

    def add(self, calls: Iterable[Call], place: Json) -> None:
        """Add calls that are over. In a conversation, `place` has their `run` and `turn`."""
        self._unread += ((call, place) for call in calls)
        self._running, self._running_entries = [], {}

    def meanwhile(self, calls: list[Call], place: Json) -> None:
        """Set the present step's calls before the one to be judged. They may still run."""
        self._running, self._running_place = calls, place

    @property
    def calls(self) -> list[Json]:
        self._catch_up()
        before = self._earlier.calls if self._earlier else []
        if before or self._current:
            return before + self._finished + self._current
        return self._finished

    def called(self, tool: str, arguments: Json | None = None) -> bool:
        self._catch_up()
        names = tuple(arguments or ())
        if (tool, names) not in self._succeeded:
            self._succeeded[tool, names] = set(_keys(self._finished, tool, names))
        wanted = tuple(map(hashable, (arguments or {}).values()))
        if wanted in self._succeeded[tool, names] or wanted in _keys(self._current, tool, names):
            return True
        return self._earlier is not None and self._earlier.called(tool, arguments)

    def total(self, tool: str, path: str | None) -> float:
        """Return the sum of an argument, or with no `path` the number of calls."""
        return float(self._exact_total(tool, path))

    def came_from(self, value: Any, tool: str) -> bool:
        """Tell whether a value, or every item of a list, came from a tool's results."""
        return all(self._returned(leaf, tool) for _, leaf in flatten(value))

    def latest(self, key: str, value: Any) -> Found | None:
        """Find the newest object, at any depth of a successful result, whose `key` is `value`."""
        self._catch_up()
        if key not in self._objects:
            self._objects[key] = dict(_objects(self._finished, key))
        wanted = hashable(value)
        found = dict(_objects(self._current, key)).get(wanted) or self._objects[key].get(wanted)
        return found or (self._earlier.latest(key, value) if self._earlier else None)

    def _exact_total(self, tool: str, path: str | None) -> Decimal:
        self._catch_up()
        if (tool, path) not in self._totals:
            self._totals[tool, path] = _total(self._finished, tool, path)
        before = self._earlier._exact_total(tool, path) if self._earlier else 0
        return before + self._totals[tool, path] + _total(self._current, tool, path)

    def _running_entry(self, call: Call) -> Json:
        """Return a call's entry, made anew only after an event: each later call asks for it."""
        if cached := self._running_entries.get(id(call)):
            _, intent, result, entry = cached
            if intent is call.intent and result is call.result:
                return entry
        entry = self._entry(call, self._running_place)
        self._running_entries[id(call)] = call, call.intent, call.result, entry
        return entry

    def _catch_up(self) -> None:
        self._current = [*map(self._running_entry, self._running)]
        if not self._unread:
            return
        entries, self._unread = [self._entry(*one) for one in self._unread], []
        self._finished += entries
        for (tool, names), seen in self._succeeded.items():
            seen.update(_keys(entries, tool, names))
        for key, known in self._objects.items():
            known.update(_objects(entries, key))
        for total in list(self._totals):
            try:
                self._totals[total] += _total(entries, *total)
            except ConditionError:  # the rule that asks will meet it again
                del self._totals[total]

    def _entry(self, call: Call, place: Json) -> Json:
        result = self._unmasked(call.result.value) if call.result else None
        status = call.status
        if self._as_data:
            result = parsed(result)
            if status == "ok" or (call.result and call.result.inferred):
                status = "error" if is_error(result) else "ok"
        unsure = call.result is not None and call.result.unsure
        # A fallback spends the budget of the tool that it stands in for.
        counts_as = {call.tool, call.decided.get("instead_of")}
        return {
            "tool": call.tool,
            "args": self._unmasked(call.received),
            "status": status,
            "result": result,
            "step": call.step,
            _PLACE: without_empty(tool=call.tool, step=call.step or None, **place),
            _COUNTS_AS: counts_as if unsure or status in _MAY_HAVE_HAPPENED else (),
        }


def unmasked_in_team(run: RunState, value: Any) -> Any:
    """Put back the originals of a run and of its children, whose calls are in its history too."""
    for one in run.team():
        value = one.unmasked(value)
    return value


def parsed(result: Any) -> Any:
    """Return a result that is the JSON text of an object or a list as that, and any other as is."""
    if isinstance(result, str) and result.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            return json.loads(result)
    return result


def is_error(result: Any) -> bool:
    """Tell whether a parsed result is only an error. Budgets rest on this, so it is narrow."""
    if isinstance(result, str):
        return bool(_ERROR_TEXT.match(result))
    return isinstance(result, dict) and result.keys() == {"error"} and bool(result["error"])


def had_no_effect(result: CallResult) -> bool:
    """Tell whether a call is known to have done nothing, and so spends no limit."""
    if result.status == "ok" or result.inferred:
        return is_error(parsed(result.value))
    return result.status != "unknown" and not result.unsure


def _objects(calls: list[Json], key: str) -> Iterator[tuple[Hashable, Found]]:
    """Yield the objects that have a key, the newest last.

    Within a result an outer object beats an inner one, and in a list a later one an earlier.
    """
    for call in calls:
        if call["status"] != "ok":
            continue
        found, ahead = [], deque([parsed(call["result"])])
        while ahead:
            value = ahead.popleft()
            if isinstance(value, dict):
                if value.get(key) is not None:
                    found.append((hashable(value[key]), Found(value, call[_PLACE])))
                ahead += reversed(value.values())
            elif isinstance(value, list):
                ahead += reversed(value)
        yield from reversed(found)


def _keys(calls: list[Json], tool: str, names: tuple[str, ...]) -> list[Hashable]:
    succeeded = [call["args"] for call in calls if call["tool"] == tool and call["status"] == "ok"]
    return [tuple(hashable(arguments.get(name)) for name in names) for arguments in succeeded]


def _total(calls: list[Json], tool: str, path: str | None) -> Decimal:
    counted = [call["args"] for call in calls if tool in call[_COUNTS_AS]]
    return Decimal(len(counted)) if path is None else _amount(counted, path)


def _amount(value: Any, path: str) -> Decimal:
    """Return the number at `path`. A list on the way, as in `items.price`, is summed."""
    if isinstance(value, list):
        return sum((_amount(item, path) for item in value), Decimal())
    name, _, rest = path.partition(".")
    if name and isinstance(value, dict):
        return _amount(value.get(name), rest)
    if name or type(value) not in (int, float):
        raise ConditionError("an earlier call has no number there")
    return Decimal(str(value))
