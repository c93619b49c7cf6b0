"""The variables and functions that a condition can name: their types and their values."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple, cast, get_args

from tellwhy.cel.builtins import STANDARD, Function
from tellwhy.cel.parser import MACROS, ConditionError, Node
from tellwhy.cel.values import ANY, KINDS, NUMBER, STRING, Named, Type, either, from_schema, one_of
from tellwhy.events.explanation import Source, SourceKind
from tellwhy.events.kinds import CallStatus, Effect
from tellwhy.events.memories import Trust
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.policy.builtin_rules import destructive_command, inside, protected_path
from tellwhy.policy.call_history import CallHistory
from tellwhy.policy.functions import ANSWERS, Answers, by_name
from tellwhy.provenance.field_roles import steers_a_write
from tellwhy.text.display import suggest
from tellwhy.text.json_text import Json, flatten

_TRUST = get_args(Trust)
_OF_HISTORY = ("called", "came_from", "count", "latest", "total")
# Variables that no condition can spell.
HISTORY = "@history"
CALL = "@call"
FOUND = "@found"  # what `latest` has found in this judgement


class PolicyInput(NamedTuple):
    tool: ToolSpec
    arguments: Json
    sources: Mapping[str, Source]
    confidence: float | None
    agent: Json
    user: Json
    history: CallHistory
    now: datetime
    said: Callable[[], tuple[str, str]] = lambda: ("", "")  # by the user, and before that to them
    user_messages: Callable[[], list[str]] = list  # it reads the whole conversation
    instead_of: str | None = None  # the tool that a fallback stands in for
    answers: Sequence[Json] = ()  # of the application's functions


_VALUES: dict[str, Callable[[PolicyInput], Any]] = {
    "args": attrgetter("arguments"),
    "tool": lambda call: Named(
        call.tool.name, {"name": call.tool.name, "effect": call.tool.effect}
    ),
    "agent": lambda call: Named(call.agent["name"], call.agent),
    "user": attrgetter("user"),
    "confidence": attrgetter("confidence"),
    "source": lambda call: _sources_of(call, ()),
    "calls": attrgetter("history.calls"),
    "now": attrgetter("now"),
    "user_said": lambda call: call.said()[0],
    "agent_said": lambda call: call.said()[1],
    "user_messages": lambda call: call.user_messages(),
}
VARIABLES = tuple(_VALUES)


def readers(conditions: Sequence[Node]) -> dict[str, Callable[[PolicyInput], Any]]:
    """Return a reader for each variable that the conditions name. No other is worked out."""
    nodes = [node for condition in conditions for node in condition.walk()]
    named = [node.value for node in nodes if node.kind == "name"]
    found = {name: _VALUES[name] for name in named if name in _VALUES}
    traced = [n.value for n in nodes if n.kind == "field" and n.parts[0].text == "source"]
    if traced and len(traced) == named.count("source"):
        found["source"] = lambda call: _sources_of(call, traced)
    called = {node.value for node in nodes if node.kind == "call"}
    if "latest" in called:
        found[FOUND] = lambda _: {}
    if "untrusted_arguments" in called:
        found[CALL] = lambda call: call
    if called - STANDARD.keys() - {*_OF_HISTORY}:
        found[ANSWERS] = lambda call: Answers(call.answers)
    return found | {HISTORY: attrgetter("history")}


def reads_history(conditions: Sequence[Node]) -> bool:
    return any(
        (node.kind, node.value) == ("name", "calls")
        or (node.kind == "call" and node.value in _OF_HISTORY)
        for condition in conditions
        for node in condition.walk()
    )


def _latest(scope: Json, key: str, value: Any) -> Json | None:
    found = scope[HISTORY].latest(key, value)
    if found is None:
        return None
    scope[FOUND][id(found.value)] = found
    return cast(Json, found.value)


def _sources_of(call: PolicyInput, names: Collection[str]) -> Json:
    """Return the provenance of the arguments in `names`, or of all if that is empty.

    A default's source is the schema, and a list's is that of all its items.
    """
    found = {}
    for name in names or call.arguments:
        if source := call.sources.get(name):
            found[name] = Named(source.kind, _described(source))
        elif name in call.arguments:
            inner = (f"{name}.", f"{name}[")
            items = [source for path, source in call.sources.items() if path.startswith(inner)]
            found[name] = _merged(items or [Source("schema")])
    return found


def _described(source: Source) -> Json:
    place = {name: getattr(source, name) for name in ("kind", "tool", "field", "step", "trust")}
    return place | {"untrusted": bool(source.untrusted)}


def _merged(sources: list[Source]) -> Named:
    first, *others = map(_described, sources)
    shared = {k: v if all(other[k] == v for other in others) else None for k, v in first.items()}
    kind = shared["kind"] or ("none" if any(s.kind == "none" for s in sources) else "mixed")
    least = min((s.trust for s in sources if s.trust), key=_TRUST.index, default=None)
    untrusted = any(s.untrusted for s in sources)
    return Named(kind, shared | {"kind": kind, "trust": least, "untrusted": untrusted})


def _untrusted_arguments(scope: Json) -> list[str]:
    """List the recipients, accounts, addresses and amounts that are only in running text."""
    call: PolicyInput = scope[CALL]
    values = dict(flatten(call.arguments))
    marked = ((path, source.passage) for path, source in call.sources.items() if source.passage)
    return [path for path, passage in marked if steers_a_write(path, values.get(path, ""), passage)]


class ConditionTypes:
    """The types and functions of conditions. Without an agent, `tools` and `agent` are None."""

    def __init__(
        self, tools: Sequence[ToolSpec] | None, agent: Json | None, functions: Iterable[Any] = ()
    ) -> None:
        self._agent = agent
        self._arguments = None if tools is None else {t.name: _arguments(t) for t in tools}
        self._any_arguments = either((self._arguments or {}).values())
        self.functions = STANDARD | {
            "inside": Function(inside, "string, string -> bool"),
            "protected_path": Function(protected_path, "any -> bool"),
            "destructive_command": Function(destructive_command, "any -> bool"),
            "untrusted_arguments": Function(_untrusted_arguments, " -> list", scoped=True),
            "called": _of_history(
                CallHistory.called, "string -> bool; string, map -> bool", self._check_call
            ),
            "came_from": _of_history(
                CallHistory.came_from, "any, string -> bool", lambda _, tool: self._check_call(tool)
            ),
            "count": _of_history(
                lambda history, tool: history.total(tool, None),
                "string -> number",
                self._check_call,
            ),
            "total": _of_history(
                lambda history, what: history.total(*self._tool_and_path(what)),
                "string -> number",
                self._check_total,
            ),
            "latest": Function(_latest, "string, any -> map", scoped=True),
        }
        self.own_functions = by_name(functions, [*self.functions, *MACROS, "has"])
        self.functions |= {name: one.callable for name, one in self.own_functions.items()}

    @property
    def tools(self) -> list[str] | None:
        return None if self._arguments is None else list(self._arguments)

    def takes(self, tool: str, argument: str) -> bool:
        fields = (self._arguments or {})[tool].fields
        return fields is None or argument in fields

    def types(self, tools: Sequence[str]) -> dict[str, Type]:
        """Return the types of the variables of a rule for `tools`."""
        known = self._arguments or {}
        name = one_of(known) if known else STRING
        arguments = either(known[tool] for tool in tools) if tools else Type("map")
        source = one_of([*get_args(SourceKind), "mixed"])
        place = {"tool": name, "field": STRING, "step": NUMBER, "trust": one_of(get_args(Trust))}
        place["untrusted"] = Type("bool")
        source = one_of(source.choices or (), kind=source, **place)
        call = {
            "tool": name,
            "args": self._any_arguments,
            "status": one_of(get_args(CallStatus)),
            "result": ANY,
            "step": NUMBER,
        }
        attributes = {k: Type(KINDS[type(v)]) for k, v in (self._agent or {}).items()}
        return {
            "args": arguments,
            "tool": Type(
                "string", {"name": name, "effect": one_of(get_args(Effect))}, None, name.choices
            ),
            "agent": Type("string", attributes) if attributes else ANY,
            "user": Type("map"),
            "confidence": NUMBER,
            "source": Type(
                "map", arguments.fields and dict.fromkeys(arguments.fields, source), source
            ),
            "calls": Type("list", item=Type("map", call)),
            "now": Type("timestamp"),
            "user_said": STRING,
            "agent_said": STRING,
            "user_messages": Type("list", item=STRING),
        }

    def _tool_and_path(self, what: str) -> tuple[str, str]:
        """Split `tool.argument`. A tool's name may hold dots, too."""
        fitting = [tool for tool in self._arguments or () if what.startswith(f"{tool}.")]
        tool = max(fitting, key=len, default=what.partition(".")[0])
        if not (path := what[len(tool) + 1 :]):
            raise ConditionError("name a tool and its argument, as in total('refund.amount')")
        return tool, path

    def _check_call(self, tool: Any, arguments: Any = ...) -> Type:
        if self._arguments is None or tool is ...:
            return ANY
        if tool not in self._arguments:
            raise ConditionError(f"there is no tool {tool}. {suggest(tool, self._arguments)}")
        if arguments is not ...:
            for name in arguments:
                if name is not ...:
                    _field(self._arguments[tool], str(name), tool)
        return self._arguments[tool]

    def _check_total(self, what: Any) -> None:
        if what is ...:
            return
        tool, path = self._tool_and_path(what)
        known = self._check_call(tool)
        for name in path.split("."):
            known = _field(known, name, tool)
            known = (known.item or ANY) if known.kind == "list" else known
        if known.kind not in ("number", "any"):
            raise ConditionError(f"{what} is a {known.kind}, which cannot be added up")


def _of_history(run: Callable[..., Any], signatures: str, check: Callable[..., object]) -> Function:
    return Function(lambda scope, *values: run(scope[HISTORY], *values), signatures, check, True)


def _arguments(tool: ToolSpec) -> Type:
    return from_schema(tool.parameters, tool.parameters)


def _field(owner: Type, name: str, tool: str) -> Type:
    if owner.fields is not None and name not in owner.fields:
        raise ConditionError(f"{tool} has no argument {name}. {suggest(name, owner.fields)}")
    return owner.fields[name] if owner.fields else ANY
