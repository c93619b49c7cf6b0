"""What other tries at the same task add to the report on a run."""

from collections.abc import Sequence
from functools import partial

from tellwhy.diagnosis.outliers import Standing, compare
from tellwhy.diagnosis.writes import turns_up_to
from tellwhy.errors import RunDamaged, UsageError
from tellwhy.events.kinds import OPEN
from tellwhy.events.state import RunState
from tellwhy.explain.reflection_sentences import statement
from tellwhy.findings.quote import quoted
from tellwhy.storage.store import Store
from tellwhy.text.display import count
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

_SEARCHED = 1_000  # of the journal's runs, the newest
_MOST_TRIES = 20
_ADVICE = NP_(
    "advice",
    "See which is right, with `tellwhy diff`. If it is the others, say so in the instructions.",
)


def with_other_tries(store: Store, run: RunState, report: Json, named: Sequence[str]) -> Json:
    """Compare a run with the `named` ones, or else with those found. It quotes none of them."""
    tries = _named(store, run, named) if named else _found(store, run)
    if not tries:
        return report
    standing, others = compare(tries)[0], [turns[-1].id for turns in tries[1:]]
    report = report | {"compared": standing.as_json() | {"others": others}}
    if not (run.steps and (difference := _difference(run, standing, len(others)))):
        return report
    step, description = difference
    said = {**description, "component": "decision", "method": "compared"}
    issues = [*report["issues"], {"steps": [step], "suggestion": _ADVICE, **said}]
    report["issues"] = sorted(issues, key=lambda issue: issue["steps"][0])
    # To differ is not to be wrong, so it is a root cause only where one is called for.
    root = report["root_cause"] or {"method": None}
    if root["method"] == "guessed" or (root["method"] == "recorded" and step < root["step"]):
        report["root_cause"] = {"step": step, **said}
    return report


def _difference(run: RunState, standing: Standing, others: int) -> tuple[int, Json] | None:
    said = partial(statement, "description", others=count(others, "other run"))
    made_by = standing.made_by
    if (odd := standing.odd) and odd.run_id == run.id:
        return odd.step, said("odd_write", made_by=made_by, call=quoted(odd.call))
    if odd:
        return 1, said("odd_earlier_write", made_by=made_by, step=odd.step, run=odd.run_id)
    if standing.missing:
        return run.answered_in, said("missing_write", tool=standing.missing[0].call.listed_tool)
    return None


def _named(store: Store, run: RunState, names: Sequence[str]) -> list[list[RunState]]:
    others = [store.load(id) for id in dict.fromkeys(map(store.find, names)) if id != run.id]
    if not others:
        raise UsageError(
            english("error", "Name other runs than {id} to compare it with.", id=run.id)
        )
    return [turns_up_to(store, one) for one in (run, *others)]


def _found(store: Store, run: RunState) -> list[list[RunState]]:
    """Return the turns of this run and of others with its task, if there are three or more."""
    if run.status in OPEN or run.start.parent_id:
        return []
    tries = []
    for id in (run.id, *store.with_the_same_request(run.id, _SEARCHED, _MOST_TRIES)):
        try:
            one = run if id == run.id else store.load(id)
            if one.start.turn == run.start.turn:
                tries.append(turns_up_to(store, one))
        except (RunDamaged, UsageError):  # some turn is damaged, erased or pruned
            if id == run.id:
                return []
    same = [turns for turns in tries if _task(turns) == _task(tries[0])]
    return same if len(same) > 2 else []


def _task(turns: Sequence[RunState]) -> list[object]:
    """Return all that the agent was given, and by whom."""
    task: list[object] = []
    for turn in turns:
        start = turn.start
        said = [one.text for step in turn.steps for one in step.heard if one.role == "user"]
        given = [start.prompt, said, start.user, start.scope, start.files, start.earlier]
        task.append(turn.unmasked([*given, start.history, start.fork]))
    return task
