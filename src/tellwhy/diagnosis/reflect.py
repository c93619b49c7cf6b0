"""Build and record a report. A person overrules the record, which overrules a model's review."""

import logging
from collections.abc import Sequence
from functools import partial

from tellwhy.diagnosis.model_review import COMPONENTS, OUTCOMES, Review, review
from tellwhy.diagnosis.other_tries import with_other_tries
from tellwhy.diagnosis.rule_report import report_of
from tellwhy.errors import ModelError, UsageError
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import Correction, Reflection
from tellwhy.events.model_protocol import Model
from tellwhy.events.state import RunState
from tellwhy.explain.diff import decided
from tellwhy.explain.reflection_sentences import statement
from tellwhy.gate import approvals
from tellwhy.gate.conversation import with_earlier_turns
from tellwhy.runtime.model_calls import SideCaller, SideLog
from tellwhy.storage.store import Store, skip_damaged
from tellwhy.text.display import clip, describe_error, suggest
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.recorded import english
from tellwhy.threads import in_thread

_CONSIDERED = 20  # of an agent's corrected runs, the newest
_EXAMPLES = 3
_UNREVIEWED: Json = {
    "model": None,
    "model_error": None,
    "dropped": 0,
    "precedents": [],
    "compared": None,
}


async def reflect(
    store: Store, run: RunState, models: Sequence[Model], against: Sequence[str] = ()
) -> Json:
    """Make a report on a run and record it. If the model fails, only its review is missing."""
    others = await in_thread(lambda: _corrected_runs(store, run))
    others.sort(key=lambda other: _similar_step(run, other) is None)
    report = report_of(run) | _UNREVIEWED
    report = await in_thread(partial(with_other_tries, store, run, report, against))
    report["precedents"] = [
        {"run_id": other.id, "step": step}
        for other in others
        if (step := _similar_step(run, other))
    ][:_EXAMPLES]
    log = await SideLog.about(store, run.id, "reflection", 0)
    caller = SideCaller(models, log)
    if models:
        report["model"] = models[0].name
        examples = [dumps(_example(other)) for other in others[:_EXAMPLES]]
        # A copy in this run's record would outlast the erasure of the run that it quotes.
        log.references = {
            example: f"[the corrected report on run {other.id}]"
            for example, other in zip(examples, others, strict=False)
        }
        whole = await in_thread(lambda: with_earlier_turns(store, store.load(run.id)))
        try:
            report |= _from_review(report, await review(caller, models[0], whole, report, examples))
        except ModelError as error:
            report["model_error"] = str(error)
    await in_thread(lambda: _record(store, run, report, caller.spent))
    return {"run_id": run.id, **_corrected(report, run)}


def _corrected_runs(store: Store, run: RunState) -> list[RunState]:
    corrected = store.corrected(run.start.agent, _CONSIDERED)
    states = skip_damaged(store.load, (other for other in corrected if other != run.id))
    return [other for other in states if not other.lost]  # an erased run teaches nothing


async def reflect_at_the_end(store: Store, run: RunState, models: Sequence[Model]) -> RunState:
    """Reflect once for each ending. An error here is logged, and does not harm the run."""
    if any(event.seq > run.turn.seq for event in run.noted(Reflection)):
        return run
    try:
        await reflect(store, run, models)
        return await in_thread(lambda: store.load(run.id))
    except Exception as error:
        log = logging.getLogger("tellwhy")
        log.warning("The reflection on run %s failed: %s", run.id, describe_error(error))
        return run


def correct(
    store: Store,
    run: RunState,
    step: int,
    because: str,
    component: str,
    outcome: str | None,
    by: str,
) -> Json:
    """Record a person's root cause, and return the corrected report."""
    run.step(step)
    approvals.check_signature(by, because)
    if not because.strip():
        raise UsageError(english("error", "Say what the root cause was, with --because TEXT."))
    for given, known in ((component, COMPONENTS), (outcome or OUTCOMES[0], OUTCOMES)):
        if given not in known:
            raise UsageError(f"There is no {given!r}. {suggest(str(given), known)}")
    correction = Correction(component=component, outcome=outcome, by=by, note=because)
    run = approvals.add_annotation(store, run.id, step, correction)
    earlier = run.noted(Reflection)
    report = earlier[-1].report if earlier else report_of(run) | _UNREVIEWED
    _record(store, run, report, {})
    return {"run_id": run.id, **_corrected(report, run)}


def _record(store: Store, run: RunState, report: Json, spent: Json) -> None:
    report, earlier = _corrected(report, run), run.noted(Reflection)
    if spent or not earlier or earlier[-1].report != report:
        scores = {
            key: report[key] for key in ("outcome", "goal_score", "efficiency_score", "model")
        }
        root = report["root_cause"] or {}
        facts = without_empty(**scores, root_step=root.get("step"), component=root.get("component"))
        approvals.add_annotation(store, run.id, 0, Reflection.of(facts | spent, report))


def _from_review(report: Json, said: Review) -> Json:
    """Return what a review adds. It may find a run worse than its record, and never better."""
    added = {
        "evidence": report["evidence"] + said.evidence,
        "issues": sorted(report["issues"] + said.issues, key=lambda issue: issue["steps"][0]),
        "dropped": said.dropped,
    }
    if said.root_cause and (report["root_cause"] or {}).get("method") in (None, "guessed"):
        added["root_cause"] = said.root_cause
    elif root := said.root_cause:
        second = statement("text", "reviewer", text=root["description"])
        added["evidence"] += [{"steps": [root["step"]], **second, "method": "reviewed"}]
    open_to = {"answered": OUTCOMES, "partial": OUTCOMES[1:]}.get(report["outcome"], ())
    if said.verdict and report["outcome_method"] != "person" and said.verdict["outcome"] in open_to:
        goal = min(report["goal_score"], said.verdict["goal_score"])
        added |= {"outcome": said.verdict["outcome"], "outcome_method": "reviewed"}
        added |= {"goal_score": goal}
    return added


def _corrected(report: Json, run: RunState) -> Json:
    if not (correction := _correction(run)):
        return report
    root = {"step": correction.step, "description": f"{correction.note} ({correction.by})"}
    report = report | {"root_cause": root | {"component": correction.component, "method": "person"}}
    if outcomes := [one.outcome for one in run.noted(Correction) if one.outcome]:
        goals = {"succeeded": 1.0, "partial": min(report["goal_score"], 0.5), "failed": 0.0}
        outcome = outcomes[-1]
        report |= {"outcome": outcome, "outcome_method": "person", "goal_score": goals[outcome]}
    return report


def _correction(run: RunState) -> Correction | None:
    return next(reversed(run.noted(Correction)), None)


def _similar_step(run: RunState, other: RunState) -> int | None:
    """Find a step with the same tools and statuses as `other`'s root cause."""
    correction = _correction(other)
    blamed = [(c.tool, c.status) for c in other.step(correction.step).calls] if correction else []
    alike = (s.number for s in run.steps if [(c.tool, c.status) for c in s.calls] == blamed)
    return next(alike, None) if blamed else None


def _example(run: RunState) -> Json:
    correction = _correction(run)
    assert correction
    return without_empty(
        request=clip(run.start.prompt, 200),
        step_at_fault=clip(decided(run.step(correction.step)), 200),
        root_cause=clip(correction.note or "", 400),
        component=correction.component,
        outcome=correction.outcome,
    )
