"""Remove parts of a context, ask the model again, and search for the parts that matter."""

import math
import re
from collections import deque
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from statistics import fmean
from typing import NamedTuple

from tellwhy.diagnosis.context_parts import Context, Part, halves
from tellwhy.errors import RunHeld
from tellwhy.events.kinds import Decision, ModelReply
from tellwhy.events.messages import AssistantMessage
from tellwhy.events.model_protocol import Model, Request, Scorer
from tellwhy.runtime.answer_choice import AnswerComparer, is_free_text
from tellwhy.runtime.model_calls import SideCaller, SideLog
from tellwhy.runtime.parse_reply import read_decision
from tellwhy.runtime.votes import choice, named
from tellwhy.text.json_text import Json, flatten
from tellwhy.text.tokenize import words

_SURE = 3  # samples that confirm a result
_DOUBTFUL = 6  # samples, if the model does not always decide the same
_REWORDED = 0.8  # the highest score of a reworded answer: one word may be what matters
_LONGEST = 400  # words of a text that are compared


class OutOfBudget(Exception):
    """No request is left."""


class Trials:
    """A score is the chance of the recorded decision, from 0 to 1. None is measured twice.

    `affordable` is told what has been spent so far, and says whether another request may follow.
    """

    def __init__(
        self,
        model: Model,
        context: Context,
        made: AssistantMessage,
        decision: Decision,
        budget: int,
        log: SideLog,
        affordable: Callable[[Json], bool],
    ) -> None:
        self._caller = SideCaller([model], log)
        self._log = log
        self.scored = isinstance(model, Scorer)
        self._model = model
        self._context = context
        self._made = made
        self._decision = decision
        self._budget = budget
        self._affordable = affordable
        self._answers = AnswerComparer(context.messages)
        self._scores: dict[frozenset[Part], list[float]] = {}
        self._instead: dict[frozenset[Part], str] = {}

    @property
    def requests(self) -> int:
        return self._log.count

    @property
    def spent(self) -> Json:
        """The tokens and cost of the replies so far, as far as they told them."""
        nothing = {"input_tokens": 0, "output_tokens": 0, "cost": 0}
        return self._caller.spent if self._scores else nothing

    @property
    def steady(self) -> bool:
        control = self._scores[frozenset()]
        return max(control) - min(control) < 0.1

    async def control(self) -> float:
        """Measure the score with nothing removed."""
        await self._sample((), _SURE)
        return fmean(await self._sample((), _SURE if self.steady else min(_DOUBTFUL, self._budget)))

    async def matters(self, parts: Sequence[Part], *, sure: bool = False) -> bool:
        """Tell whether removing these changes the decision. `sure` takes more samples."""
        quick, thorough = (1, _SURE) if self.steady else (2, _DOUBTFUL)
        if self._dropped(await self._sample(parts, quick)) and sure:
            await self._sample(parts, thorough)
        return self._dropped(self._scores[frozenset(parts)])

    def measured(self, parts: Sequence[Part]) -> Json | None:
        if not (scores := self._scores.get(frozenset(parts))) or not self._dropped(scores):
            return None
        return {
            # In tenths: two parts that each undo the decision are equals, however far it falls.
            "effect": round(1 - fmean(scores) / fmean(self._scores[frozenset()]), 1),
            "without": float(f"{fmean(scores):.4g}"),
            "samples": None if self.scored else len(scores),
            "instead": self._instead.get(frozenset(parts)),
        }

    def _dropped(self, scores: list[float]) -> bool:
        control = self._scores[frozenset()]
        always_lower = not self.scored and max(scores) < 0.9 * min(control)
        return always_lower or fmean(scores) <= fmean(control) / 2

    async def _sample(self, parts: Sequence[Part], times: int) -> list[float]:
        key = frozenset(parts)
        while len(self._scores.get(key, ())) < (1 if self.scored else times):
            if self.requests >= self._budget or not self._affordable(self.spent):
                raise OutOfBudget
            try:
                score = await self._score(self._context.without(parts), key)
            except RunHeld:
                if not parts:
                    raise
                # The run is at work again, so no more can be recorded. What is known is reported.
                raise OutOfBudget from None
            self._scores.setdefault(key, []).append(score)
        return self._scores[key]

    async def _score(self, request: Request, key: frozenset[Part]) -> float:
        if self.scored:
            return math.exp(max(await self._caller.score(self._model, request, self._made), -700))
        made = read_decision(*await self._caller.ask(request), request).decision
        then, now = _prose(self._decision), _prose(made)
        agrees = choice(made.body) == choice(self._decision.body) and self._answers.agree(then, now)
        if agrees is False:
            self._instead.setdefault(key, named(made, self._decision, self._answers))
            return 0
        if agrees is None:
            return min(_likeness(then, now), _REWORDED)
        # What a recommendation decides is its option, however it is worded.
        return 1 if self._answers.picks(then) else _likeness(then, now)


def _prose(reply: ModelReply) -> str:
    """Return an answer, or the free text in calls, which has many right wordings."""
    if not reply.calls:
        return reply.text
    values = [one for call in reply.calls for one in flatten(call.get("arguments", {}))]
    return "\n".join(sorted(value for path, value in values if is_free_text(path, value)))


def _likeness(one: str, other: str) -> float:
    """Return the share of words in common, halved if their numbers differ."""
    shared = SequenceMatcher(None, words(one)[:_LONGEST], words(other)[:_LONGEST], False).ratio()
    return shared if {*re.findall(r"\d+", one)} == {*re.findall(r"\d+", other)} else shared / 2


Parts = Sequence[Part]


class Cause(NamedTuple):
    parts: Parts  # one, unless the budget ran out before a group had been narrowed down
    removed: Parts  # these, and any that had to go too before the decision changed


class Search:
    def __init__(self, trials: Trials, parts: Parts) -> None:
        self._trials = trials
        self._parts = parts
        self._found: list[Cause] = []
        # Groups that are thought to matter, each with the smallest group around it that was tested.
        self._open: deque[tuple[Parts, Parts]] = deque([(parts, parts)] if parts else [])

    async def run(self) -> None:
        await self._needed_alone()
        await self._needed_together()
        await self._hidden_by_others()

    @property
    def causes(self) -> list[Cause]:
        """What is known so far, also if the search was cut short."""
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
        """Find parts that only matter together, as a fact that is stated twice does."""
        found = {part for cause in self._found for part in cause.parts}
        rest = [part for part in self._parts if part not in found]
        if len(rest) > 1 and await self._trials.matters(rest):
            together = await self._fewest([], rest)
            for part in together:
                await self._confirm([part], together)

    async def _fewest(self, gone: Parts, group: Parts) -> list[Part]:
        """Return those of `group` that must go besides `gone`, given that all would do."""
        if len(group) == 1:
            return list(group)
        first, second = halves(group)
        for half in (first, second):
            if await self._trials.matters([*gone, *half]):
                return await self._fewest(gone, half)
        later = await self._fewest([*gone, *first], second)
        return await self._fewest([*gone, *later], first) + later

    async def _hidden_by_others(self) -> None:
        """Try each part alone, as a rule and its exception cancel out when both are removed."""
        if self._found:
            return
        for part in self._parts:
            await self._confirm([part], [part])

    async def _confirm(self, parts: Parts, removed: Parts) -> None:
        if await self._trials.matters(removed, sure=True):
            self._found.append(Cause(parts, removed))
