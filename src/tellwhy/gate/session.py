"""A run's way to its tools, for any client: the loop, a backtest, or another framework.

check -> start (commit the intent) -> the client runs the tool -> finish

Every call is validated, traced and judged in `check`, each time that it would start.
"""

import asyncio
import copy
import hashlib
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, partial
from typing import Any

from tellwhy.events.approvers import Refusal, Signer, refusal, restrictions
from tellwhy.events.causes import Cause
from tellwhy.events.context import is_governed, schema_in
from tellwhy.events.event import run_id, without_empty
from tellwhy.events.explanation import Source
from tellwhy.events.kinds import CallChecked, Objection
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.events.pending import has_expired, kind_of, question_id
from tellwhy.events.steps import Call, Outcome, Step, failure, interrupted, killed, stub
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.gate import call_events
from tellwhy.gate.gate import Assessed, Gate, Proposal, charges_in, judgement_of
from tellwhy.gate.given_results import given_result
from tellwhy.gate.outcomes import (
    Allowed,
    AlreadyDone,
    Blocked,
    CheckOutcome,
    Invalid,
    NeedsApproval,
    OutcomeUnknown,
)
from tellwhy.gate.recorder import Recorder
from tellwhy.gate.settings import GateConfig, has_own_run, is_judged
from tellwhy.gate.sources import RunSources
from tellwhy.policy.functions import PolicyFunction, Unanswered
from tellwhy.policy.limits import Charge
from tellwhy.policy.policy import Judgement, not_finite
from tellwhy.storage.limits import Ledger
from tellwhy.text.display import clip, describe_error
from tellwhy.text.json_schema import defaults_in
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.language import NP_, speaking
from tellwhy.text.placeholders import PLACEHOLDER
from tellwhy.text.recorded import english
from tellwhy.tools.approved_values import as_approved, matched
from tellwhy.tools.coercion import coerce
from tellwhy.tools.context import Context, first_given
from tellwhy.tools.signature import InvalidArguments
from tellwhy.tools.tool import Tool, as_received, bind

Answer = Callable[[PolicyFunction, list[Any]], Json]  # gives a function's answer for its arguments

_LONGEST_VALUE = 200  # characters that are recorded of a text that decided a rule
_PREVIEW_SECONDS = 1.0  # for which an assessment stands, if the run does not move on


