"""JSON as tellwhy stores and sends it: compact, readable in any script, safe for any string."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pydantic_core import to_json

from tellwhy.errors import UsageError

Json = dict[str, Any]

_NESTED = (dict, list)
_SURROGATE = re.compile("[\ud800-\udfff]")


def _encoder(comma: str, colon: str) -> Callable[[Any, int], Iterable[str]]:
    """`json.dumps` makes one of these for each call, which takes longer than a small value does."""
    python = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(comma, colon))
    if not (make := getattr(json.encoder, "c_make_encoder", None)):
        return lambda value, _: [python.encode(value)]
    quote = json.encoder.encode_basestring
    return make(None, python.default, quote, None, colon, comma, False, False, False)  # type: ignore[no-any-return]


_compact, _spaced = _encoder(",", ":"), _encoder(", ", ": ")


def dumps(value: Any, *, spaced: bool = False) -> str:
    """NaN and infinity, which JSON lacks, become strings. Half a surrogate pair is escaped."""
    encode = _spaced if spaced else _compact
    try:
        text = "".join(encode(value, 0))
    except ValueError:
        text = "".join(encode(_finite(value), 0))
    return text if text.isascii() else _SURROGATE.sub(lambda m: f"\\u{ord(m[0]):04x}", text)


def plain(value: Any, name: str) -> Any:
    """A copy of what a user gave as `name`, as the journal will give it back."""
    try:
        return json.loads(dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{name} must hold plain JSON values only: {error}.") from None


def plain_mapping(given: Mapping[str, Any] | None, name: str) -> Json:
    if not isinstance(given, Mapping | None):
        raise UsageError(f"{name} is a mapping such as {{'team': 'billing'}}, not {given!r}.")
    return dict(plain(dict(given or {}), name))


def fingerprint(value: Any) -> str:
    """A short name for one version of `value`."""
    return hashlib.sha256(dumps(value).encode()).hexdigest()[:8]


def rough_tokens(value: Any) -> int:
    """At four bytes a token, which suits both English and Chinese."""
    return len(dumps(value).encode()) // 4


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else dumps(value, spaced=True)


def encodable(text: str) -> str:
    """`text` with each half of a surrogate pair, which UTF-8 cannot hold, replaced."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every scalar in `value`, with a path such as `items[0].price`."""
    if isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{key}" if path else str(key)
            yield from flatten(item, inner) if isinstance(item, _NESTED) else ((inner, item),)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from flatten(item, f"{path}[{index}]")
    else:
        yield path, value


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def encoded(value: Any) -> bytes:
    """As `dumps` in UTF-8, and many times as quick. It does not check that `value` is plain."""
    try:
        return to_json(value, inf_nan_mode="strings")
    except ValueError:  # half a surrogate pair, or deep nesting
        return dumps(value).encode()
