"""What a policy would have said about past calls. No model is asked, and no tool runs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial

from tellwhy.events.context import is_governed, schema_in
from tellwhy.events.event import BaseEvent
from tellwhy.events.explanation import Source
from tellwhy.events.kinds import CallResult, Effect
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.policy.call_history import CallHistory, unmasked_in_team
from tellwhy.policy.policy import Judgement, Policy
from tellwhy.policy.variables import PolicyInput
from tellwhy.provenance.tracer import SourceTracer
from tellwhy.text.json_schema import defaults_in
from tellwhy.text.json_text import Json
from tellwhy.tools.coercion import coerce
from tellwhy.tools.signature import InvalidArguments

_NOT_RULES = ("min_confidence", "denied_before")  # these ask about a call that the policy allows


class Backtest:
    def __init__(self, policy: Policy) -> None:
        self.tally: Counter[str] = Counter()  # judged, unrecorded, undecided, log_only
        self._policy = policy
        self._tools: set[str] = set()

    @property
    def idle_rules(self) -> list[str]:
        """Those that covered no call, as one with a misspelt tool does."""
        return [r.name for r in self._policy.rules if not any(map(r.covers, self._tools))]

    def changes(self, run: RunState) -> Iterator[Json]:
        """`run` is left as it would have gone, so that a blocked call spends no budget."""
        unmasked = partial(unmasked_in_team, run)
        evidence = SourceTracer("", unmasked)
        history = CallHistory(evidence.returned, unmasked)
        for step in run.steps:
            for at, call in enumerate(step.calls):
                if call.intent and ("verdict" in call.intent.facts or run.imported):
                    history.meanwhile(step.calls[:at])
                    if change := self._judge(run, call, call.intent, history):
                        yield change
            evidence.add_step(step)
            evidence.add_child_results(below := [*run.below(step.calls)])
            history.add(step.calls + below)

    def _judge(
        self, run: RunState, call: Call, intent: BaseEvent, history: CallHistory
    ) -> Json | None:
        if "arguments" not in intent.body:
            self.tally["unrecorded"] += 1
            return None
        self._tools.add(call.tool)
        ruling = self._policy.judge(_case(run, call, intent, history))
        self.tally["judged"] += 1
        self.tally["undecided"] += ruling.undecided
        self.tally["log_only"] += ruling.would_be is not None
        before = intent.facts.get("verdict")
        still_asked = intent.facts.get("rule") in _NOT_RULES and ruling.verdict == "allow"
        if ruling.verdict == (before or "allow") or still_asked:
            return None
        _suppose(call, intent, ruling)
        return {
            "run_id": run.id,
            "step": call.step,
            "tool": call.tool,
            "arguments": call.arguments,
            "before": before,
            "after": ruling.verdict,
            "rule": ruling.rule,
            "reason": ruling.reason or None,
            "undecided": ruling.undecided,
        }


def _case(run: RunState, call: Call, intent: BaseEvent, history: CallHistory) -> PolicyInput:
    manifest = run.steps[call.step - 1].manifest
    if "judged" not in intent.body and not is_governed(manifest):
        intent.body["judged"] = _as_received(call, manifest)
    effect: Effect = intent.facts.get("effect") or ("read" if only_reads(call) else "write")
    sources = run.unmasked(intent.body.get("sources", {}))
    return PolicyInput(
        tool=ToolSpec(call.tool, "", {}, effect),
        arguments=run.unmasked(call.received),
        sources={path: Source(**one) for path, one in sources.items()},
        confidence=run.explanation_of(call).get("confidence"),
        agent=manifest.get("attributes", {}) | {"name": run.start.facts["agent"]},
        user=run.unmasked(run.start.body.get("user", {})),
        history=history,
        now=datetime.fromisoformat(intent.time),
    )


def _as_received(call: Call, manifest: Json) -> Json:
    """Of a call that nothing judged then: with the types and defaults of its schema, if any."""
    schema, arguments = schema_in(manifest, call.tool), call.arguments
    if schema and call.intent and "verdict" not in call.intent.facts:
        with suppress(InvalidArguments):
            arguments = coerce(arguments, schema)[0]
    return defaults_in(schema) | arguments


def _suppose(call: Call, intent: BaseEvent, ruling: Judgement) -> None:
    """A call that is now let through, or asked about, is taken to have succeeded."""
    if ruling.verdict == "block":
        call.result = CallResult(call=call.id, status="blocked")
    elif not call.ran and not call.stubbed:
        call.result = CallResult(call=call.id, status="ok")
