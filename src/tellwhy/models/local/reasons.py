"""A local decision's explanation: what it acted on, and what the scores and guards made of that."""

from collections.abc import Mapping, Sequence

from tellwhy.events.derived_reasons import all_of, part, reason_of
from tellwhy.events.explanation import Explanation
from tellwhy.events.messages import Message
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.models.local import evidence
from tellwhy.models.local.draft_checks import Draft, this_turn
from tellwhy.models.local.plain_prompt import ASK, REPLY
from tellwhy.models.local.quotes import quote
from tellwhy.models.local.scores import Scores, weigh
from tellwhy.text.display import percent
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_, speaking


def explain(
    scores: Scores, tools: Mapping[str, ToolSpec], messages: Sequence[Message], reply: str
) -> Explanation:
    """`reply` is the text of an answer or a question, if the step made no call."""
    names = {REPLY: NP_("action", "answering"), ASK: NP_("action", "asking the user")}
    names |= {alias: tool.name for alias, tool in tools.items()}
    confidence, others = weigh(scores, names)
    parts = _reason(scores, names, messages, _acted_on(scores, tools, messages, reply))
    with speaking("en"):
        explanation = Explanation(
            reason=reason_of(parts), reason_method="derived", reason_parts=parts
        )
    explanation |= {"confidence": confidence, "confidence_method": "logprob"}
    if others:
        explanation |= {"alternatives": others, "alternatives_method": "logprob"}
    return explanation


def _acted_on(
    scores: Scores, tools: Mapping[str, ToolSpec], messages: Sequence[Message], reply: str
) -> list[Json]:
    """Return the clauses of a sentence on what the step had before it."""
    clauses = []
    if not scores.declined and (tool := tools.get(scores.goal or scores.chosen)):
        draft = scores.drafts.get(scores.chosen, Draft())
        clauses += evidence.of_call(tool, draft, messages, is_goal=bool(scores.goal))
    if failure := evidence.failure_in(messages):
        clauses.append(failure)
    if repeated := evidence.repeated_in(reply, messages):
        code = "question_repeats" if scores.chosen == ASK else "answer_repeats"
        clauses.append(part(code, fields=repeated))
    return clauses


def _reason(
    scores: Scores, names: Mapping[str, str], messages: Sequence[Message], clauses: list[Json]
) -> list[Json]:
    request, last = quote(this_turn(messages)[0].text), evidence.latest_result(messages)
    chosen = names[scores.chosen]
    facts = [part("facts", clauses=all_of(clauses))] if clauses else []
    if scores.declined:
        closest = {"tool": names[str(scores.goal)], "fit": percent(scores.fit)}
        return [part("no_tool", request=request, **closest), *facts]
    goal, detour = _goal(scores, names), _detour(scores, names)
    if goal:
        goal = part("goal", goal=goal) if detour else part("first_step", goal=goal, chosen=chosen)
    if facts or goal or detour:
        return [*facts, *filter(None, [goal, detour])]
    if not last:
        return [part("highest", request=request, chosen=chosen)]
    return [part("highest_after", tool=last.tool, chosen=chosen)]


def _goal(scores: Scores, names: Mapping[str, str]) -> Json | None:
    """Name the tool that the request calls for, where the step itself does not show it."""
    if not scores.goal or scores.goal == scores.chosen or scores.goal in scores.objections:
        return None
    if scores.lacking:
        return part("calls_for_lacking", tool=names[scores.goal], lacking=scores.lacking)
    return part("calls_for", tool=names[scores.goal])


def _detour(scores: Scores, names: Mapping[str, str]) -> Json | None:
    """Say why the action that scored highest was not taken, if it was not."""
    chosen, odds = names[scores.chosen], scores.odds
    if objections := scores.objections.items():
        passed = [part("objection", action=names[name], why=why) for name, why in objections]
        if scores.chosen == ASK and scores.missing:
            return part("asked_instead", passed=passed, missing=scores.missing)
        return part("best_left", passed=passed, chosen=chosen)
    if odds.get(ASK, 0) > odds[scores.chosen]:
        return part("lacked_nothing", chosen=chosen)
    if odds[REPLY] > odds[scores.chosen]:
        return part("not_tried", chosen=chosen)
    return None
