"""A tool's parameters: a schema for the model, and the check that arguments fit it."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json
from tellwhy.core.schema import defaults_in
from tellwhy.core.wording import clip, suggest

KEY = "idempotency_key"  # a parameter that the runtime fills, and the model never sees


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

    @abstractmethod
    def validate(self, arguments: Json) -> Json:
        """The keywords to call the function with, or `InvalidArguments`."""


class SchemaParameters(Parameters):
    """Parameters that the user wrote as a JSON Schema."""

    def __init__(self, tool: str, schema: Json | None, function: Callable[..., Any]) -> None:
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
            dialect = jsonschema.validators.validator_for(self.schema, jsonschema.Draft7Validator)
            dialect.check_schema(self.schema)
        except TypeError as error:
            raise UsageError(f"Tool {tool}: `parameters` must be plain JSON: {error}.") from None
        except jsonschema.SchemaError as error:
            problem = f"{error.json_path}: {clip(error.message, 200)}"
            raise UsageError(f"Tool {tool}: fix the JSON Schema at {problem}.") from None
        if self.schema["type"] != "object":
            raise UsageError(f'Tool {tool}: the schema of `parameters` needs "type": "object".')
        _check_fit(tool, self.schema, function)
        # An argument that the schema does not list is more likely a mistake than an extension.
        listed_elsewhere = self.schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        closed = {"additionalProperties": False} if self.schema["properties"] else {}
        checked = self.schema if listed_elsewhere else closed | self.schema
        # An empty registry keeps a `$ref` from being fetched over the network.
        self._validator = dialect(checked, registry=referencing.Registry())
        self._function = function
        listed, taken = self.schema["properties"], _parameters(function)
        self.keyed = KEY in taken and KEY not in listed
        own = defaults_of(parameter for name, parameter in taken.items() if name in listed)
        self.defaults = defaults_in(self.schema) | own

    def validate(self, arguments: Json) -> Json:
        if errors := list(self._validator.iter_errors(arguments)):
            raise InvalidArguments.at((error.path, error.message) for error in errors)
        given = arguments | {KEY: ""} if self.keyed else arguments
        if problem := _mismatch(self._function, given, complete=True):
            raise InvalidArguments(problem)
        return arguments


def defaults_of(parameters: Iterable[inspect.Parameter]) -> Json:
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def check_reconcile(tool: str, schema: Json, reconcile: Callable[..., Any]) -> None:
    """It is needed only after a crash, which is no time to find that it cannot be called."""
    known = [*schema["properties"], KEY]
    for name, parameter in _parameters(reconcile).items():
        needed = parameter.default is parameter.empty and not str(parameter).startswith("*")
        if needed and name not in known:
            raise UsageError(
                f"Tool {tool}: its reconcile function cannot take {name}. {suggest(name, known)}"
            )


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _check_fit(tool: str, schema: Json, function: Callable[..., Any]) -> None:
    if problem := _mismatch(function, schema["properties"], complete=False):
        raise UsageError(f"Tool {tool}: its function must take the schema's properties: {problem}.")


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
