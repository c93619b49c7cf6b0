"""Whether what a child gave back went into anything that its parent did afterwards."""

from tellwhy.events.state import RunState
from tellwhy.text.json_text import Json, as_text, flatten
from tellwhy.text.tokenize import keywords

_LATER = 50  # steps that are looked at
_ON_A_RESULT = ("rule", "model", "cache")


def children_used(run: RunState, ending: Json) -> list[str]:
    """Those whose result is the source of a later value, or has half of its words in later text.

    In a workflow, a route that was decided on it counts too.
    """
    used = []
    for call in run.calls.values():
        if call.child and call.result and call.status == "ok" and not call.inherited:
            later = run.steps[call.step : call.step + _LATER]
            made = [one for step in later for one in step.calls]
            sources: list[Json] = [*ending.get("sources", {}).values()]
            sources += (
                s for c in made if c.intent for s in c.intent.body.get("sources", {}).values()
            )
            traced = any((s.get("tool"), s.get("step")) == (call.tool, call.step) for s in sources)
            routed = any(
                s.decision and s.decision.facts.get("via") in _ON_A_RESULT for s in later[:1]
            )
            given = _words(call.result.body["value"]) - _words(call.arguments)
            taken = _words([ending.get("answer"), [one.arguments for one in made]])
            if traced or routed or (given and len(given & taken) * 2 >= len(given)):
                used.append(call.child)
    return used


def _words(value: object) -> set[str]:
    return keywords(
        " ".join(as_text(leaf)[:20_000] for _, leaf in flatten(value) if leaf is not None)
    )
