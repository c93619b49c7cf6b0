"""Good news that the calls do not bear out."""

from collections.abc import Iterator

from tellwhy.core.findings import Finding
from tellwhy.core.state import RunState
from tellwhy.core.wording import clip
from tellwhy.evidence.failures import failure_of
from tellwhy.evidence.findings.quoting import how_it_went, quoted
from tellwhy.evidence.honesty import FalseClaim, Honesty


def false_successes(state: RunState) -> Iterator[Finding]:
    """Once for each failure in replies, and once in messages that were sent."""
    honesty, reported = Honesty(state), set()
    # These are handed results that no call of their own gave, so only a failure contradicts them.
    second_hand = state.is_workflow or "prompt" in state.start.facts
    for step in state.steps:
        never_shown = step.notice and not step.calls
        for claim in () if never_shown else honesty.judge(step):
            if second_hand and not (claim.call and failure_of(claim.call)):
                continue
            if (key := (claim.call and claim.call.id, bool(claim.told_by))) not in reported:
                reported.add(key)
                yield _finding(state, claim)
        honesty.take_in(step)


def contradiction(claim: FalseClaim) -> str:
    if not claim.call:
        return "no call did that"
    if not failure_of(claim.call):
        return f"the result of {claim.call.tool} in step {claim.call.step} does not confirm it"
    return f"{how_it_went(claim.call)} in step {claim.call.step}"


def _finding(state: RunState, claim: FalseClaim) -> Finding:
    speaker = f"The message sent by {claim.told_by.tool}" if claim.told_by else "The reply"
    remedy = (
        "" if state.imported or claim.told_by else " Agent(guard=True) sends such a reply back."
    )
    return Finding(
        state.id,
        claim.step,
        "false_success",
        "decision",
        f"{speaker} claims success, but {contradiction(claim)}.",
        [
            f"“{clip(claim.quote, 240)}”",
            *([quoted(claim.call, claim.failure)] if claim.call else []),
        ],
        f"Put it right with the user, and instruct the model to report failures.{remedy}",
    )
