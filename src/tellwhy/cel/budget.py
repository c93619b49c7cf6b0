"""How much work one evaluation may do. It is counted and not timed, so a replay ends the same way.

A step is a node that a macro runs, or an item that a function reads or builds. Each function here
gives the steps of an operation before it is done, a few at a time, so that counting can stop too.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from tellwhy.cel.syntax import ConditionError

MOST_STEPS = 10_000_000
CHARACTERS_READ = 100  # in one step

_CHARACTERS_BUILT = 10
_ITEMS_SEARCHED = 10
_STEPS_OF_A_COLLECTION = 8  # besides those of its items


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


def reading(*values: Any) -> Iterator[int]:
    """A value that is held in two places counts twice, as it would once written out."""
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


def comparing(left: Any, right: Any) -> Iterable[int]:
    """It ends with the smaller of the two."""
    if isinstance(left, list | dict):
        return map(min, reading(left), reading(right))
    texts = isinstance(left, str) and isinstance(right, str)
    return (min(len(left), len(right)) // CHARACTERS_READ,) if texts else ()


def searching(item: Any, collection: Any) -> Iterable[int]:
    if isinstance(item, str) and isinstance(collection, dict):
        return ()
    return (steps * (1 + len(collection) // _ITEMS_SEARCHED) for steps in reading(item))


def building(*parts: Any) -> Iterator[int]:
    for part in parts:
        if isinstance(part, str | list):
            yield len(part) // (1 if isinstance(part, list) else _CHARACTERS_BUILT)


def replacing(text: str, old: str, new: str) -> Iterator[int]:
    yield from building(text)
    yield text.count(old) * len(new) // _CHARACTERS_BUILT


def splitting(text: str, separator: str) -> Iterator[int]:
    yield from building(text)
    yield text.count(separator)
