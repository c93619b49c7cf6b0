"""Parse a workflow's YAML. What could not work as written is refused, with its line."""

import re
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import cast, get_args

from tellwhy.text.display import clip, suggest
from tellwhy.text.yaml_nodes import YamlNode
from tellwhy.workflow.actions import Actions
from tellwhy.workflow.definition import (
    WAYS_OUT,
    Action,
    Choice,
    ErrorKind,
    Handling,
    Kind,
    Rule,
    State,
    WorkflowDefinition,
)
from tellwhy.workflow.expressions import Expressions

KEYS = ("name", "start", "escape", "states", "on_error")

_KINDS = get_args(Kind)
_BRANCH_KINDS = ("tool", "agent", "prompt", "workflow")
_ACTION_KEYS = {  # besides the kind itself
    "tool": ("with",),
    "agent": ("with", "model"),
    "prompt": ("output", "model"),
    "workflow": ("with", "model"),
}
_FLOW_KEYS = ("keep", "next", "on_error", "max_visits", "progress")
_STATE_KEYS = (*_KINDS, "with", "output", "model", *_FLOW_KEYS)
_CHOICE_KEYS = ("choose", "default", "question", "given", "cache", "timeout", "model")
_UNITS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86_400}
_MOST_STATES, _MOST_BRANCHES = 2_000, 100
# Unless a state says otherwise. Those that ask a model cost money each time.
_VISITS, _VISITS_WITH_A_MODEL = 2_000, 25


def read_definition(
    document: YamlNode, fields: dict[str, YamlNode], actions: Actions
) -> WorkflowDefinition:
    for key in ("start", "states"):
        if key not in fields:
            raise document.error(f"{key} is missing. Add it.")
    written = fields["states"].pairs()
    if not 0 < len(written) <= _MOST_STATES:
        raise fields["states"].error(f"a workflow has from 1 to {_MOST_STATES:,} states.")
    reader = _StateReader(written, actions)
    definition = WorkflowDefinition(
        name=actions.workflow,
        start=reader.state(fields["start"]),
        escape=reader.state(fields["escape"]) if "escape" in fields else None,
        states={name: reader.read(name, entry) for name, entry in written.items()},
        on_error=reader.table(fields.get("on_error")),
        kept=reader.kept,
        models=actions.models,
        written={key: fields[key].value() for key in KEYS if key in fields},
    )
    reached = _reachable(definition)
    for name, entry in written.items():
        if name not in reached:
            raise entry.error(f"nothing leads to the state {name}. Route to it, or remove it.")
    return definition


class _StateReader:
    def __init__(self, states: dict[str, YamlNode], actions: Actions) -> None:
        self._states = {name: entry.fields(_STATE_KEYS) for name, entry in states.items()}
        self._actions = actions
        self.kept = [*{name: None for fields in self._states.values() for name in _kept(fields)}]
        branches = {name: _branches(fields) for name, fields in self._states.items()}
        self._expressions = Expressions.of(branches, self.kept)

    def read(self, name: str, entry: YamlNode) -> State:
        _check_name(name, entry, "state")
        fields = self._states[name]
        kind = _kind_in(fields, entry, f"the state {name}", _KINDS)
        allowed = () if kind == "end" else (*_ACTION_KEYS.get(kind, ()), "model", *_FLOW_KEYS)
        _check_keys(fields, (kind, *allowed), f"a state with `{kind}`")
        after, models = self._expressions.after(name), self._actions.models_in(fields)
        written = fields["next"].items("a route") if "next" in fields else []
        routes = [self._route(one, after, models) for one in written]
        if kind != "end" and not routes:
            raise entry.error(f"the state {name} leads nowhere. Add `next`.")
        for route, late in zip(routes, written[1:], strict=False):
            if not route.when:
                raise late.error("this route is never reached, as the one before it has no `when`.")
        if kind == "parallel":
            listed = _branches(fields).items()
            actions = {branch: self._branch(name, branch, one, models) for branch, one in listed}
        else:
            actions = {"": self._actions.of(name, kind, fields, self._expressions, models)}
        choices = [route for route in routes if isinstance(route, Choice)]
        _check_model_is_asked(fields, models, [*actions.values(), *choices])
        is_free = not choices and all(one.kind in ("tool", "ask") for one in actions.values())
        usual = _VISITS if is_free else _VISITS_WITH_A_MODEL
        return State(
            name=name,
            kind=kind,
            actions=actions,
            keep={
                key: after.template(one) if one else itemgetter("result")
                for key, one in _kept(fields).items()
            },
            routes=routes,
            on_error=self.table(fields.get("on_error")),
            max_visits=fields["max_visits"].whole(least=1) if "max_visits" in fields else usual,
            progress=after.value(fields["progress"]) if "progress" in fields else None,
        )

    def _branch(self, state: str, name: str, entry: YamlNode, usual: list[str]) -> Action:
        _check_name(name, entry, "branch")
        fields = entry.fields(_STATE_KEYS)
        kind = _kind_in(fields, entry, f"the branch {name}", _BRANCH_KINDS)
        for key in _FLOW_KEYS:
            if key in fields:
                raise fields[key].error(f"a branch has no `{key}`. Give it to the state {state}.")
        _check_keys(fields, (kind, *_ACTION_KEYS[kind]), f"a branch with `{kind}`")
        own = self._actions.models_in(fields)
        action = self._actions.of(f"{state}.{name}", kind, fields, self._expressions, own or usual)
        _check_model_is_asked(fields, own, [action])
        return action

    def state(self, entry: YamlNode, *others: str) -> str:
        if (name := entry.text()) not in self._states and name not in others:
            advice = suggest(name, [*self._states, *others])
            raise entry.error(f"there is no state {clip(name, 64)}. {advice}")
        return name

    def table(self, entry: YamlNode | None) -> dict[str, Handling]:
        """Read an `on_error` table. A single value stands for `any`."""
        if entry is None:
            return {}
        kinds = entry.fields((*get_args(ErrorKind), "any")) if entry.is_mapping else {"any": entry}
        return {kind: self._handling(kind, one) for kind, one in kinds.items()}

    def _handling(self, kind: str, entry: YamlNode) -> Handling:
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

    def _route(self, entry: YamlNode, expressions: Expressions, usual: list[str]) -> Rule | Choice:
        if not entry.is_mapping:
            return Rule(None, self.state(entry))
        fields = entry.fields(("when", "to", *_CHOICE_KEYS))
        when = expressions.test(fields["when"]) if "when" in fields else None
        if fields.keys() - {"when"} == {"to"}:
            return Rule(when, self.state(fields["to"]))
        if "to" in fields or not {"choose", "default"} <= fields.keys():
            raise entry.error("a route has either `to`, or `choose` and `default`.")
        return Choice(
            when=when,
            states=self._choices(fields["choose"]),
            default=self.state(fields["default"]),
            question=fields["question"].text() if "question" in fields else "",
            given=expressions.template(fields["given"]) if "given" in fields else None,
            cache=_seconds(fields["cache"]) if "cache" in fields else 3600,
            timeout=_seconds(fields["timeout"]) if "timeout" in fields else 300,
            models=self._actions.models_in(fields) or usual,
        )

    def _choices(self, entry: YamlNode) -> dict[str, str]:
        if entry.is_mapping:
            pairs = entry.pairs().items()
            choices = {self.state(one.saying(name)): one.text() for name, one in pairs}
        else:
            choices = {self.state(one): "" for one in entry.items("a state")}
        if len(choices) < 2:
            raise entry.error("a model needs two or more states to choose from.")
        return choices


