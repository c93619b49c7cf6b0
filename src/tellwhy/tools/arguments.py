"""Walk a call's validated arguments, and give them as the plain values that a policy judges."""

import copy
import dataclasses
import re
from collections import deque
from collections.abc import Iterable, Iterator
from decimal import Decimal
from enum import Enum
from types import GeneratorType
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from tellwhy.text.json_text import dumps

_SCALARS = {str, int, float, bool, type(None)}
# pydantic does not export the class of the lazy iterator that it makes for an `Iterable`.
_LAZY = (type(TypeAdapter(Iterable[Any]).validate_python([])), GeneratorType, map, filter)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")


class Items(Iterator[Any]):
    """An iterator whose items can also be read without using it up."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.all = list(items)
        self._rest = iter(self.all)

    def __next__(self) -> Any:
        return next(self._rest)


COLLECTIONS = (list, tuple, set, frozenset, deque, Items)


def parts(value: Any) -> dict[Any, Any]:
    """Return the fields or items of `value`, by name, key or position. A scalar has none."""
    if isinstance(value, BaseModel):
        return {name: part for name, part in value}  # noqa: C416  (a field may be named `keys`)
    if isinstance(value, dict):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, COLLECTIONS):
        return dict(enumerate(value.all if isinstance(value, Items) else value))
    return {}


def with_parts(value: Any, new: dict[Any, Any]) -> Any:
    """Return a copy of `value` with these parts, or itself if it has them. No validator runs."""
    old = parts(value)
    changed = {key: part for key, part in new.items() if part is not old[key]}
    if not changed:
        return value
    if isinstance(value, BaseModel):
        model = value.model_copy(update=changed)
        model.model_fields_set.intersection_update(value.model_fields_set)
        return model
    if isinstance(value, COLLECTIONS):
        items = (old | changed).values()
        return getattr(value, "_make", type(value))(items)  # a named tuple has `_make`
    other = copy.copy(value)
    for key, part in changed.items():
        if isinstance(other, dict):
            other[key] = part
        else:
            object.__setattr__(other, key, part)  # it may be frozen
    return other


def with_fresh_iterators(value: Any) -> Any:
    """Return `value` with each iterator in it, at any depth, as `Items` that nobody has read."""
    return _refresh(value, {})


def as_plain(value: Any) -> Any:
    """Return `value` as JSON, the same in every process."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Enum):
        return as_plain(value.value)
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, bytes | bytearray):  # which need not be UTF-8
        return value.decode(errors="surrogateescape")
    if has_keys(value):
        return {plain_key(value, key): as_plain(part) for key, part in parts(value).items()}
    if isinstance(value, set | frozenset):
        return sorted(map(as_plain, value), key=_sort_key)
    if isinstance(value, COLLECTIONS):
        return [as_plain(item) for item in parts(value).values()]
    return to_jsonable_python(value, fallback=lambda other: _ADDRESS.sub("", str(other)))


def has_keys(value: Any) -> bool:
    """Tell whether `value` is an object in JSON."""
    return isinstance(value, BaseModel | dict) or dataclasses.is_dataclass(type(value))


def plain_key(owner: Any, key: Any) -> str:
    """Return the name that a field or key has in JSON."""
    if isinstance(owner, BaseModel) and (field := type(owner).model_fields.get(key)):
        return field.alias or str(key)
    return str(as_plain(key))


def _refresh(value: Any, seen: dict[int, tuple[Any, Any]]) -> Any:
    if type(value) in _SCALARS:
        return value
    if id(value) not in seen:
        seen[id(value)] = value, value  # a validator may return an object that refers to itself
        whole = value
        if isinstance(value, Items):
            whole = Items(value.all)
        elif isinstance(value, _LAZY):
            whole = Items(value)
        new = {key: _refresh(part, seen) for key, part in parts(whole).items()}
        seen[id(value)] = value, with_parts(whole, new)
    return seen[id(value)][1]


def _sort_key(item: Any) -> tuple[float, str]:
    return (item, "") if isinstance(item, int | float) else (0, dumps(item))
