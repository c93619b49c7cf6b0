"""A run's earlier calls, as conditions see them. No question reads a finished call twice."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from decimal import Decimal
from typing import Any

from tellwhy.cel.syntax import ConditionError
from tellwhy.core.jsontext import Json, leaves
from tellwhy.core.state import Call

_COUNTS_AS = "@counts as"  # a field that no condition can name
_MAY_HAVE_HAPPENED = ("ok", "running", "unknown")


class History:
    """`returned` says whether a tool's results, as shown to the model, held a value."""

    def __init__(self, returned: Callable[[Any, str], bool]) -> None:
        self._returned = returned
        self._finished: list[Json] = []
        self._current: list[Json] = []
        self._read: dict[Hashable, int] = defaultdict(int)
        self._totals: dict[Hashable, Decimal] = defaultdict(Decimal)
        self._succeeded: dict[Hashable, set[Hashable]] = defaultdict(set)

    def add(self, calls: list[Call]) -> None:
        """The calls of a step that is over."""
        self._finished += map(_entry, calls)
        self._current = []

    def before(self, call: Call, step: list[Call]) -> None:
        """`call` is next. Those before it in its step may still be running."""
        self._current = [_entry(other) for other in step[: step.index(call)]]

    @property
    def calls(self) -> list[Json]:
        return self._finished + self._current if self._current else self._finished

    def called(self, tool: str, arguments: Json | None = None) -> bool:
        names = tuple(arguments or ())

        def key(values: Json) -> Hashable:
            return tuple(_hashable(values.get(name)) for name in names)

        def keys(calls: list[Json]) -> Iterator[Hashable]:
            return (key(c["args"]) for c in calls if (c["tool"], c["status"]) == (tool, "ok"))

        seen, wanted = self._succeeded[tool, names], key(arguments or {})
        seen.update(keys(self._finished[self._read[tool, names] :]))
        self._read[tool, names] = len(self._finished)
        return wanted in seen or wanted in keys(self._current)

    def total(self, tool: str, path: str | None) -> float:
        """The sum of an argument, or with no `path` the number of calls."""

        def over(calls: list[Json]) -> Decimal:
            made = [c for c in calls if tool in c[_COUNTS_AS]]
            if path is None:
                return Decimal(len(made))
            return sum((_amount(call["args"], path) for call in made), Decimal())

        self._totals[tool, path] += over(self._finished[self._read[tool, path] :])
        self._read[tool, path] = len(self._finished)
        return float(self._totals[tool, path] + over(self._current))

    def came_from(self, value: Any, tool: str) -> bool:
        """Of a list, every item."""
        return all(self._returned(leaf, tool) for _, leaf in leaves(value))


def _entry(call: Call) -> Json:
    unsure = call.result is not None and "unsure" in call.result.facts
    return {
        "tool": call.tool,
        "args": call.received,
        "status": call.status,
        "result": call.result.body["value"] if call.result else None,
        "step": call.step,
        # A fallback spends the budget of the tool that it stands in for.
        _COUNTS_AS: {call.tool, call.decided.get("instead_of")}
        if unsure or call.status in _MAY_HAVE_HAPPENED
        else (),
    }


def _amount(value: Any, path: str) -> Decimal:
    """Over a list on the way, as in `items.price`, the sum of its items."""
    if isinstance(value, list):
        return sum((_amount(item, path) for item in value), Decimal())
    name, _, rest = path.partition(".")
    if name and isinstance(value, dict):
        return _amount(value.get(name), rest)
    if name or type(value) not in (int, float):
        raise ConditionError("an earlier call has no number there")
    return Decimal(str(value))


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return value, isinstance(value, bool)
