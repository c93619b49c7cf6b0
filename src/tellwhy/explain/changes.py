"""Find where two texts differ: in which fields if they are JSON, and in which words."""

import json
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from tellwhy.text.json_text import Json, dumps
from tellwhy.text.tokenize import common_prefix_length

Mark = tuple[str, bool]  # a piece of a text, and whether it is a change

_MOST_FIELDS = 12  # with more, the words say it better
_MOST_PIECES = 60
_MOST_TOKENS = 2000  # matching them takes quadratic time
_HAN = "\u3040-\u30ff\u3400-\u9fff"
_CLAUSES = re.compile(r".*?(?:[\n。，；]|[.,;] |\Z)")
_WORDS = re.compile(rf"[^\W{_HAN}]+(?:[-.][^\W{_HAN}]+)*|\s+|.", re.DOTALL)
_MISSING = object()


def changed_fields(before: str | None, after: str | None) -> list[Json]:
    """List the `path`, `before` and `after` of each, if both are JSON and only a few differ."""
    try:
        fields = [*_fields(json.loads(before or ""), json.loads(after or ""), "")]
    except (ValueError, RecursionError):
        return []
    return fields if len(fields) <= _MOST_FIELDS and all(one["path"] for one in fields) else []


def marked(
    before: str | None, after: str | None, *, margin: int = 120, longest: int = 1500
) -> tuple[list[Mark], list[Mark]]:
    """Cut both texts into what changed and what did not, of which only a `margin` is kept."""
    pairs = [*_pairs(before or "", after or "", [_CLAUSES, _WORDS])]
    # A space between two changed words is part of the change.
    changed = [
        old != new or (0 < at < len(pairs) - 1 and old.isspace() and _is_between(pairs, at))
        for at, (old, new) in enumerate(pairs)
    ]
    ours, theirs = (
        _shortened([*zip((pair[side] for pair in pairs), changed, strict=True)], margin, longest)
        for side in (0, 1)
    )
    return ours, theirs


def _fields(before: Any, after: Any, path: str) -> Iterator[Json]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            inner = f"{path}.{key}" if path else key
            yield from _fields(before.get(key, _MISSING), after.get(key, _MISSING), inner)
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for at, pair in enumerate(zip(before, after, strict=True)):
            yield from _fields(*pair, path=f"{path}[{at}]")
    elif before != after or isinstance(before, bool) != isinstance(after, bool):
        old, new = (None if one is _MISSING else dumps(one, spaced=True) for one in (before, after))
        yield {"path": path, "before": old, "after": new}


def _pairs(old: str, new: str, cuts: list[re.Pattern[str]]) -> Iterator[tuple[str, str]]:
    """Pair the stretches of two texts, by the first cut and within a change by the next."""
    if not (cuts and old and new) or old == new:
        yield old, new
        return
    ours, theirs = cuts[0].findall(old), cuts[0].findall(new)
    start = common_prefix_length(ours, theirs)
    tail = common_prefix_length(ours[start:][::-1], theirs[start:][::-1])
    left, right = ours[start : len(ours) - tail], theirs[start : len(theirs) - tail]
    yield ("".join(ours[:start]),) * 2
    if max(len(left), len(right)) > _MOST_TOKENS and len(left) == len(right):
        for pair in zip(left, right, strict=True):
            yield from _pairs(*pair, cuts=cuts[1:])
    elif max(len(left), len(right)) > _MOST_TOKENS:
        yield from _pairs("".join(left), "".join(right), cuts[1:])
    else:
        for _, a, b, c, d in SequenceMatcher(None, left, right).get_opcodes():
            yield from _pairs("".join(left[a:b]), "".join(right[c:d]), cuts[1:])
    yield ("".join(ours[len(ours) - tail :]),) * 2


def _is_between(pairs: list[tuple[str, str]], at: int) -> bool:
    return all(old != new for old, new in (pairs[at - 1], pairs[at + 1]))


def _shortened(marks: list[Mark], margin: int, longest: int) -> list[Mark]:
    """An empty change stays until the end, so that the place of the other side's is shown."""
    kept = (mark for mark in marks if mark[0] or mark[1])
    runs = [("".join(t for t, _ in run), changed) for changed, run in groupby(kept, lambda m: m[1])]
    pieces = []
    for at, (text, changed) in enumerate(runs):
        head = margin if at > 0 else 0
        tail = margin if at < len(runs) - 1 else 0
        if changed or len(runs) == 1:
            head = tail = longest // 2
        if len(text) > head + tail + margin:
            text = f"{text[:head]}…{text[len(text) - tail :]}"
        if text:
            pieces.append((text, changed))
    return pieces if len(pieces) <= _MOST_PIECES else [*pieces[:_MOST_PIECES], ("…", False)]
