"""JSON for what is written in every step: events, and requests that hold a whole conversation."""

from typing import Any

from pydantic_core import to_json

from tellwhy.core.jsontext import dumps


def encoded(value: Any) -> bytes:
    """As `dumps` in UTF-8, and many times as quick. It does not check that `value` is plain."""
    try:
        return to_json(value, inf_nan_mode="strings")
    except ValueError:  # half a surrogate pair, or deep nesting
        return dumps(value).encode()
