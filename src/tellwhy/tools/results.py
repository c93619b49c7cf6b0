"""Read all of a tool's result into JSON values: arrays, frames, cursors and generators too.

Libraries are known by the methods of their objects, so none is imported.
"""

import asyncio
import dataclasses
import inspect
import json
import re
import sqlite3
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sized,
)
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from tellwhy.events.event import LONGEST_TEXT
from tellwhy.events.messages import Attachment
from tellwhy.text.json_repair import check_depth
from tellwhy.text.json_text import as_text, dumps
from tellwhy.threads import in_thread
from tellwhy.tools.file import File, attachment_of, media_type_of

MOST_ITEMS = 1_000_000  # from the iterators of one result, since one may have no end
_SCALARS = (str, int, float, type(None))
_ADDRESS = re.compile(r"<.* at 0x[0-9a-fA-F]+")
_ELLIPSIS = re.compile(r"\.\.\.|…")
_TO_LIST = ("tolist", "to_dicts", "to_pylist", "to_list")  # numpy, polars and Arrow


class NotData(Exception):
    """A result cannot be recorded. The message says what it holds, such as "a socket"."""


@dataclasses.dataclass(frozen=True)
class Pairs:
    """A mapping whose keys may repeat, as the columns of a join do."""

    items: Iterable[tuple[Any, Any]]


class ResultReader:
    """Reads one call's result: `read` what a thread can, and `finish` what needs the event loop."""

    def __init__(self) -> None:
        self.returned = False  # if so, a later error is the reading's, not the function's
        self.original: Any = None
        self.abandoned = False  # after a timeout or a cancel, its thread stops reading
        self.files: list[Attachment] = []
        self._data: Any = None
        self._is_copy = False
        self._items = 0  # drawn from iterators so far
        self._size = 0  # in characters, roughly
        self._made_on_loop = False
        self._enclosing: set[int] = set()
        self._unread: deque[tuple[AsyncIterable[Any], list[Any]]] = deque()

    def read(self, value: Any) -> None:
        """Read a value in the thread that made it, to which a cursor may be bound."""
        if not self._copy_if_plain(value):
            self._data = self._convert(value)

    async def read_on_loop(self, value: Any) -> None:
        self._made_on_loop = True
        if not self._copy_if_plain(value):
            self._data = await in_thread(lambda: self._convert(value))

    async def finish(self) -> Any:
        """Drain the async iterators, and return the whole. Raises `NotData`."""
        self._made_on_loop = True
        while self._unread:
            await self._drain(*self._unread.popleft())
        return self._data if self._is_copy else _copy(self._data)

    def _copy_if_plain(self, value: Any) -> bool:
        self.returned, self.original = True, value
        with suppress(TypeError, ValueError, RecursionError):
            self._data, self._is_copy = _copy(value), True
        return self._is_copy

    def _convert(self, value: Any) -> Any:
        if self.abandoned:
            raise NotData("what nobody waits for any more")
        self._size += (len(value) if isinstance(value, str) else 1) + 1
        if self._size > LONGEST_TEXT:
            raise _too_long()
        if isinstance(value, _SCALARS):
            return value
        if id(value) in self._enclosing:
            return f"(the {type(value).__name__} that holds this)"
        self._enclosing.add(id(value))
        try:
            return self._convert_object(value)
        finally:
            self._enclosing.remove(id(value))

    def _convert_object(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray) and media_type_of(bytes(value[:2048])):
            value = File(data=bytes(value))
        if isinstance(value, File):
            if (file := attachment_of(value)) not in self.files:
                self.files.append(file)
            return str(file)
        if isinstance(value, list | tuple | set | frozenset):
            return [self._convert(item) for item in value]
        if isinstance(value, dict):
            value = Pairs(value.items())
        if isinstance(value, Pairs):
            pairs = [(self._convert_key(key), self._convert(item)) for key, item in value.items]
            return mapping if len(mapping := dict(pairs)) == len(pairs) else pairs
        on_loop = self._made_on_loop and isinstance(value, sqlite3.Cursor)
        if on_loop or isinstance(value, AsyncIterable):
            return _statement_counts(value) or self._drain_later(value)
        inner = _unpack(value)
        return self._drain_now(inner) if isinstance(inner, Iterator) else self._convert(inner)

    def _convert_key(self, key: Any) -> str:
        if isinstance(key, tuple):
            return ",".join(map(self._convert_key, key))
        return as_text(self._convert(key))

    def _drain_now(self, source: Iterator[Any]) -> list[Any]:
        items = []
        try:
            for item in source:
                self._count_item()
                items.append(self._convert(item))
        finally:
            if isinstance(source, Generator):
                source.close()
        return items

    def _drain_later(self, source: Any) -> list[Any]:
        """Return the list that `finish` will fill."""
        items: list[Any] = []
        self._unread.append((source, items))
        return items

    async def _drain(self, source: Any, items: list[Any]) -> None:
        try:
            async for item in source if isinstance(source, AsyncIterable) else _as_async(source):
                self._count_item()
                items.append(await self._convert_on_loop(_with_column_names(item, source)))
                if self._items % 100 == 0:  # a source that never waits would hold the loop
                    await asyncio.sleep(0)
        finally:
            if isinstance(source, AsyncGenerator):
                await source.aclose()

    async def _convert_on_loop(self, value: Any) -> Any:
        """Convert a plain item here, and any other in a thread, since it may block."""
        try:
            if not isinstance(value, _SCALARS):
                dumps(value.items if isinstance(value, Pairs) else value)
        except (TypeError, ValueError, RecursionError):
            return await in_thread(lambda: self._convert(value))
        return self._convert(value)

    def _count_item(self) -> None:
        self._items += 1
        if self._items > MOST_ITEMS:
            raise NotData(f"more than {MOST_ITEMS:,} items")


