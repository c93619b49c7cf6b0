"""Blocking work as the event loop sees it, and what a forked child has to begin anew."""

import asyncio
import contextvars
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but work that hangs holds up neither other work nor the exit."""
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


_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def after_fork(owner: T, reset: Callable[[T], None]) -> None:
    """Call `reset(owner)` in each forked child, for as long as `owner` lives."""
    _resets[owner] = reset


def _reset_all() -> None:
    for owner, reset in [*_resets.items()]:
        reset(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
