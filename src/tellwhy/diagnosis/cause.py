"""Test what caused a step: estimate the cost, find the causes, and check the stated reason."""

import logging
import math
from collections.abc import Callable, Sequence

from tellwhy.diagnosis.ablation import Cause, OutOfBudget, Search, Trials
from tellwhy.diagnosis.context_parts import Context
from tellwhy.errors import RunHeld, UsageError
from tellwhy.events.context import READER, instructions_of, visible
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import CauseTested
from tellwhy.events.messages import AssistantMessage
from tellwhy.events.model_protocol import Model, Request, Scorer
from tellwhy.events.state import RunState
from tellwhy.events.steps import Step
from tellwhy.gate.approvals import add_annotation
from tellwhy.models.names import resolve
from tellwhy.provenance.tracer import SourceTracer
from tellwhy.runtime.model_calls import SideLog
from tellwhy.storage.store import Store
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, dumps, flatten
from tellwhy.text.recorded import english
from tellwhy.text.tokenize import keywords
from tellwhy.threads import in_thread
from tellwhy.tools.tool import spec_of

LEAST_BUDGET = 4  # requests: the control, and one more


class CauseTest:
    _trials: Trials  # these two are there once `search` has begun
    _search: Search

    def __init__(self, state: RunState, number: int, model: Model, budget: int) -> None:
        step = self._step = decided_step(state, number)
        assert step.decision
        if type(budget) is not int or budget < LEAST_BUDGET:
            raise UsageError(f"The budget is at least {LEAST_BUDGET} requests, not {budget!r}.")
        if step.decision.finish == "refused":
            raise UsageError(
                english(
                    "error",
                    "The model refused step {step}, so it has no decision to test.",
                    step=number,
                )
            )
        made = state.messages[step.shown]
        assert isinstance(made, AssistantMessage)
        self._decision = step.decision
        self._model = model
        self._budget = budget
        self._context = Context(_request(state, step))
        self._made = made
        self._control: float | None = None
        self._outcome = "failed"  # until the search says otherwise

    def estimate(self) -> Json:
        """Estimate the cost for a step with two causes. A request costs about what the step did."""
        parts = len(self._context.parts)
        searching = math.ceil(3 * math.log2(max(parts, 1)))
        scored = isinstance(self._model, Scorer)
        expected = min(searching + (2 if scored else 8), self._budget)
        price = self._decision.cost if self._decision.model == self._model.name else None
        return {
            "model": self._model.name,
            "method": "logprob" if scored else "resampling",
            "parts": parts,
            "expected_requests": expected,
            "budget": self._budget,
            "expected_cost": None if price is None else price * expected,
            "most_cost": None if price is None else price * self._budget,
        }

    async def carry_out(self, store: Store) -> Json:
        """Test a step of a run that is not at work, and add the result to it."""
        run, number = self._decision.run_id, self._step.number
        await self.search(await SideLog.about(store, run, "cause", number), lambda _: True)
        if self._control is None:
            raise UsageError(
                english("error", "Failed requests used up the budget. Try again later.")
            )
        event = self.result()
        try:
            await in_thread(lambda: add_annotation(store, run, number, event))
        except RunHeld as held:  # the requests have been paid for, so their result is not dropped
            logging.getLogger("tellwhy").warning("The tested cause was not recorded. %s", held)
        return event.report

    async def search(self, log: SideLog, affordable: Callable[[Json], bool]) -> None:
        """Make the requests. Whatever ends them, `result` then has what they showed."""
        trials = self._trials = Trials(
            self._model, self._context, self._made, self._decision, self._budget, log, affordable
        )
        self._search = Search(trials, self._context.parts)
        try:
            self._control = await trials.control()
            # A decision that the model will not make again cannot be taken from it.
            if repeats := trials.scored or self._control > 0:
                await self._search.run()
            self._outcome = "complete" if repeats else "unrepeated"
        except OutOfBudget:
            self._outcome = "out_of_budget"

    def result(self) -> CauseTested:
        trials = self._trials
        causes = self._ranked(trials, self._search.causes)
        facts = without_empty(
            model=self._model.name,
            method=self.estimate()["method"],
            parts=len(self._context.parts),
            requests=trials.requests,
            control=None if self._control is None else float(f"{self._control:.4g}"),
            outcome=self._outcome,
            agrees=self._agrees(causes),
            **trials.spent,
        )
        return CauseTested.of(facts, {"causes": causes})

    def _ranked(self, trials: Trials, causes: Sequence[Cause]) -> list[Json]:
        """Rank causes by their effect.

        Among equals, the obvious come last: that the user asked for the tool, or where a value
        came from, which `why` tells anyway.
        """
        calls = self._step.calls
        values = [str(value) for call in calls for _, value in flatten(call.arguments)]
        tools = keywords(" ".join(call.tool for call in calls))

        def order(cause: Json) -> tuple[float, ...]:
            asks = cause["kind"] == "user" and not tools.isdisjoint(keywords(cause["text"]))
            supplies = any(value in cause["text"] for value in values if value.strip())
            known = (asks, supplies, cause["kind"] == "user", bool(cause["together_with"]))
            return (-cause["effect"], not cause["narrowed"], *known, cause["without"])

        described = (self._described(trials, cause) for cause in causes)
        return sorted(filter(None, described), key=order)

    def _described(self, trials: Trials, cause: Cause) -> Json | None:
        if not (measured := trials.measured(cause.removed)):
            return None
        text = " ".join(part.text for part in cause.parts)
        return {
            "text": text if len(cause.parts) == 1 else clip(text, 2000),
            **measured,
            **dict.fromkeys(("kind", "run", "step", "tool", "field")),
            **self._context.place(cause.parts),
            "together_with": [part.text for part in cause.removed if part not in cause.parts],
            "narrowed": len(cause.parts) == 1,
        }

    def _agrees(self, causes: list[Json]) -> bool | None:
        """Tell whether the stated reason speaks of the strongest cause, by shared words."""
        stated = self._decision.explanation
        if stated.get("reason_method") != "stated" or not causes or not causes[0]["narrowed"]:
            return None
        said, cause = keywords(stated["reason"]), keywords(causes[0]["text"])
        # Any reason and any cause are likely to name the call itself.
        call = keywords(dumps([[call.tool, call.arguments] for call in self._step.calls]))
        distinctive = cause - call or cause
        return len(said & distinctive) >= min(2, math.ceil(len(distinctive) / 3)) > 0


