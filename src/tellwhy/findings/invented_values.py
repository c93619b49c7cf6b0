"""Find hallucinations: identifiers and amounts that are nowhere in what the model was shown."""

import re
from collections.abc import Iterator
from typing import Any

from tellwhy.events.kinds import RunEnded
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.finding import Finding, make_finding
from tellwhy.findings.quote import quoted
from tellwhy.provenance.field_roles import names_money
from tellwhy.provenance.identifiers import TOKEN, is_identifier
from tellwhy.text.display import clip, place_of
from tellwhy.text.json_text import Json, dumps, flatten
from tellwhy.text.language import NP_, speaking
from tellwhy.text.recorded import english

_NUMBER = re.compile(r"\d[\d,]{0,15}(?:\.\d{1,9})?", re.ASCII)


def invented_values(state: RunState) -> Iterator[Finding]:
    """Find each invented value once, where it first appears."""
    reported: set[str] = set()
    agreed: set[float] = set()  # amounts that the user was told, and went on from
    for step in state.steps:
        for call in step.calls:
            for path, value, source in _unsourced(call, agreed):
                if str(value) not in reported:
                    reported.add(str(value))
                    yield _in_argument(state, call, path, value, source)
        if step.heard and step.decision:
            said = _NUMBER.findall(step.decision.text)
            agreed.update(float(number.replace(",", "")) for number in said)
    # Without a call, an answer is general knowledge. A wrong amount there is mostly arithmetic.
    if not (state.calls and isinstance(state.turn, RunEnded)):
        return
    for word, source in state.turn.sources.items():
        known = any(word in other for other in reported)
        if source["kind"] == "none" and TOKEN.fullmatch(word) and not known:
            code = "invented_detail.in_answer"
            yield make_finding(
                state, state.answered_in, code, "decision", _near(source), value=word
            )


def _unsourced(call: Call, agreed: set[float]) -> Iterator[tuple[str, Any, Json]]:
    """Yield the arguments with no source. A count, a date or a name may be the model's choice."""
    sources = call.intent.sources if call.intent else {}
    for path, value in flatten(call.arguments):
        source = sources.get(path, {})
        if source.get("kind") == "composed" and "near" in source:
            yield path, source["quote"], source
        elif source.get("kind") == "none":
            amount = isinstance(value, (int, float)) and names_money(path)
            if (amount and value and value not in agreed) or is_identifier(path, value):
                yield path, value, source


def _in_argument(state: RunState, call: Call, path: str, value: Any, source: Json) -> Finding:
    params = {"tool": call.tool, "path": path, "value": clip(dumps(value), 80)}
    params["argument"] = re.split(r"[.\[]", path)[0]
    if source["kind"] == "composed":
        code = "invented_argument.in_text"
    elif "run" in source and "near" not in source:
        code, params["run"] = "invented_argument.from_parent", source["run"]
    else:
        code = "invented_argument.value"
    evidence = [quoted(call), *_near(source)]
    return make_finding(state, call.step, code, "decision", evidence, **params)


def _near(source: Json) -> list[str]:
    if "near" not in source:
        return []
    with speaking("en"):
        place = place_of(source)
    template = NP_("evidence", "One character away is {near}, from {place:place}.")
    return [english("evidence", template, near=source["near"], place=place)]
