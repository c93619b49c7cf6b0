"""Arguments as the function will receive them, in the plain values that a policy can judge."""

import dataclasses
import re
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from tellwhy.core.jsontext import Json, dumps
from tellwhy.tools.nested import COLLECTIONS, SCALARS, parts
from tellwhy.tools.tool import Tool

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")


def as_received(tool: Tool, keywords: Json) -> Json:
    """A default, or a validator that changes a value, must not slip past a rule."""
    return {name: as_plain(value) for name, value in (tool._defaults | keywords).items()}


def as_plain(value: Any) -> Any:
    """Return `value` as JSON, the same in every process."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, Enum):
        return as_plain(value.value)
    if isinstance(value, Decimal):
        return float(value)
    if has_keys(value):
        return {plain_key(value, key): as_plain(part) for key, part in parts(value).items()}
    if isinstance(value, set | frozenset):
        return sorted(map(as_plain, value), key=_rank)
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


def _rank(item: Any) -> tuple[float, str]:
    return (item, "") if isinstance(item, int | float) else (0, dumps(item))
