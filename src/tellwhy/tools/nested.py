"""Read and replace the parts of a validated argument: models, dataclasses and collections."""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

from pydantic import BaseModel, TypeAdapter

SCALARS = {str, int, float, bool, type(None)}
# pydantic does not export the class of the lazy iterator that it makes for an `Iterable`.
_LAZY = (type(TypeAdapter(Iterable[Any]).validate_python([])), GeneratorType, map, filter)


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
    return _refreshed(value, {})


def _refreshed(value: Any, seen: dict[int, tuple[Any, Any]]) -> Any:
    if type(value) in SCALARS:
        return value
    if id(value) not in seen:
        seen[id(value)] = value, value  # a validator may return an object that refers to itself
        whole = value
        if isinstance(value, Items):
            whole = Items(value.all)
        elif isinstance(value, _LAZY):
            whole = Items(value)
        new = {key: _refreshed(part, seen) for key, part in parts(whole).items()}
        seen[id(value)] = value, with_parts(whole, new)
    return seen[id(value)][1]
