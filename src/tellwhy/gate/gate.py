"""The way to a tool. Every call is validated, traced and judged here, each time it would start."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Literal

from tellwhy.events.event import without_empty
from tellwhy.events.explanation import Source
from tellwhy.events.pending import has_expired
from tellwhy.events.steps import Call, Step, failure, interrupted, stub
from tellwhy.gate import call_events
from tellwhy.gate.recorder import Recorder
from tellwhy.gate.subagents import AgentTool, Parent, child_id, is_judged
from tellwhy.policy.call_history import CallHistory, unmasked_in_team
from tellwhy.policy.policy import ALLOWED, Judgement, not_finite, strictest
from tellwhy.policy.variables import PolicyInput
from tellwhy.provenance.tracer import SourceTracer
from tellwhy.runtime.config import AgentConfig
from tellwhy.text.display import clip, describe_error, percent
from tellwhy.text.json_text import Json, as_text, dumps, flatten
from tellwhy.text.placeholders import PLACEHOLDER
from tellwhy.tools.approved_values import as_approved, matched
from tellwhy.tools.arguments import with_fresh_iterators
from tellwhy.tools.signature import InvalidArguments
from tellwhy.tools.tool import Tool, as_received, bind


@dataclass(slots=True)
class Allowed:
    call: Call
    tool: Tool
    validated: Json
    repeated: bool  # a process died while running it
    parent: Parent | None = None  # this run, as its child will see it, if the tool is an agent

    @property
    def keywords(self) -> Json:
        """What to call the function with. Each attempt gets iterators that nobody has read."""
        return {name: with_fresh_iterators(value) for name, value in self.validated.items()}


class Gate:
    def __init__(
        self,
        config: AgentConfig,
        recorder: Recorder,
        now: Callable[[Call], datetime],
        recorded: Callable[[Call], Call | None],
        parent: Parent | None,
    ) -> None:
        self._now = now
        self._recorded = recorded
        self._config = config
        self._recorder = recorder
        self._state = recorder.state
        self._parent = parent
        self._above = [*parent.line()] if parent else []
        self._governed = config.governed or any(one.config.governed for one in self._above)
        self._unmasked = partial(unmasked_in_team, self._state)
        gate = weakref.proxy(self)  # with no cycle, a run's memory is freed as soon as it ends
        instructions = recorder.masker.mask(config.instructions)
        self._evidence = self._clear = SourceTracer(instructions)
        self._evidence.other_names = recorder.masker.other_names
        self._evidences = [self._evidence]
        if recorder.masker.masks:  # a policy judges by the originals, and the record quotes none
            self._clear = SourceTracer(instructions, self._unmasked)
            self._evidences.append(self._clear)
        for evidence in self._evidences:
            if config.plan:
                evidence.add_instructions(recorder.masker.mask(config.plan.written["states"]))
            evidence.add_history(self._state.history, self._state.messages[: self._state.opening])
            evidence.add_user_text(self._state.start.body["prompt"])
        self._history = CallHistory(lambda value, tool: gate._returned(value, tool), self._unmasked)
        self._denied: list[tuple[str, Json]] = []
        self._prepared = 0  # steps whose memories and cuts are in the evidence
        self._latest_child: Gate | None = None
        if parent:
            parent.gate._latest_child = self

    @property
    def evidence(self) -> SourceTracer:
        """With what the latest step was shown before it decided."""
        for step in self._state.steps[self._prepared :]:
            for event in step.cuts + step.recalls:
                for evidence in self._evidences:
                    evidence.add_recall(event)
        self._prepared = len(self._state.steps)
        return self._evidence

    def add_step(self, step: Step) -> None:
        calls = step.calls
        self.evidence.add_step(step)
        if self._clear is not self._evidence:
            self._clear.add_step(step)
        if self._state.children:
            below = [*self._state.below(calls)]
            self._clear.add_child_results(below)
            calls = calls + below
        self._history.add(calls)
        for call in calls:
            if call.status == "denied":
                self._denied.append((call.tool, self._unmasked(call.arguments)))

    def admit(self, call: Call) -> Allowed | None:
        """Record that the call starts, or that it waits for a person, or why it cannot run."""
        if call.question and has_expired(call):
            problem = f"Nobody approved it in time. {call.tool} did not run."
            problem = "Nobody replied in time." if call.is_question else problem
            call_events.finish(self._recorder, call, failure("denied", "expired", problem))
            return None
        if not (tool := self._tool(call)) or not (bound := self._bind(call, tool)):
            return None
        arguments, keywords, repairs = bound
        delegated = isinstance(tool, AgentTool)
        parent = (
            Parent(self._config, self._recorder, self, call, self._parent) if delegated else None
        )
        if call.child and call.in_flight:  # the child goes on, and its own calls are judged
            return Allowed(call, tool, keywords, True, parent)
        if not is_judged(tool):
            self._begin_unjudged(call, tool, arguments)
            return Allowed(call, tool, keywords, False, parent) if parent else None
        as_before = self._as_before(call, tool, arguments, keywords)
        unchanged = call.asked is not None and as_before is not None
        keywords, replayed = self._as_recorded(call, arguments, as_before or keywords)
        # A reconcile function has to look for the very id that a default factory made.
        judged = as_received(tool, keywords) if self._governed or tool.reconcile else arguments
        sources, recorded = self._sources(arguments, tool.parameters)
        ruling = self._judge(call, arguments, judged, sources)
        arguments, judged = self._masked([arguments, judged | replayed])
        if call.question and unchanged and ruling.verdict != "block":
            return None  # a person was asked, and a looser policy does not answer for them
        approved = unchanged and call.approval is not None and not has_expired(call)
        starts = ruling.verdict == "allow" or (ruling.verdict == "ask" and approved)
        repeated = call.in_flight
        if repeated and tool.effect != "read" and not starts:
            what = "was running when its process died, and may not be repeated unasked"
            call_events.finish(self._recorder, call, interrupted(tool.name, "write", "crash", what))
            return None
        stubbed = starts and tool.effect != "read" and "stubs" in self._state.fork and not parent
        self._rule(
            call,
            tool,
            ruling,
            arguments,
            goes="stubbed" if stubbed else "started" if starts else None,
            judged=judged if judged != arguments else None,
            sources={path: source.recorded() for path, source in recorded.items()},
            repairs=repairs,
        )
        if stubbed:
            outcome = stub(tool.name, arguments, self._state.fork["stubs"])
            call_events.finish(self._recorder, call, outcome, stubbed=True)
        return Allowed(call, tool, keywords, repeated, parent) if starts and not stubbed else None

    def _begin_unjudged(self, call: Call, tool: Tool, arguments: Json) -> None:
        if isinstance(tool, AgentTool):
            facts = {"effect": "read", "started": True, "child": child_id(self._state, call)}
            call_events.check(self._recorder, call, facts, arguments)
        elif not call.question:
            facts = {"effect": "read", "question": True, "expires_in": self._config.approval_expiry}
            call_events.check(self._recorder, call, facts, arguments, reason=arguments["question"])

    def _as_before(self, call: Call, tool: Tool, arguments: Json, keywords: Json) -> Json | None:
        """Return the keywords that a person was asked about, or that an earlier try was given.

        None if they have changed since, as they do if a validator reads a rate.
        """
        if not (check := call.asked or call.intent):
            return None
        self._recorder.masker.mask(as_received(tool, keywords))  # no vault holds a key among them
        then = self._state.unmasked(check.body)
        if then["arguments"].keys() != arguments.keys():
            return None
        return as_approved(tool, arguments, keywords, then.get("judged") or then["arguments"])

    def _as_recorded(self, call: Call, arguments: Json, keywords: Json) -> tuple[Json, Json]:
        """In a replay, take over the ids, times and order of sets that the record has.

        Return the keywords, and what the record holds for them if nothing else differs.
        """
        old = self._recorded(call)
        if old and old.intent and (self._governed or "judged" in old.intent.body):
            same = matched(arguments, keywords, self._state.unmasked(old.received))
            if same is not None:
                return same, {name: old.received[name] for name in same if name in old.received}
        return keywords, {}

    def _sources(
        self, arguments: Json, schema: Json
    ) -> tuple[dict[str, Source], dict[str, Source]]:
        """Return the arguments' sources for the policy, and the same for the record."""
        masked = self._trace(arguments, schema, clear=False)
        if self._clear is self._evidence or not self._state.originals:
            return masked, masked
        clear = self._trace(arguments, schema, clear=True)
        recorded = {
            path: self._masked_source(source, masked.get(path), value)
            for (path, value), source in zip(
                dict(flatten(self._masked(arguments))).items(), clear.values(), strict=True
            )
        }
        return clear, recorded

    def _masked_source(self, source: Source, in_masked: Source | None, value: Any) -> Source:
        """A quote of the originals may cut a value in two, and no pattern would find the half."""
        field, formula = self._masked([source.field, source.formula])
        source = source._replace(field=field, formula=formula)
        if in_masked and in_masked._replace(quote=source.quote, near=source.near) == source:
            return in_masked
        if source.near:
            return Source(source.kind)
        return source._replace(quote=source.quote and clip(as_text(value), 120))

    def _trace(self, arguments: Json, schema: Json, *, clear: bool) -> dict[str, Source]:
        """A child's request is no user's word. What it took from there is traced in its parent."""
        evidence = self.evidence
        if clear and self._clear is not evidence:
            sources = self._clear.trace(arguments, schema)
        else:
            sources = evidence.trace(self._masked(arguments), schema)
        if not self._parent:
            return sources
        handed = [path for path, one in sources.items() if one.origin == "user" and not one.step]
        above = self._parent.gate._trace(arguments, schema, clear=clear) if handed else {}
        id = self._parent.recorder.state.id
        found = (path for path in handed if path in above)
        return sources | {path: above[path]._replace(run=above[path].run or id) for path in found}

    def _returned(self, value: object, tool: str) -> bool:
        wanted = self._masked(value) if self._clear is self._evidence else value
        child, own = self._latest_child, self._clear.returned(wanted, tool)
        return own or bool(child and child._returned(value, tool))

    def _masked(self, value: Any) -> Any:
        """As the record has it. With no originals, nothing in this run was ever hidden."""
        masker = self._recorder.masker
        return masker.mask(value) if masker.originals or masker.masks else value

    def _tool(self, call: Call) -> Tool | None:
        offered = self._config.all_tools if "instead_of" in call.decided else self._config.tools
        if call.tool not in offered:
            known = ", ".join(self._config.tools) or "none"
            problem = f"There is no tool named {call.tool}. The tools are: {known}."
            call_events.refuse(self._recorder, call, failure("invalid", "unknown_tool", problem))
        return offered.get(call.tool)

    def _bind(self, call: Call, tool: Tool) -> tuple[Json, Json, list[str]] | None:
        written, masker = call.decided.get("arguments", {}), self._recorder.masker
        masker.watch_for(masker.originals_of(written))  # the tool may repeat what it is handed
        given = self._state.unmasked(written)
        try:
            if "problem" in call.decided:
                raise InvalidArguments(call.decided["problem"])
            if self._recorder.store:  # a recording has no vault
                self._check_restored(given)
            return bind(tool, given)
        except Exception as error:  # a validator of the user's may raise anything
            if self._config.policy and (ruling := not_finite(given)):
                self._rule(call, tool, ruling, given, goes=None)
                return None
            kind = "truncated" if call.decided.get("cut") else "invalid_arguments"
            problem = str(error) if isinstance(error, InvalidArguments) else describe_error(error)
            advice = f"{tool.name} did not run. Correct the arguments and call it again."
            outcome = failure("invalid", kind, f"{problem.rstrip('.')}. {advice}")
            call_events.refuse(self._recorder, call, outcome)
            return None

    def _check_restored(self, arguments: Json) -> None:
        """No tool is given a placeholder for a value."""
        for name in PLACEHOLDER.findall(dumps(arguments)):
            if self._recorder.masker.masks or name.startswith("KEY_"):
                raise InvalidArguments(f"[{name}] stands for no value that this run holds")

    def _judge(
        self, call: Call, arguments: Json, judged: Json, sources: dict[str, Source]
    ) -> Judgement:
        """The strictest of this agent's word and that of each agent above it."""
        if not (self._governed or self._denied or self._above):
            return ALLOWED
        case = PolicyInput(
            tool=self._config.all_specs[call.tool],
            arguments=judged,
            sources=sources,
            confidence=self._state.explanation_of(call).get("confidence"),
            agent=self._config.attributes,
            user=self._state.unmasked(self._state.start.body.get("user", {})),
            history=self._history,
            now=self._now(call),
        )
        step = self._state.steps[-1].calls
        rulings = [self._ruling(case, arguments, step[: step.index(call)], call)]
        for parent in self._above:
            gate, step = parent.gate, parent.recorder.state.steps[-1].calls
            theirs = case._replace(agent=parent.config.attributes, history=gate._history)
            rulings.append(
                gate._ruling(theirs, arguments, step[: step.index(parent.call) + 1], call)
            )
        return strictest(rulings) if self._above else rulings[0]

    def _ruling(
        self, case: PolicyInput, arguments: Json, earlier: list[Call], call: Call
    ) -> Judgement:
        """Confidence can send a call to a person. It never lets one through."""
        ruling, least = ALLOWED, self._config.min_confidence
        if self._config.policy:
            below = earlier and [one for one in self._state.below(earlier) if one is not call]
            self._history.meanwhile(earlier + below)
            ruling = self._config.policy.judge(case)
        if ruling.verdict == "allow" and (call.tool, arguments) in self._denied:
            reason = "Earlier in the run, this very call was denied or its request expired."
            return replace(ruling, verdict="ask", rule="denied_before", reason=reason)
        if least is None or ruling.verdict != "allow":
            return ruling
        if (confidence := case.confidence) is not None and confidence >= least:
            return ruling
        had = "gave no confidence" if confidence is None else f"was {percent(confidence)} sure"
        reason = f"The model {had}, and min_confidence is {percent(least)}."
        return replace(ruling, verdict="ask", rule="min_confidence", reason=reason)

    def _rule(
        self,
        call: Call,
        tool: Tool,
        ruling: Judgement,
        arguments: Json,
        *,
        goes: Literal["started", "stubbed"] | None,
        **body: object,
    ) -> None:
        logged, asks = ruling.would_be, ruling.verdict == "ask" and not goes
        facts: Json = {"effect": tool.effect, "verdict": ruling.verdict}
        if goes:
            facts[goes] = True
        if goes and isinstance(tool, AgentTool):
            facts["child"] = child_id(self._state, call)
        if ruling is not ALLOWED:
            facts |= without_empty(
                rule=ruling.rule,
                undecided=ruling.undecided or None,
                expires_in=self._config.approval_expiry if asks else None,
                would_be=logged and logged.verdict,
                would_rule=logged and logged.rule,
            )
            body |= {"reason": ruling.reason, "would_reason": logged and logged.reason}
        call_events.check(self._recorder, call, facts, arguments, **body)
        if ruling.verdict == "block":
            problem = f"Blocked by policy, so {tool.name} did not run: {ruling.reason}"
            call_events.finish(self._recorder, call, failure("blocked", "blocked", problem))
