"""A condition's values as the journal records them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import accumulate
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from tellwhy.cel.builtins import to_string
from tellwhy.cel.cost import to_read
from tellwhy.cel.deciding_values import Value
from tellwhy.policy.call_history import HIDDEN_FIELDS, Found
from tellwhy.text.json_text import Json, dumps

_MOST_VALUES = 8
_BIG = 30  # steps to read: a list of some twenty items, or a map of ten


def as_json(value: Any) -> Any:
    """Return a value as it will be read back. It raises for one that JSON cannot hold."""
    return json.loads(dumps(_plain(value)))


def json_number(number: Decimal) -> int | float:
    return int(number) if number == number.to_integral_value() else float(number)


def recorded(values: Iterable[Value], found: list[Found]) -> list[Json]:
    """Describe the first few values, each with the place where `latest` found it, if it did.

    A null check or the size of a big collection is given only if there is nothing else.
    """
    places = {id(inner): one.place for one in found for inner in _collections(one.value)}
    entries: list[Json] = []
    vague: list[Json] = []
    for expression, value, holder, is_guard in values:
        is_big = isinstance(value, list | dict) and any(
            s > _BIG for s in accumulate(to_read(value))
        )
        if is_big:
            entry = {"expression": f"size({expression})", "value": len(value)}
        else:
            entry = {"expression": expression, "value": as_json(value)}
        if place := places.get(id(value)) or places.get(id(holder)):
            entry["from"] = place
        if entry not in entries:
            (vague if is_big or is_guard else entries).append(entry)
        if len(entries) == _MOST_VALUES:
            break
    return entries or vague[:1]


def _collections(value: Any) -> Iterator[Any]:
    ahead = [value]
    while ahead:
        if isinstance(value := ahead.pop(), list | dict):
            yield value
            ahead += value.values() if isinstance(value, dict) else value


def _plain(value: Any) -> Any:
    match value:
        case str() | int() | float() | None:
            return value
        case datetime() | timedelta():
            return to_string(value)
        case Decimal():
            return json_number(value)
        case BaseModel():
            return _plain(value.model_dump())
        case Mapping():
            return {k: _plain(item) for k, item in value.items() if k not in HIDDEN_FIELDS}
        case list() | tuple():
            return [*map(_plain, value)]
        case set() | frozenset():
            return sorted(map(_plain, value), key=dumps)
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return to_jsonable_python(value)
