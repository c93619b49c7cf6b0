"""The journal's unit, and how a kind of event declares its fields.

An event is stored as two JSON objects. Its `facts` are names, statuses and numbers, which outlast
erasure. Its `body` is its content: whatever a person, a model or a tool wrote.
"""

import time
from dataclasses import MISSING, dataclass
from datetime import UTC, datetime
from functools import lru_cache
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
)

from tellwhy.text.json_text import Json

VERSION = 1  # of every kind so far; a kind only ever gains fields
LONGEST_TEXT = 32_000_000  # characters of a prompt or a result; far more than a model can read

Name = Annotated[str, "name"]
"""An id or a name that the program chose. No other text may be a fact."""

KINDS: dict[str, type["BaseEvent"]] = {}

_LETTERS = "abcdefghjkmnpqrstvwxyz"  # none that looks like a digit; so no id begins with "last"


@dataclass
class Field:
    """One field of a kind. An event has each field that it stores as a plain attribute."""

    part: Literal["facts", "body"]
    about: str
    key: str
    default: Any  # if it is not stored
    keep_empty: bool  # else None and empty values are left out of the record
    replayed: bool  # a recording for a test has it
    sql: dict[str, str]  # the keys in it that SQL compares as something other than text
    masked: bool | tuple[str, ...]
    erased: Any

    def __get__(self, event: "BaseEvent", _: type) -> Any:
        """Read a field that the event does not store, and whose default is not a constant."""
        if self.default is MISSING:
            raise KeyError(self.key)
        return self.default.copy()


def fact(
    about: str = "",
    *,
    default: Any = MISSING,
    key: str = "",
    sql: Literal["numeric", "boolean", "bigint"] | None = None,
    replayed: bool = True,
) -> Any:
    """Declare a name, a status or a number. It outlasts erasure, and any token may read it."""
    types: dict[str, str] = {"": sql} if sql else {}
    return Field("facts", about, key, default, default is MISSING, replayed, types, False, MISSING)


