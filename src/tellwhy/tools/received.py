"""Arguments as the function will receive them, in the plain values that a policy can judge."""

import dataclasses
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from tellwhy.core.jsontext import Json
from tellwhy.tools.tool import Tool

_PLAIN = {str, int, float, bool, type(None)}


def as_received(tool: Tool, keywords: Json) -> Json:
    """A default, or a validator that changes a value, must not slip past a rule."""
    return {name: _plain(value) for name, value in (tool._defaults | keywords).items()}


def _plain(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {(name in fields and fields[name].alias) or name: _plain(v) for name, v in value}
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    return to_jsonable_python(value, fallback=str)
