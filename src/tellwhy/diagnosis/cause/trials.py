"""Put a changed context to the model, and measure how much of its decision is left."""

import math
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

from tellwhy.core.errors import ModelError, RunHeld
from tellwhy.core.jsontext import Json, leaves
from tellwhy.core.messages import AssistantMessage
from tellwhy.core.model import Model, Request, Scorer
from tellwhy.core.words import words
from tellwhy.diagnosis.cause.parts import Context, Part
from tellwhy.runtime.asking import as_model_error
from tellwhy.runtime.consulting import Consultant
from tellwhy.runtime.decisions import read_decision
from tellwhy.runtime.request_logs import SideLog
from tellwhy.runtime.voting import choice, is_free_text, named

_SURE = 3  # samples behind a result
_DOUBTFUL = 6  # and if the model does not always decide the same
_LONGEST = 400  # words of a text that are compared


class OutOfBudget(Exception):
    """No request is left."""


class Trials:
    """A score is the chance of the recorded decision, from 0 to 1. None is measured twice."""

    def __init__(
        self,
        model: Model,
        context: Context,
        made: AssistantMessage,
        decision: Json,
        budget: int,
        log: SideLog,
    ) -> None:
        self.consultant = Consultant([model], log)
        self._log = log
        self.scored = isinstance(model, Scorer)
        self._model = model
        self._context = context
        self._made = made
        self._decision = decision
        self._budget = budget
        self._scores: dict[frozenset[Part], list[float]] = {}
        self._instead: dict[frozenset[Part], str] = {}

    @property
    def requests(self) -> int:
        return self._log.count

    @property
    def steady(self) -> bool:
        control = self._scores[frozenset()]
        return max(control) - min(control) < 0.1

    async def control(self) -> float:
        """With nothing removed."""
        await self._sample((), _SURE)
        return fmean(await self._sample((), _SURE if self.steady else min(_DOUBTFUL, self._budget)))

    async def matters(self, parts: Sequence[Part], *, sure: bool = False) -> bool:
        """A group gets a quick look. What is to be reported is made `sure` of."""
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
            if self.requests >= self._budget:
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
        if isinstance(self._model, Scorer):
            try:
                with as_model_error():
                    await self._log.sending(self._model.name, self._model.render(request))
                    return math.exp(max(await self._model.score(request, self._made), -700))
            except ModelError as error:
                await self._log.failed({"model": self._model.name}, str(error))
                raise
        ballot = read_decision(*await self.consultant.ask(request), request)
        if choice(ballot.body) != choice(self._decision):
            self._instead.setdefault(key, named(ballot))
            return 0
        return _likeness(_prose(self._decision), _prose(ballot.body))


def _prose(decision: Json) -> str:
    """An answer, or the free text in calls. It has many right wordings, unlike other values."""
    if not (calls := decision.get("calls")):
        return str(decision.get("text", ""))
    values: list[tuple[str, Any]] = [v for call in calls for v in leaves(call.get("arguments", {}))]
    return "\n".join(sorted(value for path, value in values if is_free_text(path, value)))


def _likeness(one: str, other: str) -> float:
    """The share of words in common, and half of that if their numbers differ."""
    shared = SequenceMatcher(None, words(one)[:_LONGEST], words(other)[:_LONGEST], False).ratio()
    return shared if {*re.findall(r"\d+", one)} == {*re.findall(r"\d+", other)} else shared / 2
