"""One field of a foreign record, which may hold anything. What is of no use reads as None."""

import re
from typing import Any

from tellwhy.core.jsontext import Json
from tellwhy.core.lenient import read_json

REDACTED = "__REDACTED__"


def structured(value: Any) -> Any:
    """A text that is a JSON object or list, as that. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            found, repairs = read_json(value)
        except ValueError:
            return value
        return value if repairs else found
    return value


def first(fields: Json, *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def count_or_none(value: Any) -> int | None:
    return int(value) if re.fullmatch("[0-9]{1,15}", str(value)) else None


def cost_or_none(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 1e9 else None


def finish_of(reason: Any) -> str | None:
    cut = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
    return "length" if str(reason).lower() in cut else None


def listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
