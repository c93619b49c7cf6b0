"""Threads and event loops: blocking work, the loop behind the sync calls, and forks.

Sync calls share one event loop on a thread of its own. So they work where a loop is already
running, as in a notebook, and what an async tool has opened stays usable from run to run.
"""

import asyncio
import contextvars
import os
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any, Generic, TypeVar

from tellwhy.errors import UsageError

T = TypeVar("T")

FIRST_WAIT = 0.5  # seconds before a retry; it doubles each time
_AT_A_TIME = 4  # runs that go on in one turn of an event loop


async def in_thread(work: Callable[[], T]) -> T:
    """Do work in a thread of its own, so that if it hangs it holds up no other, nor the exit."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except (StopIteration, SystemExit) as error:  # these would hang or stop the loop
                outcome.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(attempt,), daemon=True).start()
    return await asyncio.wrap_future(outcome)


class Uninterruptible(asyncio.Future[T]):
    """A task that is cancelled while it awaits this hears so only once this is done."""

    def cancel(self, msg: Any = None) -> bool:
        return False


def off_loop(work: Callable[[], T]) -> Uninterruptible[T]:
    """Do work on the journal in a thread, so that the event loop goes on while it waits."""
    loop, outcome = asyncio.get_running_loop(), Uninterruptible[T]()

    def attempt() -> None:
        try:
            settle = partial(outcome.set_result, work())
        except BaseException as error:
            settle = partial(outcome.set_exception, error)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle)

    threading.Thread(target=contextvars.copy_context().run, args=(attempt,), daemon=True).start()
    return outcome


class _Line:
    def __init__(self) -> None:
        self.passed = 0
        self.waiting: deque[Uninterruptible[None]] = deque()

    def open_again(self, loop: asyncio.AbstractEventLoop) -> None:
        self.passed = min(len(self.waiting), _AT_A_TIME)
        for _ in range(self.passed):
            self.waiting.popleft().set_result(None)
        if self.passed:
            loop.call_soon(self.open_again, loop)


_lines: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Line] = weakref.WeakKeyDictionary()


async def paced() -> None:
    """Let runs that are ready at once go on a few at a time, so that their loop stays free."""
    loop = asyncio.get_running_loop()
    line = _lines.get(loop) or _lines.setdefault(loop, _Line())
    if not line.passed:
        loop.call_soon(line.open_again, loop)
    if line.passed < _AT_A_TIME:
        line.passed += 1
    else:
        line.waiting.append(turn := Uninterruptible[None]())
        await turn


class Lock:
    """A lock that is free in a forked child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self._renew()
        after_fork(self, Lock._renew)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _renew(self) -> None:
        self._lock = threading.Lock()


class Monitor:
    """An async lock for tasks of any event loop, whose holder can wait for a condition."""

    def __init__(self) -> None:
        self._guard, self._is_taken = threading.Lock(), False
        self._waiting: list[Future[None]] = []

    async def __aenter__(self, condition: Callable[[], bool] = lambda: True) -> None:
        while True:
            with self._guard:
                if not self._is_taken and condition():
                    self._is_taken = True
                    return
                self._waiting.append(freed := Future[None]())
            await asyncio.wrap_future(freed)

    async def __aexit__(self, *_: object) -> None:
        with self._guard:
            self._is_taken, waiting, self._waiting = False, self._waiting, []
        for freed in waiting:
            if freed.set_running_or_notify_cancel():
                freed.set_result(None)

    async def wait_for(self, condition: Callable[[], bool]) -> None:
        if not condition():
            await self.__aexit__()
            try:
                await self.__aenter__(condition)
            except asyncio.CancelledError:
                await self.__aenter__()
                raise


_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def after_fork(owner: T, reset: Callable[[T], None]) -> None:
    """Call `reset(owner)` in each forked child, for as long as `owner` lives."""
    _resets[owner] = reset


def _reset_all() -> None:
    for owner, reset in [*_resets.items()]:
        reset(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)


_starting = Lock()


def uninterrupted(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Begin work that goes on to its end even if whoever awaits it is cancelled."""
    return asyncio.shield(asyncio.create_task(work))


def in_background(work: Coroutine[Any, Any, None]) -> None:
    """Begin work that nobody waits for, on the shared loop, which outlasts the caller's."""
    with _starting:
        loop, _ = _shared_loop(os.getpid())
    asyncio.run_coroutine_threadsafe(work, loop)


class BackgroundTask(Generic[T]):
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


@cache
def _shared_loop(process: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Start this process's loop. A thread does not survive a fork."""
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


def backoff(attempt: int, first: float | None = None, longest: float = 30) -> float:
    """Return the seconds to wait before a retry, with jitter so that runs do not return as one."""
    first = FIRST_WAIT if first is None else first
    wait = min(first * 2.0 ** min(attempt - 1, 20), max(longest, first))
    return round(wait * random.uniform(0.75, 1), 3)
