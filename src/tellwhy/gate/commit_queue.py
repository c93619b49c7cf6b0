"""Commits that an event loop awaits. Runs that are ready together share one transaction."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tellwhy.errors import RunHeld
from tellwhy.storage.append import Append
from tellwhy.storage.db.connection import Busy, Duplicate
from tellwhy.storage.store import Store
from tellwhy.threads import Uninterruptible, off_loop

_MOST = 24  # in one transaction, as gathering them holds up the event loop


@dataclass(slots=True)
class Commit:
    run_id: str
    uncommitted: Callable[[], Append]  # called only once its turn has come
    committed: Callable[[Append], None]
    durable: bool
    done: Uninterruptible[None]


class CommitQueue:
    """One transaction at a time: on the loop if the journal is free, and else in a thread.

    It works by callbacks, since a loop that shuts down cancels its tasks before their runs end.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[Commit] = []
        self._alone: deque[Commit] = deque()  # from a transaction that one of them spoilt

    @classmethod
    def add(cls, store: Store, commit: Commit) -> None:
        loop = asyncio.get_running_loop()
        if (queue := _queues.get((loop, store))) is None:
            queue = _queues[loop, store] = cls(store)
            loop.call_soon(queue._next)
        queue._waiting.append(commit)

    def _next(self) -> None:
        if self._alone:
            self._write([self._alone.popleft()])
        elif self._waiting:
            group, self._waiting = self._waiting[:_MOST], self._waiting[_MOST:]
            self._write(group)
        else:
            del _queues[asyncio.get_running_loop(), self._store]

    def _write(self, group: list[Commit]) -> None:
        durable, appends = any(one.durable for one in group), dict[str, Append]()
        try:
            for one in group:
                appends[one.run_id] = one.uncommitted()
            self._store.append([*appends.values()], durable=durable, wait=False)
        except Busy:
            written = off_loop(lambda: self._store.append([*appends.values()], durable=durable))
            written.add_done_callback(lambda _: self._settle(group, appends, written.exception()))
        except Exception as error:
            self._settle(group, appends, error)
        else:
            self._settle(group, appends, None)

    def _settle(
        self, group: list[Commit], appends: dict[str, Append], error: BaseException | None
    ) -> None:
        asyncio.get_running_loop().call_soon(self._next)
        if len(group) > 1 and isinstance(error, RunHeld | Duplicate):
            self._alone += group
            return
        for one in group:
            try:
                if error:
                    raise error
                if append := appends.pop(one.run_id, None):
                    one.committed(append)
            except Exception as problem:  # the journal's, or a listener's
                one.done.set_exception(problem)
            else:
                one.done.set_result(None)


_queues: dict[tuple[asyncio.AbstractEventLoop, Store], CommitQueue] = {}