async def _as_async(rows: Iterator[Any]) -> AsyncIterator[Any]:
    for row in rows:
        yield row


def _copy(value: Any) -> Any:
    """Copy plain values as the journal will give them back. What is too deep becomes JSON text."""
    text = value if type(value) is str else dumps(value)
    if len(text) > LONGEST_TEXT:
        return (
            f"{text[:10_000]}\n[The rest is lost: the result had {len(text):,} characters, and at "
            f"most {LONGEST_TEXT:,} are recorded. Ask for less at a time.]"
        )
    if text is value:
        return text
    try:
        check_depth(copy := json.loads(text))
    except (ValueError, RecursionError):
        return text
    return copy


def _unpack(value: Any) -> Any:
    """Return a scalar, `Pairs` or an iterator. What these hold may need unpacking in turn."""
    if type(value).__name__ in ("NaTType", "NAType"):  # pandas' missing values
        return None
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes | bytearray | memoryview):
        return _text_of_bytes(bytes(value))
    if isinstance(value, date) and getattr(value, "nanosecond", False):  # finer than pydantic
        return value.isoformat()
    if isinstance(value, date | time | timedelta):
        return to_jsonable_python(value)
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    if is_code or inspect.isawaitable(value):
        raise _not_data(value)
    if isinstance(value, BaseModel):
        return _unpack_model(value)
    if dataclasses.is_dataclass(value):
        with suppress(AttributeError):  # pydantic's have aliases and serialisers
            return value.__pydantic_serializer__.to_python(value, by_alias=True)  # type: ignore[union-attr]
        return Pairs((one.name, getattr(value, one.name)) for one in dataclasses.fields(value))
    if _has(value, "itertuples") or any(_has(value, name) for name in _TO_LIST):
        return _unpack_array(value)
    if _has(value, "collect", "columns"):  # a lazy frame
        return value.collect()
    if _has(value, "fetchone"):
        if (counts := _statement_counts(value)) is not None:
            return counts
        rows = value if isinstance(value, Iterable) else iter(value.fetchone, None)
        return (_with_column_names(row, value) for row in rows)
    if isinstance(value, Mapping) or _has(value, "keys", "__getitem__", "__iter__"):
        return _unpack_mapping(value)
    if _has(value, "_mapping"):  # SQLAlchemy's row
        return Pairs(zip(value._fields, value, strict=True))
    if _has(value, "text") and hasattr(value, "status_code"):  # its request holds credentials
        return {"status_code": value.status_code, "text": value.text}
    if callable(getattr(value, "readline", None)):
        return _read_file(value)
    return _unpack_object(value)


def _with_column_names(row: Any, cursor: Any) -> Any:
    """Give a cursor's row the names of its columns, unless it has names already."""
    description = getattr(cursor, "description", None) if _has(cursor, "fetchone") else None
    if description and type(row) in (tuple, list) and len(row) == len(description):
        return Pairs([(column[0], cell) for column, cell in zip(description, row, strict=True)])
    return row


def _statement_counts(cursor: Any) -> dict[str, Any] | None:
    """Say what a statement did, if it was one that gives no rows."""
    # A server-side cursor, which has a name, may get its description only with its first row.
    described = getattr(cursor, "description", True) is not None or getattr(cursor, "name", None)
    if not _has(cursor, "fetchone") or getattr(cursor, "returns_rows", described):
        return None
    counts = {name: getattr(cursor, name, None) for name in ("rowcount", "lastrowid")}
    return {name: number for name, number in counts.items() if number is not None}


def _too_long() -> NotData:
    return NotData(f"more than {LONGEST_TEXT:,} characters")


def _has(value: Any, *names: str) -> bool:
    """Tell whether its class has these attributes. Some objects answer to any name."""
    return all(hasattr(type(value), name) for name in names)