def decided_step(state: RunState, number: int) -> Step:
    """Return a step that can be tested, or raise."""
    step = state.step(number)
    if state.is_workflow:
        child = next((call.child for call in step.calls if call.child), None)
        inside = (
            f" For what {step.calls[0].tool} did there, name its run: {child}." if child else ""
        )
        raise UsageError(f"Step {number} is a workflow's, and `why` tells what decided it.{inside}")
    if not (step.decision and (step.decision.calls or step.decision.text)):
        raise UsageError(
            english(
                "error",
                "Step {step} of run {id} has no decision on record to test.",
                step=number,
                id=state.id,
            )
        )
    if step.decision.withheld:
        raise UsageError(
            english(
                "error",
                "The record of run {id} lacks what the model saw in step {step}.",
                id=state.id,
                step=number,
            )
        )
    return step


def decider(state: RunState, number: int, known: Sequence[Model]) -> Model:
    """Find the model that decided a step, among `known` or else by its name."""
    decision = decided_step(state, number).decision
    name = decision.model if decision else None
    return next((model for model in known if model.name == name), None) or resolve(str(name))[0]


def _request(state: RunState, step: Step) -> Request:
    """Rebuild a step's request as it was, whatever has become of the agent since."""
    manifest = step.manifest
    # An imported run may have no schemas, and then its calls are all that is known of its tools.
    called = dict.fromkeys(call.tool for call in state.calls.values() if state.imported)
    tools = [*map(spec_of, manifest.get("tools") or [{"name": name} for name in called])]
    tools = [tool for tool in tools if step.offered is None or tool.name in step.offered]
    clipped = any(cut.call for one in state.steps[: step.number] for cut in one.cuts)
    return Request(
        step=step.number,
        instructions=instructions_of(
            manifest.get("instructions", ""), manifest.get("server_notes", ())
        ),
        tools=[*tools, READER] if clipped else tools,
        messages=visible(state, step.window, step.shown),
        explain=manifest.get("explain", "off"),
        output=manifest.get("output"),
        trace=SourceTracer("").trace,
        on_text=None,
    )
