"""Read a tool's name, description and parameters off a function, and validate its arguments."""

import functools
import inspect
import json
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import GenericAlias, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from tellwhy.errors import UsageError
from tellwhy.text.display import clip, suggest
from tellwhy.text.json_schema import defaults_in
from tellwhy.text.json_text import Json
from tellwhy.tools.arguments import with_fresh_iterators
from tellwhy.tools.context import Context

KEY = "idempotency_key"  # a parameter that the runtime fills, and the model never sees
_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False)
_UNRESOLVED = (NameError, AttributeError, SyntaxError, TypeError)  # of an annotation in quotes


class InvalidArguments(Exception):
    """The model's arguments do not fit the tool. The message is for the model."""

    @classmethod
    def at(cls, problems: Iterable[tuple[Iterable[object], str]]) -> "InvalidArguments":
        lines = (
            ": ".join(filter(None, [".".join(map(str, path)), clip(problem, 200)]))
            for path, problem in problems
        )
        return cls(clip("; ".join(lines), 1000))


class Parameters(ABC):
    schema: Json
    defaults: Json
    keyed: bool  # the function takes `KEY`
    contexts: Sequence[str] = ()  # its parameters that take a `Context`

    @abstractmethod
    def validate(self, arguments: Json) -> Json:
        """Return the keywords to call the function with, or raise `InvalidArguments`."""


class SchemaParameters(Parameters):
    """Parameters that the user wrote as a JSON Schema."""

    def __init__(
        self, tool: str, schema: Json | None, function: Callable[..., Any], *, of_mcp: bool = False
    ) -> None:
        import jsonschema  # slow to import, and tools made from functions do without it
        import referencing

        if not isinstance(schema, dict | None):
            raise UsageError(f"Tool {tool}: `parameters` must be a JSON Schema, as a dict.")
        try:
            self.schema = {
                "type": "object",
                "properties": {},
                **json.loads(json.dumps(schema or {})),
            }
            # Draft 7 also accepts most of what later drafts write.
            usual: Any = jsonschema.Draft7Validator
            latest = jsonschema.Draft202012Validator  # which MCP means, if a server keeps to it
            if of_mcp and latest(latest.META_SCHEMA).is_valid(self.schema):
                usual = latest
            dialect = jsonschema.validators.validator_for(self.schema, usual)
            dialect.check_schema(self.schema)
        except TypeError as error:
            raise UsageError(f"Tool {tool}: `parameters` must be plain JSON: {error}.") from None
        except jsonschema.SchemaError as error:
            problem = f"{error.json_path}: {clip(error.message, 200)}"
            raise UsageError(f"Tool {tool}: fix the JSON Schema at {problem}.") from None
        if self.schema["type"] != "object":
            raise UsageError(f'Tool {tool}: the schema of `parameters` needs "type": "object".')
        if why := _mismatch(function, self.schema["properties"], complete=False):
            raise UsageError(f"Tool {tool}: its function must take the schema's properties: {why}.")
        # An argument that the schema does not list is more likely a mistake than an extension.
        listed_elsewhere = self.schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        closed = {"additionalProperties": False} if self.schema["properties"] else {}
        checked = self.schema if listed_elsewhere else closed | self.schema
        # An empty registry keeps a `$ref` from being fetched over the network.
        self._validator = dialect(checked, registry=referencing.Registry())
        self._function = function
        listed, taken = self.schema["properties"], _parameters(function)
        self._takes_any = [one.kind for one in taken.values()] == [inspect.Parameter.VAR_KEYWORD]
        self.keyed = KEY in taken and KEY not in listed
        self.contexts = context_parameters(function)
        if shown := min(listed.keys() & self.contexts, default=None):
            raise UsageError(f"Tool {tool}: {shown} is a Context, so leave it out of the schema.")
        own = _defaults_of(parameter for name, parameter in taken.items() if name in listed)
        self.defaults = defaults_in(self.schema) | own

    def validate(self, arguments: Json) -> Json:
        if errors := list(self._validator.iter_errors(arguments)):
            raise InvalidArguments.at((error.path, error.message) for error in errors)
        given = arguments | dict.fromkeys([*self.contexts, KEY] if self.keyed else self.contexts)
        if not self._takes_any and (problem := _mismatch(self._function, given, complete=True)):
            raise InvalidArguments(problem)
        return arguments


