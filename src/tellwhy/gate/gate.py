"""Judge a call by the policy, by what came before it, and by the agents above it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from tellwhy.events.event import without_empty
from tellwhy.events.kinds import Verdict
from tellwhy.events.messages import AssistantMessage, ToolResult, UserMessage
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.gate.conversation import Conversation, call_key, copied_calls, refused_by
from tellwhy.gate.settings import GateConfig
from tellwhy.gate.sources import RunSources, Sources
from tellwhy.policy.call_history import CallHistory, unmasked_in_team
from tellwhy.policy.functions import PolicyFunction
from tellwhy.policy.limits import Charge
from tellwhy.policy.policy import ALLOWED, VERDICTS, Assessment, Judgement, strictest
from tellwhy.policy.variables import PolicyInput
from tellwhy.text.display import percent
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

OWN_RULES = ("min_confidence", "denied_before", "already_waiting")  # no policy has these

Used = Callable[[Charge], Decimal]  # what other calls have spent of a limit


class Proposal(NamedTuple):
    """A call as it is judged, with nothing masked."""

    run_id: str
    call: Call
    tool: ToolSpec
    arguments: Json  # as validated
    received: Json  # as the function takes them: with defaults, and after validators
    sources: Sources
    agent: Json  # its attributes
    now: datetime
    seq: float = math.inf  # of its check, if that is past
    seen: Mapping[str, int] = {}  # in a parallel step, how far each run at work has come
    replayed: bool = False  # those are positions in the recorded runs


class Assessed(NamedTuple):
    """What one gate makes of a call before any limit's sum is read."""

    policy: Assessment | None
    least: Judgement | None  # by the gate's own rules


class Gate:
    """It records nothing. `above` has the gate of each agent above, with its call that led here."""

    def __init__(
        self,
        config: GateConfig,
        state: RunState,
        sources: RunSources,
        above: list[tuple["Gate", Call]],
        earlier: Conversation | None,
        replayed: RunState | None,
    ) -> None:
        self.above = above
        self.governed: bool = config.governed or any(gate.governed for gate, _ in above)
        self._config = config
        self._state = state
        self._sources = sources
        self._earlier = earlier
        self._replayed = replayed
        self._place = without_empty(run=state.start.turn and state.id, turn=state.start.turn)
        self._in_turn = CallHistory(partial(sources.returned, since=0), self._unmasked)
        self._in_conversation = CallHistory(
            partial(sources.returned, since=None),
            self._unmasked,
            as_data=True,
            earlier=earlier.calls if earlier else None,
        )
        if not earlier and (state.start.history or state.start.earlier):
            self._in_conversation.add(copied := [*copied_calls(state.start)], {})
            sources.add_copied(copied)
        self._denied: dict[Hashable, Verdict] = {}
        self._dialogue = _Dialogue(state)

    def add_step(self, step: Step) -> None:
        calls = [*step.calls, *self._state.below(step.calls)]
        self._in_turn.add(calls, self._place)
        self._in_conversation.add(self._not_earlier(calls), self._place)
        for call in step.calls:
            if call.status == "denied":
                self._denied[call_key(call.tool, self._unmasked(call.arguments))] = refused_by(call)
        if any(message.role == "user" for message in step.heard):  # an import has all its turns
            returned = partial(self._sources.returned, since=step.number)
            self._in_turn = CallHistory(returned, self._unmasked)

    def function(self, name: str) -> PolicyFunction:
        """Return the application's function that a policy here or above has called."""
        policies = (gate._config.policy for gate in (self, *(gate for gate, _ in self.above)))
        return next(one.functions[name] for one in policies if one and name in one.functions)

    def positions(self, call: Call) -> dict[str, int]:
        """Say how far the team has come, if other calls may go on beside this one."""
        line = [(self, call), *self.above]
        if any(gate._state.steps[own.step - 1].is_parallel for gate, own in line):
            return line[-1][0]._state.positions()
        return {}

    def assess(self, proposal: Proposal, answers: Sequence[Json]) -> list[Assessed]:
        """Put a call to this agent's rules and to those of each above. Raises `Unanswered`."""
        if not (self.governed or self._denied or self.above or self._earlier):
            return []
        self._sources.focus()
        state, call = self._state, proposal.call
        line = [(self, call), *self.above]
        top, its_call = line[-1]
        facts = PolicyInput(
            tool=proposal.tool,
            arguments=proposal.received,
            sources=proposal.sources,
            confidence=state.explanation_of(call).get("confidence"),
            agent=proposal.agent,
            user=state.unmasked(state.start.user),
            history=self._in_turn,
            now=proposal.now,
            said=partial(top._dialogue.before, its_call.step),
            user_messages=partial(top._dialogue.user_messages, its_call.step),
            instead_of=call.decided.get("instead_of"),
            answers=answers,
        )
        found = []
        for gate, theirs in line:
            assessment = None
            if policy := gate._config.policy:
                whole = policy.history == "conversation"
                history = (
                    top._history(its_call, proposal, True)
                    if whole
                    else gate._history(theirs, proposal, False)
                )
                agent = proposal.agent if gate is self else gate._config.attributes
                is_same = agent is facts.agent and history is facts.history
                assessment = policy.assess(
                    facts if is_same else facts._replace(agent=agent, history=history)
                )
            found.append(Assessed(assessment, gate._by_own_rules(proposal, facts.confidence)))
        return found

    def _unmasked(self, value: Any) -> Any:
        value = unmasked_in_team(self._state, value)
        return unmasked_in_team(self._replayed, value) if self._replayed else value

    def _history(self, own: Call, proposal: Proposal, whole: bool) -> CallHistory:
        """Return the calls before the proposed one, which is `own` or a sub-agent's for it."""
        before = self._beside(own, proposal) if proposal.seen else self._before(own, proposal)
        history = self._in_conversation if whole else self._in_turn
        history.meanwhile(self._not_earlier(before) if whole else before, self._place)
        return history

    def _before(self, own: Call, proposal: Proposal) -> list[Call]:
        calls, judged = self._state.steps[own.step - 1].calls, proposal.call
        at = calls.index(own) + (own is not judged)
        before = calls[:at]
        if self._state.start.framework:  # which may have brought a later call first
            started = (one for one in calls[at + 1 :] if one.ran and one.intent)
            before += [one for one in started if one.intent and one.intent.seq < proposal.seq]
        below = [one for one in self._state.below(before) if one is not judged]
        if proposal.seq < math.inf:  # a past sub-agent has made its later calls too
            below = [one for one in below if one.checks[0].time <= judged.checks[-1].time]
        return before + below

    def _beside(self, own: Call, proposal: Proposal) -> list[Call]:
        """Timing orders a parallel step's calls, so a replay takes them from the record."""
        run = self._replayed if self._replayed and proposal.replayed else self._state
        calls = run.as_of(run.steps[own.step - 1].calls, proposal.seen)
        judged = proposal.run_id, proposal.call.id
        return [one for one in calls if (one.checks[0].run_id, one.id) != judged]

    def _not_earlier(self, calls: list[Call]) -> list[Call]:
        if not (earlier := self._earlier):
            return calls
        return [call for call in calls if not earlier.has(self._state, call)]

    def _by_own_rules(self, proposal: Proposal, confidence: float | None) -> Judgement | None:
        """Confidence can send a call to a person. It never lets one through."""
        config, earlier, found = self._config, self._earlier, []
        if self._denied or earlier:
            key = call_key(proposal.call.tool, proposal.arguments)
            remembers = config.policy and config.policy.history == "conversation"
            if earlier and earlier.is_waiting(key, but_for=self._state.id):
                reason = english(
                    "rule", "This very call already waits for a person, from an earlier turn."
                )
                found.append(Judgement("block", "already_waiting", reason))
            if verdict := self._denied.get(key):
                reason = english(
                    "rule", "Earlier in the run, this very call was denied or its request expired."
                )
                found.append(Judgement(verdict, "denied_before", reason))
            elif earlier and remembers and (verdict := earlier.denied.get(key)):
                reason = english(
                    "rule", "In an earlier turn, this very call was denied or its request expired."
                )
                found.append(Judgement(verdict, "denied_before", reason))
        least = config.min_confidence
        if least is not None and (confidence is None or confidence < least):
            template = NP_("rule", "The model gave no confidence, and min_confidence is {least}.")
            if confidence is not None:
                template = NP_("rule", "The model was {sure} sure, and min_confidence is {least}.")
            reason = english("rule", template, sure=percent(confidence or 0), least=percent(least))
            found.append(Judgement(config.when_unsure, "min_confidence", reason))
        return strictest(found) if found else None


