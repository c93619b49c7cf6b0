"""Stop a run's work. A write that is under way gets a moment, as its outcome is worth knowing."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

GRACE_SECONDS = 2.0


class Work(asyncio.Future[None]):
    """Ends as its task does. Cancelling it, or whatever awaits it, interrupts that task."""

    def __init__(self) -> None:
        super().__init__()
        self._writing = False
        self._grace: asyncio.TimerHandle | None = None

    def start(self, steps: Coroutine[Any, Any, None]) -> None:
        self._task = asyncio.create_task(steps)
        self._task.add_done_callback(self._settle)

    @property
    def succeeded(self) -> bool:
        """A cancel may come just after the last event."""
        return self._task.done() and not self._task.cancelled() and not self._task.exception()

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._writing = True
        try:
            yield
        finally:
            self._writing = False
            if self._grace:
                self._grace.cancel()
        if self._grace:
            raise asyncio.CancelledError

    def cancel(self, msg: Any = None) -> bool:
        if self._writing and not self._grace:
            self._grace = self.get_loop().call_later(GRACE_SECONDS, self._task.cancel)
            return True
        return self._task.cancel()

    def _settle(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            super().cancel()
        elif error := task.exception():
            self.set_exception(error)
        else:
            self.set_result(None)