class TypedParameters(Parameters):
    """The fields of a pydantic model. They are passed on as JSON, with their defaults."""

    keyed = False

    def __init__(self, model: type[BaseModel]) -> None:
        self.schema = {"properties": {}} | schema_of(model)
        self.defaults = {}
        self._model = model

    def validate(self, arguments: Json) -> Json:
        return _validate(self._model, arguments, "forbid").model_dump(mode="json", by_alias=True)


class Signature(Parameters):
    def __init__(self, function: Callable[..., Any], name: str | None) -> None:
        if not callable(function):
            raise UsageError(f"A tool is a function or a Tool, not {function!r}.")
        defined = _definition(function)
        self.name: str = name or getattr(function, "__name__", None) or defined.__name__
        if self.name == "__call__" and not (name or hasattr(function, "__name__")):
            self.name = type(function).__name__
        if self.name == "<lambda>":
            raise UsageError('A lambda needs a name to be a tool: tool(function, name="...").')
        if inspect.isgeneratorfunction(defined) or inspect.isasyncgenfunction(defined):
            raise self._unsupported("it yields. Return the whole result instead")

        docstring = docstring_parser.parse(inspect.getdoc(defined) or "")
        self.description = _join_lines(docstring.description)
        self.returns = _join_lines(docstring.returns.description if docstring.returns else None)
        notes = {note.arg_name: _join_lines(note.description) for note in docstring.params}
        taken = self._parameters_of(function)
        self.contexts = context_parameters(function)
        self._parameters = [one for one in taken if one.name not in (KEY, *self.contexts)]
        self.keyed = any(parameter.name == KEY for parameter in taken)
        self.defaults = _defaults_of(self._parameters)
        # Aliases let a parameter have any name, even one that pydantic keeps for itself.
        fields: Json = {
            f"field_{index}": self._field(parameter, defined, notes.get(parameter.name))
            for index, parameter in enumerate(self._parameters)
        }
        self._model = create_model(self.name, __config__=_CONFIG, **fields)
        self.schema = schema_of(self._model)
        # pydantic drops a nested field that it does not know, and with it what the model meant.
        nested = self.schema.get("$defs", {}).values()
        self._allows_extra = any(inner.get("additionalProperties") for inner in nested)

    def validate(self, arguments: Json) -> Json:
        values = _validate(self._model, arguments, None if self._allows_extra else "forbid")
        return {
            parameter.name: _read_whole(parameter.name, getattr(values, f"field_{index}"))
            for index, parameter in enumerate(self._parameters)
            # The function keeps its own default, unless that is a pydantic `Field`.
            if parameter.name in arguments
            or parameter.default is parameter.empty
            or isinstance(parameter.default, FieldInfo)
        }

    def _parameters_of(self, function: Callable[..., Any]) -> list[inspect.Parameter]:
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            raise self._unsupported("its signature is hidden. Wrap it in a function") from None
        # What a partial has fixed, a key for instance, is not the model's to see or change.
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        return [parameter for parameter in parameters if parameter.name not in fixed]

    def _field(self, parameter: inspect.Parameter, defined: Any, note: str | None) -> Any:
        name = parameter.name
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            stars = "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
            raise self._unsupported(
                f"a model cannot fill {stars}{name}. Name each parameter, "
                "or describe them with Tool(parameters=...)"
            )
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise self._unsupported(f"{name} is positional-only. Remove the / from the signature")
        if name == "self":
            raise self._unsupported("it is an unbound method. Use tool(instance.method)")
        default = ... if parameter.default is parameter.empty else parameter.default
        annotation = _with_iterables(self._annotation(parameter, defined))
        described = Field(alias=name, description=note) if note else Field(alias=name)
        field: Any = (Annotated[annotation, described], default)
        try:
            create_model("Probe", value=field).model_json_schema()
        except (PydanticUserError, TypeError):
            raise self._unsupported(
                f"a model cannot write {name}: {inspect.formatannotation(annotation)}. "
                "Use a JSON type, a date, an enum, a dataclass or a pydantic model"
            ) from None
        return field

    def _annotation(self, parameter: inspect.Parameter, defined: Any) -> Any:
        if parameter.annotation is parameter.empty:
            simple = isinstance(parameter.default, str | int | float)
            return type(parameter.default) if simple else Any
        try:
            return _type_of(parameter, defined)
        except _UNRESOLVED as error:
            raise self._unsupported(
                f"the type of {parameter.name} cannot be found ({error}). "
                "Define or import it at the top of the module"
            ) from None

    def _unsupported(self, problem: str) -> UsageError:
        return UsageError(f"Tool {self.name}: {problem}.")


