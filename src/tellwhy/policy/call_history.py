"""A run's earlier calls, as conditions see them. No question reads a finished call twice."""

from collections.abc import Callable, Hashable
from decimal import Decimal
from functools import partial
from typing import Any

from tellwhy.cel.parser import ConditionError
from tellwhy.cel.values import hashable
from tellwhy.events.event import BaseEvent
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.text.json_text import Json, flatten

_COUNTS_AS = "@counts as"  # a field that no condition can name
_MAY_HAVE_HAPPENED = ("ok", "running", "unknown")


class CallHistory:
    """Answers a condition's questions about earlier calls.

    `returned` says whether a tool's results, as shown to the model, held a value.
    `unmasked` gives a recorded value as it really was.
    """

    def __init__(
        self, returned: Callable[[Any, str], bool], unmasked: Callable[[Any], Any]
    ) -> None:
        self._returned = returned
        self._entry = partial(_entry, unmasked)
        self._finished: list[Json] = []
        self._current: list[Json] = []
        self._unread: list[Call] = []  # most policies never ask
        self._running: list[Call] = []
        self._running_entries: dict[int, tuple[Call, BaseEvent | None, BaseEvent | None, Json]] = {}
        # Each question is answered for the past when it is first asked, and then kept up to date.
        self._totals: dict[tuple[str, str | None], Decimal] = {}
        self._succeeded: dict[tuple[str, tuple[str, ...]], set[Hashable]] = {}

    def add(self, calls: list[Call]) -> None:
        """Add the calls of a step that is over."""
        self._unread += calls
        self._running, self._running_entries = [], {}

    def meanwhile(self, calls: list[Call]) -> None:
        """Set the present step's calls before the one to be judged. They may still run."""
        self._running = calls

    @property
    def calls(self) -> list[Json]:
        self._catch_up()
        return self._finished + self._current if self._current else self._finished

    def called(self, tool: str, arguments: Json | None = None) -> bool:
        self._catch_up()
        names = tuple(arguments or ())
        if (tool, names) not in self._succeeded:
            self._succeeded[tool, names] = set(_keys(self._finished, tool, names))
        wanted = tuple(map(hashable, (arguments or {}).values()))
        return wanted in self._succeeded[tool, names] or wanted in _keys(self._current, tool, names)

    def total(self, tool: str, path: str | None) -> float:
        """Return the sum of an argument, or with no `path` the number of calls."""
        self._catch_up()
        if (tool, path) not in self._totals:
            self._totals[tool, path] = _total(self._finished, tool, path)
        return float(self._totals[tool, path] + _total(self._current, tool, path))

    def came_from(self, value: Any, tool: str) -> bool:
        """Tell whether a value, or every item of a list, came from a tool's results."""
        return all(self._returned(leaf, tool) for _, leaf in flatten(value))

    def _running_entry(self, call: Call) -> Json:
        """Return a call's entry, made anew only after an event: each later call asks for it."""
        read = self._running_entries.get(id(call))
        if not (read and read[1] is call.intent and read[2] is call.result):
            read = self._running_entries[id(call)] = (
                call,
                call.intent,
                call.result,
                self._entry(call),
            )
        return read[3]

    def _catch_up(self) -> None:
        self._current = [*map(self._running_entry, self._running)]
        if not self._unread:
            return
        entries, self._unread = [*map(self._entry, self._unread)], []
        self._finished += entries
        for (tool, names), seen in self._succeeded.items():
            seen.update(_keys(entries, tool, names))
        for key in list(self._totals):
            try:
                self._totals[key] += _total(entries, *key)
            except ConditionError:  # the rule that asks will meet it again
                del self._totals[key]


def unmasked_in_team(run: RunState, value: Any) -> Any:
    """Put back the originals of a run and of its children, whose calls are in its history too."""
    for one in run.team():
        value = one.unmasked(value)
    return value


def _entry(unmasked: Callable[[Any], Any], call: Call) -> Json:
    unsure = call.result is not None and call.result.unsure
    return {
        "tool": call.tool,
        "args": unmasked(call.received),
        "status": call.status,
        "result": unmasked(call.result.value) if call.result else None,
        "step": call.step,
        # A fallback spends the budget of the tool that it stands in for.
        _COUNTS_AS: {call.tool, call.decided.get("instead_of")}
        if unsure or call.status in _MAY_HAVE_HAPPENED
        else (),
    }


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
