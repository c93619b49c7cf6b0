"""The operators and functions. Their signatures are checked on load, and again on each use."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from tellwhy.cel import cost
from tellwhy.cel.parser import ConditionError
from tellwhy.cel.values import KINDS, equal
from tellwhy.text.json_text import as_text

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_SPAN = r"(\d+(?:\.\d+)?)(ms|s|m|h)"


@dataclass(frozen=True)
class Function:
    """An operator or function. `signatures` reads "string, map|null -> bool; list -> any".

    On load, `check` gets the arguments that are written out, and `...` for the others.
    A `scoped` function gets the condition's variables as its first argument.
    `steps` counts the work for its arguments, or is None if their size does not matter.
    """

    run: Callable[..., Any]
    signatures: str
    check: Callable[..., object] | None = None
    scoped: bool = False
    steps: Callable[..., Iterable[int]] | None = cost.to_read

    @property
    def is_a_test(self) -> bool:
        return all(signature.endswith("-> bool") for signature in self.signatures.split("; "))

    def results(self, given: tuple[str, ...]) -> set[str]:
        """Return the kinds that it may give for arguments of these kinds; none if it refuses."""
        found = set()
        for signature in self.signatures.split("; "):
            parameters, result = signature.split(" -> ")
            wanted = parameters.split(", ") if parameters else []
            if len(wanted) == len(given) and all(
                other in kind.split("|") or "any" in (kind, other)
                for kind, other in zip(wanted, given, strict=True)
            ):
                found.add(result)
        return found


def _exact(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Make an operation work in decimals, so that 0.1 + 0.2 is not over 0.3."""

    def calculate(*values: Any) -> Any:
        if float not in map(type, values):
            return operation(*values)
        return _finite(float(operation(*map(Decimal, map(str, values)))))

    return calculate


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise ConditionError(f"{number} is not a finite number")
    return number


def _multiply(left: float, right: float) -> float:
    """Multiply within a float's range, as squaring again and again would fill the memory."""
    return _finite(left * right)


def _divide(operation: Callable[..., Any], left: float, right: float) -> float:
    if right == 0:
        raise ConditionError("division by zero")
    return _finite(float(operation(Decimal(str(left)), Decimal(str(right)))))


def _index(collection: Any, key: Any) -> Any:
    if type(collection) is list and key == int(key) and 0 <= key < len(collection):
        return collection[int(key)]
    if type(collection) is dict and key in collection:
        return collection[key]
    raise ConditionError(f"there is no item {key!r}")


def _contains(item: Any, collection: Any) -> bool:
    if isinstance(item, str) and item in collection:
        return True
    if type(collection) is list and collection and _kinds_differ(item, collection[0]):
        one_of_each_type = dict(zip(map(type, collection), collection, strict=True)).values()
        if all(_kinds_differ(item, other) for other in one_of_each_type):
            _equals(item, collection[0])
    if isinstance(item, str):
        return False
    return any(equal(item, other) for other in collection if other == item)


def _equals(left: Any, right: Any) -> bool:
    """Compare two values. "true" == true raises, as a quiet false would let a call through."""
    if isinstance(left, str) and isinstance(right, str):
        return left == right
    if _kinds_differ(left, right):
        raise ConditionError(f"a {KINDS[type(left)]} is compared with a {KINDS[type(right)]}")
    return equal(left, right)


def _kinds_differ(left: Any, right: Any) -> bool:
    kinds = {KINDS.get(type(left)), KINDS.get(type(right))}
    return len(kinds) == 2 and kinds <= {"string", "number", "bool"}


def _numbers(items: list[Any]) -> list[float]:
    if any(KINDS[type(item)] != "number" for item in items):
        raise ConditionError("the list holds something other than numbers")
    return items


def _zip(left: list[Any], right: list[Any]) -> list[list[Any]]:
    """Pair two lists' items. Dropping the longer one's rest would let those go unjudged."""
    if len(left) != len(right):
        raise ConditionError(f"the lists differ in size: {len(left)} and {len(right)}")
    return [[*pair] for pair in zip(left, right, strict=True)]


def _timestamp(value: Any) -> datetime:
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _duration(text: str) -> timedelta:
    if not re.fullmatch(f"-?(?:{_SPAN})+", text):
        raise ConditionError(f"{text!r} is not a duration such as '90s' or '1h30m'")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_SPAN, text))
    return timedelta(seconds=-seconds if text[0] == "-" else seconds)


def _zone(name: str) -> tzinfo:
    if match := re.fullmatch(r"([+-])(\d\d):(\d\d)", name):
        sign, hours, minutes = match.groups()
        return timezone(int(f"{sign}1") * timedelta(hours=int(hours), minutes=int(minutes)))
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ConditionError(f"{name!r} is no time zone like 'Asia/Shanghai' or '+08:00'") from None


def _calendar(read: Callable[[datetime], int]) -> Function:
    return Function(
        lambda moment, zone="+00:00": read(moment.astimezone(_zone(zone))),
        "timestamp -> number; timestamp, string -> number",
        lambda _, zone=...: zone is ... or _zone(zone),
    )


