"""A run's way to its tools, for any client: the loop, a backtest, or another framework.

check -> start (commit the intent) -> the client runs the tool -> finish

Every call is validated, traced and judged in `check`, each time that it would start.
"""

import asyncio
import copy
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from tellwhy.events.causes import Cause, CauseCode
from tellwhy.events.context import is_governed, schema_in
from tellwhy.events.event import run_id, without_empty
from tellwhy.events.explanation import Source
from tellwhy.events.kinds import CallChecked, RunWaiting
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.events.pending import has_expired, question_id
from tellwhy.events.steps import Call, Outcome, Step, failure, interrupted, stub
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.gate import call_events
from tellwhy.gate.gate import Gate, Proposal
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
from tellwhy.policy.policy import Judgement, not_finite
from tellwhy.text.display import call_text, clip, describe_error
from tellwhy.text.json_schema import defaults_in
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.placeholders import PLACEHOLDER
from tellwhy.tools.approved_values import as_approved, matched
from tellwhy.tools.coercion import coerce
from tellwhy.tools.context import Context
from tellwhy.tools.signature import InvalidArguments
from tellwhy.tools.tool import Tool, as_received, bind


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
            self._state, recorder.masker, told, parent[0].sources if parent else None
        )
        above = [(parent[0]._gate, parent[1]), *parent[0]._gate.above] if parent else []
        self._gate: Gate = Gate(config, self._state, self.sources, above)

    @cached_property
    def context(self) -> Context:
        """What the application's functions are told of this run."""
        start, above = self._state.start, self._parent.context if self._parent else Context()
        deps = (self._recorder.deps, self._config.deps, above.deps)
        return Context(
            user=copy.deepcopy(self._state.unmasked(start.user)),
            deps=next((one for one in deps if one is not None), None),
            run_id=self._state.id,
            conversation=self._state.unmasked(start.conversation) or above.conversation,
        )

    def add_step(self, step: Step) -> None:
        """Take in a step that is over, for later calls to be traced and judged against."""
        self.sources.add_step(step)
        self._gate.add_step(step)

    def check(self, call: Call, recorded: Call | None = None) -> CheckOutcome:
        """Decide whether a call runs, and record that. A replay gives it as `recorded` too."""
        if call.in_flight and call.intent and call.intent.effect == "write" and not call.child:
            return self._unknown(call, "was running when its process died")
        if call.settled:
            return AlreadyDone(call)
        if call.status == "unknown":
            return OutcomeUnknown(call)
        if call.question and has_expired(call):
            problem = f"Nobody approved it in time. {call.tool} did not run."
            problem = "Nobody replied in time." if call.is_question else problem
            call_events.finish(self._recorder, call, failure("denied", "expired", problem))
            return Blocked(call)
        offered = self._config.all_tools if "instead_of" in call.decided else self._config.tools
        if not (tool := offered.get(call.tool)):
            known = ", ".join(self._config.tools) or "none"
            problem = f"There is no tool named {call.tool}. The tools are: {known}."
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
        return self._check_judged(call, tool, arguments, keywords, repairs, recorded)

    async def start(self, allowed: Sequence[Allowed]) -> None:
        """Commit the calls' intent, to disk if they write. No tool may run if this raises."""
        try:
            await self._recorder.checkpoint(durable=allowed[0].tool.effect != "read")
        except asyncio.CancelledError:
            for one in allowed:
                call_events.finish(self._recorder, one.call, call_events.NEVER_BEGAN)
            raise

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
            waiting = RunWaiting(
                status="waiting",
                call=call.id,
                cause_code=cause.code,
                cause=str(cause),
                cause_params=cause.params,
            )
            self._recorder.record(call.step, waiting)
        await self._recorder.checkpoint(durable=True)

    def judge_again(self, call: Call, check: CallChecked) -> Judgement:
        """Judge a past call as `check` would have under this policy, and record nothing."""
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
            call,
            ToolSpec(call.tool, "", {}, effect),
            arguments=state.unmasked(call.arguments),
            received=state.unmasked(call.received),
            sources={path: Source(**one) for path, one in state.unmasked(check.sources).items()},
            agent=manifest.get("attributes", {}) | {"name": state.start.agent},
            now=datetime.fromisoformat(check.time),
        )
        return self._gate.judge(proposal)

    def _restored(self, call: Call) -> Json:
        """Return the model's arguments with the originals in place of placeholders."""
        written, masker = call.decided.get("arguments", {}), self._recorder.masker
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
        advice = f"{tool.name} did not run. Correct the arguments and call it again."
        outcome = failure("invalid", kind, f"{problem.rstrip('.')}. {advice}")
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

    def _check_judged(
        self,
        call: Call,
        tool: Tool,
        arguments: Json,
        keywords: Json,
        repairs: list[str],
        recorded: Call | None,
    ) -> CheckOutcome:
        as_before = self._as_before(call, tool, arguments, keywords)
        unchanged = call.asked is not None and as_before is not None
        keywords, replayed = self._as_recorded(recorded, arguments, as_before or keywords)
        # A reconcile function has to look for the very id that a default factory made.
        needed = self._gate.governed or tool.reconcile
        received = as_received(tool, keywords) if needed else arguments
        sources, for_the_record = self.sources.of(arguments, tool.parameters)
        then = recorded.intent if recorded else None
        now = datetime.fromisoformat(then.time) if then else datetime.now(UTC)
        spec, agent = self._config.all_specs[call.tool], self._config.attributes
        judgement = self._gate.judge(Proposal(call, spec, arguments, received, sources, agent, now))

        if call.question and unchanged and judgement.verdict != "block":
            return NeedsApproval(call)  # a looser policy does not answer for whoever was asked
        approved = unchanged and call.approval is not None and not has_expired(call)
        runs = judgement.verdict == "allow" or (judgement.verdict == "ask" and approved)
        repeated, writes = call.in_flight, tool.effect != "read"
        if repeated and writes and not runs:
            what = "was running when its process died, and may not be repeated unasked"
            return self._unknown(call, what)
        stubbed = runs and writes and "stubs" in self._state.fork and not has_own_run(tool)
        arguments, received = self.sources.masked([arguments, received | replayed])
        self._record_check(
            call,
            tool,
            judgement,
            arguments,
            "stubbed" if stubbed else "started" if runs else None,
            judged=received if received != arguments else None,
            sources={path: source.recorded() for path, source in for_the_record.items()},
            repairs=repairs,
        )
        if stubbed:
            outcome = stub(tool.name, arguments, self._state.fork["stubs"])
            call_events.finish(self._recorder, call, outcome, stubbed=True)
            return AlreadyDone(call)
        if runs:
            return Allowed(call, tool, keywords, repeated)
        return self._block(call, judgement) if judgement.verdict == "block" else NeedsApproval(call)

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
        goes: str | None = None,
        **body: object,
    ) -> None:
        facts: Json = {"effect": tool.effect, "verdict": judgement.verdict}
        if goes:
            facts[goes] = True
        if goes and has_own_run(tool):
            facts["child"] = self._child_id(call)
        asks, logged = judgement.verdict == "ask" and not goes, judgement.would_be
        facts |= without_empty(
            rule=judgement.rule,
            undecided=judgement.undecided or None,
            expires_in=self._config.approval_expiry if asks else None,
            would_be=logged and logged.verdict,
            would_rule=logged and logged.rule,
        )
        body |= {"reason": judgement.reason, "would_reason": logged and logged.reason}
        call_events.check(self._recorder, call, facts, arguments, **body)

    def _block(self, call: Call, judgement: Judgement) -> Blocked:
        problem = f"Blocked by policy, so {call.tool} did not run: {judgement.reason}"
        call_events.finish(self._recorder, call, failure("blocked", "blocked", problem))
        return Blocked(call)

    def _unknown(self, call: Call, what: str) -> OutcomeUnknown:
        call_events.finish(self._recorder, call, interrupted(call.tool, "write", "crash", what))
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
        made = clip(call_text(call.tool, call.arguments, 40), 160)
        code: CauseCode = "unknown_outcome" if call.result else "approval"
        return Cause(code, call=made, id=question_id(call.question))
