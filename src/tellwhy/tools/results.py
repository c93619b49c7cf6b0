"""Read all of a tool's result into JSON values, however lazy or deep it is."""

import asyncio
import json
import sqlite3
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterator
from contextlib import suppress
from typing import Any

from tellwhy.core.events import LONGEST_TEXT
from tellwhy.core.jsontext import as_text, dumps
from tellwhy.core.lenient import check_depth
from tellwhy.core.threads import in_thread
from tellwhy.tools.unpacking import NotData, Pairs, named, too_long, unpacked, without_rows

MOST_ITEMS = 1_000_000  # from the iterators of one result, since one may have no end
_SCALARS = (str, int, float, type(None))


class Result:
    """One call's result. `take` reads what a thread can, and `finish` what needs the event loop."""

    def __init__(self) -> None:
        self.returned = False  # the function has, so what fails now is the reading
        self.original: Any = None
        self.abandoned = False  # after a timeout or a cancel, its thread draws no more
        self._data: Any = None
        self._is_copy = False
        self._items = 0  # drawn from iterators so far
        self._size = 0  # in characters, roughly
        self._made_on_loop = False
        self._enclosing: set[int] = set()
        self._unread: deque[tuple[AsyncIterable[Any], list[Any]]] = deque()

    def take(self, value: Any) -> None:
        """Call this in the thread that made the value, to which a cursor may be bound."""
        if not self._take_plain(value):
            self._data = self._read(value)

    async def take_from_loop(self, value: Any) -> None:
        self._made_on_loop = True
        if not self._take_plain(value):
            self._data = await in_thread(lambda: self._read(value))

    async def finish(self) -> Any:
        """Drain the async iterators, and return the whole. Raises `NotData`."""
        self._made_on_loop = True
        while self._unread:
            await self._drain(*self._unread.popleft())
        return self._data if self._is_copy else _copy(self._data)

    def _take_plain(self, value: Any) -> bool:
        self.returned, self.original = True, value
        with suppress(TypeError, ValueError, RecursionError):
            self._data, self._is_copy = _copy(value), True
        return self._is_copy

    def _read(self, value: Any) -> Any:
        if self.abandoned:
            raise NotData("what nobody waits for any more")
        self._count(len(value) if isinstance(value, str) else 1)
        if isinstance(value, _SCALARS):
            return value
        if id(value) in self._enclosing:
            return f"(the {type(value).__name__} that holds this)"
        self._enclosing.add(id(value))
        try:
            return self._read_inside(value)
        finally:
            self._enclosing.remove(id(value))

    def _read_inside(self, value: Any) -> Any:
        if isinstance(value, list | tuple | set | frozenset):
            return [self._read(item) for item in value]
        if isinstance(value, dict):
            value = Pairs(value.items())
        if isinstance(value, Pairs):
            pairs = [(self._read_key(key), self._read(item)) for key, item in value.items]
            return mapping if len(mapping := dict(pairs)) == len(pairs) else pairs
        on_loop = self._made_on_loop and isinstance(value, sqlite3.Cursor)
        if on_loop or isinstance(value, AsyncIterable):
            return without_rows(value) or self._read_later(value)
        inner = unpacked(value)
        return self._read_all(inner) if isinstance(inner, Iterator) else self._read(inner)

    def _read_key(self, key: Any) -> str:
        if isinstance(key, tuple):
            return ",".join(map(self._read_key, key))
        return as_text(self._read(key))

    def _read_all(self, source: Iterator[Any]) -> list[Any]:
        items = []
        try:
            for item in source:
                self._count_item()
                items.append(self._read(item))
        finally:
            if isinstance(source, Generator):
                source.close()
        return items

    def _read_later(self, source: Any) -> list[Any]:
        """Return the list that `finish` will fill."""
        items: list[Any] = []
        self._unread.append((source, items))
        return items

    async def _drain(self, source: Any, items: list[Any]) -> None:
        try:
            async for item in source if isinstance(source, AsyncIterable) else _as_async(source):
                self._count_item()
                items.append(await self._read_from_loop(named(item, source)))
                if self._items % 100 == 0:  # a source that never waits would hold the loop
                    await asyncio.sleep(0)
        finally:
            if isinstance(source, AsyncGenerator):
                await source.aclose()

    async def _read_from_loop(self, value: Any) -> Any:
        """A thread is spared for an item that is plain, since only others can block."""
        try:
            if not isinstance(value, _SCALARS):
                dumps(value.items if isinstance(value, Pairs) else value)
        except (TypeError, ValueError, RecursionError):
            return await in_thread(lambda: self._read(value))
        return self._read(value)

    def _count(self, characters: int) -> None:
        self._size += characters + 1
        if self._size > LONGEST_TEXT:
            raise too_long()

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
