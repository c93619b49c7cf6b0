"""What stands in a text for a value that was masked, such as [EMAIL_3f9a1c2b]."""

import re
from collections.abc import Callable, Mapping
from typing import Any

PLACEHOLDER = re.compile(r"\[([A-Z]{2,24}_[0-9a-f]{8})\]")
_LOOSE = re.compile(r"(\[)?([A-Z]{2,24}_[0-9a-f]{8})(?(1)\])")  # a model may drop the brackets


def unmasked(value: Any, originals: Mapping[str, str]) -> Any:
    if not originals:
        return value
    return each_text(value, lambda text: _LOOSE.sub(lambda m: originals.get(m[2], m[0]), text))


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    """Keys too, and numbers that are long enough to be somebody's phone or card."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(str(key)): each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [each_text(item, change) for item in value]
    if type(value) is int and 10**9 < value < 10**20 and (text := change(str(value))) != str(value):
        return text
    return value
