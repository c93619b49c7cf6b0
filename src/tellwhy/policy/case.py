"""A call that is to be judged, and the values that a condition sees of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple, get_args

from tellwhy.cel.syntax import Node
from tellwhy.cel.values import Named
from tellwhy.core.explanation import Source
from tellwhy.core.jsontext import Json
from tellwhy.core.memories import Trust
from tellwhy.core.model import ToolSpec
from tellwhy.policy.history import History

_TRUST = get_args(Trust)
HISTORY = "@history"  # a variable that no condition can spell


class Case(NamedTuple):
    tool: ToolSpec
    arguments: Json
    sources: Mapping[str, Source]
    confidence: float | None
    agent: Json
    user: Json
    history: History
    now: datetime


_VALUES: dict[str, Callable[[Case], Any]] = {
    "args": attrgetter("arguments"),
    "tool": lambda case: Named(
        case.tool.name, {"name": case.tool.name, "effect": case.tool.effect}
    ),
    "agent": lambda case: Named(case.agent["name"], case.agent),
    "user": attrgetter("user"),
    "confidence": attrgetter("confidence"),
    "source": lambda case: _sources_of(case, ()),
    "calls": attrgetter("history.calls"),
    "now": attrgetter("now"),
}


def readers(conditions: Sequence[Node]) -> dict[str, Callable[[Case], Any]]:
    """For the variables that the conditions name. What none of them reads is never worked out."""
    nodes = [node for condition in conditions for node in condition.walk()]
    named = [node.value for node in nodes if node.kind == "name"]
    found = {name: _VALUES[name] for name in named if name in _VALUES}
    traced = [n.value for n in nodes if n.kind == "field" and n.parts[0].text == "source"]
    if traced and len(traced) == named.count("source"):
        found["source"] = lambda case: _sources_of(case, traced)
    return found | {HISTORY: attrgetter("history")}


def _sources_of(case: Case, names: Collection[str]) -> Json:
    """Of the arguments in `names`, or of all if that is empty. A default's source is the schema,
    and a list's is that of all its items.
    """
    found = {}
    for name in names or case.arguments:
        if source := case.sources.get(name):
            found[name] = Named(source.kind, _described(source))
        elif name in case.arguments:
            inner = (f"{name}.", f"{name}[")
            items = [source for path, source in case.sources.items() if path.startswith(inner)]
            found[name] = _merged(items or [Source("schema")])
    return found


def _described(source: Source) -> Json:
    return {name: getattr(source, name) for name in ("kind", "tool", "field", "step", "trust")}


def _merged(sources: list[Source]) -> Named:
    first, *others = map(_described, sources)
    shared = {k: v if all(other[k] == v for other in others) else None for k, v in first.items()}
    kind = shared["kind"] or ("none" if any(s.kind == "none" for s in sources) else "mixed")
    least = min((s.trust for s in sources if s.trust), key=_TRUST.index, default=None)
    return Named(kind, shared | {"kind": kind, "trust": least})
