"""What was measured on the way to a local decision, as its confidence and its alternatives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tellwhy.events.explanation import Alternative
from tellwhy.models.local.draft_checks import Draft
from tellwhy.models.local.plain_prompt import ASK, NO_TOOL, REPLY
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

_WORTH_NAMING = 0.01
_MOST_NAMED = 5  # besides those that were passed over


@dataclass
class Scores:
    goals: dict[str, float] = field(default_factory=dict)  # first step only
    goal: str | None = None
    fit: float = 1  # that the goal is what the request calls for
    lacking: list[str] = field(default_factory=list)  # the goal's arguments, by the model's note
    declined: bool = False
    odds: dict[str, float] = field(default_factory=dict)  # of each action
    drafts: dict[str, Draft] = field(default_factory=dict)
    chosen: str = NO_TOOL

    @property
    def missing(self) -> str | None:
        return next((draft.missing for draft in self.drafts.values() if draft.missing), None)

    @property
    def objections(self) -> dict[str, str]:
        return {name: one.objection for name, one in self.drafts.items() if one.objection}


def weigh(scores: Scores, names: Mapping[str, str]) -> tuple[float, list[Alternative]]:
    """Return the chosen action's probability, and alternatives that have all the rest."""
    shares = _shares(scores)
    confidence = shares.pop(scores.chosen)
    others = [_alternative(names[name], share) for name, share in shares.items()]
    for other, name in zip(others, shares, strict=True):
        if objection := scores.objections.get(name):
            other["passed_over"] = objection
    if draft := scores.drafts.get(scores.chosen):
        reworded = scores.fit * scores.odds[scores.chosen] - confidence
        others += [
            _alternative(
                english(
                    "action",
                    "{tool} with another {argument}",
                    tool=names[scores.chosen],
                    argument=draft.weakest,
                ),
                reworded,
            ),
            _alternative(NP_("action", "that no tool fits"), 1 - scores.fit),
        ]
    return round(confidence, 4), _shortlist(others)


def _shares(scores: Scores) -> dict[str, float]:
    """Return each action's probability.

    A call is as likely as its fit, its name and its least likely value together, and a reply as
    making none of those calls. Beside a chosen call, another action has only its fit and its name.
    """
    if scores.declined:
        return {REPLY: 1 - scores.fit, str(scores.goal): scores.fit}
    named = {name: scores.fit * odds for name, odds in scores.odds.items()}
    drafted = {name: named[name] * draft.probability for name, draft in scores.drafts.items()}
    if scores.chosen in drafted:
        return named | {scores.chosen: drafted[scores.chosen]}
    replies = {name: odds for name, odds in scores.odds.items() if name in (REPLY, ASK)}
    calls = {name: share for name, share in (named | drafted).items() if name not in replies}
    no_call, total = max(1 - sum(calls.values()), 0), sum(replies.values())
    return calls | {
        name: no_call * (odds / total if total else 1 / len(replies))
        for name, odds in replies.items()
    }


def _alternative(action: str, probability: float) -> Alternative:
    return Alternative(action=action, probability=probability)


def _shortlist(others: list[Alternative]) -> list[Alternative]:
    """Name the runner-up, the likely ones and those passed over, and lump the rest together."""
    named, rest = list[Alternative](), list[Alternative]()
    for rank, other in enumerate(sorted(others, key=lambda one: -one["probability"])):
        likely = rank < _MOST_NAMED and other["probability"] >= _WORTH_NAMING
        (named if rank == 0 or likely or "passed_over" in other else rest).append(other)
    rest = [other for other in rest if other["probability"]]
    if len(rest) > 1:
        rest = [
            _alternative(
                NP_("action", "anything else"), sum(other["probability"] for other in rest)
            )
        ]
    for other in named + rest:
        other["probability"] = round(other["probability"], 4)
    return [other for other in named + rest if other["probability"] or "passed_over" in other]
