"""Working memory over a conversation's runs: each change to it, and where the agent drifted."""

from collections.abc import Iterator, Sequence

from tellwhy.events.context import tools_in
from tellwhy.events.state import RunState
from tellwhy.events.steps import Step
from tellwhy.memory.working_memory import WorkingMemory
from tellwhy.text.display import count
from tellwhy.text.json_text import Json
from tellwhy.text.tokenize import is_chinese, keywords


def working_history(runs: Sequence[RunState]) -> Json:
    """List the changes to working memory over runs, oldest first. Drift is only a hint."""
    changes: list[Json] = []
    working = None
    for run in runs:
        if working and run.start.after:
            run.history = {"working": working.carried()}
        working = WorkingMemory(run)
        wanted = keywords(f"{working.goal['text']} {run.start.prompt}")
        found = [(0, "goal" if working.goal["run"] == run.id else "request", run.start.prompt)]
        found += ((0, "constraint", c["text"]) for c in working.constraints if c["run"] == run.id)
        understood = None
        for step in run.steps:
            found += ((step.number, *one) for one in _in_step(step, working, understood, wanted))
            understood = _stated(step).get("understanding", understood)
            working.add_step(step)
        changes += ({"run_id": run.id, "step": n, "what": what, "text": t} for n, what, t in found)
    latest = next((run.window for run in reversed(runs) if run.window), None)
    assert working
    return working.carried() | {
        "plan": working.plan,
        "shown": latest.text if latest else None,
        "history": changes,
    }


def _in_step(
    step: Step, working: WorkingMemory, understood: str | None, wanted: set[str]
) -> Iterator[tuple[str, str]]:
    for cut in step.cuts:
        if not cut.call:
            yield "cut", f"{count(cut.left_out, 'message')} left out"
        for text in cut.lost_constraints:
            yield "drift", f"There was no room for the constraint “{text}”"
    stated = _stated(step)
    if (understanding := stated.get("understanding")) and understanding != understood:
        yield "understood", understanding
        if _differ(wanted, keywords(understanding)):
            yield "drift", "That has no word in common with what the user asked."
    planned = keywords(" ".join(working.plan))
    unplanned = [call.tool for call in step.calls if _is_unplanned(call.tool, step, planned)]
    if unplanned:
        yield "drift", f"It called {unplanned[0]}, which its plan did not mention."
    # A plan that has only lost its first step is being followed.
    if stated.get("plan", working.plan) not in (working.plan, working.plan[1:]):
        yield "plan", " → ".join(stated["plan"])


def _is_unplanned(tool: str, step: Step, planned: set[str]) -> bool:
    """Compare a plan with a tool's name, and with its description if the plan is in Chinese."""
    words = keywords(tool)
    if any(map(is_chinese, planned)):
        entries = (one for one in tools_in(step.manifest) if one["name"] == tool)
        words |= keywords(next(entries, {}).get("description", ""))
    return _differ(planned, words)


def _differ(first: set[str], second: set[str]) -> bool:
    """Tell whether two texts share no word. Between two languages that shows nothing."""
    comparable = any(map(is_chinese, first)) == any(map(is_chinese, second))
    return bool(first) and comparable and first.isdisjoint(second)


def _stated(step: Step) -> Json:
    return step.decision.explanation if step.decision else {}