def _branches(state: dict[str, YamlNode]) -> dict[str, YamlNode]:
    if not (entry := state.get("parallel")):
        return {}
    branches = entry.pairs(" Name each branch, as in `tone: {prompt: ...}`.")
    if not 0 < len(branches) <= _MOST_BRANCHES:
        raise entry.error(f"a parallel state has from 1 to {_MOST_BRANCHES} branches.")
    return branches


def _kept(state: dict[str, YamlNode]) -> Mapping[str, YamlNode | None]:
    """Return the values that a state keeps. A name alone stands for the state's result."""
    if not (entry := state.get("keep")):
        return {}
    kept = entry.pairs() if entry.is_mapping else {entry.text(): None}
    for name, value in kept.items():
        if not (name.isascii() and name.isidentifier()):
            raise (value or entry).error(
                f"{clip(name, 40)} is no name for a value. Write `keep: NAME` for the result, or "
                "`keep: {NAME: VALUE}`, with letters, digits and _ in NAME."
            )
    return kept


def _kind_in(fields: dict[str, YamlNode], entry: YamlNode, what: str, kinds: Sequence[str]) -> Kind:
    found = [key for key in fields if key in _KINDS]
    if len(found) != 1 or found[0] not in kinds:
        raise entry.error(f"{what} needs exactly one of {', '.join(kinds)}.")
    return cast(Kind, found[0])


def _check_name(name: str, entry: YamlNode, what: str) -> None:
    if not name.isprintable() or name.split() != [name] or len(name) > 64:
        raise entry.error(f"a {what}'s name is one word of at most 64 characters.")


def _check_keys(fields: dict[str, YamlNode], allowed: Sequence[str], what: str) -> None:
    for key, field in fields.items():
        if key not in allowed:
            raise field.error(f"{what} has no use for `{key}`. Remove it.")


def _check_model_is_asked(
    fields: dict[str, YamlNode], models: list[str], users: Sequence[Action | Choice]
) -> None:
    if models and not any(one.models == models for one in users):
        raise fields["model"].error(
            "nothing here would ask this model. It is for a prompt, a `choose`, "
            "or an agent that names no model of its own."
        )


def _seconds(entry: YamlNode) -> float:
    text = entry.text().lower()
    if text in ("off", "false", "no"):
        return 0
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(ms|[smhd]|)", text, re.ASCII)):
        raise entry.error(f"{entry.name} is a time such as 30s, 5m or 1h, not {clip(text, 40)}.")
    return float(match[1]) * _UNITS[match[2]]


def _reachable(definition: WorkflowDefinition) -> set[str]:
    reached: set[str] = set()
    ahead = [
        definition.start,
        *filter(None, [definition.escape]),
        *definition.targets(definition.on_error).values(),
    ]
    while ahead:
        if (name := ahead.pop()) not in reached:
            reached.add(name)
            state = definition.states[name]
            ahead += [
                *(to for to, _ in state.edges()),
                *definition.targets(state.on_error).values(),
            ]
    return reached
