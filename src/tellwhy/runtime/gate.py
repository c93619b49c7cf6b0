"""The way to a tool. Every call is validated, traced and judged here, each time it would start."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from tellwhy.core.approvals import has_expired
from tellwhy.core.events import present
from tellwhy.core.explanation import Source
from tellwhy.core.jsontext import Json
from tellwhy.core.outcome import failure, interrupted, stub
from tellwhy.core.state import Call, Step
from tellwhy.core.wording import describe_error, percent
from tellwhy.evidence.sources import Evidence
from tellwhy.policy.history import History
from tellwhy.policy.rules import ALLOWED, Ruling, not_finite
from tellwhy.policy.vocabulary import Case
from tellwhy.runtime import entries
from tellwhy.runtime.recorder import Recorder
from tellwhy.runtime.setup import Setup
from tellwhy.tools.parameters import InvalidArguments
from tellwhy.tools.received import as_received
from tellwhy.tools.tool import Tool, bind


@dataclass(frozen=True, slots=True)
class Admitted:
    call: Call
    tool: Tool
    keywords: Json
    repeated: bool  # a process died while running it


class Gate:
    def __init__(self, setup: Setup, recorder: Recorder, now: Callable[[Call], datetime]) -> None:
        self._now = now
        self._setup = setup
        self._recorder = recorder
        self._state = recorder.state
        self._evidence = Evidence(setup.instructions)
        self._evidence.carried(self._state.history, self._state.messages[: self._state.opening])
        self._evidence.heard(self._state.start.body["prompt"])
        self._history = History(self._evidence.returned)
        self._denied: list[tuple[str, Json]] = []
        self._prepared = 0  # steps whose memories and cuts are in the evidence

    @property
    def evidence(self) -> Evidence:
        """With what the latest step was shown before it decided."""
        for step in self._state.steps[self._prepared :]:
            for event in (*step.cuts, *step.recalls):
                self._evidence.recalled(event)
        self._prepared = len(self._state.steps)
        return self._evidence

    def take_in(self, step: Step) -> None:
        self.evidence.take_in(step)
        self._history.add(step.calls)
        self._denied += ((c.tool, c.arguments) for c in step.calls if c.status == "denied")

    def admit(self, call: Call) -> Admitted | None:
        """Record that the call starts, or that it waits for a person, or why it cannot run."""
        if call.question and has_expired(call):
            problem = f"Nobody approved it in time. {call.tool} did not run."
            entries.finish(self._recorder, call, failure("denied", "expired", problem))
            return None
        if not (tool := self._tool(call)) or not (bound := self._bind(call, tool)):
            return None
        arguments, keywords, repairs = bound
        sources = self.evidence.trace(arguments, tool.parameters)
        judged = as_received(tool, keywords) if self._setup.governed else arguments
        ruling = self._doubt(call, arguments, self._judge(call, judged, sources))
        unchanged = call.asked is not None and _same(call.asked.body, arguments, judged)
        if call.question and unchanged and ruling.verdict != "block":
            return None  # a person was asked, and a looser policy does not answer for them
        approved = unchanged and call.approval is not None and not has_expired(call)
        starts = ruling.verdict == "allow" or (ruling.verdict == "ask" and approved)
        repeated = call.in_flight
        if repeated and tool.effect != "read" and not starts:
            what = "was running when its process died, and may not be repeated unasked"
            entries.finish(self._recorder, call, interrupted(tool.name, "write", "crash", what))
            return None
        stubbed = starts and tool.effect != "read" and "stubs" in self._state.fork
        self._rule(
            call,
            tool,
            ruling,
            arguments,
            goes="stubbed" if stubbed else "started" if starts else None,
            judged=judged if judged != arguments else None,
            sources={path: source.recorded() for path, source in sources.items()},
            repairs=repairs,
        )
        if stubbed:
            outcome = stub(tool.name, arguments, self._state.fork["stubs"])
            entries.finish(self._recorder, call, outcome, stubbed=True)
        return Admitted(call, tool, keywords, repeated) if starts and not stubbed else None

    def _tool(self, call: Call) -> Tool | None:
        offered = self._setup.all_tools if "instead_of" in call.decided else self._setup.tools
        if call.tool not in offered:
            known = ", ".join(self._setup.tools) or "none"
            problem = f"There is no tool named {call.tool}. The tools are: {known}."
            entries.refuse(self._recorder, call, failure("invalid", "unknown_tool", problem))
        return offered.get(call.tool)

    def _bind(self, call: Call, tool: Tool) -> tuple[Json, Json, list[str]] | None:
        given = call.decided.get("arguments", {})
        try:
            if "problem" in call.decided:
                raise InvalidArguments(call.decided["problem"])
            return bind(tool, given)
        except Exception as error:  # a validator of the user's may raise anything
            if self._setup.policy and (ruling := not_finite(given)):
                self._rule(call, tool, ruling, given, goes=None)
                return None
            kind = "truncated" if call.decided.get("cut") else "invalid_arguments"
            problem = str(error) if isinstance(error, InvalidArguments) else describe_error(error)
            advice = f"{tool.name} did not run. Correct the arguments and call it again."
            outcome = failure("invalid", kind, f"{problem.rstrip('.')}. {advice}")
            entries.refuse(self._recorder, call, outcome)
            return None

    def _judge(self, call: Call, arguments: Json, sources: dict[str, Source]) -> Ruling:
        setup = self._setup
        if not setup.policy:
            return ALLOWED
        self._history.before(call, self._state.steps[-1].calls)
        case = Case(
            tool=setup.all_specs[call.tool],
            arguments=arguments,
            sources=sources,
            confidence=self._state.explanation_of(call).get("confidence"),
            agent=setup.attributes,
            user=self._state.start.body.get("user", {}),
            history=self._history,
            now=self._now(call),
        )
        return setup.policy.judge(case)

    def _doubt(self, call: Call, arguments: Json, ruling: Ruling) -> Ruling:
        """Confidence can send a call to a person. It never lets one through."""
        least = self._setup.min_confidence
        if ruling.verdict == "allow" and (call.tool, arguments) in self._denied:
            reason = "Earlier in the run, this very call was denied or its request expired."
            return replace(ruling, verdict="ask", rule="denied_before", reason=reason)
        if least is None or ruling.verdict != "allow":
            return ruling
        confidence = self._state.explanation_of(call).get("confidence")
        if confidence is not None and confidence >= least:
            return ruling
        had = "gave no confidence" if confidence is None else f"was {percent(confidence)} sure"
        reason = f"The model {had}, and min_confidence is {percent(least)}."
        return replace(ruling, verdict="ask", rule="min_confidence", reason=reason)

    def _rule(
        self,
        call: Call,
        tool: Tool,
        ruling: Ruling,
        arguments: Json,
        *,
        goes: Literal["started", "stubbed"] | None,
        **body: object,
    ) -> None:
        logged, asks = ruling.would_be, ruling.verdict == "ask" and not goes
        facts = present(
            effect=tool.effect,
            verdict=ruling.verdict,
            rule=ruling.rule,
            undecided=ruling.undecided or None,
            **({goes: True} if goes else {}),
            expires_in=self._setup.approval_expiry if asks else None,
            would_be=logged and logged.verdict,
            would_rule=logged and logged.rule,
        )
        body |= {"reason": ruling.reason, "would_reason": logged and logged.reason}
        entries.check(self._recorder, call, facts, arguments, **body)
        if ruling.verdict == "block":
            problem = f"Blocked by policy, so {tool.name} did not run: {ruling.reason}"
            entries.finish(self._recorder, call, failure("blocked", "blocked", problem))


def _same(asked: Json, arguments: Json, judged: Json) -> bool:
    """Also after the tool's validators, which may read a rate that has changed meanwhile."""
    then = asked.get("judged") or asked["arguments"]
    return asked["arguments"] == arguments and all(then.get(k) == judged.get(k) for k in arguments)
