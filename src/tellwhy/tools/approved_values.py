"""Give a function the very values that a person approved, though they are validated anew.

A default factory makes another id or time in each validation, and a set has another order in each
process. Neither is a change. A validator that now gives another value is one.
"""

import dataclasses
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from tellwhy.text.json_text import Json
from tellwhy.text.placeholders import PLACEHOLDER, digits_of
from tellwhy.tools.arguments import COLLECTIONS, as_plain, has_keys, parts, plain_key, with_parts
from tellwhy.tools.tool import Tool, bind


class _Changed(Exception):
    """A value is not the approved one, and cannot be made so."""


def as_approved(tool: Tool, arguments: Json, keywords: Json, approved: Json) -> Json | None:
    """Return `keywords` with the defaults that were `approved`, or None if anything else differs.

    `approved` is what `as_received` gave when the person was asked.
    """
    if (same := matched(arguments, keywords, approved)) is not None:
        return same
    # A validator may work other values out from a default, so it has to see the approved one.
    with suppress(Exception):  # and may raise anything
        completed = _fill_in(arguments, as_plain(keywords), approved)
        return matched(arguments, bind(tool, completed)[1], approved)
    return None


def matched(arguments: Json, keywords: Json, approved: Json) -> Json | None:
    """Do as `as_approved` does, but only by reordering and by replacing what factories made."""
    try:
        return keywords | {
            name: _match(value, approved[name], arguments.get(name), fresh=name not in arguments)
            for name, value in keywords.items()
            if name in approved
        }
    except _Changed:
        return None


def with_defaults(tool: Tool, arguments: Json, received: Json) -> Json:
    """Return `arguments` with what default factories made, so that they validate to `received`."""
    with suppress(Exception):  # a validator may raise anything
        completed: Json = _fill_in(arguments, as_plain(bind(tool, arguments)[1]), received)
        if as_plain(bind(tool, completed)[1]).items() <= received.items():
            return completed
    return arguments


def _match(value: Any, approved: Any, given: Any, *, fresh: bool) -> Any:
    """Return `value` as it was approved. `fresh` says that a default factory made it."""
    now = as_plain(value)
    # Older records hold a masked number as its digits.
    if now == approved or (isinstance(approved, str) and digits_of(now) == approved):
        return value
    with suppress(_Changed):
        if has_keys(value) and isinstance(approved, dict) and now.keys() == approved.keys():
            return _match_fields(value, approved, given if isinstance(given, dict) else {}, fresh)
        if isinstance(value, COLLECTIONS) and isinstance(approved, list):
            return _match_items(value, approved, given if isinstance(given, list) else [], fresh)
    if not fresh:
        raise _Changed
    if isinstance(approved, str) and PLACEHOLDER.search(approved):
        return value  # a secret is never stored, so nobody saw it and a new one is as good
    try:
        return TypeAdapter(Any if value is None else type(value)).validate_python(approved)
    except (ValidationError, PydanticUserError):
        raise _Changed from None


def _match_fields(value: Any, approved: Json, given: Json, fresh: bool) -> Any:
    defaulted, new = _factory_fields(value, given), {}
    for key, part in parts(value).items():
        name = plain_key(value, key)
        new[key] = _match(part, approved[name], given.get(name), fresh=fresh or key in defaulted)
    return with_parts(value, new)


def _match_items(value: Any, approved: list[Any], given: list[Any], fresh: bool) -> Any:
    """Pair the items in any order, since they may have passed through a set."""
    unmatched, new = dict(parts(value)), list[Any]()
    if len(unmatched) != len(approved):
        raise _Changed
    written = dict(enumerate(given))
    for wanted in approved:
        for at, item in unmatched.items():
            with suppress(_Changed):
                new.append(_match(item, wanted, written.get(at), fresh=fresh))
                del unmatched[at]
                break
        else:
            raise _Changed
    return with_parts(value, dict(enumerate(new)))


def _factory_fields(value: Any, given: Json) -> set[str]:
    """Return the names of the fields that a default factory filled."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {name for name in fields if fields[name].default_factory} - value.model_fields_set
    if isinstance(value, dict):
        return set()
    return {field.name for field in dataclasses.fields(value) if _has_factory(field)} - given.keys()


def _has_factory(field: dataclasses.Field[Any]) -> bool:
    if isinstance(field.default, FieldInfo):
        return field.default.default_factory is not None
    return field.default_factory is not dataclasses.MISSING


def _fill_in(given: Any, now: Any, approved: Any) -> Any:
    """Return `given` with the approved value wherever it left one out that is different now."""
    if all(isinstance(one, dict) for one in (given, now, approved)):
        differing = [key for key in approved if key in now and now[key] != approved[key]]
        return given | {
            key: _fill_in(given[key], now[key], approved[key]) if key in given else approved[key]
            for key in differing
        }
    if all(isinstance(one, list) and len(one) == len(given) for one in (given, now, approved)):
        return [*map(_fill_in, given, now, approved)]
    return given
