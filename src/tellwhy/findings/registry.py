"""Run every check on a run. Finding nothing does not show that it was right."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace

from tellwhy.events.kinds import Halt, InstructionsReviewed
from tellwhy.events.state import RunState
from tellwhy.findings import run_health
from tellwhy.findings.false_success import false_successes
from tellwhy.findings.finding import Finding, make_finding
from tellwhy.findings.invented_values import invented_values
from tellwhy.findings.repeated_writes import repeated_writes
from tellwhy.findings.unrecovered_error import unrecovered_errors
from tellwhy.findings.untrusted_sources import untrusted_sources
from tellwhy.text.json_text import Json

LOW_CONFIDENCE = 0.5  # unless the agent has a min_confidence


def findings(state: RunState, *, below: float | None = None) -> list[Finding]:
    """Return a run's findings by step. `below` is the confidence that counts as low."""
    if state.lost or state.withheld:
        return []
    below = state.manifest.get("min_confidence", LOW_CONFIDENCE) if below is None else below
    # A workflow's values and repeats are its author's, and not a model's.
    invented = [] if state.is_workflow else invented_values(state)
    loops = run_health.workflow_loops(state) if state.is_workflow else run_health.loops(state)
    found = [
        *run_health.missing_content(state),
        *invented,
        *untrusted_sources(state),
        *false_successes(state),
        *loops,
        *([] if state.is_workflow else repeated_writes(state)),
        *run_health.wrong_result_types(state),
        *unrecovered_errors(state),
        *run_health.low_confidence(state, below),
        *run_health.context_limits(state),
        *_custom(state),
        *_reviewed(state),
    ]
    return sorted(found, key=lambda finding: finding.step)


def with_findings(state: RunState, end: Halt) -> Halt:
    """Add the findings to the event with which a run ends or waits, so that SQL can query them."""
    if not (found := findings(replace(state, turn=end))):
        return end
    kinds = {"findings": [one.kind for one in found]}
    return end.replace(end.facts | kinds, end.body | {"findings": as_recorded(found)})


def as_recorded(found: Iterable[Finding]) -> list[Json]:
    return [{k: v for k, v in asdict(one).items() if k != "run_id"} for one in found]


def _custom(state: RunState) -> list[Finding]:
    """Return what the application's checks found as it ended. They are not run again."""
    recorded = state.turn.findings if isinstance(state.turn, Halt) else []
    return [Finding(state.id, **one) for one in recorded if one["kind"] == "custom"]


def _reviewed(state: RunState) -> Iterator[Finding]:
    """Yield what the latest reviewer took for broken instructions, each at its last step."""
    for review in state.noted(InstructionsReviewed)[-1:]:
        for one in review.broken:
            params = {"text": one["description"], "model": review.model, "steps": one["steps"]}
            evidence, step = [f"“{one['instruction']}”"], one["steps"][-1]
            code = "instruction_broken.reviewed"
            finding = make_finding(state, step, code, "decision", evidence, **params)
            yield replace(finding, method="reviewed")
