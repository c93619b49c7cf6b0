"""Find the call that a result or a tool's span belongs to, without a search through them all."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from tellwhy.interop.transcript import Use


class Waiting:
    """Calls, each filed under several keys, until it is `done`."""

    def __init__(self, done: Callable[[Use], bool]) -> None:
        self._done = done
        self._filed: dict[Hashable, list[Use]] = defaultdict(list)
        self._passed: dict[Hashable, int] = defaultdict(int)

    def add(self, use: Use, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._filed[key].append(use)

    def earliest(self, *keys: Hashable) -> Use | None:
        """Under the first of `keys` that has any."""
        for key in filter(self._filed.__contains__, keys):
            uses = self._filed[key]
            while self._passed[key] < len(uses):
                if not self._done(use := uses[self._passed[key]]):
                    return use
                self._passed[key] += 1
        return None

    def latest(self, key: Hashable) -> Use | None:
        uses = self._filed.get(key, [])
        while uses and self._done(uses[-1]):
            uses.pop()
        return uses[-1] if uses else None