class Session:
    """`parent` is the session that a sub-agent works for, with the call that began it."""

    def __init__(
        self,
        config: GateConfig,
        recorder: Recorder,
        parent: tuple["Session", Call] | None = None,
        workflow_values: Json | None = None,
    ) -> None:
        self._config = config
        self._recorder = recorder
        self._state = recorder.state
        self._parent = parent[0] if parent else None
        told: list[str | Json] = [config.instructions, workflow_values or {}]
        self.sources: RunSources = RunSources(
            self._state, recorder.masker, told, parent and parent[0].sources, recorder.earlier
        )
        above = [(parent[0]._gate, parent[1]), *parent[0]._gate.above] if parent else []
        self._gate: Gate = Gate(
            config, self._state, self.sources, above, recorder.earlier, recorder.replayed
        )
        # By call: the run's last event then, the time, and how to go on from there.
        self._previews: dict[str, tuple[int, float, Callable[..., Awaitable[CheckOutcome]]]] = {}

    @cached_property
    def context(self) -> Context:
        """What the application's functions are told of this run."""
        start, above = self._state.start, self._parent.context if self._parent else Context()
        return Context(
            user=copy.deepcopy(self._state.unmasked(start.user)),
            deps=first_given(self._recorder.deps, self._config.deps, above.deps),
            run_id=self._state.id,
            conversation=self._state.unmasked(start.conversation) or above.conversation,
        )

    def add_step(self, step: Step) -> None:
        """Take in a step that is over, for later calls to be traced and judged against."""
        self.sources.add_step(step)
        self._gate.add_step(step)

    async def check(
        self, call: Call, recorded: Call | None = None, *, start: bool = True
    ) -> CheckOutcome:
        """Decide whether a call runs, and record that. A replay gives it as `recorded` too.

        Without `start`, a call that is allowed is not recorded, and has to be checked again.
        If that is at once, and nothing was recorded between, only its limits are read anew.
        """
        if preview := self._previews.pop(call.id, None):
            seq, when, conclude = preview
            if seq == self._state.last.seq and time.monotonic() - when < _PREVIEW_SECONDS:
                return await conclude(start=start)
        if call.is_writing:
            return self._unknown(call, killed(call.tool))
        if call.settled:
            return AlreadyDone(call)
        if call.status == "unknown":
            return OutcomeUnknown(call)
        if call.question and has_expired(call):
            problem = english(
                "result", "Nobody approved it in time. {tool} did not run.", tool=call.tool
            )
            problem = english("result", "Nobody replied in time.") if call.is_question else problem
            call_events.finish(self._recorder, call, failure("denied", "expired", problem))
            return Blocked(call)
        offered = self._config.all_tools if "instead_of" in call.decided else self._config.tools
        names = self._state.steps[call.step - 1].offered
        if names is not None and "instead_of" not in call.decided:
            offered = {name: offered[name] for name in names if name in offered}
        if not (tool := offered.get(call.tool)):
            known = ", ".join(self._config.tools if names is None else names) or "none"
            problem = english(
                "result",
                "There is no tool named {tool}. The tools are: {tools}.",
                tool=call.tool,
                tools=known,
            )
            call_events.refuse(self._recorder, call, failure("invalid", "unknown_tool", problem))
            return Invalid(call)
        given = self._restored(call)
        try:
            arguments, keywords, repairs = self._bind(call, tool, given)
        except Exception as error:  # a validator of the user's may raise anything
            return self._refuse(call, tool, given, error)
        if call.child and call.in_flight:  # the child goes on, and its own calls are judged
            return Allowed(call, tool, keywords, repeated=True)
        if not is_judged(tool):
            return self._check_unjudged(call, tool, arguments, keywords)
        return await self._check_judged(call, tool, arguments, keywords, repairs, recorded, start)

    async def start(self, allowed: Sequence[Allowed]) -> None:
        """Commit the calls' intent, to disk if they write. No tool may run if this raises."""
        try:
            if self._recorder.rows or self._recorder.lease.cancel:  # else `check` has committed it
                writes = any(one.tool.effect != "read" for one in allowed)
                await self._recorder.checkpoint(durable=writes)
        except asyncio.CancelledError:
            self.withdraw(allowed)
            raise

    def withdraw(self, allowed: Sequence[Allowed]) -> None:
        """Record that these calls never began, although their intent is on record."""
        for one in allowed:
            unsure = one.repeated or None
            call_events.finish(self._recorder, one.call, call_events.NEVER_BEGAN, unsure=unsure)

    def finish(self, allowed: Allowed, outcome: Outcome, duration_ms: float) -> None:
        """Record what came of a call, and which tool is to stand in for it if it failed."""
        tool = allowed.tool
        # Another tool does not share this one's key, so it may stand in only after a sure failure.
        sure = tool.effect == "read" or outcome.sure
        stands_in = outcome.status == "error" and sure and "alone" not in self._state.fork
        call_events.finish(
            self._recorder,
            allowed.call,
            outcome,
            duration_ms=duration_ms,
            fallback=tool.fallback.name if stands_in and tool.fallback else None,
            unsure=not sure or None,
        )

    async def wait(self, call: Call) -> None:
        """Record that the run waits for a person because of this call, unless it does already."""
        state, cause = self._state, self._why_it_waits(call)
        if state.awaited is not call or (call.child and state.cause != str(cause)):
            call_events.wait(self._recorder, call, cause)
        await self._recorder.checkpoint(durable=True)

    def assess_again(
        self, call: Call, check: CallChecked, now: datetime, answer: Answer
    ) -> list[Assessed]:
        """Assess a past call as `check` would under this policy, and record nothing."""
        state = self._state
        manifest = state.steps[call.step - 1].manifest
        if not (check.judged or is_governed(manifest)):
            # Nothing judged it then, so it lacks the types and defaults of its schema.
            schema, arguments = schema_in(manifest, call.tool), call.arguments
            if schema and not check.verdict:
                with suppress(InvalidArguments):
                    arguments = coerce(arguments, schema)[0]
            call.intent = check.replace(
                body=check.body | {"judged": defaults_in(schema) | arguments}
            )
        effect = check.effect or ("read" if only_reads(call) else "write")
        proposal = Proposal(
            state.id,
            call,
            ToolSpec(call.tool, "", {}, effect),
            arguments=state.unmasked(call.arguments),
            received=state.unmasked(call.received),
            sources={path: Source(**one) for path, one in state.unmasked(check.sources).items()},
            agent=manifest.get("attributes", {}) | {"name": state.start.agent},
            now=now,
            seq=check.seq,
            seen=check.seen,
        )
        answers = state.unmasked(check.functions)[:]
        while True:
            try:
                return self._gate.assess(proposal, answers)
            except Unanswered as asked:
                answers.append(answer(self._gate.function(asked.function_name), asked.arguments))

    def _restored(self, call: Call) -> Json:
        """Return the model's or an approver's arguments, with originals for placeholders."""
        written, masker = call.edited or call.decided.get("arguments", {}), self._recorder.masker
        masker.watch_for(masker.originals_of(written))  # the tool may repeat what it is handed
        return dict(self._state.unmasked(written))

    def _bind(self, call: Call, tool: Tool, given: Json) -> tuple[Json, Json, list[str]]:
        if "problem" in call.decided:
            raise InvalidArguments(call.decided["problem"])
        if self._recorder.store:  # a recording has no vault
            for name in PLACEHOLDER.findall(dumps(given)):
                if self._recorder.masker.masks or name.startswith("KEY_"):
                    raise InvalidArguments(f"[{name}] stands for no value that this run holds")
        return bind(tool, given)

    def _refuse(self, call: Call, tool: Tool, given: Json, error: Exception) -> Blocked | Invalid:
        if self._config.policy and (judgement := not_finite(given)):
            self._record_check(call, tool, judgement, given)
            return self._block(call, judgement)
        kind = "truncated" if call.decided.get("cut") else "invalid_arguments"
        problem = str(error) if isinstance(error, InvalidArguments) else describe_error(error)
        template = NP_(
            "result", "{problem}. {tool} did not run. Correct the arguments and call it again."
        )
        said = english("result", template, problem=problem.rstrip("."), tool=tool.name)
        outcome = failure("invalid", kind, said)
        call_events.refuse(self._recorder, call, outcome)
        return Invalid(call)

    def _check_unjudged(
        self, call: Call, tool: Tool, arguments: Json, keywords: Json
    ) -> Allowed | NeedsApproval:
        if has_own_run(tool):
            facts = {"effect": "read", "started": True, "child": self._child_id(call)}
            call_events.check(self._recorder, call, facts, arguments)
            return Allowed(call, tool, keywords, repeated=False)
        if not call.question:
            facts = {"effect": "read", "question": True, "expires_in": self._config.approval_expiry}
            call_events.check(self._recorder, call, facts, arguments, reason=arguments["question"])
        return NeedsApproval(call)

    async def _check_judged(
        self,
        call: Call,
        tool: Tool,
        arguments: Json,
        keywords: Json,
        repairs: list[str],
        recorded: Call | None,
        start: bool,
    ) -> CheckOutcome:
        as_before = self._as_before(call, tool, arguments, keywords)
        unchanged = call.asked is not None and as_before is not None
        keywords, replayed = self._as_recorded(recorded, arguments, as_before or keywords)
        # A reconcile function has to look for the very id that a default factory made.
        needed = self._gate.governed or tool.reconcile
        received = as_received(tool, keywords) if needed else arguments
        if call.answers:
            self.sources.add_edits(call)
        sources, for_the_record = self.sources.of(arguments, tool.parameters)
        then = _same_check(call, recorded) if recorded else None
        now = datetime.fromisoformat(then.time) if then else datetime.now(UTC)
        spec, agent = self._config.all_specs[call.tool], self._config.attributes
        proposal = Proposal(self._state.id, call, spec, arguments, received, sources, agent, now)
        if then and then.seen:
            proposal = proposal._replace(seen=then.seen, replayed=True)
        elif seen := self._gate.positions(call):
            proposal = proposal._replace(seen=seen)
        assessed, answers = await self._assess(proposal, then)
        arguments, received = self.sources.masked([arguments, received | replayed])
        details = {
            "judged": received if received != arguments else None,
            "sources": {path: source.recorded() for path, source in for_the_record.items()},
            "repairs": repairs,
            "functions": answers,
            "seen": proposal.seen,
        }
        allowed = Allowed(call, tool, keywords, repeated=call.in_flight)
        decide = partial(self._decide, allowed, arguments, details, unchanged)
        conclude = partial(self._conclude, allowed, assessed, then, decide)
        if (outcome := await conclude(start=start)) is allowed and not start:
            self._previews[call.id] = self._state.last.seq, time.monotonic(), conclude
        return outcome

    async def _conclude(
        self,
        allowed: Allowed,
        assessed: list[Assessed],
        then: CallChecked | None,
        decide: Callable[[bool, Judgement, bool], CheckOutcome],
        *,
        start: bool,
    ) -> CheckOutcome:
        """Decide on an assessed call, in one transaction with any limits that it spends."""
        call, tool, charges = allowed.call, allowed.tool, charges_in(assessed)
        if not (charges and self._recorder.store):
            return decide(start, judgement_of(assessed, partial(recorded_sum, then)), False)

        def within_limits(ledger: Ledger) -> CheckOutcome:
            judgement = judgement_of(assessed, lambda one: ledger.used(one.counter, one.seconds))
            if (outcome := decide(start, judgement, True)) is allowed and start:
                ledger.charge(charges)
            return outcome

        # This commit also holds the intents of the branches that were judged before it.
        durable = tool.effect != "read" or self._state.steps[call.step - 1].has_branches
        before = call.intent
        try:
            return await self._recorder.save_with_ledger(
                call, charges, within_limits, durable=durable
            )
        except asyncio.CancelledError:
            if call.in_flight and call.intent is not before:
                self.withdraw([allowed])
            raise

    async def _assess(
        self, proposal: Proposal, then: CallChecked | None
    ) -> tuple[list[Assessed], list[Json]]:
        """Assess a call, asking the application's functions. A replay has their answers `then`."""
        answers: list[Json] = []
        while True:
            try:
                return self._gate.assess(proposal, answers), answers
            except Unanswered as asked:
                function = self._gate.function(asked.function_name)
                if then:
                    known = [] if answers else self._state.unmasked(then.functions)
                    answers += known or [unrecorded(function, asked.arguments)]
                else:
                    answers.append(await function.answer(asked.arguments, self.context))

    def _decide(
        self,
        allowed: Allowed,
        arguments: Json,
        details: Json,
        unchanged: bool,
        start: bool,
        judgement: Judgement,
        limited: bool,
    ) -> CheckOutcome:
        """Record a judgement, and say what follows from it and from any person's answer."""
        call, tool, verdict = allowed.call, allowed.tool, judgement.verdict
        if call.question and unchanged and verdict != "block" and not _asks_others(call, judgement):
            return NeedsApproval(call)  # a looser policy does not answer for whoever was asked
        approved = _is_approved(call, judgement, unchanged)
        if approved and (refused := self._refusal_of_approver(call, judgement)):
            with speaking("en"):
                reason = f"{judgement.reason} Its approval no longer counts. {refused}"
            approved, judgement = False, replace(judgement, reason=reason)
            details = details | {"objection": refused.code}
        runs = verdict == "allow" or approved
        writes = tool.effect != "read"
        if allowed.repeated and writes and not runs:
            what = NP_(
                "ending", "was running when its process died, and may not be repeated unasked"
            )
            return self._unknown(call, interrupted(call.tool, "write", "crash", what))
        if runs and (given := given_result(self._state, tool.name, arguments)):
            self._record_check(call, tool, judgement, arguments, ["stubbed"], **details)
            stand_in = tool.fallback.name if tool.fallback and given.status == "error" else None
            call_events.finish(self._recorder, call, given, stubbed=True, fallback=stand_in)
            return AlreadyDone(call)
        if runs and writes and "stubs" in self._state.fork and not has_own_run(tool):
            self._record_check(call, tool, judgement, arguments, ["stubbed"], **details)
            outcome = stub(tool.name, arguments, self._state.fork["stubs"])
            call_events.finish(self._recorder, call, outcome, stubbed=True)
            return AlreadyDone(call)
        if runs and not start:
            return allowed
        if runs:
            marks = ["started", "charged"] if limited else ["started"]
            self._record_check(call, tool, judgement, arguments, marks, **details)
            return allowed
        self._record_check(call, tool, judgement, arguments, **details)
        return self._block(call, judgement) if verdict == "block" else NeedsApproval(call)

    def _refusal_of_approver(self, call: Call, judgement: Judgement) -> Refusal | None:
        """Put the approver to today's rules, which may not be those that asked."""
        assert call.approval
        signer = Signer(call.approval.by or "", call.approval.known_by)
        return refusal(judgement.matched, signer, self._state.unmasked(self._state.start.user))

    def _as_before(self, call: Call, tool: Tool, arguments: Json, keywords: Json) -> Json | None:
        """Return the keywords that a person was asked about, or that an earlier try was given.

        None if they have changed since, as they do if a validator reads a rate.
        """
        if not (check := call.asked or call.intent):
            return None
        self._recorder.masker.mask(as_received(tool, keywords))  # no vault holds a key among them
        asked, judged = self._state.unmasked([check.arguments, check.judged])
        if asked.keys() != arguments.keys():
            return None
        return as_approved(tool, arguments, keywords, judged or asked)

    def _as_recorded(self, old: Call | None, arguments: Json, keywords: Json) -> tuple[Json, Json]:
        """In a replay, take over the ids, times and order of sets that the record has.

        Return the keywords, and what the record holds for them if nothing else differs.
        """
        if old and old.intent and (self._gate.governed or old.intent.judged):
            same = matched(arguments, keywords, self._state.unmasked(old.received))
            if same is not None:
                return same, {name: old.received[name] for name in same if name in old.received}
        return keywords, {}

    def _record_check(
        self,
        call: Call,
        tool: Tool,
        judgement: Judgement,
        arguments: Json,
        marks: Sequence[str] = (),
        seen: object = None,
        objection: Objection | None = None,
        **body: object,
    ) -> None:
        facts: Json = {"effect": tool.effect, "verdict": judgement.verdict}
        facts |= dict.fromkeys(marks, True)
        if "started" in marks and has_own_run(tool):
            facts["child"] = self._child_id(call)
        asks, logged = judgement.verdict in ("ask", "confirm") and not marks, judgement.would_be
        facts |= without_empty(
            declared_write=tool._declared_write or None,
            rule=judgement.rule,
            undecided=judgement.undecided or None,
            expires_in=self._config.approval_expiry if asks else None,
            objection=objection,
            would_be=logged and logged.verdict,
            would_rule=logged and logged.rule,
            seen=seen,
        )
        body |= {"reason": judgement.reason, "would_reason": logged and logged.reason}
        if judgement.matched or judgement.limits:
            body |= {"matched": [*map(self._short, judgement.matched)], "limits": judgement.limits}
        call_events.check(self._recorder, call, facts, arguments, **body)

    def _short(self, match: Json) -> Json:
        """Clip a rule's long values. They are masked first, as half of one would not be found."""
        values = [
            one | {"value": clip(self._recorder.masker.mask(one["value"]), _LONGEST_VALUE)}
            if isinstance(one["value"], str) and len(one["value"]) > _LONGEST_VALUE
            else one
            for one in match.get("values", ())
        ]
        return match | {"values": values}

    def _block(self, call: Call, judgement: Judgement) -> Blocked:
        problem = english(
            "result",
            "Blocked by policy, so {tool} did not run: {reason:rule}",
            tool=call.tool,
            reason=judgement.reason,
        )
        call_events.finish(self._recorder, call, failure("blocked", "blocked", problem))
        return Blocked(call)

    def _unknown(self, call: Call, outcome: Outcome) -> OutcomeUnknown:
        call_events.finish(self._recorder, call, outcome)
        return OutcomeUnknown(call)

    def _child_id(self, call: Call) -> str:
        """It is always the same, so a resumed parent finds its child and begins no second."""
        return run_id(hashlib.sha256(f"{self._state.id} {call.id}".encode()).digest())

    def _why_it_waits(self, call: Call) -> Cause:
        if call.child:
            child = self._state.children[call.child]
            return Cause("child_waits", tool=call.tool, cause=child.cause)
        assert call.question
        if call.is_question:
            return Cause("question", question=call.arguments["question"])
        return call_events.cause_of_wait(kind_of(call), call, question_id(call.question))


