"""How likely the local model is to make a given decision: its goal, its action and its values."""

import math
from collections.abc import Iterator

from tellwhy.errors import ModelError
from tellwhy.events.messages import AssistantMessage
from tellwhy.events.model_protocol import Request
from tellwhy.models.local import draft_checks, plain_prompt
from tellwhy.models.local.llama_engine import Engine
from tellwhy.models.local.plain_prompt import ACTION, ASK, GOAL, LACKING, NO_TOOL, REPLY, alias
from tellwhy.text.json_text import dumps, encodable

_LEAST = 1e-9  # a choice outside the tokens that the engine lists reads as 0


def log_likelihood(engine: Engine, request: Request, decision: AssistantMessage) -> float:
    engine.warm([plain_prompt.primer()])
    return sum(math.log(max(odds, _LEAST)) for odds in _probabilities(engine, request, decision))


def _probabilities(engine: Engine, request: Request, decision: AssistantMessage) -> Iterator[float]:
    prompt, tools = plain_prompt.transcript(request), [alias(tool.name) for tool in request.tools]
    # Its other notes quote the request, and would give away what has been removed from it.
    for note in (decision.opaque or {}).get("preamble", ()):
        if note.startswith(GOAL) and tools:
            goals = engine.score_words(prompt + GOAL, [*tools, NO_TOOL], "\n")
            yield goals.get(note.removeprefix(f"{GOAL} "), 0)
        if note.startswith((GOAL, LACKING)):
            prompt += f"{note}\n"
    for call in decision.calls:
        yield engine.score_words(prompt + ACTION, [*tools, REPLY, ASK], " ").get(
            alias(call.tool), 0
        )
        lead, line = f"{prompt}{ACTION} {alias(call.tool)}", _line(call.arguments)
        generation = engine.generate(lead, plain_prompt.literal_grammar(line))
        if generation.text != line:
            raise ModelError(f"The call of {call.tool} is too long for the local model to score.")
        for _, _, odds in draft_checks.generated_arguments(generation):
            yield from odds
        prompt = lead + line
    if not decision.calls:
        actions = engine.score_words(prompt + ACTION, [*tools, REPLY, ASK], " ")
        yield actions[REPLY] + actions[ASK]
        line = f" {decision.text}\n" if request.output else _line(decision.text)
        generation = engine.generate(
            f"{prompt}{ACTION} {REPLY}", plain_prompt.literal_grammar(line)
        )
        yield from (token.probability for token in generation.tokens)


def _line(value: object) -> str:
    return encodable(f" {dumps(value, spaced=True)}\n")
