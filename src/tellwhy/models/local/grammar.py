"""Grammars, in llguidance's notation, that leave the model no way to write malformed JSON."""

import json
from typing import Any

from tellwhy.core.jsontext import Json
from tellwhy.core.schema import branches

TEXT: Json = {"type": "string", "minLength": 1}
TEXTS: Json = {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 6}

_DEEPEST = 6
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def line_of(schema: Json, *, labelled: bool = False) -> str:
    """A space, a JSON value and the end of the line; if `labelled`, `(label)` comes first.

    The line break must be allowed: it often shares a token with the closing quote.
    """
    value = json.dumps(_shape(schema, schema) | {"x-guidance": _LAYOUT})
    label = r' "(" /[^()"\n]{1,40}/ ") "' if labelled else ""
    return f'%llguidance {{}}\nstart: " "{label} value /\\n\\n?/\nvalue: %json {value}'


def exactly(text: str) -> str:
    return f"%llguidance {{}}\nstart: {json.dumps(text, ensure_ascii=False)}"


def some_of(names: list[str], otherwise: str) -> str:
    """A line with some of `names`, in their order, or else with the word `otherwise`."""
    options = [json.dumps(f" {otherwise}", ensure_ascii=False)]
    for at, name in enumerate(names):
        later = (f"{json.dumps(f', {other}', ensure_ascii=False)}?" for other in names[at + 1 :])
        options.append(" ".join([json.dumps(f" {name}", ensure_ascii=False), *later]))
    return f'%llguidance {{}}\nstart: ({" | ".join(options)}) "\\n"'


def _shape(schema: Any, root: Json, depth: int = 0) -> Json:
    """Only types, choices and fields. The loop checks the keywords that the engine lacks."""
    if depth > _DEEPEST:
        return {}
    shapes = [_branch_shape(branch, root, depth) for branch in branches(schema, root)]
    return shapes[0] if len(shapes) == 1 else {"anyOf": shapes}


def _branch_shape(schema: Json, root: Json, depth: int) -> Json:
    kind = schema.get("type")
    if kind != "array" and (schema.get("enum") or "const" in schema):
        return {"enum": schema.get("enum") or [schema["const"]]}
    shape: Json = {
        key: schema[key] for key in ("type", "minLength", "minItems", "maxItems") if key in schema
    }
    if isinstance(schema.get("items"), dict):
        shape["items"] = _shape(schema["items"], root, depth + 1)
    fields = schema.get("properties")
    if fields or (fields is not None and depth == 0):
        shape["properties"] = {
            name: _shape(inner, root, depth + 1) for name, inner in fields.items()
        }
        shape["required"] = [name for name in schema.get("required", ()) if name in fields]
        shape["additionalProperties"] = False
    return shape
