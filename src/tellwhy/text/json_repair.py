"""Read the JSON that a model wrote: strictly first, then only what is complete and unambiguous."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_

DEEPEST = 64
DEEPEST_REPLY = 256  # a whole reply is recorded as it came, and writing it recurses

_FENCE = re.compile(r"```[\w-]*+(.*)```", re.DOTALL)
# A string may be left open, or each quote inside it would start another search to the end.
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|(?<![\[{,]),(?=\s*[}\]])', re.DOTALL)
_BEGINS_DATA = re.compile(r"""\s*(?:\[\s*)*[\[{]\s*["'\d]""")
_JSON_WORDS = {"true": True, "false": False, "null": None}


def read_json(text: str) -> tuple[Any, list[str]]:
    """Return the value in `text` and its repairs, or raise a `ValueError` that names the fault.

    Nothing is ever added: text that was cut off stays an error.
    """
    try:
        value, repairs = _read(text.strip().removeprefix("\ufeff"))
    except (RecursionError, MemoryError):
        raise ValueError("it is nested too deeply") from None
    check_depth(value)
    return value, repairs


def as_data(value: Any) -> Any:
    """Return the object or list that a text holds, as JSON or as Python prints it. Else itself."""
    if isinstance(value, str) and _BEGINS_DATA.match(value):
        with suppress(ValueError):
            return read_json(value)[0]
    return value


def check_depth(value: Any, deepest: int = DEEPEST) -> None:
    level = [value]
    for _ in range(deepest):
        below: list[Any] = []
        for one in level:
            if isinstance(one, (dict, list)):
                below += one.values() if isinstance(one, dict) else one
        if not (level := below):
            return
    raise ValueError(f"it is nested more than {deepest} levels deep")


def _read(text: str) -> tuple[Any, list[str]]:
    try:
        return json.loads(text, object_pairs_hook=_object), []
    except json.JSONDecodeError as error:
        problem = error
    if fenced := _FENCE.fullmatch(text):
        value, repairs = _read(fenced[1].strip())
        return value, [NP_("repair", "removed a code fence"), *repairs]
    tidy = _STRING_OR_LAST_COMMA.sub(lambda match: match[1] or "", text)
    try:
        value = json.loads(tidy, object_pairs_hook=_object, strict=False)
    except json.JSONDecodeError:
        pass
    else:
        return value, [
            NP_("repair", "removed a trailing comma")
            if tidy != text
            else NP_("repair", "escaped a line break")
        ]
    try:
        with warnings.catch_warnings(action="error"):  # an unknown escape is ambiguous
            return _literal(ast.parse(text, mode="eval").body), [
                NP_("repair", "read a Python literal as JSON")
            ]
    except (SyntaxError, TypeError, ValueError):
        raise problem from None


def _object(pairs: list[tuple[str, Any]]) -> Json:
    result: Json = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"{key} is given twice, with different values")
        result[key] = value
    return result


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=None | str() | bool() | float() as value):
            return value
        case ast.Constant(value=int() as number):
            return int(str(number))  # in hexadecimal, it may be longer than Python will write
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float()) as operand):
            return -_literal(operand)
        case ast.Name(id=word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return _object([(_key(k), _literal(v)) for k, v in zip(keys, values, strict=True)])
    raise TypeError("not data")


def _key(node: ast.expr | None) -> str:
    key = node.id if isinstance(node, ast.Name) else _literal(node)
    if not isinstance(key, str):
        raise TypeError("not a name")
    return key
