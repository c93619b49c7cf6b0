"""Judge a call by the policy, by what the run has done, and by the agents above it."""

from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import NamedTuple

from tellwhy.events.model_protocol import ToolSpec
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.gate.settings import GateConfig
from tellwhy.gate.sources import RunSources, Sources
from tellwhy.policy.call_history import CallHistory, unmasked_in_team
from tellwhy.policy.policy import ALLOWED, Judgement, strictest
from tellwhy.policy.variables import PolicyInput
from tellwhy.text.display import percent
from tellwhy.text.json_text import Json


class Proposal(NamedTuple):
    """A call as it is judged, with nothing masked."""

    call: Call
    tool: ToolSpec
    arguments: Json  # as validated
    received: Json  # as the function takes them: with defaults, and after validators
    sources: Sources
    agent: Json  # its attributes
    now: datetime


class Gate:
    """It records nothing. `above` has the gate of each agent above, with its call that led here."""

    def __init__(
        self,
        config: GateConfig,
        state: RunState,
        sources: RunSources,
        above: list[tuple["Gate", Call]],
    ) -> None:
        self.above = above
        self.governed: bool = config.governed or any(gate.governed for gate, _ in above)
        self._config = config
        self._state = state
        self._unmasked = partial(unmasked_in_team, state)
        self._history = CallHistory(sources.returned, self._unmasked)
        self._denied: list[tuple[str, Json]] = []

    def add_step(self, step: Step) -> None:
        self._history.add([*step.calls, *self._state.below(step.calls)], {})
        for call in step.calls:
            if call.status == "denied":
                self._denied.append((call.tool, self._unmasked(call.arguments)))

    def judge(self, proposal: Proposal) -> Judgement:
        """Return the strictest of this agent's judgement and that of each agent above it."""
        if not (self.governed or self._denied or self.above):
            return ALLOWED
        state, call = self._state, proposal.call
        facts = PolicyInput(
            tool=proposal.tool,
            arguments=proposal.received,
            sources=proposal.sources,
            confidence=state.explanation_of(call).get("confidence"),
            agent=proposal.agent,
            user=state.unmasked(state.start.user),
            history=self._history,
            now=proposal.now,
        )
        judgements = [self._judge(facts, proposal, self._before(call))]
        for gate, theirs in self.above:
            seen = facts._replace(agent=gate._config.attributes, history=gate._history)
            judgements.append(gate._judge(seen, proposal, [*gate._before(theirs), theirs]))
        return strictest(judgements)

    def _before(self, call: Call) -> list[Call]:
        calls = self._state.steps[call.step - 1].calls
        return calls[: calls.index(call)]

    def _judge(self, facts: PolicyInput, proposal: Proposal, earlier: list[Call]) -> Judgement:
        """Confidence can send a call to a person. It never lets one through."""
        judgement, least, call = ALLOWED, self._config.min_confidence, proposal.call
        if self._config.policy:
            below = [one for one in self._state.below(earlier) if one is not call]
            self._history.meanwhile(earlier + below, {})
            judgement = self._config.policy.judge(facts)
        if judgement.verdict != "allow":
            return judgement
        if (call.tool, proposal.arguments) in self._denied:
            reason = "Earlier in the run, this very call was denied or its request expired."
            return replace(judgement, verdict="ask", rule="denied_before", reason=reason)
        confidence = facts.confidence
        if least is None or (confidence is not None and confidence >= least):
            return judgement
        had = "gave no confidence" if confidence is None else f"was {percent(confidence)} sure"
        reason = f"The model {had}, and min_confidence is {percent(least)}."
        return replace(judgement, verdict="ask", rule="min_confidence", reason=reason)
