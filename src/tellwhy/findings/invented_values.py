"""Identifiers and amounts that are nowhere in what the model was shown."""

import re
from collections.abc import Iterator
from typing import Any

from tellwhy.events.explanation import Finding
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.quote import quoted
from tellwhy.provenance.identifiers import TOKEN, is_identifier, names_money
from tellwhy.text.display import clip, nowhere, place_of
from tellwhy.text.json_text import Json, dumps, flatten

_NUMBER = re.compile(r"\d[\d,]{0,15}(?:\.\d{1,9})?", re.ASCII)


def inventions(state: RunState) -> Iterator[Finding]:
    """Each value once, where it first appears."""
    reported: set[str] = set()
    agreed: set[float] = set()  # amounts that the user was told, and went on from
    for step in state.steps:
        for call in step.calls:
            for path, value, source in _unsourced(call, agreed):
                if str(value) not in reported:
                    reported.add(str(value))
                    yield _in_argument(state, call, path, value, source)
        if step.heard and step.decision:
            said = _NUMBER.findall(step.decision.body.get("text", ""))
            agreed.update(float(number.replace(",", "")) for number in said)
    # Without a call, an answer is general knowledge. A wrong amount there is mostly arithmetic.
    for word, source in state.turn.body.get("sources", {}).items() if state.calls else ():
        known = any(word in other for other in reported)
        if source["kind"] == "none" and TOKEN.fullmatch(word) and not known:
            yield Finding(
                state.id,
                state.answered_in,
                "invented_detail",
                "decision",
                f"The answer gives {word}, which is nowhere in what the model was shown.",
                _near(source),
                "Tell the model to quote identifiers only from results.",
            )


def _unsourced(call: Call, agreed: set[float]) -> Iterator[tuple[str, Any, Json]]:
    """A count, a date or a name may fairly be the model's own choice, and is passed over."""
    sources = call.intent.body.get("sources", {}) if call.intent else {}
    for path, value in flatten(call.arguments):
        source = sources.get(path, {})
        if source.get("kind") == "composed" and "near" in source:
            yield path, source["quote"], source
        elif source.get("kind") == "none":
            amount = isinstance(value, (int, float)) and names_money(path)
            if (amount and value and value not in agreed) or is_identifier(path, value):
                yield path, value, source


def _in_argument(state: RunState, call: Call, path: str, value: Any, source: Json) -> Finding:
    shown = clip(dumps(value), 80)
    what = f"{shown} in {path}" if source["kind"] == "composed" else f"{path} = {shown}"
    argument = re.split(r"[.\[]", path)[0]
    return Finding(
        state.id,
        call.step,
        "invented_argument",
        "decision",
        f"{call.tool} was given {what}, which is {nowhere(source)}.",
        [quoted(call), *_near(source)],
        "Give the model a tool that looks the value up, or tell it to ask. "
        f"A policy rule on source.{argument} can stop such a call.",
    )


def _near(source: Json) -> list[str]:
    if "near" not in source:
        return []
    return [f"One character away is {source['near']}, from {place_of(source)}."]