def _text_of_bytes(data: bytes) -> str:
    """Return UTF-8 as text, and other bytes as a literal, in which secrets can still be found."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return repr(data)


def _unpack_model(model: BaseModel) -> Any:
    """Return its own JSON, unless it holds what pydantic cannot write or would drain forever."""
    fields = model.model_dump(by_alias=True, warnings=False)
    if not _is_lazy(fields):
        with suppress(TypeError, ValueError):
            return to_jsonable_python(model, inf_nan_mode="strings")
    return fields


def _is_lazy(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_lazy, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_is_lazy, value))
    return isinstance(value, Iterator | AsyncIterable)


def _unpack_array(value: Any) -> Any:
    if isinstance(size := getattr(value, "size", None), int) and size > LONGEST_TEXT:
        raise _too_long()
    if _has(value, "itertuples"):
        return _records(value)
    if _has(value, "items", "index"):  # a pandas series
        return iter(value) if _is_default_index(value.index) else Pairs(value.items())
    dtype = getattr(value, "dtype", None)
    fields = getattr(dtype, "names", None)
    # numpy's own lists drop the names of fields, and give fine times as bare numbers.
    if hasattr(dtype, "fields") and (fields or dtype.kind in "mM"):  # type: ignore[union-attr]
        if value.ndim:
            return iter(value)
        if fields:
            return Pairs((name, value[name]) for name in fields)
        return None if value.tolist() is None else str(value)
    listed = next(getattr(value, name)() for name in _TO_LIST if _has(value, name))
    return str(value) if type(listed) is type(value) else listed  # a long double stays itself


def _records(frame: Any) -> Iterator[Pairs]:
    """Yield the rows of a pandas frame, each with its index unless that only counts them."""
    columns, indexed = list(frame.columns), not _is_default_index(frame.index)
    levels = list(frame.index.names)
    for label, *cells in frame.itertuples(name=None):
        labels = zip(levels, label if len(levels) > 1 else [label], strict=True)
        index = [("index" if name is None else name, one) for name, one in labels if indexed]
        yield Pairs([*index, *zip(columns, cells, strict=True)])


def _is_default_index(index: Any) -> bool:
    counting = (type(label) is int and label == at for at, label in enumerate(index))
    return list(index.names) == [None] and all(counting)


def _unpack_mapping(value: Any) -> Pairs:
    keys = list(value.keys())
    if _has(value, "items"):
        return Pairs(value.items())
    if len(set(keys)) < len(keys):  # sqlite3's row finds only the first of a name
        return Pairs(zip(keys, value, strict=True))
    return Pairs((key, value[key]) for key in keys)


def _read_file(file: Any) -> Any:
    if _has(file, "getvalue"):  # whose position is at its end once it has been written
        return file.getvalue()
    pieces, size = [file.read(0)], 0
    while piece := file.read(1 << 20):
        pieces.append(piece)
        if (size := size + len(piece)) > LONGEST_TEXT:
            raise _too_long()
    return pieces[0].join(pieces[1:])


def _unpack_object(value: Any) -> Any:
    """Return its text if it has one that is whole, or else its items or its attributes."""
    if isinstance(value, Iterator):
        return value
    if not isinstance(value, Iterable):
        with suppress(TypeError, ValueError):
            return to_jsonable_python(value, inf_nan_mode="strings")
    text = str(value)
    # Neither the text nor the attributes of an array, or of a socket, are its content.
    opaque = getattr(value, "shape", None) or _has(value, "fileno")
    informative = not (opaque or _ADDRESS.search(text))
    has_own_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    if informative and has_own_text and not _ELLIPSIS.search(text):
        return text
    for method in ("to_dict", "toarray"):
        if _has(value, method):
            return getattr(value, method)()
    if isinstance(value, Iterable):
        return iter(value)
    if not opaque and (attributes := _attributes(value)):
        return attributes
    abbreviated = isinstance(value, Sized) and _ELLIPSIS.search(text)
    if informative and not abbreviated and not text.startswith("<"):
        return text
    raise _not_data(value)


def _attributes(value: Any) -> dict[str, Any]:
    """Return the public attributes, and each property that stands for a private one."""
    kind = type(value)
    members = inspect.getmembers(kind, inspect.ismemberdescriptor)
    slots = [name for name, _ in members] if hasattr(kind, "__slots__") else []
    found = {}
    for name in (*getattr(value, "__dict__", ()), *slots):
        public = name.lstrip("_")
        shown = name == public or isinstance(getattr(kind, public, None), property)
        if shown and hasattr(value, public):
            found[public] = getattr(value, public)
    return found


def _not_data(value: Any) -> NotData:
    kind = type(value)
    name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
    return NotData(f"an object of type {name}, which is not data")
