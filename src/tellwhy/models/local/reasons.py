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
class Weighing:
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
    weighing: Weighing, tools: Mapping[str, ToolSpec], messages: Sequence[Message]
) -> Explanation:
    names = {REPLY: "answering", ASK: "asking the user"} | {k: t.name for k, t in tools.items()}
    explanation = Explanation(
        reason=" ".join(_reasons(weighing, names, messages[-1])),
        reason_method="derived",
        confidence=round(_confidence(weighing), 4),
        confidence_method="logprob",
    )
    if others := _alternatives(weighing, names):
        explanation |= {"alternatives": others, "alternatives_method": "logprob"}
    return explanation


def _confidence(weighing: Weighing) -> float:
    """A call is as likely as its fit, its name and its least likely value together.

    Speaking is as likely as making none of those calls.
    """
    if weighing.declined:
        return 1 - weighing.fit
    calls = {
        name: weighing.fit
        * odds
        * (weighing.drafts[name].probability if name in weighing.drafts else 1)
        for name, odds in weighing.odds.items()
        if name not in (REPLY, ASK)
    }
    if weighing.chosen in calls:
        return calls[weighing.chosen]
    speech = weighing.odds[REPLY] + weighing.odds.get(ASK, 0)
    share = weighing.odds[weighing.chosen] / speech if speech else 0.5
    return max(1 - sum(calls.values()), 0) * share


def _alternatives(weighing: Weighing, names: Mapping[str, str]) -> list[Alternative]:
    odds = {str(weighing.goal): weighing.fit} if weighing.declined else weighing.odds
    others: list[Alternative] = []
    for name in sorted(odds, key=odds.__getitem__, reverse=True):
        other = Alternative(action=names[name], probability=round(odds[name], 4))
        if name in weighing.drafts and (objection := weighing.drafts[name].objection):
            other["passed_over"] = objection
        notable = not others or odds[name] >= _WORTH_LISTING or "passed_over" in other
        if name != weighing.chosen and notable:
            others.append(other)
    return others


def _reasons(weighing: Weighing, names: Mapping[str, str], last: Message) -> list[str]:
    chosen, goal = weighing.chosen, weighing.goal
    if weighing.declined:
        closest, fit = names[str(goal)], percent(weighing.fit)
        return [f"No tool fits the request: the closest, {closest}, scored {fit}."]
    reasons = [f"The request calls for {names[goal]}."] if goal else []
    refused = {name: d.objection for name, d in weighing.drafts.items() if d.objection}
    reasons += [f"It passed over {names[name]}, because {why}." for name, why in refused.items()]
    if refused and chosen == ASK and weighing.missing:
        return [*reasons, f"No tool supplied {weighing.missing}, so it asked the user."]
    if weighing.odds.get(ASK, 0) > weighing.odds[chosen] and not refused:
        choice = f"Asking the user scored higher, but {names[chosen]} lacked nothing"
    elif goal and not refused and weighing.odds[REPLY] > weighing.odds[chosen]:
        choice = f"Answering at once scored higher, but {names[chosen]} had not been tried"
    elif refused:
        choice = f"The best action left was {names[chosen]}"
    elif isinstance(last, ToolResult):
        went = "did not succeed" if last.failed else "succeeded"
        choice = f"After {last.tool} {went}, {names[chosen]} scored highest"
    else:
        choice = f"As the first step, {names[chosen]} scored highest"
    draft = weighing.drafts.get(chosen)
    traced = ", and every value has a source" if draft and draft.traced and draft.arguments else ""
    return [*reasons, f"{choice}{traced}."]
