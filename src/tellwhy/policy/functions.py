"""The application's own functions, which a condition may call.

A condition is evaluated without waiting. It reads a function's answer from those that it was
given, or raises `Unanswered`. So a replay gives it the recorded answers, and calls nothing.
"""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from tellwhy.cel.builtins import STANDARD, Function
from tellwhy.cel.parser import Interruption, is_name
from tellwhy.cel.values import KINDS, hashable
from tellwhy.errors import UsageError
from tellwhy.policy.json_values import as_json
from tellwhy.text.display import clip, describe_error
from tellwhy.text.json_text import Json, flatten
from tellwhy.threads import in_thread
from tellwhy.tools.context import Context
from tellwhy.tools.signature import context_parameters, types_of

PolicyFunctions = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]

ANSWERS = "@answers"  # a variable that no condition can spell
TIMEOUT = 5.0  # seconds
MOST_CALLS = 100  # in one judgement

_CLASSES: list[tuple[Any, str]] = [
    (NoneType, "null"),
    (bool, "bool"),
    (int | float | Decimal, "number"),
    (str, "string"),
    (datetime, "timestamp"),
    (timedelta, "duration"),
    (Mapping | BaseModel, "map"),
    (Collection, "list"),
]


class Unanswered(Interruption):
    """A condition needs an answer that it was not given. `arguments` is plain JSON."""

    def __init__(self, function_name: str, arguments: list[Any]) -> None:
        super().__init__(function_name, arguments)
        self.function_name = function_name
        self.arguments = arguments


class FunctionFailed(Interruption):
    """A function gave no answer. A model reads the message, so it holds none of the error."""


