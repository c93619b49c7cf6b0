"""Decide by a vote among replies. Only the winner's calls go on to the gate."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from tellwhy.events.event import without_empty
from tellwhy.events.kinds import Decision, Vote
from tellwhy.events.messages import Message
from tellwhy.events.model_protocol import Reply
from tellwhy.runtime.answer_choice import AnswerComparer, is_free_text
from tellwhy.text.display import call_text, clip
from tellwhy.text.json_text import Json, flatten
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english


class Candidate(NamedTuple):
    """A reply, and the event that it would be as the step's decision."""

    reply: Reply
    decision: Decision


def count_votes(
    candidates: Sequence[Candidate], voters: int, shown: Sequence[Message]
) -> tuple[Candidate, list[Vote]]:
    """Return the winner, and the others as votes.

    A tie goes to the earliest. A voter that gave no reply counts against the winner. If an answer
    cannot be compared with the winner's, the share that agrees is not known, and none is given.
    """
    decisions, answers = [one.decision for one in candidates], AnswerComparer(shown)
    choices = [choice(one.body) or one.action for one in decisions]

    @cache
    def agree(one: int, other: int) -> bool | None:
        if choices[one] == choices[other] == "answer":
            return answers.agree(decisions[one].text, decisions[other].text)
        return bool(choices[one] == choices[other])

    def support(one: int) -> int:
        return sum(agree(one, other) is True for other in range(len(decisions)))

    usable = [at for at, one in enumerate(decisions) if one.action != "none"] or [0]
    # Answers stand together against a call, so that their wording never lets one through.
    most = max(usable, key=lambda at: choices.count(choices[at]))
    won = max((at for at in usable if choices[at] == choices[most]), key=support)
    reply, winner = candidates[won]
    others: list[Json] = []
    listed = [won]
    for at, one in enumerate(decisions):
        if not any(agree(other, at) for other in listed):
            listed.append(at)
            share = None if agree(won, at) is None else round(support(at) / voters, 4)
            others.append(without_empty(action=named(one, winner, answers), probability=share))
    explanation = dict(winner.explanation)
    if others:
        explanation |= {"alternatives": others, "alternatives_method": "vote"}
    facts = winner.facts
    if all(agree(won, at) is not None for at in range(len(decisions))):
        facts = measured(facts, support(won) / voters, "vote")
        if explanation.get("alternatives_method") == "logprob":  # no rest of a voted confidence
            del explanation["alternatives"], explanation["alternatives_method"]
    votes = [
        Vote.of(one.facts | without_empty(agrees=agree(won, at)), one.body)
        for at, one in enumerate(decisions)
        if at != won
    ]
    decision = Decision.of(facts | {"voters": voters}, winner.body | {"explanation": explanation})
    return Candidate(reply, decision), votes


def measured(facts: Json, confidence: float, method: str) -> Json:
    """Put a better-founded confidence in the facts, and keep the earlier one for calibration."""
    before = {facts["confidence_method"]: facts["confidence"]} if "confidence" in facts else {}
    kept = without_empty(other_confidence=facts.get("other_confidence", {}) | before)
    return facts | kept | {"confidence": round(confidence, 4), "confidence_method": method}


def choice(decision: Json) -> Any:
    """Return what a decision's body chose, whatever the order or the free text of its calls."""
    calls = [
        (
            call["tool"],
            sorted((path, _value(path, v)) for path, v in flatten(call.get("arguments", {}))),
        )
        for call in decision.get("calls", ())
    ]
    return sorted(calls)


def _value(path: str, value: Any) -> str:
    if is_free_text(path, value):
        return ""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def named(decision: Decision, beside: Decision, answers: AnswerComparer) -> str:
    """Name what a decision chose. Beside another answer, an answer is quoted."""
    calls = [call_text(one["tool"], one.get("arguments", {}), 40) for one in decision.calls]
    if calls:
        return clip(", ".join(calls), 200)
    if decision.action == beside.action == "answer":
        return english(
            "action",
            "answering “{answer}”",
            answer=clip(answers.gist(decision.text, beside.text), 160),
        )
    return (
        NP_("action", "answering")
        if decision.action == "answer"
        else NP_("action", "no usable reply")
    )
