"""Convert arguments to their declared types, only where nothing is lost or guessed."""

import math
import re
from decimal import Decimal
from typing import Any

from tellwhy.text.display import clip
from tellwhy.text.json_repair import read_json
from tellwhy.text.json_schema import branches, type_name
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english
from tellwhy.tools.signature import InvalidArguments

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
_HALF_WIDTH = str.maketrans("０１２３４５６７８９．－＋", "0123456789.-+")
# No leading zeros, which mark an id, and no separators, which differ by country.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_NO_MATCH = object()


def coerce(arguments: Json, schema: Json) -> tuple[Json, list[str]]:
    """Return the converted arguments and a note of each conversion, or raise `InvalidArguments`."""
    coercion = _Coercion(schema)
    converted = coercion.visit(arguments, [schema], ())
    if coercion.problems:
        raise InvalidArguments.at(coercion.problems)
    return converted, coercion.notes


class _Coercion:
    def __init__(self, root: Json) -> None:
        self._root = root
        self.notes: list[str] = []
        self.problems: list[tuple[tuple[object, ...], str]] = []

    def visit(self, value: Any, schemas: list[Any], path: tuple[object, ...]) -> Any:
        options = [branch for schema in schemas for branch in branches(schema, self._root)]
        matching = [option for option in options if _matches(value, option)]
        if isinstance(value, float) and not math.isfinite(value):
            self.problems.append((path, f"{value} is not a finite number"))
        elif not matching:
            conversions = (_convert(value, option) for option in options)
            converted = next((c for c in conversions if c is not _NO_MATCH), _NO_MATCH)
            if converted is _NO_MATCH:
                expected = type_name({"anyOf": options}, self._root)
                self.problems.append((path, f"expected {expected}, got {_quote(value)}"))
                return value
            self._note(
                path,
                english(
                    "repair",
                    "read {value} as {converted}",
                    value=_quote(value),
                    converted=_quote(converted),
                ),
            )
            value = converted
            matching = [option for option in options if _matches(value, option)]
        if isinstance(value, dict):
            return self._visit_object(value, matching, path)
        if isinstance(value, list):
            return [
                self.visit(
                    item, [_item_schema(option, index) for option in matching], (*path, index)
                )
                for index, item in enumerate(value)
            ]
        return value

    def _visit_object(self, value: Json, options: list[Json], path: tuple[object, ...]) -> Json:
        result = {}
        for key, item in value.items():
            listed = [o["properties"][key] for o in options if key in o.get("properties", {})]
            schemas = listed or [option.get("additionalProperties", {}) for option in options]
            if item is None and listed and self._stands_for_absent(key, listed, options):
                self._note((*path, key), NP_("repair", "read null as left out"))
            else:
                result[key] = self.visit(item, schemas or [{}], (*path, key))
        return result

    def _stands_for_absent(self, key: str, schemas: list[Any], objects: list[Json]) -> bool:
        """Tell whether a null means that its key is left out: that is optional, and takes none."""
        if any(key in one.get("required", ()) for one in objects):
            return False
        return not any(_matches(None, one) for one in branches({"anyOf": schemas}, self._root))

    def _note(self, path: tuple[object, ...], change: str) -> None:
        self.notes.append(
            english(
                "repair", "{path}: {change:repair}", path=".".join(map(str, path)), change=change
            )
        )


def _matches(value: Any, schema: Json) -> bool:
    if "type" in schema and type(value) not in _TYPES.get(schema["type"], ()):
        return False
    if schema.get("type") == "number" and isinstance(value, int):
        return abs(value) <= 2**53  # a larger one would be rounded
    choices = choices_in(schema)
    return choices is None or any(
        value == choice and isinstance(value, bool) == isinstance(choice, bool)
        for choice in choices
    )


def _convert(value: Any, schema: Json) -> Any:
    if (choices := choices_in(schema)) is not None:
        same = [choice for choice in choices if str(choice).lower() == str(value).strip().lower()]
        return same[0] if len(same) == 1 and value is not None else _NO_MATCH
    converted = _NO_MATCH
    match schema.get("type"), value:
        case _, bool():
            pass
        case "string", int():
            converted = str(value)
        case "string", float() if value.is_integer() and 10**6 <= value <= 2**53:
            converted = str(int(value))  # a phone or card number, as a spreadsheet gives it
        case "integer" | "number", str() | float():
            converted = _number(str(value))
        case "boolean", str() | int():
            converted = _BOOLEANS.get(str(value).strip().lower(), _NO_MATCH)
        case "array" | "object" | "null", str():
            try:
                converted = read_json(value)[0]
            except ValueError:
                return _NO_MATCH
    return converted if _matches(converted, schema) else _NO_MATCH


def _number(text: str) -> Any:
    text = text.strip().translate(_HALF_WIDTH)
    if not _NUMBER.fullmatch(text):
        return _NO_MATCH
    exact = Decimal(text)
    if exact == exact.to_integral_value():
        # "1.000" is a thousand in much of the world, and 1e22 as a float has lost its last digits.
        ambiguous = re.fullmatch(r"[-+]?[1-9]\d{0,2}\.000", text) or (
            "e" in text and abs(exact) > 2**53
        )
        return _NO_MATCH if ambiguous else int(exact)
    return float(text) if Decimal(repr(float(text))) == exact else _NO_MATCH


def choices_in(schema: Json) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _item_schema(schema: Json, index: int) -> Any:
    items = schema.get("items", {})
    fixed = items if isinstance(items, list) else schema.get("prefixItems", [])
    return fixed[index] if index < len(fixed) else items


def _quote(value: Any) -> str:
    return clip(dumps(value, spaced=True), 60)
