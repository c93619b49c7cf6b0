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

from tellwhy.errors import ModelError
from tellwhy.events.event import without_empty
from tellwhy.events.explanation import Explanation
from tellwhy.events.model_protocol import ProposedCall, Reply, Request, ToolSpec, Usage
from tellwhy.models.local import draft_checks, plain_prompt
from tellwhy.models.local.llama_engine import CONTEXT_TOKENS, Engine, Token, Written
from tellwhy.models.local.plain_prompt import (
    ACTION,
    ASK,
    GOAL,
    LACKING,
    LONGEST_LINE,
    NO_TOOL,
    NOTHING,
    REPLY,
    alias,
    opening,
    primer,
)
from tellwhy.models.local.reasons import Weighing, explain
from tellwhy.text.json_text import Json, dumps

_LONGEST_PROMPT = CONTEXT_TOKENS - 2 * LONGEST_LINE
_URGE = 5  # the odds that the model must give a tool before calling it is the better bet
_SURELY_GIVEN = 0.9
_WORTH_A_LOOK = 0.25
_WORTH_TRYING = 0.002
_MOST_DRAFTS = 3


class Decision:
    def __init__(
        self, engine: Engine, request: Request, prompt: str, stop: threading.Event
    ) -> None:
        self._engine = engine
        self._request = request
        self._prompt = prompt
        self._stop = stop
        self._tools = {alias(tool.name): tool for tool in request.tools}
        self._weighing = Weighing()
        self._preamble: list[str] = []
        self._lines: list[Json] = []  # all that the model wrote, drafts included

    def make(self) -> Reply:
        request, weighing = self._request, self._weighing
        read = len(self._engine.tokenize(self._prompt))
        if read > _LONGEST_PROMPT:
            raise ModelError(
                f"The conversation has {read:,} tokens, and the local model takes "
                f"{_LONGEST_PROMPT:,}. Shorten it, or use a hosted model."
            )
        self._engine.warm([primer(), opening(request)])
        stated = self._reading() if request.explain == "full" else Explanation()
        explaining = self._written()
        if request.step == 1 or request.steady:  # a workflow puts each choice anew
            self._begin()
        else:
            self._choose()
        tool = self._tools.get(weighing.chosen)
        draft = weighing.drafts[weighing.chosen] if tool else draft_checks.Draft()
        text, complete = ("", True) if tool else self._speak()
        return Reply(
            text=text,
            calls=[ProposedCall(tool.name, draft.arguments)] if tool else [],
            finish="stop" if complete else "length",
            usage=Usage(read, self._written(), 0, _LONGEST_PROMPT, explaining),
            explanation=explain(weighing, self._tools, request.messages) | stated,
            opaque=without_empty(preamble=self._preamble),
            repairs=draft.dropped,
            raw=without_empty(
                goals=weighing.goals, fit=weighing.fit, actions=weighing.odds, wrote=self._lines
            ),
        )

    def _written(self) -> int:
        return sum(len(line["tokens"]) for line in self._lines)

    def _begin(self) -> None:
        """Which tool the request calls for, if any. Told to act, a small model calls anything."""
        weighing, prompt = self._weighing, self._prompt
        if not self._tools:
            self._note(f"{GOAL} {NO_TOOL}")
            return self._choose()
        weighing.goals = self._score(GOAL, [*self._tools, NO_TOOL], "\n")
        goal = weighing.goal = max(self._tools, key=weighing.goals.__getitem__)
        weighing.fit = self._fit(goal, 1 - weighing.goals[NO_TOOL])
        # A goal that takes a lookup first fits less plainly, and looking costs little.
        lookups = [n for n, tool in self._tools.items() if tool.effect == "read" and n != goal]
        if weighing.fit >= (_WORTH_A_LOOK if lookups else 0.5):
            self._note(f"{GOAL} {goal}")
            self._note_what_lacks(self._tools[goal])
            self._choose()
        if weighing.fit < 0.5 and weighing.chosen not in lookups:
            weighing.declined, weighing.chosen = True, REPLY
            self._prompt, self._preamble = prompt, []
            self._note(f"{GOAL} {NO_TOOL}")
        return None

    def _fit(self, goal: str, any_tool: float) -> float:
        """Two readings as independent evidence, set against a small model's urge to call."""
        odds = _odds(any_tool) / _URGE
        if any_tool > 0.5:
            question = f"Is {goal} made for exactly what the user asks (yes or no):"
            said = self._score(question, ["yes", "Yes", "no", "No"], "")
            odds *= _odds(said["yes"] + said["Yes"])
        return odds / (1 + odds)

    def _note_what_lacks(self, goal: ToolSpec) -> None:
        required = goal.parameters.get("required", [])
        listed = self._write(LACKING, plain_prompt.some_of(required, NOTHING), lambda _: True).text
        lacking = [name for name in required if name in listed.strip().split(", ")]
        given = self._overlooked(goal, lacking)
        self._note(f"{LACKING} {', '.join(n for n in lacking if n not in given) or NOTHING}")
        for name, value in given.items():
            self._note(f"The user gave {name} as {dumps(value)}, so it needs no lookup.")

    def _overlooked(self, goal: ToolSpec, lacking: list[str]) -> dict[str, str]:
        """The model misses an identifier that the user gave, but knows what it is when asked."""
        types = {name: goal.parameters["properties"].get(name, {}).get("type") for name in lacking}
        texts = [name for name in lacking if types[name] == "string"]
        names = {name: 0 for tool in self._tools.values() for name in tool.parameters["properties"]}
        given: dict[str, str] = {}
        for value in draft_checks.identifiers(self._request.messages) if texts else ():
            lead = f"The parameter that takes {dumps(value)} as its value:"
            odds = self._score(lead, list(names), "")
            given |= {name: value for name in texts if odds[name] >= _SURELY_GIVEN}
        return given

    def _note(self, line: str) -> None:
        """Add a line to the prompt, for this step and the later ones."""
        self._preamble.append(line)
        self._prompt += f"{line}\n"

    def _choose(self) -> None:
        weighing = self._weighing
        speech = [REPLY] if self._request.output else [REPLY, ASK]
        odds = weighing.odds = self._score(ACTION, [*self._tools, *speech], " ")
        ranked = sorted(self._tools, key=odds.__getitem__, reverse=True)
        for name in ranked[:_MOST_DRAFTS]:
            tool = self._tools[name]
            if name == ranked[0]:  # once a goal is named, a reply from memory will not do
                worth_trying = odds[name] > max(0 if weighing.goal else odds[REPLY], _WORTH_TRYING)
            elif weighing.missing:  # a read may supply it, never a write
                worth_trying = tool.effect == "read" and odds[name] > _WORTH_TRYING
            else:
                worth_trying = odds[name] > max(map(odds.__getitem__, speech))
            if worth_trying:
                draft = self._draft(name, tool, rather_ask=odds.get(ASK, 0) > odds[name])
                weighing.drafts[name] = draft
                if not draft.objection:
                    weighing.chosen = name
                    return
        must_ask = weighing.missing and ASK in speech and odds[REPLY] < 0.5
        weighing.chosen = ASK if must_ask else max(speech, key=odds.__getitem__)

    def _draft(self, name: str, tool: ToolSpec, *, rather_ask: bool) -> draft_checks.Draft:
        schema = tool.parameters
        while True:
            written = self._write(
                f"{ACTION} {name}", plain_prompt.line_of(schema), draft_checks.still_plausible
            )
            draft = draft_checks.examine(written, tool, self._request, rather_ask=rather_ask)
            if not draft.corrections or schema is not tool.parameters:
                return draft
            fixed = {key: {"const": value} for key, value in draft.corrections.items()}
            schema = schema | {"properties": schema["properties"] | fixed}

    def _speak(self) -> tuple[str, bool]:
        action, missing = self._weighing.chosen, self._weighing.missing
        lead = f"{ACTION} {ASK} ({missing})" if action == ASK and missing else f"{ACTION} {action}"
        schema = self._request.output
        rules = plain_prompt.line_of(
            schema or plain_prompt.TEXT, labelled=action == ASK and not missing
        )
        said = ""

        def pass_on(tokens: list[Token]) -> bool:
            nonlocal said
            line = "".join(token.text for token in tokens)
            text = line.strip() if schema else _string_so_far(line)
            if len(text) > len(said):
                if self._request.on_text:
                    self._request.on_text(text[len(said) :])
                said = text
            return True

        written = self._write(lead, rules, pass_on)
        return said, written.complete

    def _reading(self) -> Explanation:
        """What the model says it is doing. This is an aside: it does not steer the decision."""
        stated = Explanation()
        if wish := self._state("In one short sentence, what the user wants:", plain_prompt.TEXT):
            stated["understanding"] = wish
        steps = plain_prompt.TEXTS | {"items": {"enum": [*self._tools, ASK, REPLY]}}
        if plan := self._state("The actions still to take, in order:", steps):
            stated["plan"] = list(dict.fromkeys(plan))
        return stated

    def _state(self, lead: str, schema: Json) -> Any:
        written = self._write(lead, plain_prompt.line_of(schema), lambda tokens: len(tokens) < 80)
        return json.loads(written.text, strict=False) if written.complete else None

    def _score(self, lead: str, choices: list[str], end: str) -> dict[str, float]:
        odds = self._engine.score(self._prompt + lead, [f" {choice}{end}" for choice in choices])
        return dict(zip(choices, odds.values(), strict=True))

    def _write(self, lead: str, rules: str, go_on: Callable[[list[Token]], bool]) -> Written:
        written = self._engine.write(
            self._prompt + lead,
            rules,
            LONGEST_LINE,
            lambda tokens: not self._stop.is_set() and go_on(tokens),
        )
        tokens = [[token.text, round(token.probability, 3)] for token in written.tokens]
        self._lines.append({"after": lead, "tokens": tokens})
        return written


def _odds(probability: float) -> float:
    return min(probability, 0.999) / max(1 - probability, 0.001)


def _string_so_far(line: str) -> str:
    """The text of a JSON string that may be unfinished; nothing while an escape is half written."""
    with suppress(ValueError):
        return str(json.JSONDecoder(strict=False).raw_decode(line + '"', line.index('"'))[0])
    return ""
