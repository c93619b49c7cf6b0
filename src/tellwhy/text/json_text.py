"""JSON as tellwhy stores and sends it: compact, readable in any script, safe for any string."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_json

from tellwhy.errors import UsageError

Json = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
_COMPACT = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":")
)
_SPACED = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False)


def dumps(value: Any, *, spaced: bool = False) -> str:
    """Write `value` as JSON. Versions and ids hash this text, so it must never change.

    NaN and infinity, which JSON lacks, become strings. Half a surrogate pair is escaped.
    """
    encoder = _SPACED if spaced else _COMPACT
    try:
        text = encoder.encode(value)
    except ValueError:
        text = encoder.encode(_finite(value))
    return text if text.isascii() else _SURROGATE.sub(lambda m: f"\\u{ord(m[0]):04x}", text)


def plain(value: Any, name: str) -> Any:
    """Return a copy of what a user gave as `name`, as the journal will give it back."""
    try:
        return json.loads(dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{name} must hold plain JSON values only: {error}.") from None


def plain_mapping(given: Mapping[str, Any] | None, name: str) -> Json:
    if not isinstance(given, Mapping | None):
        raise UsageError(f"{name} is a mapping such as {{'team': 'billing'}}, not {given!r}.")
    return dict(plain(dict(given or {}), name))


def fingerprint(value: Any) -> str:
    """Return a short name for one version of `value`."""
    return hashlib.sha256(dumps(value).encode()).hexdigest()[:8]


def rough_tokens(value: Any) -> int:
    """Estimate tokens at four bytes a token, which suits both English and Chinese."""
    return len(dumps(value).encode()) // 4


def as_text(value: Any) -> str:
    """Return a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else dumps(value, spaced=True)


def encodable(text: str) -> str:
    """Replace each half of a surrogate pair, which UTF-8 cannot hold."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every scalar in `value`, with a path such as `items[0].price`."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from flatten(item, f"{path}[{index}]")
    else:
        yield path, value


def encoded(value: Any) -> bytes:
    """Write JSON in UTF-8, quicker than `dumps`. It does not check that `value` is plain."""
    try:
        return to_json(value, inf_nan_mode="strings")
    except ValueError:  # half a surrogate pair, or deep nesting
        return dumps(value).encode()


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
