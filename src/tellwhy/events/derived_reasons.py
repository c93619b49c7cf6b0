"""The sentences of a reason that tellwhy derives for the local model. A code never changes meaning.

A part is a code with its parameters. A parameter is a value, another part, or a list of those.
"""

from collections.abc import Sequence
from typing import Any

from tellwhy.text.display import listing
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_, in_a_row
from tellwhy.text.recorded import translated, worded

_TEMPLATES = {
    # What the step had before it
    "request_says": NP_("derived", "the request says {quotes}"),
    "earlier_message": NP_("derived", "an earlier message says {quote}"),
    "person_added": NP_("derived", "a person added {quote}"),
    "formula": NP_("derived", "{formula} gives {named}"),
    "instructions": NP_("derived", "the instructions give {named}"),
    "memory": NP_("derived", "its memory gives {named}"),
    "returned": NP_("derived", "{tool} returned {named}"),
    "returned_earlier": NP_("derived", "earlier {tool} returned {named}"),
    "returned_in_turn": NP_("derived", "in turn {turn} {tool} returned {named}"),
    "error": NP_("derived", "{tool} returned the error {quote}"),
    "failed": NP_("derived", "{tool} did not succeed"),
    "answer_repeats": NP_("derived", "the answer repeats {fields}"),
    "question_repeats": NP_("derived", "the question repeats {fields}"),
    "from_tool": NP_("derived", "{named} from {tool}"),
    "in_field": NP_("derived", "{quote} in {field}"),
    "more": NP_("derived", "{count} more"),
    "and": NP_("derived", "{first}, and {second}"),
    "comma": NP_("derived", "{first}, {second}"),
    "facts": NP_("derived", "{clauses}."),
    # What the scores and the guards made of it
    "no_tool": NP_(
        "derived", "No tool fits the request {request}: the closest, {tool}, scored {fit}."
    ),
    "highest": NP_("derived", "For the request {request}, {chosen:action} scored highest."),
    "highest_after": NP_(
        "derived",
        "After {tool} succeeded, {chosen:action} scored highest. Nothing is traced to its result.",
    ),
    "calls_for": NP_("derived", "That calls for {tool}"),
    "calls_for_lacking": NP_(
        "derived", "That calls for {tool}, whose {lacking} the model noted as missing"
    ),
    "goal": NP_("derived", "{goal}."),
    "first_step": NP_("derived", "{goal}, and {chosen:action} scored highest as the first step."),
    "objection": NP_("derived", "{action:action} ({why:objection})"),
    "asked_instead": NP_("derived", "It passed over {passed}, and asked for {missing}."),
    "best_left": NP_(
        "derived", "It passed over {passed}, and the best action left was {chosen:action}."
    ),
    "lacked_nothing": NP_(
        "derived", "Asking the user scored higher, but {chosen:action} lacked nothing."
    ),
    "not_tried": NP_(
        "derived", "Answering at once scored higher, but {chosen:action} had not been tried."
    ),
}
_OPENINGS = ("the", "a", "an", "in", "its", "earlier")  # a tool's name keeps its case


def part(code: str, **params: Any) -> Json:
    return {"code": code, "params": params}


def all_of(clauses: Sequence[Json]) -> Json:
    """Join clauses as `a, b, and c`."""
    whole, *rest = clauses
    for at, clause in enumerate(rest, 1):
        whole = part("and" if at == len(rest) else "comma", first=whole, second=clause)
    return whole


def reason_of(parts: Sequence[Json]) -> str:
    """Word a reason's sentences in the language that is spoken."""
    return in_a_row(
        text[0].upper() + text[1:] if text.partition(" ")[0] in _OPENINGS else text
        for text in map(_words, parts)
    )


def _words(value: Any) -> Any:
    if isinstance(value, list):
        return listing([*map(_words, value)])
    if not isinstance(value, dict):
        return value
    params = {name: _words(one) for name, one in value["params"].items()}
    if (said := translated("result", params.get("error", ""))) != params.get("error", ""):
        params["quote"] = f"“{said}”"  # the words are tellwhy's, and not the tool's
    return worded("derived", _TEMPLATES[value["code"]], params)
