"""Find whether a sub-agent's result went into anything that its parent did afterwards."""

from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.text.json_text import Json, as_text, flatten
from tellwhy.text.tokenize import keywords

_LATER = 50  # steps that are looked at
_ON_A_RESULT = ("rule", "model", "cache")


def children_used(run: RunState, ending: Json) -> list[str]:
    """List the children whose result was used. `ending` has the run's answer and its sources."""
    return [
        call.child
        for call in run.calls.values()
        if call.child and call.status == "ok" and not call.inherited and _is_used(call, run, ending)
    ]


def _is_used(call: Call, run: RunState, ending: Json) -> bool:
    """Tell whether its result chose a route, gave a value, or has half its words repeated."""
    assert call.result
    later = run.steps[call.step : call.step + _LATER]
    if later and later[0].decision and later[0].decision.via in _ON_A_RESULT:
        return True
    calls = [one for step in later for one in step.calls]
    sources = [source for one in calls if one.intent for source in one.intent.sources.values()]
    sources += ending.get("sources", {}).values()
    if any((one.get("tool"), one.get("step")) == (call.tool, call.step) for one in sources):
        return True
    given = _words(call.result.value) - _words(call.arguments)
    taken = _words([ending.get("answer"), [one.arguments for one in calls]])
    return bool(given) and len(given & taken) * 2 >= len(given)


def _words(value: object) -> set[str]:
    return keywords(
        " ".join(as_text(leaf)[:20_000] for _, leaf in flatten(value) if leaf is not None)
    )