class PolicyFunction:
    """A Python function as conditions see it. Its annotations give its signature."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        if not callable(function):
            raise UsageError(f"A policy's function is a callable, not {clip(repr(function), 60)}.")
        named = function.func if isinstance(function, partial) else function
        self.name: str = name or getattr(named, "__name__", "")
        if not is_name(self.name):
            raise UsageError(
                f"A condition cannot call a function named {self.name!r}. "
                "Define it with def, or name it in a mapping: {'is_vip': function}."
            )
        self.function = function
        try:
            self._signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise self._unsupported("its parameters cannot be read. Wrap it in a def") from None
        self._contexts = context_parameters(function)
        fixed = function.keywords if isinstance(function, partial) else {}
        hidden, types = {*self._contexts, *fixed}, types_of(function)
        given = [p for p in self._signature.parameters.values() if p.name not in hidden]
        self._readers = {p.name: self._reader(p, types[p.name]) for p in given}
        self._gives = _kinds(types["return"])
        self.callable = Function(self._look_up, self._signatures(given, types), scoped=True)

    async def answer(self, arguments: list[Any], context: Context) -> Json:
        """Call the function, and return the record of its value or of its error."""
        record = {"function": self.name, "arguments": as_json(arguments)}
        task = asyncio.ensure_future(self._outcome(as_json(arguments), context))
        try:  # wait_for would go on waiting for a function that ignores its cancellation
            await asyncio.wait([task], timeout=TIMEOUT)
        finally:
            task.cancel()
        if not task.done():
            outcome = {"error": f"It gave no answer in {TIMEOUT:g} s."}
        else:
            outcome = {"error": "It was cancelled."} if task.cancelled() else task.result()
        if "error" in outcome:
            log = logging.getLogger("tellwhy")
            log.warning("The policy's function %s failed: %s", self.name, outcome["error"])
        return record | outcome

    async def _outcome(self, arguments: list[Any], context: Context) -> Json:
        try:
            bound = self._signature.bind_partial()
            bound.arguments.update(dict.fromkeys(self._contexts, context))
            for (name, read), argument in zip(self._readers.items(), arguments, strict=False):
                bound.arguments[name] = read(argument)
            call = partial(self.function, *bound.args, **bound.kwargs)
            value = call() if inspect.iscoroutinefunction(self.function) else await in_thread(call)
            return {"value": self._checked(await value if inspect.isawaitable(value) else value)}
        except (Exception, SystemExit) as error:
            return {"error": describe_error(error)}

    def _checked(self, value: Any) -> Any:
        """Return a result as JSON. One of another type might quietly make a condition false."""
        plain = as_json(value)
        if any(isinstance(n, float) and not math.isfinite(n) for _, n in flatten(value)):
            raise ValueError("it returned a number that is not finite")
        kind = _kinds(type(value))[0]
        kind = KINDS[type(plain)] if kind == "any" else kind
        if "any" not in self._gives and kind not in self._gives:
            raise TypeError(f"it returned a {kind}, not a {' or '.join(self._gives)}")
        return plain

    def _look_up(self, scope: Json, *values: Any) -> Any:
        value = scope[ANSWERS].value(self.name, as_json(list(values)))
        return _from_json(self._gives, value)

    def _reader(self, parameter: inspect.Parameter, annotation: Any) -> Callable[[Any], Any]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise self._unsupported(f"a condition cannot fill {parameter}. Name each parameter")
        try:
            adapter = TypeAdapter(annotation)
        except PydanticUserError:
            raise self._unsupported(
                f"a condition cannot give {parameter}. Take such an object from Context.deps"
            ) from None
        kinds = _kinds(annotation)
        return lambda argument: adapter.validate_python(_from_json(kinds, argument))

    def _signatures(self, given: list[inspect.Parameter], types: Json) -> str:
        takes = ["|".join(_kinds(types[parameter.name])) for parameter in given]
        least = max((n for n, p in enumerate(given, 1) if p.default is p.empty), default=0)
        gives = [kind for kind in self._gives if kind != "null"]
        # A test's result is not checked again, so one that may be null is no test.
        known = len(gives) == 1 and (gives != ["bool"] or "null" not in self._gives)
        result = gives[0] if known else "any"
        return "; ".join(
            f"{', '.join(takes[:number])} -> {result}" for number in range(least, len(given) + 1)
        )

    def _unsupported(self, problem: str) -> UsageError:
        return UsageError(f"The policy's function {self.name}: {problem}.")


class Answers:
    """The answers that one judgement has so far."""

    def __init__(self, records: Sequence[Json]) -> None:
        self._records: dict[tuple[str, Hashable], Json] = {
            (record["function"], hashable(record["arguments"])): record for record in records
        }

    def value(self, name: str, arguments: list[Any]) -> Any:
        record = self._records.get((name, hashable(arguments)))
        if record is None and len(self._records) >= MOST_CALLS:
            raise FunctionFailed(f"it makes over {MOST_CALLS} calls of the application's functions")
        if record is None:
            raise Unanswered(name, arguments)
        if "error" in record:
            raise FunctionFailed(f"the function {name} failed")
        return record["value"]


def by_name(given: Iterable[Any], built_in: Collection[str]) -> dict[str, PolicyFunction]:
    """Check a list of functions, or a mapping from their names."""
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise UsageError(f"A policy's functions are a list, not {clip(repr(given), 60)}.")
    functions: dict[str, PolicyFunction] = {}
    for name, one in given.items() if isinstance(given, Mapping) else ((None, f) for f in given):
        function = one if isinstance(one, PolicyFunction) else PolicyFunction(one, name)
        if function.name in built_in or function.name in functions:
            raise UsageError(f"A policy already has a function {function.name}. Rename yours.")
        functions[function.name] = function
    return functions


def _from_json(kinds: list[str], value: Any) -> Any:
    """Turn the text of a timestamp or a duration back into one."""
    for kind in ("timestamp", "duration"):
        if isinstance(value, str) and kind in kinds and "string" not in kinds:
            return STANDARD[kind].run(value)
    return value


def _kinds(annotation: Any) -> list[str]:
    """Return the kinds of value that an annotation allows."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _kinds(inner[0])
    if origin in (Union, UnionType, Literal):
        options = map(type, inner) if origin is Literal else inner
        kinds = list(dict.fromkeys(kind for option in options for kind in _kinds(option)))
        return ["any"] if "any" in kinds else kinds
    if not isinstance(known := origin or annotation, type):
        return ["any"]
    if is_dataclass(known):
        return ["map"]
    return [next((kind for classes, kind in _CLASSES if issubclass(known, classes)), "any")]