def content(
    about: str = "",
    *,
    default: Any = MISSING,
    key: str = "",
    masked: bool | tuple[str, ...] = True,
    erased: Any = MISSING,
    keep_empty: bool = False,
    numbers: tuple[str, ...] = (),
    replayed: bool = True,
) -> Any:
    """Declare something that was said. It is erased with its run, and no secret stays in it.

    Args:
        about: What it means, where its name does not say.
        default: What it reads as if it is not stored.
        key: Its name in the stored JSON, if that is not the attribute's.
        masked: Whether PII in it is masked, or the keys within it under which it is.
        erased: What it reads as once it is erased, if not its default.
        keep_empty: Store it even if it is None or empty. One with no default always is.
        numbers: The keys within it that SQL compares as numbers.
        replayed: Whether a replay needs it.
    """
    sql, kept = dict.fromkeys(numbers, "numeric"), keep_empty or default is MISSING
    return Field("body", about, key, default, kept, replayed, sql, masked, erased)


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(fact, content))
class BaseEvent:
    """One thing that happened in a run. Its writer gives it its place there."""

    kind: str
    fields: ClassVar[dict[str, Field]] = {}  # by attribute
    _fact_names: ClassVar[dict[str, str]] = {}  # each key's attribute
    _body_names: ClassVar[dict[str, str]] = {}
    is_replayed: ClassVar[bool] = True  # a recording for a test has it
    quotes_context: ClassVar[bool] = False  # it copies what a model was shown, memories included
    needs_body: ClassVar[bool] = False  # it is left out of the fold once it is erased

    run_id: str = ""
    seq: int = 0
    time: str = ""
    step: int = 0
    facts: Json
    body: Json

    def __init_subclass__(cls, kind: str = "") -> None:
        own = {name: _declared(cls, name, type) for name, type in cls.__annotations__.items()}
        inherited = (vars(base).get("fields", {}) for base in reversed(cls.__bases__))
        cls.fields = {name: one for fields in (*inherited, own) for name, one in fields.items()}
        cls._fact_names = {f.key: name for name, f in cls.fields.items() if f.part == "facts"}
        cls._body_names = {f.key: name for name, f in cls.fields.items() if f.part == "body"}
        for name, one in own.items():
            if one.default is not MISSING and not isinstance(one.default, dict | list):
                setattr(cls, name, one.default)
        if kind:
            cls.kind, KINDS[kind] = kind, cls

    def __init__(self, **values: Any) -> None:
        """Store the values in the order given."""
        self.facts, self.body = {}, {}
        for name, value in values.items():
            field = self.fields[name]
            if value or field.keep_empty or value == 0:
                (self.facts if field.part == "facts" else self.body)[field.key] = value
                setattr(self, name, value)

    @classmethod
    def of(cls, facts: Json, body: Json) -> Self:
        """Make one from its stored form. To change that afterwards, use `replace`."""
        event = cls.__new__(cls)
        event.facts, event.body = facts, body
        for stored, names in ((facts, cls._fact_names), (body, cls._body_names)):
            for key in stored:
                if key in names:
                    setattr(event, names[key], stored[key])
        return event

    def replace(self, facts: Json | None = None, body: Json | None = None) -> Self:
        """Return a copy in the same place, with other facts or another body."""
        event = self.of(self.facts if facts is None else facts, self.body if body is None else body)
        event.kind = self.kind
        return event.placed(self.run_id, self.seq, self.time, self.step)

    def placed(self, run_id: str, seq: int, time: str, step: int) -> Self:
        self.run_id, self.seq, self.time, self.step = run_id, seq, time, step
        return self

    @property
    def is_annotation(self) -> bool:
        """Whether it is about a run, and no part of it."""
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseEvent) and self._stored() == other._stored()

    def _stored(self) -> tuple[object, ...]:
        return self.run_id, self.seq, self.kind, self.time, self.step, self.facts, self.body

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self._stored()}"


def _declared(kind: type[BaseEvent], name: str, annotation: Any) -> Field:
    field = vars(kind).get(name)
    if not isinstance(field, Field):
        raise TypeError(f"Declare {kind.__name__}.{name} with fact() or content().")
    if field.part == "facts" and _may_hold_text(annotation):
        raise TypeError(f"{kind.__name__}.{name} may hold text, so declare it with content().")
    field.key = field.key or name
    field.sql = {key or field.key: type for key, type in field.sql.items()}
    return field


def _may_hold_text(annotation: Any) -> bool:
    if annotation in (Name, int, float, bool, NoneType) or get_origin(annotation) is Literal:
        return False
    if get_origin(annotation) in (Union, UnionType, list, dict):
        return any(map(_may_hold_text, get_args(annotation)))
    return True


def run_id(seed: bytes) -> str:
    """Make an id of twelve characters. The first is a letter, so no spreadsheet sees a number."""
    number, letter = divmod(int.from_bytes(seed), len(_LETTERS))
    signs = _LETTERS + "0123456789"
    return _LETTERS[letter] + "".join(
        signs[number // len(signs) ** at % len(signs)] for at in range(11)
    )


def timestamp(moment: datetime | None = None) -> str:
    """Write a time as events hold it, by default now. Such texts sort as their times do."""
    if moment:
        return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    second, microsecond = divmod(time.time_ns() // 1000, 1_000_000)
    return f"{_whole_second(second)}.{microsecond:06}Z"


@lru_cache(1)  # formatting a date is slow, and a run's events mostly share their second
def _whole_second(second: int) -> str:
    return f"{datetime.fromtimestamp(second, UTC):%Y-%m-%dT%H:%M:%S}"


def without_empty(**fields: object) -> Json:
    """Return the fields that have a value. What is unknown or empty is left out of the record."""
    return {name: value for name, value in fields.items() if value or value == 0}
