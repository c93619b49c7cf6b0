"""Decide by a vote among replies. Only the winner's calls go on to the gate."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tellwhy.events.event import without_empty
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
    facts: Json
    body: Json


def count_votes(
    ballots: Sequence[Candidate], voters: int
) -> tuple[Candidate, list[tuple[Json, Json]]]:
    """The winner, and the others as `vote` events.

    A tie goes to the earliest. A voter that gave no reply counts against the winner.
    """
    choices = [choice(ballot.body) or ballot.facts["action"] for ballot in ballots]
    usable = [at for at, one in enumerate(ballots) if one.facts["action"] != "none"] or [0]
    won = max(usable, key=lambda at: choices.count(choices[at]))
    reply, facts, body = ballots[won]
    others = [
        {"action": named(ballots[at]), "probability": round(choices.count(one) / voters, 4)}
        for at, one in enumerate(choices)
        if one != choices[won] and choices.index(one) == at
    ]
    explanation = {k: v for k, v in body.get("explanation", {}).items() if "alternatives" not in k}
    explanation |= without_empty(alternatives=others, alternatives_method=others and "vote")
    facts = measured(facts, choices.count(choices[won]) / voters, "vote") | {"voters": voters}
    votes = [
        (ballot.facts | {"agrees": choices[at] == choices[won]}, ballot.body)
        for at, ballot in enumerate(ballots)
        if at != won
    ]
    return Candidate(reply, facts, body | {"explanation": explanation}), votes


def measured(facts: Json, confidence: float, method: str) -> Json:
    """A better-founded confidence takes over. The one before it is kept, for calibration."""
    before = {facts["confidence_method"]: facts["confidence"]} if "confidence" in facts else {}
    kept = without_empty(other_confidence=facts.get("other_confidence", {}) | before)
    return facts | kept | {"confidence": round(confidence, 4), "confidence_method": method}


def choice(decision: Json) -> Any:
    """Calls agree in any order and any wording of their free text. So do all answers."""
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


def named(ballot: Candidate) -> str:
    calls = [call_text(c["tool"], c.get("arguments", {}), 40) for c in ballot.body.get("calls", ())]
    return (
        clip(", ".join(calls), 200)
        or {"answer": "answering", "none": "no usable reply"}[ballot.facts["action"]]
    )
