"""Regular expressions, on Rust's engine. It never backtracks, so its time is linear in the text."""

import re
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

from tellwhy.cel.budget import CHARACTERS_READ, MOST_STEPS, over_budget
from tellwhy.cel.syntax import ConditionError
from tellwhy.core.jsontext import encodable
from tellwhy.core.wording import clip

_PIECE = re.compile(
    r"\\[pPuUx]\{\w*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\{(?:\d*,)?(?P<times>\d{1,9}),?\}|.", re.DOTALL
)


def matches(text: str, pattern: str) -> bool:
    engine, copies = compiled(pattern)
    if len(text) * copies > MOST_STEPS * CHARACTERS_READ:  # even where no budget is kept
        raise over_budget()
    return engine.isinstance_python(encodable(text))


def matching(text: str, pattern: str) -> tuple[int]:
    """Its steps."""
    return (len(text) * (1 + compiled(pattern)[1]) // CHARACTERS_READ,)


@lru_cache(maxsize=256)
def compiled(pattern: str) -> tuple[SchemaValidator, int]:
    """The engine, and how many copies of its pieces the pattern's counts make."""
    try:
        engine = SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError as error:
        problem = str(error).splitlines()[-1].partition("rror: ")[2]
        raise ConditionError(
            f"{clip(pattern, 60)!r} is not a regular expression: {problem}"
        ) from None
    return engine, _copies(pattern)


def _copies(pattern: str) -> int:
    """`(.{100}){50}` is short, and yet each character of a text may meet 5,000 pieces of it."""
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
