"""The values that a condition works with, and their types as far as they are known beforehand."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from tellwhy.text.json_schema import branches
from tellwhy.text.json_text import Json

_DEEPEST = 6  # a schema may refer to itself

_SCHEMA_KINDS = {
    "string": "string",
    "integer": "number",
    "number": "number",
    "boolean": "bool",
    "array": "list",
    "object": "map",
}


class Named(str):
    """A text that also has fields, so `tool == 'refund'` and `tool.effect` both work."""

    __slots__ = ("fields",)
    fields: Json

    def __new__(cls, name: str, fields: Json) -> "Named":
        named = str.__new__(cls, name)
        named.fields = fields
        return named


KINDS: dict[type, str] = {
    type(None): "null",
    bool: "bool",
    int: "number",
    float: "number",
    str: "string",
    Named: "string",
    list: "list",
    dict: "map",
    datetime: "timestamp",
    timedelta: "duration",
}


def equal(left: Any, right: Any) -> bool:
    """Compare as Python's == does, except that true is not 1."""
    if left != right or (type(left) is bool) != (type(right) is bool):
        return False
    if type(left) is list:
        return all(map(equal, left, right))
    return type(left) is not dict or all(equal(item, right[key]) for key, item in left.items())


def hashable(value: Any) -> Hashable:
    """Return a key that is the same for values that are `equal`."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return frozenset((key, hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(hashable, value))
    return value, isinstance(value, bool)


@dataclass(frozen=True)
class Type:
    """A static type. `kind` is one of `KINDS`, or `any`. What is None is not known."""

    kind: str = "any"
    fields: Mapping[str, "Type"] | None = None  # all that there are
    item: "Type | None" = None  # of a list, or of a map whose keys are not known
    choices: frozenset[str] | None = None


ANY, BOOL, NUMBER, STRING = Type(), Type("bool"), Type("number"), Type("string")


def one_of(choices: Iterable[str], **fields: Type) -> Type:
    return Type("string", fields or None, choices=frozenset(choices))


def either(types: Iterable[Type]) -> Type:
    """Return the narrowest type that covers all of `types`. Anything may also be null."""
    options = [one for one in types if one.kind != "null"]
    if len({one.kind for one in options}) != 1:
        return ANY
    fields = [one.fields for one in options if one.fields is not None]
    items = [one.item for one in options if one.item]
    choices = [one.choices for one in options if one.choices]
    named: dict[str, list[Type]] = {}
    for name, known in (pair for some in fields for pair in some.items()):
        named.setdefault(name, []).append(known)
    merged = {name: either(some) for name, some in named.items()}
    return Type(
        options[0].kind,
        merged if len(fields) == len(options) else None,
        either(items) if len(items) == len(options) else None,
        frozenset().union(*choices) if len(choices) == len(options) else None,
    )


def from_schema(schema: Any, root: Json, depth: int = 0) -> Type:
    if depth > _DEEPEST:
        return ANY
    return either(_from_branch(branch, root, depth + 1) for branch in branches(schema, root))


def _from_branch(schema: Json, root: Json, depth: int) -> Type:
    listed = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    if listed and all(isinstance(choice, str | None) for choice in listed):
        return one_of(choice for choice in listed if choice is not None)
    if schema.get("type") == "null":
        return Type("null")
    kind = _SCHEMA_KINDS.get(schema.get("type", ""), "any")
    if kind == "list":
        return Type(kind, item=from_schema(schema.get("items"), root, depth))
    extra = schema.get("additionalProperties", not schema.get("properties"))
    if kind == "map" and extra is False and not schema.keys() & {"allOf", "patternProperties"}:
        fields = schema.get("properties", {})
        return Type(kind, {name: from_schema(inner, root, depth) for name, inner in fields.items()})
    return Type(kind)