def unrecorded(function: PolicyFunction, arguments: list[Any]) -> Json:
    """Stand in for a function that may not be called, which blocks the call."""
    error = "Its answer is not on record."
    return {"function": function.name, "arguments": arguments, "error": error}


def _is_approved(call: Call, judgement: Judgement, unchanged: bool) -> bool:
    """Tell whether a person has said yes to this very call, and was the right one to ask."""
    asked, answer = call.asked, call.approval
    if not (asked and answer) or has_expired(call) or judgement.verdict == "block":
        return False
    if asked.verdict == "confirm" and judgement.verdict == "ask":  # a user is no operator
        return False
    if answer.arguments:  # they are the approver's own, unless they bring in another rule
        return _asking_rules(judgement.matched) <= _asking_rules(asked.matched) | {asked.rule}
    return unchanged


def _asks_others(call: Call, judgement: Judgement) -> bool:
    """Tell whether the policy has changed who may approve since a call began to wait."""
    asked = call.asked.matched if call.asked else []
    return judgement.verdict == "ask" and restrictions(judgement.matched) != restrictions(asked)


def _asking_rules(matched: Sequence[Json]) -> set[str | None]:
    return {one["rule"] for one in matched if one["then"] == "ask" and "mode" not in one}


def _same_check(call: Call, recorded: Call) -> CallChecked | None:
    """Find the recorded check that came after as many answers as the call has had now."""
    answered = len(call.answers)
    if answered >= len(recorded.answers):
        return recorded.intent
    earlier = (one for one in reversed(recorded.checks) if one.seq < recorded.answers[answered].seq)
    return next(earlier, recorded.intent)


def recorded_sum(then: CallChecked | None, charge: Charge) -> Decimal:
    sums = (one["used"] for one in (then.limits if then else ()) if one["rule"] == charge.rule)
    return Decimal(str(next(sums, 0)))
