"""What looks wrong in a run, with the evidence. Finding nothing does not show that it was right."""

from dataclasses import asdict, replace

from tellwhy.events.explanation import Finding
from tellwhy.events.kinds import Halt
from tellwhy.events.state import RunState
from tellwhy.findings.false_success import false_successes
from tellwhy.findings.invented_values import inventions
from tellwhy.findings.run_health import context_limits, doubts, escapes, gaps, loops
from tellwhy.findings.unrecovered_error import unrecovered_errors

LOW_CONFIDENCE = 0.5  # unless the agent has a min_confidence


def findings(state: RunState, *, below: float | None = None) -> list[Finding]:
    """In the order of their steps. `below` is the confidence that counts as low."""
    if state.lost or state.withheld:
        return []
    below = state.manifest.get("min_confidence", LOW_CONFIDENCE) if below is None else below
    # A workflow's values and loops are its author's, and not a model's.
    found = [
        *gaps(state),
        *(() if state.is_workflow else inventions(state)),
        *false_successes(state),
        *(escapes if state.is_workflow else loops)(state),
        *unrecovered_errors(state),
        *doubts(state, below),
        *context_limits(state),
    ]
    return sorted(found, key=lambda finding: finding.step)


def with_findings(state: RunState, end: Halt) -> Halt:
    """The event with which a run ends or waits, with what was found, so that SQL can query it."""
    if not (found := findings(replace(state, turn=end))):
        return end
    listed = [{k: v for k, v in asdict(one).items() if k != "run_id"} for one in found]
    kinds = {"findings": [one.kind for one in found]}
    return end.replace(end.facts | kinds, end.body | {"findings": listed})
