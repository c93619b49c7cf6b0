"""The results that a scenario gives in its tools' place. A trial's first event holds them."""

from collections.abc import Iterator
from typing import Any

from tellwhy.cel.values import equal
from tellwhy.events.context import schema_in
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Outcome
from tellwhy.text.json_schema import defaults_in
from tellwhy.text.json_text import Json


def given_result(run: RunState, tool: str, arguments: Json) -> Outcome | None:
    """Return what is given for a call that is about to run, if anything is."""
    if "results" not in run.fork:
        return None
    given = _take(results_left(run), tool, in_full(run, tool, arguments))
    return Outcome(given["status"], given["value"]) if given else None


def results_left(run: RunState) -> list[Json]:
    """Return the results that a run has not used up, for its next call, child or turn."""
    if "results" not in run.fork:
        return []
    left = [*run.unmasked(run.fork["results"])]
    for maker, call in calls_of_team(run):
        if call.stubbed:
            _take(left, call.tool, in_full(maker, call.tool, call.arguments))
    return left


def calls_of_team(run: RunState) -> Iterator[tuple[RunState, Call]]:
    """Yield each call with the run that made it, and after it those of its sub-agent."""
    for call in run.calls.values():
        yield run, call
        if child := run.children.get(call.child or ""):
            yield from calls_of_team(child)


def in_full(run: RunState, tool: str, arguments: Json) -> Json:
    """Return a call's arguments with their defaults, and with nothing masked."""
    return defaults_in(schema_in(run.manifest, tool)) | dict(run.unmasked(arguments))


def has_at_least(value: Any, wanted: Any) -> bool:
    """Compare two values, of which the first may have more keys in any of its objects."""
    if isinstance(value, dict) and isinstance(wanted, dict):
        return all(has_at_least(value.get(key), item) for key, item in wanted.items())
    if isinstance(value, list) and isinstance(wanted, list):
        return len(value) == len(wanted) and all(map(has_at_least, value, wanted))
    return equal(value, wanted)


def _take(results: list[Json], tool: str, arguments: Json) -> Json | None:
    """The first that fits is given. Several for the same call go in turn, and the last stays."""
    fitting = [r for r in results if r["tool"] == tool and has_at_least(arguments, r["arguments"])]
    if any(later["arguments"] == fitting[0]["arguments"] for later in fitting[1:]):
        results.remove(fitting[0])
    return fitting[0] if fitting else None
