"""From a workflow's text to its chart. What could not work as written is refused, with its line."""

import re
from collections.abc import Collection
from typing import cast, get_args

from tellwhy.core.wording import clip, suggest
from tellwhy.files.yaml import Entry
from tellwhy.workflow.actions import Actions
from tellwhy.workflow.chart import WAYS_OUT, Chart, Choice, ErrorKind, Handling, Kind, Rule, State
from tellwhy.workflow.expressions import Expressions

KEYS = ("name", "start", "escape", "states", "on_error")

_KINDS = get_args(Kind)
_STATE_KEYS = (*_KINDS, "with", "output", "next", "on_error", "max_visits", "progress")
_CHOICE_KEYS = ("choose", "default", "question", "given", "cache", "timeout")
_UNITS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86_400}
_MOST_STATES = 2_000
# Unless a state says otherwise. Those that ask a model cost money each time.
_VISITS, _VISITS_WITH_A_MODEL = 2_000, 25


def read_chart(document: Entry, fields: dict[str, Entry], actions: Actions) -> Chart:
    for key in ("start", "states"):
        if key not in fields:
            raise document.error(f"{key} is missing. Add it.")
    written = fields["states"].pairs()
    if not 0 < len(written) <= _MOST_STATES:
        raise fields["states"].error(f"a workflow has from 1 to {_MOST_STATES:,} states.")
    reader = _Reader(written, actions)
    chart = Chart(
        name=actions.workflow,
        start=reader.state(fields["start"]),
        escape=reader.state(fields["escape"]) if "escape" in fields else None,
        states={name: reader.read(name, entry) for name, entry in written.items()},
        on_error=reader.table(fields.get("on_error")),
        written={key: fields[key].value() for key in KEYS if key in fields},
    )
    reached = _reachable(chart)
    for name in (name for name in written if name not in reached):
        raise written[name].error(f"nothing leads to the state {name}. Route to it, or remove it.")
    return chart


class _Reader:
    def __init__(self, states: Collection[str], actions: Actions) -> None:
        self._states = states
        self._actions = actions
        self._expressions = Expressions(states)

    def read(self, name: str, entry: Entry) -> State:
        if not name.isprintable() or name.split() != [name] or len(name) > 64:
            raise entry.error("a state's name is one word of at most 64 characters.")
        fields = entry.fields(_STATE_KEYS)
        if len(kinds := [key for key in fields if key in _KINDS]) != 1:
            raise entry.error(f"the state {name} needs exactly one of {', '.join(_KINDS)}.")
        kind = cast(Kind, kinds[0])
        for key in (key for key in fields if key not in _allowed(kind)):
            raise fields[key].error(f"a state with `{kind}` has no use for `{key}`. Remove it.")
        routes = [*map(self._route, fields["next"].items("a route"))] if "next" in fields else []
        if kind != "end" and not routes:
            raise entry.error(f"the state {name} leads nowhere. Add `next`.")
        for early in (at for at, route in enumerate(routes[:-1]) if not route.when):
            late = fields["next"].items("a route")[early + 1]
            raise late.error("this route is never reached, as the one before it has no `when`.")
        tool, make = self._actions.of(name, kind, fields, self._expressions)
        choosing = any(isinstance(route, Choice) for route in routes)
        usual = _VISITS if kind in ("tool", "ask") and not choosing else _VISITS_WITH_A_MODEL
        return State(
            name=name,
            kind=kind,
            tool=tool,
            make=make,
            routes=routes,
            on_error=self.table(fields.get("on_error")),
            max_visits=fields["max_visits"].whole(least=1) if "max_visits" in fields else usual,
            progress=self._expressions.value(fields["progress"]) if "progress" in fields else None,
        )

    def state(self, entry: Entry, *others: str) -> str:
        if (name := entry.text()) not in self._states and name not in others:
            advice = suggest(name, [*self._states, *others])
            raise entry.error(f"there is no state {clip(name, 64)}. {advice}")
        return name

    def table(self, entry: Entry | None) -> dict[str, Handling]:
        """One value stands for `any`."""
        if entry is None:
            return {}
        kinds = entry.fields((*get_args(ErrorKind), "any")) if entry.is_mapping else {"any": entry}
        return {kind: self._handling(kind, one) for kind, one in kinds.items()}

    def _handling(self, kind: str, entry: Entry) -> Handling:
        if not entry.is_mapping:
            return Handling(self.state(entry, *WAYS_OUT))
        if kind != "retriable":
            raise entry.error(f"only retriable errors are retried. Name a state for {kind}.")
        fields = entry.fields(("retries", "wait", "then"))
        return Handling(
            then=self.state(fields["then"], *WAYS_OUT) if "then" in fields else None,
            retries=fields["retries"].whole(least=0) if "retries" in fields else 3,
            wait=_seconds(fields["wait"]) if "wait" in fields else None,
        )

    def _route(self, entry: Entry) -> Rule | Choice:
        if not entry.is_mapping:
            return Rule(None, self.state(entry))
        fields = entry.fields(("when", "to", *_CHOICE_KEYS))
        when = self._expressions.test(fields["when"]) if "when" in fields else None
        if fields.keys() - {"when"} == {"to"}:
            return Rule(when, self.state(fields["to"]))
        if "to" in fields or not {"choose", "default"} <= fields.keys():
            raise entry.error("a route has either `to`, or `choose` and `default`.")
        return Choice(
            when=when,
            states=self._choices(fields["choose"]),
            default=self.state(fields["default"]),
            question=fields["question"].text() if "question" in fields else "",
            given=self._expressions.template(fields["given"]) if "given" in fields else None,
            cache=_seconds(fields["cache"]) if "cache" in fields else 3600,
            timeout=_seconds(fields["timeout"]) if "timeout" in fields else 300,
        )

    def _choices(self, entry: Entry) -> dict[str, str]:
        if entry.is_mapping:
            pairs = entry.pairs().items()
            choices = {self.state(one.saying(name)): one.text() for name, one in pairs}
        else:
            choices = {self.state(one): "" for one in entry.items("a state")}
        if len(choices) < 2:
            raise entry.error("a model needs two or more states to choose from.")
        return choices


def _allowed(kind: Kind) -> tuple[str, ...]:
    own = {"prompt": ("output",), "ask": (), "end": ()}.get(kind, ("with",))
    return (
        (kind, *own)
        if kind == "end"
        else (kind, *own, "next", "on_error", "max_visits", "progress")
    )


def _seconds(entry: Entry) -> float:
    text = entry.text().lower()
    if text in ("off", "false", "no"):
        return 0
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(ms|[smhd]|)", text, re.ASCII)):
        raise entry.error(f"{entry.name} is a time such as 30s, 5m or 1h, not {clip(text, 40)}.")
    return float(match[1]) * _UNITS[match[2]]


def _reachable(chart: Chart) -> set[str]:
    reached: set[str] = set()
    ahead = [chart.start, *filter(None, [chart.escape]), *chart.targets(chart.on_error).values()]
    while ahead:
        if (name := ahead.pop()) not in reached:
            reached.add(name)
            state = chart.states[name]
            ahead += [*(to for to, _ in state.ways_on()), *chart.targets(state.on_error).values()]
    return reached
