"""A tool: a function, and what a model needs to know to use it well."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, get_args, overload

from tellwhy.errors import UsageError
from tellwhy.events.explanation import WHY
from tellwhy.events.kinds import Effect
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.text.json_text import Json
from tellwhy.tools.arguments import as_plain
from tellwhy.tools.coercion import coerce
from tellwhy.tools.return_type import ReturnType
from tellwhy.tools.signature import Parameters, SchemaParameters, Signature, check_reconcile

_LONGEST_NAME = 128


class Tool:
    """A tool from a JSON Schema. `function`, sync or async, takes keyword arguments.

    `effect` says what a call does to the world: `read` changes nothing, `idempotent` is safe
    to repeat, and `write`, the default, is not. `timeout` is in seconds. A failure that can be
    retried is tried `retries` more times, and then `fallback` is called with the same arguments.

    `reconcile` finds out whether a write of unknown outcome took effect. It takes any of the
    call's arguments and `idempotency_key`, and returns the result, or True, or False.
    """

    def __init__(
        self,
        *,
        name: str,
        description: str = "",
        parameters: Json | Parameters | None = None,
        function: Callable[..., Any],
        effect: Effect | None = None,
        use_when: str = "",
        avoid_when: str = "",
        failure_modes: Sequence[str] = (),
        returns: str = "",
        timeout: float | None = None,
        retries: int = 0,
        fallback: "Tool | Callable[..., Any] | None" = None,
        reconcile: Callable[..., Any] | None = None,
    ) -> None:
        _check(name, function, "write" if effect is None else effect, timeout)
        if not isinstance(parameters, Parameters):
            parameters = SchemaParameters(name, parameters, function)
        if WHY in parameters.schema["properties"]:
            raise UsageError(f"Tool {name}: the parameter name {WHY} is reserved. Rename it.")
        self.name = name
        self.description = description
        self.parameters = parameters.schema
        self.function = function
        self.effect: Effect = effect or "write"
        self._declared_write = effect == "write"  # findings then trust it over the tool's name
        self.use_when = use_when
        self.avoid_when = avoid_when
        self.failure_modes = [failure_modes] if isinstance(failure_modes, str) else [*failure_modes]
        self.returns = returns
        self.timeout = timeout
        self.retries = retries
        self.fallback: Tool | None = (
            fallback if isinstance(fallback, Tool | None) else tool(fallback, effect=effect)
        )
        self.reconcile = reconcile
        self._server: str | None = None  # the MCP server that offers it
        self._return_type = ReturnType(function)
        self._validate = parameters.validate
        self._defaults = parameters.defaults
        self._keyed = parameters.keyed
        self._contexts = parameters.contexts
        _check_recovery(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function directly, outside any run and unrecorded."""
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, effect={self.effect!r})"


class _Options(TypedDict, total=False):
    name: str
    description: str
    effect: Effect | None
    use_when: str
    avoid_when: str
    failure_modes: Sequence[str]
    returns: str
    timeout: float | None
    retries: int
    fallback: Tool | Callable[..., Any] | None
    reconcile: Callable[..., Any] | None


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[_Options]) -> Tool: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None, /, **options: Unpack[_Options]
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a typed function. Its docstring describes it, its arguments and its result.

    The options are those of `Tool`.
    """
    if function is None:
        return lambda function: tool(function, **options)
    signature = Signature(function, options.get("name"))
    found: _Options = {"description": signature.description, "returns": signature.returns}
    settings: Json = {"name": signature.name, **found, **options}
    return Tool(function=function, parameters=signature, **settings)


def catalogue_entry(tool: Tool) -> Json:
    fields = "name description parameters effect use_when avoid_when failure_modes returns timeout"
    recovery = {"retries": tool.retries or None, "fallback": tool.fallback and tool.fallback.name}
    served = {"server": tool._server} if tool._server else {}
    return {field: getattr(tool, field) for field in fields.split()} | recovery | served


def spec_of(entry: Json) -> ToolSpec:
    """Return what a model is told of a catalogue's entry, today's or a recorded one."""
    notes = {
        "Use when": entry.get("use_when"),
        "Avoid when": entry.get("avoid_when"),
        "Returns": entry.get("returns"),
        "Can fail": "; ".join(entry.get("failure_modes", ())),
        "Timeout": entry.get("timeout") and f"{entry['timeout']:g} s",
    }
    lines = [entry.get("description"), *(f"{k}: {note}" for k, note in notes.items() if note)]
    parameters = {"type": "object", "properties": {}} | entry.get("parameters", {})
    description = "\n".join(filter(None, lines))
    return ToolSpec(entry["name"], description, parameters, entry.get("effect", "write"))


def bind(tool: Tool, given: Json) -> tuple[Json, Json, list[str]]:
    """Validate a call's arguments, or raise `InvalidArguments`.

    Return them as JSON, as the function's keywords, and a note of each conversion.
    """
    arguments, repairs = coerce(given, tool.parameters)
    # The function may change what it is given, and the record must not change with it.
    return arguments, tool._validate(copy.deepcopy(arguments)), repairs


def as_received(tool: Tool, keywords: Json) -> Json:
    """Return the arguments after defaults and validators, so that neither slips past a rule."""
    return {name: as_plain(value) for name, value in (tool._defaults | keywords).items()}


def _check(name: object, function: object, effect: object, timeout: object) -> None:
    named = isinstance(name, str) and name.isprintable() and name.split() == [name]
    if not named or len(str(name)) > _LONGEST_NAME:
        raise UsageError(f"A tool's name is one word of at most 128 characters, not {name!r}.")
    if not callable(function):
        raise UsageError(f"Tool {name}: `function` must be callable, not {function!r}.")
    if effect not in get_args(Effect):
        raise UsageError(f"Tool {name}: effect is read, idempotent or write, not {effect!r}.")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"Tool {name}: timeout is a positive number of seconds, not {timeout!r}.")


def _check_recovery(tool: Tool) -> None:
    if type(tool.retries) is not int or tool.retries < 0:
        raise UsageError(f"Tool {tool.name}: retries is a whole number, not {tool.retries!r}.")
    if tool.reconcile is not None:
        if not callable(tool.reconcile):
            raise UsageError(f"Tool {tool.name}: reconcile is a function, not {tool.reconcile!r}.")
        check_reconcile(tool.name, tool.parameters, tool.reconcile)
    if other := tool.fallback:
        given = tool.parameters["properties"].keys()
        required = other.parameters.get("required", ())
        if not set(required) <= given <= other.parameters["properties"].keys():
            raise UsageError(
                f"Tool {tool.name}: its fallback {other.name} must take the same arguments "
                f"({', '.join(given) or 'none'})."
            )
