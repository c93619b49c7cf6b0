"""Runs that are ready in the same turn of an event loop share one commit."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tellwhy.core.errors import RunHeld
from tellwhy.db.connection import Duplicate
from tellwhy.journal.store import Store

if TYPE_CHECKING:
    from tellwhy.runtime.recorder import Recorder


@dataclass(slots=True)
class _Waiter:
    recorder: "Recorder"
    durable: bool
    last: bool
    done: asyncio.Future[None]


_groups: dict[tuple[asyncio.AbstractEventLoop, Store], list[_Waiter]] = {}


def commit_together(
    recorder: "Recorder", store: Store, *, durable: bool = False, last: bool = False
) -> asyncio.Future[None]:
    """If this is cancelled, its events are left for the recorder's next commit."""
    loop = asyncio.get_running_loop()
    if (group := _groups.get((loop, store))) is None:
        group = _groups[loop, store] = []
        loop.call_soon(lambda: _commit(store, _groups.pop((loop, store))))
    group.append(waiter := _Waiter(recorder, durable, last, loop.create_future()))
    return waiter.done


def _commit(store: Store, group: list[_Waiter]) -> None:
    if not (group := [one for one in group if not one.done.done()]):
        return
    try:
        appends = {one.recorder: one.recorder.uncommitted(last=one.last) for one in group}
        store.append([*appends.values()], durable=any(one.durable for one in group))
    except Exception as error:
        if len(group) > 1 and isinstance(error, RunHeld | Duplicate):  # one run's trouble alone
            for one in group:
                _commit(store, [one])
        else:
            for one in group:
                one.done.set_exception(error)
        return
    for one in group:
        try:
            if append := appends.pop(one.recorder, None):
                one.recorder.committed(append)
        except Exception as error:  # a listener's
            one.done.set_exception(error)
        else:
            one.done.set_result(None)
