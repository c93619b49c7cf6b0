"""A local decision's explanation: what it acted on, and what the scores and guards made of that."""

from collections.abc import Mapping, Sequence

from tellwhy.events.explanation import Explanation
from tellwhy.events.messages import Message
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.models.local import evidence
from tellwhy.models.local.draft_checks import Draft, this_turn
from tellwhy.models.local.plain_prompt import ASK, REPLY
from tellwhy.models.local.quotes import quote
from tellwhy.models.local.scores import Scores, weigh
from tellwhy.text.display import listing, percent


def explain(
    scores: Scores, tools: Mapping[str, ToolSpec], messages: Sequence[Message], reply: str
) -> Explanation:
    """`reply` is the text of an answer or a question, if the step made no call."""
    names = {REPLY: "answering", ASK: "asking the user"} | {k: t.name for k, t in tools.items()}
    confidence, others = weigh(scores, names)
    reason = _reason(scores, names, messages, _acted_on(scores, tools, messages, reply))
    explanation = Explanation(
        reason=reason, reason_method="derived", confidence=confidence, confidence_method="logprob"
    )
    if others:
        explanation |= {"alternatives": others, "alternatives_method": "logprob"}
    return explanation


def _acted_on(
    scores: Scores, tools: Mapping[str, ToolSpec], messages: Sequence[Message], reply: str
) -> list[str]:
    """Return the clauses of a sentence on what the step had before it."""
    clauses = []
    if not scores.declined and (tool := tools.get(scores.goal or scores.chosen)):
        draft = scores.drafts.get(scores.chosen, Draft())
        clauses += evidence.of_call(tool, draft, messages, is_goal=bool(scores.goal))
    if failure := evidence.failure_in(messages):
        clauses.append(failure)
    if repeated := evidence.repeated_in(reply, messages):
        clauses.append(f"the {'question' if scores.chosen == ASK else 'answer'} repeats {repeated}")
    return clauses


def _reason(
    scores: Scores, names: Mapping[str, str], messages: Sequence[Message], clauses: list[str]
) -> str:
    request, last = quote(this_turn(messages)[0].text), evidence.latest_result(messages)
    chosen, facts = names[scores.chosen], _sentence(clauses)
    if scores.declined:
        closest = f"the closest, {names[str(scores.goal)]}, scored {percent(scores.fit)}"
        return f"No tool fits the request {request}: {closest}. {facts}".strip()
    goal, detour = _goal(scores, names), _detour(scores, names)
    if goal:
        goal += "." if detour else f", and {chosen} scored highest as the first step."
    if facts or goal or detour:
        return " ".join(filter(None, [facts, goal, detour]))
    if not last:
        return f"For the request {request}, {chosen} scored highest."
    return f"After {last.tool} succeeded, {chosen} scored highest. Nothing is traced to its result."


def _goal(scores: Scores, names: Mapping[str, str]) -> str:
    """Name the tool that the request calls for, where the step itself does not show it."""
    if not scores.goal or scores.goal == scores.chosen or scores.goal in scores.objections:
        return ""
    lacked = f", whose {listing(scores.lacking)} the model noted as missing"
    return f"That calls for {names[scores.goal]}{lacked if scores.lacking else ''}"


def _detour(scores: Scores, names: Mapping[str, str]) -> str:
    """Say why the action that scored highest was not taken, if it was not."""
    chosen, odds = names[scores.chosen], scores.odds
    if scores.objections:
        passed = listing([f"{names[name]} ({why})" for name, why in scores.objections.items()])
        if scores.chosen == ASK and scores.missing:
            return f"It passed over {passed}, and asked for {scores.missing}."
        return f"It passed over {passed}, and the best action left was {chosen}."
    if odds.get(ASK, 0) > odds[scores.chosen]:
        return f"Asking the user scored higher, but {chosen} lacked nothing."
    if odds[REPLY] > odds[scores.chosen]:
        return f"Answering at once scored higher, but {chosen} had not been tried."
    return ""


def _sentence(clauses: list[str]) -> str:
    if not clauses:
        return ""
    *first, last = clauses
    text = f"{', '.join(first)}, and {last}." if first else f"{last}."
    # A tool's name keeps its case.
    opens_plainly = text.partition(" ")[0] in ("the", "a", "an", "in", "its", "earlier")
    return text[0].upper() + text[1:] if opens_plainly else text
