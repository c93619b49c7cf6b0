"""Checks on a call that a small model has drafted. They know nothing of any particular tool."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tellwhy.events.explanation import Source
from tellwhy.events.messages import AssistantMessage, Message, ToolResult, UserMessage
from tellwhy.events.model_protocol import Request, ToolSpec
from tellwhy.models.local.llama_engine import Generation, Token
from tellwhy.text.display import shorten
from tellwhy.text.json_text import Json, dumps, flatten
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

# How sure the model must be of a value that has no source. A translated name or a converted
# unit comes out far surer than a guess.
_SURE_OF_NUMBER = 0.7
_SURE_OF_NAME = 0.5
_FORCED = 0.005  # a choice this unlikely was made by the grammar, not by the model
_WILD_DIGITS = 1e-4
_PROSE = re.compile(r"(?:\S+\s+){3}\S|[\u4e00-\u9fff]{6}")
_WORD = re.compile(r"\w+(?:[-.+@/]\w+)*", re.ASCII)
_IDENTIFIER = re.compile(r"@|\d{5}|[A-Za-z]-?\d")
_PLACEHOLDER = re.compile(r"|\?+|unknown|none|null|n/a|<.*>|\[.*\]|your[ _].*|未知", re.IGNORECASE)


@dataclass
class Draft:
    arguments: Json = field(default_factory=dict)
    probability: float = 0  # of its least likely value
    weakest: str | None = None  # the argument that has that value
    objection: str | None = None
    missing: str | None = None  # the argument that nothing supplies
    corrections: Json = field(default_factory=dict)  # values worth a second draft
    dropped: list[str] = field(default_factory=list)
    sources: dict[str, Source] = field(default_factory=dict)  # by the path of each value

    @property
    def traced(self) -> bool:
        return all(source.kind not in ("none", "composed") for source in self.sources.values())


def identifiers(messages: Sequence[Message]) -> list[str]:
    """Find the first few codes and addresses in the user's request."""
    words = _WORD.findall(this_turn(messages)[0].text)
    return [word for word in dict.fromkeys(words) if _IDENTIFIER.search(word)][:3]


def still_plausible(tokens: Sequence[Token]) -> bool:
    """Tell whether to go on. A model that hallucinates digits can do so for minutes."""
    digits = (token.probability for token in tokens if any(map(str.isdigit, token.text)))
    return math.prod(digits) > _WILD_DIGITS


def check_draft(
    generation: Generation, tool: ToolSpec, request: Request, *, rather_ask: bool
) -> Draft:
    """Check a drafted call for hallucinated values and repeats.

    `rather_ask` says that asking the user scored higher than this call. A small model asks far too
    readily, so the call still stands if the model is sure of all its values.
    """
    if not generation.complete:
        return Draft(objection=NP_("objection", "the model could not finish its arguments"))
    draft = Draft(probability=1)
    for name, value, odds in generated_arguments(generation):
        sources = request.trace({name: value}, tool.parameters)
        prose = isinstance(value, str) and _PROSE.search(value)
        # Prose has many right wordings, so its least likely token says little.
        probability = math.prod(odds) ** (1 / len(odds)) if prose else min(odds)
        if _is_guess({name: value}, sources, math.prod(odds)):
            if _is_sign_error(name, value, tool, request):
                draft.corrections[name] = -value
            guess = f"{name} = {shorten(dumps(value), 40)}"
            if name not in tool.parameters.get("required", ()):
                draft.dropped.append(
                    english("repair", "left out {guess}, which had no source", guess=guess)
                )
                continue
            draft.missing = draft.missing or name
            draft.objection = draft.objection or english(
                "objection", "{guess} would have been a guess", guess=guess
            )
        draft.arguments[name] = value
        draft.sources |= sources
        if probability < draft.probability:
            draft.probability, draft.weakest = probability, name
    if _is_repeat(tool.name, draft.arguments, request.messages):
        draft.objection = NP_("objection", "the same call had already been made")
    elif rather_ask and draft.probability < (_SURE_OF_NAME if draft.traced else _SURE_OF_NUMBER):
        draft.objection = draft.objection or NP_(
            "objection", "the model was unsure of its arguments"
        )
    return draft


def generated_arguments(generation: Generation) -> Iterator[tuple[str, Any, list[float]]]:
    """Yield each argument, with the probabilities of the tokens that carry its value."""
    text, decoder = generation.text, json.JSONDecoder(strict=False)
    at = text.index("{") + 1
    while text[at] != "}":
        name, at = decoder.raw_decode(text, text.index('"', at))
        start = at + len(": ")
        value, at = decoder.raw_decode(text, start)
        quote = 1 if isinstance(value, str) and value else 0
        yield name, value, list(_probabilities(generation.tokens, start + quote, at - quote))


def this_turn(messages: Sequence[Message]) -> Sequence[Message]:
    """Return the messages from the latest request on. A later turn may well repeat a call."""
    requests = [at for at, message in enumerate(messages) if isinstance(message, UserMessage)]
    return messages[requests[-1] if requests else 0 :]


def _probabilities(tokens: Sequence[Token], start: int, end: int) -> Iterator[float]:
    at = 0
    for token in tokens:
        if at < end and at + len(token.text) > start:
            yield token.probability
        at += len(token.text)


def _is_guess(argument: Json, sources: Mapping[str, Source], probability: float) -> bool:
    for path, value in flatten(argument):
        kind = sources[path].kind
        if kind == "none" and (isinstance(value, str) or probability < _SURE_OF_NUMBER):
            return True
        if kind == "schema" and probability < _FORCED:
            return True
        if kind == "composed" and _PLACEHOLDER.fullmatch(value):
            return True
        if kind == "composed" and not _PROSE.search(value) and probability < _SURE_OF_NAME:
            return True
    return False


def _is_sign_error(name: str, value: Any, tool: ToolSpec, request: Request) -> bool:
    """Tell whether the value has a source without its minus, a token that wins too often."""
    negative = isinstance(value, int | float) and value < 0
    return negative and request.trace({name: -value}, tool.parameters)[name].kind != "none"


def _is_repeat(tool: str, arguments: Json, messages: Sequence[Message]) -> bool:
    """Tell whether the call was already made in this turn.

    One repeat is allowed after an error that says a retry may help, or after a block once another
    call has succeeded, since the rule may have asked for just that.
    """
    same = {
        call.id
        for message in this_turn(messages)
        if isinstance(message, AssistantMessage)
        for call in message.calls
        if (call.tool, call.arguments) == (tool, arguments)
    }
    results = [m for m in messages if isinstance(m, ToolResult) and m.call_id in same]
    if len(results) != 1 or not results[0].failed:
        return bool(results)
    if not isinstance(results[0].value, dict):  # it was clipped
        return True
    error, last = results[0].value["error"], messages[-1]
    unblocked = error["kind"] == "blocked" and isinstance(last, ToolResult) and not last.failed
    return not (error["retryable"] or unblocked)
