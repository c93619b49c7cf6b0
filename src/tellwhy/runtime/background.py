"""The sync facade: one event loop on a thread of its own, shared by every sync call.

So sync calls also work where a loop is already running, as in a notebook, and what an async
tool or a model's client has opened stays usable from one run to the next.
"""

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from tellwhy.core.errors import UsageError
from tellwhy.core.threads import Lock

T = TypeVar("T")

_starting = Lock()


class Job(Generic[T]):
    """Work that has been started on the shared loop."""

    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        with _starting:
            self._loop, thread = _shared_loop(os.getpid())
        if thread is threading.current_thread():
            work.close()
            raise UsageError("An async tool would block its own run. Use `await agent.arun(...)`.")
        self.outcome: Future[T] = Future()
        self._loop.call_soon_threadsafe(self._start, work)

    def result(self) -> T:
        try:
            return self.outcome.result()
        finally:  # on Ctrl-C, let the work record how it ended
            self.stop()

    def stop(self) -> None:
        if not self.outcome.done():
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
            self.outcome.exception()

    def _start(self, work: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(self._settle)

    def _settle(self, task: asyncio.Task[T]) -> None:
        try:
            self.outcome.set_result(task.result())
        except BaseException as error:
            self.outcome.set_exception(error)


@functools.cache
def _shared_loop(process: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One per process: a thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=_serve, args=(loop,), name="tellwhy", daemon=True)
    thread.start()
    return loop, thread


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        try:
            loop.run_forever()
        except (KeyboardInterrupt, SystemExit):  # raised by one task, which passes it on itself
            continue
