"""One decision of the local model.

The actions are scored by their token probabilities and the best one's arguments are written under
a grammar. If a guard objects, the next action is tried. A reason that a small model writes
afterwards is often false, so the reason is built from what happened here.
"""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tellwhy.errors import ContextOverflow
from tellwhy.events.event import without_empty
from tellwhy.events.explanation import Explanation
from tellwhy.events.memories import MEMORY_TOOLS, SEARCH_TOOL
from tellwhy.events.model_protocol import ProposedCall, Reply, Request, ToolSpec, Usage
from tellwhy.models.local import draft_checks, plain_prompt
from tellwhy.models.local.llama_engine import (
    CONTEXT_TOKENS,
    LONGEST_LINE,
    Engine,
    Generation,
    Token,
)
from tellwhy.models.local.plain_prompt import ACTION, ASK, GOAL, LACKING, NO_TOOL, NOTHING, REPLY
from tellwhy.models.local.reasons import explain
from tellwhy.models.local.scores import Scores
from tellwhy.text.json_text import Json, dumps

_LONGEST_PROMPT = CONTEXT_TOKENS - 2 * LONGEST_LINE
_CALL_BIAS = 5  # the odds that the model must give a tool before calling it is the better bet
_SURELY_GIVEN = 0.9
_WORTH_A_LOOK = 0.25
_WORTH_TRYING = 0.002
_MOST_DRAFTS = 3


