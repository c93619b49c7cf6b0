"""Check an agent's arguments at once."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Literal, TypeVar, get_args

from pydantic import BaseModel, PydanticUserError

from tellwhy.errors import UsageError
from tellwhy.events.event import LONGEST_TEXT
from tellwhy.events.explanation import Detail
from tellwhy.events.model_protocol import Model
from tellwhy.gate.webhook import Webhook
from tellwhy.models.names import Models, resolve
from tellwhy.storage.db.location import Db, locate
from tellwhy.text.json_text import encodable

if TYPE_CHECKING:
    from tellwhy.memory.memory import Memory
    from tellwhy.tools.tool import Tool

F = TypeVar("F")
Patterns = Mapping[str, str | re.Pattern[str]] | Iterable[str | re.Pattern[str]]


def webhook(given: str | None) -> Webhook | None:
    address = given or os.environ.get("TELLWHY_NOTIFY")
    return Webhook.at(address) if address else None


def name(given: str) -> str:
    if not isinstance(given, str) or not given.strip() or encodable(given) != given:
        raise UsageError(f"An agent's name is a short text, not {given!r}.")
    return given


def text(given: str, setting: str) -> str:
    if not isinstance(given, str):
        raise UsageError(f"{setting} is a text, not a {type(given).__name__}.")
    return given


def function(given: F | None, setting: str) -> F | None:
    if given is not None and not callable(given):
        raise UsageError(f"{setting} is a function, not a {type(given).__name__}.")
    return given


def explain(given: Detail) -> Detail:
    if given not in get_args(Detail):
        raise UsageError(f"explain is full, brief, confidence or off, not {given!r}.")
    return given


def min_confidence(given: float | None) -> float | None:
    if given is not None and not (type(given) in (int, float) and 0 <= given <= 1):
        raise UsageError(f"min_confidence is a number from 0 to 1, not {given!r}.")
    return given


def when_unsure(given: Literal["ask", "confirm"]) -> Literal["ask", "confirm"]:
    if given not in ("ask", "confirm"):
        raise UsageError(f"when_unsure is ask or confirm, not {given!r}.")
    return given


def approval_expiry(given: timedelta) -> float:
    if not isinstance(given, timedelta) or not timedelta() < given <= timedelta(days=36_500):
        raise UsageError(f"approval_expiry is a timedelta of up to 100 years, not {given!r}.")
    return given.total_seconds()


def context_budget(given: int | None) -> int | None:
    if given is not None and (type(given) is not int or given < 200):
        raise UsageError(f"context_budget is a number of tokens from 200 up, not {given!r}.")
    return given


def max_repeats(given: int) -> int:
    if type(given) is not int or given < 2:
        raise UsageError(f"max_repeats is a whole number from 2 up, not {given!r}.")
    return given


def mask(given: "bool | Patterns") -> dict[str, str] | None:
    """Return the user's own patterns by kind. Those without names are all of one."""
    if isinstance(given, bool | None):
        return {} if given else None
    listed = [given] if isinstance(given, str | re.Pattern) else given
    if not isinstance(listed, Iterable):
        raise UsageError(f"mask is True, or patterns of your own, not {given!r}.")
    named = listed.items() if isinstance(listed, Mapping) else (("private", p) for p in listed)
    patterns: dict[str, str] = {}
    for name, pattern in named:
        kind = re.sub("[^A-Z]", "", str(name).upper())[:24]
        kind = kind if len(kind) > 1 and kind != "KEY" else "PRIVATE"
        try:
            compiled = re.compile(pattern)
            flags = "".join(sign for sign in "aimsx" if compiled.flags & getattr(re, sign.upper()))
            text = f"(?{flags}:{re.sub(r'^[(][?][a-z]+[)]', '', compiled.pattern)})"
            patterns[kind] = re.compile("|".join(filter(None, [patterns.get(kind), text]))).pattern
        except (re.error, TypeError) as error:
            raise UsageError(f"mask: {pattern!r} is no regular expression: {error}.") from None
    return patterns


def helpers(given: bool | Models, if_true: Sequence[Model]) -> list[Model] | None:
    """Return the models for a job that is off, on, or given to a model of its own."""
    return [*if_true] if given is True else resolve(given) if given else None


def memory(given: "bool | Memory", db: Db | None) -> "Memory | None":
    """Return a memory in the journal's database, where it can be traced to its runs."""
    if given is False or given is None:
        return None
    from tellwhy.memory.memory import Memory

    if given is True:
        return Memory(db)
    if not isinstance(given, Memory):
        raise UsageError(f"memory is True or a Memory, not {given!r}.")
    if db and locate(db) != given._table.location:
        raise UsageError("An agent and its memory share one database. Give both the same db.")
    return given


def memory_tools(wanted: bool, memory: "Memory | None", extract: object) -> list["Tool"]:
    if (wanted or extract) and not memory:
        raise UsageError(f"{'memory_tools' if wanted else 'extract'} needs a memory: memory=True.")
    if wanted and extract:
        raise UsageError("Facts are kept either with memory_tools or with extract. Choose one.")
    if not wanted:
        return []
    from tellwhy.runtime.memory_tools import TOOLS

    return TOOLS


def voters(given: int | Models, models: Sequence[Model]) -> list[Model | None]:
    if not isinstance(given, int | float):
        return [*resolve(given)]
    if type(given) is not int or not 1 <= given <= 25:
        raise UsageError(f"votes is a number of samples from 1 to 25, or models, not {given!r}.")
    if given > 1 and models[0].name.startswith("local:"):
        raise UsageError("The local model always decides the same. Give other models as votes.")
    return [None] * (given - 1)


def shape(given: type[BaseModel] | None, setting: str) -> type[BaseModel] | None:
    if given is None:
        return None
    if not (isinstance(given, type) and issubclass(given, BaseModel)):
        raise UsageError(f"{setting} is a pydantic model's class, not {given!r}.")
    try:
        given.model_json_schema()
    except PydanticUserError as error:
        raise UsageError(f"A model cannot write {given.__name__}: {error.message}.") from None
    return given


def prompt(given: object) -> str:
    """Return a plain `str`. Frameworks hand out subclasses, which a condition cannot read."""
    if not isinstance(given, str) or not given.strip():
        raise UsageError("The prompt is empty or not a text. Say what the agent should do.")
    if len(given) > LONGEST_TEXT:
        raise UsageError(
            f"A prompt has at most {LONGEST_TEXT:,} characters. Give the agent a tool that "
            "reads such a text in parts."
        )
    return str.__str__(given)
