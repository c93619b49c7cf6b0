"""Decide by a vote among replies. Only the winner's calls go on to the gate."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tellwhy.events.event import without_empty
from tellwhy.events.kinds import Decision, Vote
from tellwhy.events.model_protocol import Reply
from tellwhy.text.display import call_text, clip
from tellwhy.text.json_text import Json, flatten

# By name and not by length: two long SQL statements are not the same call.
_FREE_TEXT = re.compile(
    r"(?:body|text|message|subject|summary|note|reason|description|comment|thought|title)s?$", re.I
)


class Candidate(NamedTuple):
    """A reply, and the event that it would be as the step's decision."""

    reply: Reply
    decision: Decision


def count_votes(candidates: Sequence[Candidate], voters: int) -> tuple[Candidate, list[Vote]]:
    """Return the winner, and the others as votes.

    A tie goes to the earliest. A voter that gave no reply counts against the winner.
    """
    decisions = [one.decision for one in candidates]
    choices = [choice(one.body) or one.action for one in decisions]
    usable = [at for at, one in enumerate(decisions) if one.action != "none"] or [0]
    won = max(usable, key=lambda at: choices.count(choices[at]))
    reply, winner = candidates[won]
    others = [
        {"action": named(decisions[at]), "probability": round(choices.count(one) / voters, 4)}
        for at, one in enumerate(choices)
        if one != choices[won] and choices.index(one) == at
    ]
    explanation = {k: v for k, v in winner.explanation.items() if "alternatives" not in k}
    if others:
        explanation |= {"alternatives": others, "alternatives_method": "vote"}
    facts = measured(winner.facts, choices.count(choices[won]) / voters, "vote")
    votes = [
        Vote.of(one.facts | {"agrees": choices[at] == choices[won]}, one.body)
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


def is_free_text(path: str, value: Any) -> bool:
    return isinstance(value, str) and bool(_FREE_TEXT.search(path))


def _value(path: str, value: Any) -> str:
    if is_free_text(path, value):
        return ""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def named(decision: Decision) -> str:
    calls = [call_text(one["tool"], one.get("arguments", {}), 40) for one in decision.calls]
    if calls:
        return clip(", ".join(calls), 200)
    return "answering" if decision.action == "answer" else "no usable reply"
