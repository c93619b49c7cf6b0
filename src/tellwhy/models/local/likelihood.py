"""How likely the local model is to make a given decision: its goal, its action and its values."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tellwhy.errors import ModelError
from tellwhy.events.messages import AssistantMessage
from tellwhy.events.model_protocol import Request
from tellwhy.models.local import draft_checks, plain_prompt
from tellwhy.models.local.plain_prompt import (
    ACTION,
    ASK,
    GOAL,
    LACKING,
    LONGEST_LINE,
    NO_TOOL,
    REPLY,
    alias,
    primer,
    transcript,
)
from tellwhy.text.json_text import dumps, encodable

if TYPE_CHECKING:
    from tellwhy.models.local.llama_engine import Engine

_LEAST = 1e-9  # a choice outside the tokens that the engine lists reads as 0


def likelihood(engine: "Engine", request: Request, decision: AssistantMessage) -> float:
    """As a logarithm."""
    engine.warm([primer()])
    return sum(math.log(max(odds, _LEAST)) for odds in _choices(engine, request, decision))


def _choices(engine: "Engine", request: Request, decision: AssistantMessage) -> Iterator[float]:
    prompt, tools = transcript(request), [alias(tool.name) for tool in request.tools]
    # Its other notes quote the request, and would give away what has been removed from it.
    for note in (decision.opaque or {}).get("preamble", ()):
        if note.startswith(GOAL) and tools:
            goals = engine.score(prompt + GOAL, [f" {name}\n" for name in (*tools, NO_TOOL)])
            yield goals.get(f"{note.removeprefix(GOAL)}\n", 0)
        if note.startswith((GOAL, LACKING)):
            prompt += f"{note}\n"
    for call in decision.calls:
        yield _actions(engine, prompt, tools).get(alias(call.tool), 0)
        lead, line = f"{prompt}{ACTION} {alias(call.tool)}", _line(call.arguments)
        written = engine.write(lead, plain_prompt.exactly(line), LONGEST_LINE, lambda _: True)
        if written.text != line:
            raise ModelError(f"The call of {call.tool} is too long for the local model to score.")
        for _, _, odds in draft_checks.written_arguments(written):
            yield from odds
        prompt = lead + line
    if not decision.calls:
        actions = _actions(engine, prompt, tools)
        yield actions[REPLY] + actions[ASK]
        rules = plain_prompt.exactly(
            f" {decision.text}\n" if request.output else _line(decision.text)
        )
        written = engine.write(f"{prompt}{ACTION} {REPLY}", rules, LONGEST_LINE, lambda _: True)
        yield from (token.probability for token in written.tokens)


def _actions(engine: "Engine", prompt: str, tools: list[str]) -> dict[str, float]:
    names = [*tools, REPLY, ASK]
    odds = engine.score(prompt + ACTION, [f" {name} " for name in names])
    return dict(zip(names, odds.values(), strict=True))


def _line(value: object) -> str:
    return encodable(f" {dumps(value, spaced=True)}\n")
