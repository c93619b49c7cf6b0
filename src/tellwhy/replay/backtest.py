"""What a policy would have said about past calls. No model is asked, and no tool runs."""

from collections import Counter
from collections.abc import Iterator

from tellwhy.events.kinds import CallChecked, CallResult
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.gate.recorder import Recorder
from tellwhy.gate.session import Session
from tellwhy.gate.settings import GateConfig
from tellwhy.policy.policy import Policy
from tellwhy.text.json_text import Json

_NOT_RULES = ("min_confidence", "denied_before")  # these ask about a call that the policy allows


class Backtest:
    def __init__(self, policy: Policy) -> None:
        self.tally: Counter[str] = Counter()  # judged, unrecorded, undecided, log_only
        self._policy = policy
        self._tools: set[str] = set()

    @property
    def idle_rules(self) -> list[str]:
        """The rules that covered no call, as one with a misspelt tool does."""
        return [r.name for r in self._policy.rules if not any(map(r.covers, self._tools))]

    def changes(self, run: RunState) -> Iterator[Json]:
        """Yield each changed verdict. `run` is left as it would have gone, budgets included."""
        config = GateConfig(name=run.start.agent, attributes={}, policy=self._policy)
        session = Session(config, Recorder.read_only(run))
        for step in run.steps:
            for call in step.calls:
                check = call.intent
                if check and (check.verdict or run.imported):
                    yield from self._changed(session, run, call, check)
            session.add_step(step)

    def _changed(
        self, session: Session, run: RunState, call: Call, check: CallChecked
    ) -> Iterator[Json]:
        if not check.has_arguments:
            self.tally["unrecorded"] += 1
            return
        self._tools.add(call.tool)
        after = session.judge_again(call, check)
        self.tally["judged"] += 1
        if after.undecided:
            self.tally["undecided"] += 1
        if after.would_be:
            self.tally["log_only"] += 1
        still_asked = check.rule in _NOT_RULES and after.verdict == "allow"
        if after.verdict == (check.verdict or "allow") or still_asked:
            return
        if after.verdict == "block":
            call.result = CallResult(call=call.id, status="blocked")
        elif not call.ran and not call.stubbed:  # it is taken to have been approved, and to work
            call.result = CallResult(call=call.id, status="ok")
        yield {
            "run_id": run.id,
            "step": call.step,
            "tool": call.tool,
            "arguments": call.arguments,
            "before": check.verdict,
            "after": after.verdict,
            "rule": after.rule,
            "reason": after.reason or None,
            "undecided": after.undecided,
        }
