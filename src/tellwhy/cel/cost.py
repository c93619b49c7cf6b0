"""Bound an evaluation's work. It is counted and not timed, so a replay ends the same way.

A step is a node that a macro runs, or an item that a function reads or builds. An operation's
steps are given before it is done, a few at a time, so that counting can stop too. Regular
expressions run on Rust's engine, which never backtracks.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from tellwhy.cel.parser import ConditionError
from tellwhy.text.display import clip
from tellwhy.text.json_text import encodable

BUDGET = "@budget"  # a variable that no condition can spell
MOST_STEPS = 10_000_000
CHARACTERS_READ = 100  # in one step

_CHARACTERS_BUILT = 10
_ITEMS_SEARCHED = 10
_STEPS_OF_A_COLLECTION = 8  # besides those of its items

_PIECE = re.compile(
    r"\\[pPuUx]\{\w*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\{(?:\d*,)?(?P<times>\d{1,9}),?\}|.", re.DOTALL
)


class Budget:
    def __init__(self) -> None:
        self._left = MOST_STEPS

    def spend(self, steps: Iterable[int]) -> None:
        for some in steps:
            self._left -= some
            if self._left < 0:
                raise over_budget()


def over_budget() -> ConditionError:
    return ConditionError(
        f"it takes over {MOST_STEPS:,} steps of work. Simplify it, or give it less to read"
    )


def to_read(*values: Any) -> Iterator[int]:
    """Count the steps to read values. One held in two places counts twice, as if written out."""
    ahead: list[Iterator[Any]] = [iter(values)]
    while ahead:
        for value in ahead[-1]:
            if isinstance(value, list | dict):
                yield _STEPS_OF_A_COLLECTION
                inside = chain(value, value.values()) if isinstance(value, dict) else iter(value)
                ahead.append(inside)
                break
            yield 1 + len(value) // CHARACTERS_READ if isinstance(value, str) else 1
        else:
            ahead.pop()


def to_compare(left: Any, right: Any) -> Iterable[int]:
    """Count the steps of a comparison, which ends with the smaller value."""
    if isinstance(left, list | dict):
        return map(min, to_read(left), to_read(right))
    texts = isinstance(left, str) and isinstance(right, str)
    return (min(len(left), len(right)) // CHARACTERS_READ,) if texts else ()


def to_search(item: Any, collection: Any) -> Iterable[int]:
    if isinstance(item, str) and isinstance(collection, dict):
        return ()
    return (steps * (1 + len(collection) // _ITEMS_SEARCHED) for steps in to_read(item))


def to_build(*parts: Any) -> Iterator[int]:
    for part in parts:
        if isinstance(part, str | list):
            yield len(part) // (1 if isinstance(part, list) else _CHARACTERS_BUILT)


def to_replace(text: str, old: str, new: str) -> Iterator[int]:
    yield from to_build(text)
    yield text.count(old) * len(new) // _CHARACTERS_BUILT


def to_split(text: str, separator: str) -> Iterator[int]:
    yield from to_build(text)
    yield text.count(separator)


def matches(text: str, pattern: str) -> bool:
    engine, copies = compiled(pattern)
    if len(text) * copies > MOST_STEPS * CHARACTERS_READ:  # even where no budget is kept
        raise over_budget()
    return engine.isinstance_python(encodable(text))


def to_match(text: str, pattern: str) -> tuple[int]:
    return (len(text) * (1 + compiled(pattern)[1]) // CHARACTERS_READ,)


@lru_cache(maxsize=256)
def compiled(pattern: str) -> tuple[SchemaValidator, int]:
    """Return a pattern's engine, and how many copies of its pieces its counts make."""
    try:
        engine = SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError as error:
        problem = str(error).splitlines()[-1].partition("rror: ")[2]
        raise ConditionError(
            f"{clip(pattern, 60)!r} is not a regular expression: {problem}"
        ) from None
    return engine, _copies(pattern)


def _copies(pattern: str) -> int:
    """Count the copies that repeats make: in `(.{100}){50}`, a character may meet 5,000."""
    groups, last, copies = [0], 0, 0  # the pieces in each open group, and in the latest item
    for piece in _PIECE.finditer(pattern):
        if piece[0] == "(":
            groups.append(0)
        elif piece["times"]:
            more = last * max(int(piece["times"]) - 1, 0)
            groups[-1] += more
            last, copies = last + more, copies + more
        else:
            last = groups.pop() if piece[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return copies
