"""Find the parts that matter with few requests: clear whole groups, and halve the rest."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tellwhy.diagnosis.cause.parts import Part, halves
from tellwhy.diagnosis.cause.trials import OutOfBudget, Trials

Parts = Sequence[Part]


class Cause(NamedTuple):
    parts: Parts  # one, unless the budget ran out before a group had been narrowed down
    removed: Parts  # these, and any that had to go too before the decision changed


class Search:
    def __init__(self, trials: Trials, parts: Parts) -> None:
        self.complete = False
        self._trials = trials
        self._parts = parts
        self._found: list[Cause] = []
        # Groups that are thought to matter, each with the smallest group around it that was tested.
        self._open: deque[tuple[Parts, Parts]] = deque([(parts, parts)] if parts else [])

    async def causes(self) -> list[Cause]:
        with suppress(OutOfBudget):
            await self._needed_alone()
            await self._needed_together()
            await self._hidden_by_others()
            self.complete = True
        unfinished = {tuple(tested): None for _, tested in self._open}
        return self._found + [Cause(group, group) for group in unfinished]

    async def _needed_alone(self) -> None:
        while self._open:
            group, tested = self._open[0]
            if len(group) == 1:
                await self._confirm(group, group)
                inner = []
            else:
                inner = await self._narrowed(group, tested)
            self._open.popleft()
            # Depth first, so that a small budget still names something exactly.
            self._open.extendleft(reversed(inner))

    async def _narrowed(self, group: Parts, tested: Parts) -> list[tuple[Parts, Parts]]:
        first, second = halves(group)
        in_first = await self._trials.matters(first)
        if not in_first and group is not self._parts:
            return [(second, tested)]  # it has to be there, which saves a request
        if in_first:
            self._open[0] = group, first  # in case the budget ends here
        in_second = await self._trials.matters(second)
        return [(half, half) for half, hit in ((first, in_first), (second, in_second)) if hit]

    async def _needed_together(self) -> None:
        """A fact that is stated twice survives the removal of either."""
        found = {part for cause in self._found for part in cause.parts}
        rest = [part for part in self._parts if part not in found]
        if len(rest) > 1 and await self._trials.matters(rest):
            together = await self._fewest([], rest)
            for part in together:
                await self._confirm([part], together)

    async def _fewest(self, gone: Parts, group: Parts) -> list[Part]:
        """Of `group`, those that must go besides `gone`, given that all of them would do."""
        if len(group) == 1:
            return list(group)
        first, second = halves(group)
        for half in (first, second):
            if await self._trials.matters([*gone, *half]):
                return await self._fewest(gone, half)
        later = await self._fewest([*gone, *first], second)
        return await self._fewest([*gone, *later], first) + later

    async def _hidden_by_others(self) -> None:
        """A rule and its exception cancel out when they are removed together."""
        for part in () if self._found else self._parts:
            await self._confirm([part], [part])

    async def _confirm(self, parts: Parts, removed: Parts) -> None:
        if await self._trials.matters(removed, sure=True):
            self._found.append(Cause(parts, removed))
