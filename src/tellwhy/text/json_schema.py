"""Reading JSON Schema."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from tellwhy.text.json_text import Json, dumps

_DEEPEST = 8  # a schema may refer to itself
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_SAYS_WHAT = {"type", "enum", "const", *_COMBINING}


def branches(schema: Any, root: Json, depth: int = 0) -> list[Json]:
    """Return the plain schemas that a value may match, through references and unions."""
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return [{}]
    if _COMBINING.isdisjoint(schema) and not isinstance(schema.get("type"), list):
        return [schema]
    rest = {k: v for k, v in schema.items() if k not in _COMBINING}
    if "$ref" in schema:
        options = [_follow(schema["$ref"], root)]
    elif len(schema.get("allOf", ())) == 1:
        options = schema["allOf"]
    elif union := schema.get("anyOf") or schema.get("oneOf"):
        options = union
    elif isinstance(schema.get("type"), list):
        return [rest | {"type": kind} for kind in schema["type"]]
    else:
        return [rest]
    merged = (option | rest if isinstance(option, dict) else rest for option in options)
    return [branch for option in merged for branch in branches(option, root, depth + 1)]


def inlined(schema: Any, root: Json | None = None, within: tuple[str, ...] = ()) -> Any:
    """Write a schema's references out. One that leads back to itself ends as any object."""
    root = schema if root is None else root
    if not isinstance(schema, dict):
        return schema
    if isinstance(reference := schema.get("$ref"), str):
        rest = {key: one for key, one in schema.items() if key != "$ref"}
        target = _follow(reference, root)
        if reference in within or len(within) > _DEEPEST or not isinstance(target, dict):
            target = {"type": "object"}
        return inlined(target | rest, root, (*within, reference))
    plain = {key: one for key, one in schema.items() if key not in ("$defs", "definitions")}
    return _each_inner(plain, lambda inner: inlined(inner, root, within))


def closed(schema: Json, *, all_required: bool = False) -> Json | None:
    """Return a schema with no room for other keys, as a provider can hold a model to it.

    None if that would lose something: it takes any keys, or any value, somewhere.
    """

    def close(part: Any) -> Any:
        if not isinstance(part, dict) or _SAYS_WHAT.isdisjoint(part):
            raise ValueError
        if "$ref" in part:
            part = {key: part[key] for key in ("$ref", "$defs") if key in part}
        part = _each_inner({key: one for key, one in part.items() if key != "default"}, close)
        if part.get("type") != "object":
            return part
        if "properties" not in part or part.get("additionalProperties"):
            raise ValueError
        required = {"required": [*part["properties"]]} if all_required else {}
        return part | {"additionalProperties": False} | required

    try:
        return close(schema) if schema.get("type") == "object" else None
    except ValueError:
        return None


def _each_inner(schema: Json, change: Callable[[Any], Any]) -> Json:
    changed = dict(schema)
    for key, inner in schema.items():
        if key in ("properties", "$defs") and isinstance(inner, dict):
            changed[key] = {name: change(one) for name, one in inner.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems", "items") and isinstance(inner, list):
            changed[key] = [*map(change, inner)]
        elif key in ("items", "additionalProperties") and isinstance(inner, dict):
            changed[key] = change(inner)
    return changed


def defaults_in(schema: Json) -> Json:
    listed = (schema.get("properties") or {}).items()
    return {k: v["default"] for k, v in listed if isinstance(v, dict) and "default" in v}


def type_name(schema: Any, root: Json, depth: int = 0) -> str:
    """Describe a type in few words, such as `list of string` or `"km"|"mi"`."""
    names = (_branch_name(branch, root, depth) for branch in branches(schema, root))
    return "|".join(dict.fromkeys(names))


def _branch_name(schema: Json, root: Json, depth: int) -> str:
    if "enum" in schema or "const" in schema:
        return "|".join(map(dumps, schema.get("enum") or [schema.get("const")]))
    if schema.get("items") and depth < 3:
        return f"list of {type_name(schema['items'], root, depth + 1)}"
    if schema.get("properties") and depth < 3:
        required = schema.get("required", ())
        fields = (
            f"{name}{'' if name in required else '?'}: {type_name(inner, root, depth + 1)}"
            for name, inner in schema["properties"].items()
        )
        return "{" + ", ".join(fields) + "}"
    kind = str(schema.get("type", "any"))
    return f"{kind} ({schema['format']})" if "format" in schema else kind


def _follow(reference: str, root: Json) -> Any:
    target: Any = root if reference.startswith("#") else None
    for part in unquote(reference).split("/")[1:]:  # a JSON Pointer, as RFC 6901 has it
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = part.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target