def to_string(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}".rstrip("0").removesuffix(".") + "s"
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _recase(convert: Callable[[bytes], bytes], text: str) -> str:
    """Change the case of ASCII letters only, as bytes do."""
    return convert(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")


_ORDERED = "; ".join(
    f"{kind}, {kind} -> bool" for kind in ("number", "string", "timestamp", "duration")
)
_ARITHMETIC = "number, number -> number"
_SHIFT = "timestamp, duration -> timestamp; duration, duration -> duration"
_TEXT_TEST = "string, string -> bool"

STANDARD = {
    "==": Function(_equals, "any, any -> bool", steps=cost.to_compare),
    "!=": Function(
        lambda left, right: not _equals(left, right), "any, any -> bool", steps=cost.to_compare
    ),
    "<": Function(operator.lt, _ORDERED, steps=cost.to_compare),
    "<=": Function(operator.le, _ORDERED, steps=cost.to_compare),
    ">": Function(operator.gt, _ORDERED, steps=cost.to_compare),
    ">=": Function(operator.ge, _ORDERED, steps=cost.to_compare),
    "in": Function(_contains, "any, list -> bool; any, map -> bool", steps=cost.to_search),
    "!": Function(operator.not_, "bool -> bool", steps=None),
    "[]": Function(
        _index, "list, number -> any; map, string -> any; map, number -> any", steps=None
    ),
    "+": Function(
        _exact(operator.add),
        f"{_ARITHMETIC}; string, string -> string; list, list -> list; {_SHIFT}",
        steps=cost.to_build,
    ),
    "-": Function(
        _exact(lambda *values: operator.sub(*values) if len(values) == 2 else -values[0]),
        f"{_ARITHMETIC}; number -> number; timestamp, timestamp -> duration; {_SHIFT}",
    ),
    "*": Function(_exact(_multiply), _ARITHMETIC),
    "/": Function(partial(_divide, operator.truediv), _ARITHMETIC),
    "%": Function(partial(_divide, operator.mod), _ARITHMETIC),
    "size": Function(len, "string -> number; list -> number; map -> number", steps=None),
    "contains": Function(operator.contains, _TEXT_TEST),
    "startsWith": Function(str.startswith, _TEXT_TEST, steps=cost.to_compare),
    "endsWith": Function(str.endswith, _TEXT_TEST, steps=cost.to_compare),
    "matches": Function(
        cost.matches,
        _TEXT_TEST,
        lambda _, pattern: pattern is ... or cost.compiled(pattern),
        steps=cost.to_match,
    ),
    "lowerAscii": Function(partial(_recase, bytes.lower), "string -> string", steps=cost.to_build),
    "upperAscii": Function(partial(_recase, bytes.upper), "string -> string", steps=cost.to_build),
    "trim": Function(str.strip, "string -> string", steps=cost.to_build),
    "split": Function(str.split, "string, string -> list", steps=cost.to_split),
    "replace": Function(str.replace, "string, string, string -> string", steps=cost.to_replace),
    "sum": Function(lambda items: _exact(lambda *n: sum(n))(*_numbers(items)), "list -> number"),
    "min": Function(lambda items: min(_numbers(items)), "list -> number"),
    "max": Function(lambda items: max(_numbers(items)), "list -> number"),
    "last": Function(lambda items: items[-1] if items else None, "list -> any", steps=None),
    "zip": Function(_zip, "list, list -> list"),
    "int": Function(int, "number -> number; string -> number"),
    "double": Function(lambda value: _finite(float(value)), "number -> number; string -> number"),
    "string": Function(
        to_string, "string -> string; number -> string; bool -> string; timestamp -> string"
    ),
    "dyn": Function(lambda value: value, "any -> any", steps=None),
    "timestamp": Function(
        _timestamp,
        "string -> timestamp; timestamp -> timestamp",
        lambda text: text is ... or _timestamp(text),
    ),
    "duration": Function(
        _duration, "string -> duration", lambda text: text is ... or _duration(text)
    ),
    "getFullYear": _calendar(lambda moment: moment.year),
    "getMonth": _calendar(lambda moment: moment.month - 1),
    "getDate": _calendar(lambda moment: moment.day),
    "getDayOfMonth": _calendar(lambda moment: moment.day - 1),
    "getDayOfWeek": _calendar(lambda moment: moment.isoweekday() % 7),
    "getHours": _calendar(lambda moment: moment.hour),
    "getMinutes": _calendar(lambda moment: moment.minute),
    "getSeconds": _calendar(lambda moment: moment.second),
}


def signature_error(name: str, function: Function, given: tuple[str, ...]) -> str:
    if not name.isidentifier() or name == "in":
        return f"{name} does not work on {' and '.join(f'a {kind}' for kind in given)}"
    takes = (f"({signature.split(' -> ')[0]})" for signature in function.signatures.split("; "))
    return f"{name} takes {' or '.join(takes)}, not ({', '.join(given)})"
