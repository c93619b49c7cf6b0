"""A local decision's explanation, built from its scores and from what the guards found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tellwhy.events.explanation import Alternative, Explanation
from tellwhy.events.messages import Message, ToolResult
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.models.local.draft_checks import Draft
from tellwhy.models.local.plain_prompt import ASK, NO_TOOL, REPLY
from tellwhy.text.display import percent

_WORTH_LISTING = 0.01


@dataclass
class Scores:
    """What was measured on the way to a decision."""

    goals: dict[str, float] = field(default_factory=dict)  # first step only
    goal: str | None = None
    fit: float = 1  # that the goal is what the request calls for
    declined: bool = False
    odds: dict[str, float] = field(default_factory=dict)  # of each action
    drafts: dict[str, Draft] = field(default_factory=dict)
    chosen: str = NO_TOOL

    @property
    def missing(self) -> str | None:
        return next((draft.missing for draft in self.drafts.values() if draft.missing), None)


def explain(
    scores: Scores, tools: Mapping[str, ToolSpec], messages: Sequence[Message]
) -> Explanation:
    names = {REPLY: "answering", ASK: "asking the user"} | {k: t.name for k, t in tools.items()}
    explanation = Explanation(
        reason=" ".join(_reasons(scores, names, messages[-1])),
        reason_method="derived",
        confidence=round(_confidence(scores), 4),
        confidence_method="logprob",
    )
    if others := _alternatives(scores, names):
        explanation |= {"alternatives": others, "alternatives_method": "logprob"}
    return explanation


def _confidence(scores: Scores) -> float:
    """Return how likely the chosen action is.

    A call is as likely as its fit, its name and its least likely value together, and a reply as
    making none of those calls.
    """
    if scores.declined:
        return 1 - scores.fit
    calls = {
        name: scores.fit * odds * (scores.drafts[name].probability if name in scores.drafts else 1)
        for name, odds in scores.odds.items()
        if name not in (REPLY, ASK)
    }
    if scores.chosen in calls:
        return calls[scores.chosen]
    replies = scores.odds[REPLY] + scores.odds.get(ASK, 0)
    share = scores.odds[scores.chosen] / replies if replies else 0.5
    return max(1 - sum(calls.values()), 0) * share


def _alternatives(scores: Scores, names: Mapping[str, str]) -> list[Alternative]:
    odds = {str(scores.goal): scores.fit} if scores.declined else scores.odds
    others: list[Alternative] = []
    for name in sorted(odds, key=odds.__getitem__, reverse=True):
        other = Alternative(action=names[name], probability=round(odds[name], 4))
        if name in scores.drafts and (objection := scores.drafts[name].objection):
            other["passed_over"] = objection
        notable = not others or odds[name] >= _WORTH_LISTING or "passed_over" in other
        if name != scores.chosen and notable:
            others.append(other)
    return others


def _reasons(scores: Scores, names: Mapping[str, str], last: Message) -> list[str]:
    chosen, goal = scores.chosen, scores.goal
    if scores.declined:
        closest, fit = names[str(goal)], percent(scores.fit)
        return [f"No tool fits the request: the closest, {closest}, scored {fit}."]
    reasons = [f"The request calls for {names[goal]}."] if goal else []
    refused = {name: d.objection for name, d in scores.drafts.items() if d.objection}
    reasons += [f"It passed over {names[name]}, because {why}." for name, why in refused.items()]
    if refused and chosen == ASK and scores.missing:
        return [*reasons, f"No tool supplied {scores.missing}, so it asked the user."]
    if scores.odds.get(ASK, 0) > scores.odds[chosen] and not refused:
        choice = f"Asking the user scored higher, but {names[chosen]} lacked nothing"
    elif goal and not refused and scores.odds[REPLY] > scores.odds[chosen]:
        choice = f"Answering at once scored higher, but {names[chosen]} had not been tried"
    elif refused:
        choice = f"The best action left was {names[chosen]}"
    elif isinstance(last, ToolResult):
        went = "did not succeed" if last.failed else "succeeded"
        choice = f"After {last.tool} {went}, {names[chosen]} scored highest"
    else:
        choice = f"As the first step, {names[chosen]} scored highest"
    draft = scores.drafts.get(chosen)
    traced = ", and every value has a source" if draft and draft.traced and draft.arguments else ""
    return [*reasons, f"{choice}{traced}."]