def context_parameters(function: Callable[..., Any]) -> list[str]:
    """Name the parameters whose type is `Context`, `Context[Deps]`, or that or None."""
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    found = []
    for name, parameter in _parameters(function).items():
        with suppress(*_UNRESOLVED):
            if name not in fixed and _is_context(_type_of(parameter, _definition(function))):
                found.append(name)
    return found


def types_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the type of each parameter, and of `return`. One that is not known is `Any`."""
    signature = inspect.signature(function)
    result = inspect.Parameter("_", inspect.Parameter.KEYWORD_ONLY)
    named = {
        **signature.parameters,
        "return": result.replace(annotation=signature.return_annotation),
    }
    types: dict[str, Any] = dict.fromkeys(named, Any)
    for name, parameter in named.items():
        if parameter.annotation is not parameter.empty:
            with suppress(*_UNRESOLVED):
                types[name] = _type_of(parameter, _definition(function))
    return types


def check_reconcile(tool: str, schema: Json, reconcile: Callable[..., Any]) -> None:
    """Check now that `reconcile` can be called, since it is needed only after a crash."""
    known = [*schema["properties"], KEY, *context_parameters(reconcile)]
    for name, parameter in _parameters(reconcile).items():
        needed = parameter.default is parameter.empty and not str(parameter).startswith("*")
        if needed and name not in known:
            raise UsageError(
                f"Tool {tool}: its reconcile function cannot take {name}. {suggest(name, known)}"
            )


def schema_of(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema(schema_generator=_Untitled)
    schema.pop("title", None)
    return schema


class _Untitled(GenerateJsonSchema):
    """Leaves out titles, which only repeat the names at a cost in tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _type_of(parameter: inspect.Parameter, defined: Any) -> Any:
    """Resolve one annotation alone, since another may not be importable."""
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    scope = getattr(inspect.unwrap(defined), "__globals__", {})
    return get_type_hints(holder, scope, {}, include_extras=True)["value"]


def _is_context(annotation: Any) -> bool:
    origin = get_origin(annotation)
    if origin in (Union, UnionType, Annotated):
        return any(map(_is_context, get_args(annotation)))
    return (origin or annotation) is Context


def _defaults_of(parameters: Iterable[inspect.Parameter]) -> Json:
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _mismatch(function: Callable[..., Any], keywords: Json, *, complete: bool) -> str | None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # some built-ins do not tell
        return None
    try:
        (signature.bind if complete else signature.bind_partial)(**keywords)
    except TypeError as error:
        return str(error)
    return None


def _validate(
    model: type[BaseModel], arguments: Json, extra: Literal["forbid"] | None
) -> BaseModel:
    try:
        return model.model_validate(arguments, extra=extra)
    except ValidationError as error:
        raise InvalidArguments.at((e["loc"], e["msg"]) for e in error.errors()) from None


def _with_iterables(annotation: Any) -> Any:
    """Replace `Iterator`, which pydantic refuses, with `Iterable`, for which it makes one."""
    origin, inner = get_origin(annotation), get_args(annotation)
    changed = tuple(map(_with_iterables, inner))
    if (origin or annotation) is Iterator:
        return GenericAlias(Iterable, changed or (Any,))
    if all(map(operator.is_, changed, inner)):
        return annotation
    return functools.reduce(operator.or_, changed) if origin is UnionType else origin[changed]


def _read_whole(name: str, value: Any) -> Any:
    """Read each iterable now. pydantic would check its items only while the function runs."""
    try:
        return with_fresh_iterators(value)
    except ValidationError as error:
        raise InvalidArguments.at(((name, *e["loc"]), e["msg"]) for e in error.errors()) from None


def _definition(function: Any) -> Any:
    """Return the function whose docstring and annotations stand behind a callable."""
    while isinstance(function, functools.partial):
        function = function.func
    plain = (
        inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__")
    )
    return function if plain else function.__call__


def _join_lines(text: str | None) -> str:
    """Undo the line breaks of the source file, but keep paragraphs and lists."""
    return re.sub(r"\n\n+", "\n", re.sub(r"(?<!\n)\n(?![\n*-]) *", " ", (text or "").strip()))