def charges_in(found: Sequence[Assessed]) -> dict[str, Decimal]:
    """Return what a call adds to each counter. Rules that share one count it once."""
    amounts: dict[str, Decimal] = {}
    for assessment in filter(None, (one.policy for one in found)):
        for charge in assessment.charges:
            amounts[charge.counter] = max(charge.amount, amounts.get(charge.counter, charge.amount))
    return amounts


def judgement_of(found: Sequence[Assessed], used: Used) -> Judgement:
    """Return the strictest judgement, with every rule that matched in any policy."""
    judgements = []
    for policy, least in found:
        judgement = ALLOWED
        if policy:
            judgement = policy.judgement({one.rule: used(one) for one in policy.charges})
        if least and VERDICTS.index(least.verdict) > VERDICTS.index(judgement.verdict):
            judgement = replace(
                judgement, verdict=least.verdict, rule=least.rule, reason=least.reason
            )
        judgements.append(judgement)
    if len(judgements) < 2:
        return judgements[0] if judgements else ALLOWED
    return replace(
        strictest(judgements),
        matched=_distinct([one for judgement in judgements for one in judgement.matched]),
        limits=_distinct([one for judgement in judgements for one in judgement.limits]),
    )


def _distinct(records: list[Json]) -> list[Json]:
    return [one for at, one in enumerate(records) if one not in records[:at]]


class _Dialogue:
    """Follows what the user said last, and the reply before that. A question is a reply too."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._said = "", ""
        self._reply = ""  # since then
        asked = (
            at
            for at in range(state.opening - 1, 0, -1)
            if isinstance(state.messages[at], UserMessage)
        )
        self._read = next(asked, 0)  # messages

    def before(self, step: int) -> tuple[str, str]:
        state = self._state
        end = state.steps[step - 1].shown
        for message in state.messages[self._read : end]:
            if isinstance(message, UserMessage):
                self._hear(message.text, self._reply)
            elif isinstance(message, AssistantMessage):
                self._reply = message.text or self._reply
            elif isinstance(message, ToolResult):
                call = state.calls.get(message.call_id)
                if call and call.is_question and call.status == "ok":
                    self._hear(message.text, call.arguments["question"])
        self._read = max(self._read, end)
        return self._said

    def user_messages(self, step: int) -> list[str]:
        read = self._state.messages[: self._state.steps[step - 1].shown]
        return [self._state.unmasked(one.text) for one in read if isinstance(one, UserMessage)]

    def _hear(self, text: str, reply: str) -> None:
        user, agent = self._state.unmasked([text, reply])
        self._said, self._reply = (user, agent), ""