class Decider:
    def __init__(
        self, engine: Engine, request: Request, prompt: str, stop: threading.Event
    ) -> None:
        self._engine = engine
        self._request = request
        self._prompt = prompt
        self._stop = stop
        self._tools = {plain_prompt.alias(tool.name): tool for tool in request.tools}
        self._scores = Scores()
        self._preamble: list[str] = []
        self._lines: list[Json] = []  # all that the model wrote, drafts included

    def decide(self) -> Reply:
        request, scores = self._request, self._scores
        input_tokens = len(self._engine.tokenize(self._prompt))
        if input_tokens > _LONGEST_PROMPT:
            raise ContextOverflow(
                f"The conversation has {input_tokens:,} tokens, and the local model takes "
                f"{_LONGEST_PROMPT:,}. Shorten it, or use a hosted model.",
                _LONGEST_PROMPT,
            )
        self._engine.warm([plain_prompt.primer(), plain_prompt.header(request)])
        stated = self._state_plan() if request.explain == "full" else Explanation()
        explain_tokens = self._output_tokens()
        if request.step == 1 or request.steady:  # a workflow puts each choice anew
            self._choose_goal()
        else:
            self._choose_action()
        tool = self._tools.get(scores.chosen)
        draft = scores.drafts[scores.chosen] if tool else draft_checks.Draft()
        text, complete = ("", True) if tool else self._reply()
        return Reply(
            text=text,
            calls=[ProposedCall(tool.name, draft.arguments)] if tool else [],
            finish="stop" if complete else "length",
            usage=Usage(input_tokens, self._output_tokens(), 0, _LONGEST_PROMPT, explain_tokens),
            explanation=explain(scores, self._tools, request.messages, text) | stated,
            opaque=without_empty(preamble=self._preamble),
            repairs=draft.dropped,
            raw=without_empty(
                goals=scores.goals, fit=scores.fit, actions=scores.odds, wrote=self._lines
            ),
        )

    def _output_tokens(self) -> int:
        return sum(len(line["tokens"]) for line in self._lines)

    def _choose_goal(self) -> None:
        """Find which tool the request calls for, if any.

        Told to act, a small model calls anything.
        """
        scores, prompt = self._scores, self._prompt
        if not self._tools:
            self._note(f"{GOAL} {NO_TOOL}")
            self._choose_action()
            return
        scores.goals = self._score(GOAL, [*self._tools, NO_TOOL], "\n")
        # Memory has just been searched for the request, so choosing that means no tool.
        idle = [NO_TOOL, SEARCH_TOOL] if plain_prompt.keeps_memory(self._request) else [NO_TOOL]
        goals = [name for name in self._tools if name not in idle]
        goal = scores.goal = max(goals, key=scores.goals.__getitem__)
        scores.fit = self._fit(goal, 1 - sum(scores.goals[name] for name in idle))
        # A goal that takes a lookup first fits less plainly, and looking costs little.
        lookups = [name for name in goals if self._tools[name].effect == "read" and name != goal]
        if scores.fit >= (_WORTH_A_LOOK if lookups else 0.5):
            self._note(f"{GOAL} {goal}")
            self._note_missing(self._tools[goal])
            self._choose_action()
        if scores.fit < 0.5 and scores.chosen not in lookups:
            scores.declined, scores.chosen = True, REPLY
            self._prompt, self._preamble = prompt, []
            self._note(f"{GOAL} {NO_TOOL}")

    def _fit(self, goal: str, any_tool: float) -> float:
        """Return how likely the goal fits, from two scores set against the model's bias to call."""
        if goal in MEMORY_TOOLS and plain_prompt.keeps_memory(self._request):
            return any_tool  # it has no bias to call these, and they are not what a user asks for
        odds = _odds(any_tool) / _CALL_BIAS
        if any_tool > 0.5:
            question = f"Is {goal} made for exactly what the user asks (yes or no):"
            said = self._score(question, ["yes", "Yes", "no", "No"], "")
            odds *= _odds(said["yes"] + said["Yes"])
        return odds / (1 + odds)

    def _note_missing(self, goal: ToolSpec) -> None:
        required = goal.parameters.get("required", [])
        listed = self._generate(
            LACKING, plain_prompt.subset_grammar(required, NOTHING), lambda _: True
        ).text
        lacking = [name for name in required if name in listed.strip().split(", ")]
        given = self._overlooked(goal, lacking)
        self._scores.lacking = [name for name in lacking if name not in given]
        self._note(f"{LACKING} {', '.join(self._scores.lacking) or NOTHING}")
        for name, value in given.items():
            self._note(f"The user gave {name} as {dumps(value)}, so it needs no lookup.")

    def _overlooked(self, goal: ToolSpec, lacking: list[str]) -> dict[str, str]:
        """Find identifiers that the user gave. The model misses them, but knows them when asked."""
        types = {name: goal.parameters["properties"].get(name, {}).get("type") for name in lacking}
        texts = [name for name in lacking if types[name] == "string"]
        if not texts:
            return {}
        names = {name: 0 for tool in self._tools.values() for name in tool.parameters["properties"]}
        given: dict[str, str] = {}
        for value in draft_checks.identifiers(self._request.messages):
            lead = f"The parameter that takes {dumps(value)} as its value:"
            odds = self._score(lead, list(names), "")
            given |= {name: value for name in texts if odds[name] >= _SURELY_GIVEN}
        return given

    def _note(self, line: str) -> None:
        """Add a line to the prompt, for this step and the later ones."""
        self._preamble.append(line)
        self._prompt += f"{line}\n"

    def _choose_action(self) -> None:
        scores = self._scores
        replies = [REPLY] if self._request.output else [REPLY, ASK]
        odds = scores.odds = self._score(ACTION, [*self._tools, *replies], " ")
        ranked = sorted(self._tools, key=odds.__getitem__, reverse=True)
        for name in ranked[:_MOST_DRAFTS]:
            tool = self._tools[name]
            if name == ranked[0]:  # once a goal is named, a reply from memory will not do
                worth_trying = odds[name] > max(0 if scores.goal else odds[REPLY], _WORTH_TRYING)
            elif scores.missing:  # a read may supply it, never a write
                worth_trying = tool.effect == "read" and odds[name] > _WORTH_TRYING
            else:
                worth_trying = odds[name] > max(map(odds.__getitem__, replies))
            if worth_trying:
                draft = self._draft(name, tool, rather_ask=odds.get(ASK, 0) > odds[name])
                scores.drafts[name] = draft
                if not draft.objection:
                    scores.chosen = name
                    return
        must_ask = scores.missing and ASK in replies and odds[REPLY] < 0.5
        scores.chosen = ASK if must_ask else max(replies, key=odds.__getitem__)

    def _draft(self, name: str, tool: ToolSpec, *, rather_ask: bool) -> draft_checks.Draft:
        schema = tool.parameters
        while True:
            generation = self._generate(
                f"{ACTION} {name}", plain_prompt.json_grammar(schema), draft_checks.still_plausible
            )
            draft = draft_checks.check_draft(generation, tool, self._request, rather_ask=rather_ask)
            if not draft.corrections or schema is not tool.parameters:
                return draft
            fixed = {key: {"const": value} for key, value in draft.corrections.items()}
            schema = schema | {"properties": schema["properties"] | fixed}

    def _reply(self) -> tuple[str, bool]:
        action, missing = self._scores.chosen, self._scores.missing
        lead = f"{ACTION} {ASK} ({missing})" if action == ASK and missing else f"{ACTION} {action}"
        schema = self._request.output
        grammar = plain_prompt.json_grammar(
            schema or plain_prompt.TEXT, labelled=action == ASK and not missing
        )
        said = ""

        def stream(tokens: list[Token]) -> bool:
            nonlocal said
            line = "".join(token.text for token in tokens)
            text = line.strip() if schema else _string_so_far(line)
            if len(text) > len(said):
                if self._request.on_text:
                    self._request.on_text(text[len(said) :])
                said = text
            return True

        generation = self._generate(lead, grammar, stream)
        return said, generation.complete

    def _state_plan(self) -> Explanation:
        """Ask the model what it is doing. This is an aside: it does not steer the decision."""
        stated = Explanation()
        if understanding := self._generate_json(
            "In one short sentence, what the user wants:", plain_prompt.TEXT
        ):
            stated["understanding"] = understanding
        steps = plain_prompt.TEXTS | {"items": {"enum": [*self._tools, ASK, REPLY]}}
        if plan := self._generate_json("The actions still to take, in order:", steps):
            stated["plan"] = list(dict.fromkeys(plan))
        return stated

    def _generate_json(self, lead: str, schema: Json) -> Any:
        generation = self._generate(
            lead, plain_prompt.json_grammar(schema), lambda tokens: len(tokens) < 80
        )
        return json.loads(generation.text, strict=False) if generation.complete else None

    def _score(self, lead: str, choices: list[str], end: str) -> dict[str, float]:
        return self._engine.score_words(self._prompt + lead, choices, end)

    def _generate(
        self, lead: str, grammar: str, keep_going: Callable[[list[Token]], bool]
    ) -> Generation:
        generation = self._engine.generate(
            self._prompt + lead,
            grammar,
            lambda tokens: not self._stop.is_set() and keep_going(tokens),
        )
        tokens = [[token.text, round(token.probability, 3)] for token in generation.tokens]
        self._lines.append({"after": lead, "tokens": tokens})
        return generation


def _odds(probability: float) -> float:
    return min(probability, 0.999) / max(1 - probability, 0.001)


def _string_so_far(line: str) -> str:
    """Return the text of an unfinished JSON string, or nothing while an escape is half written."""
    with suppress(ValueError):
        return str(json.JSONDecoder(strict=False).raw_decode(line + '"', line.index('"'))[0])
    return ""
