"""Turn a condition's tree into plain closures, once, so that running it costs microseconds."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tellwhy.cel.functions import Function, refusal
from tellwhy.cel.syntax import ConditionError, Node
from tellwhy.cel.values import KINDS, Named
from tellwhy.core.jsontext import Json
from tellwhy.core.wording import clip

Program = Callable[[Json], Any]  # from the variables to a value, or `ConditionError`

_FAILURES = (ConditionError, ArithmeticError, OSError, TypeError, ValueError)


def condition(node: Node, functions: Mapping[str, Function]) -> Callable[[Json], bool]:
    run = program(node, functions)
    if node.kind in ("logic", "has") or (node.kind == "call" and functions[node.value].is_a_test):
        return run

    def test(scope: Json) -> bool:
        value = run(scope)
        if value is True or value is False:
            return value
        raise ConditionError(f"`{clip(node.text, 80)}` is a {_kind(value)}, not true or false")

    return test


def program(node: Node, functions: Mapping[str, Function]) -> Program:
    value = node.value
    match node.kind:
        case "literal":
            return lambda _: value
        case "name":
            return lambda scope: scope[value]
        case "field":
            return _field(node, program(node.parts[0], functions))
        case "has":
            owner, name = program(node.parts[0].parts[0], functions), node.parts[0].value
            return lambda scope: _fields(owner(scope), node.parts[0]).get(name) is not None
        case "logic":
            tests = [condition(part, functions) for part in node.parts]
            return lambda scope: _decide(value == "||", tests, (scope,))
        case "if":
            test = condition(node.parts[0], functions)
            then, otherwise = (program(part, functions) for part in node.parts[1:])
            return lambda scope: then(scope) if test(scope) else otherwise(scope)
        case "macro":
            return _macro(node, functions)
    parts = [program(part, functions) for part in node.parts]
    if node.kind == "list" and all(part.kind == "literal" for part in node.parts):
        items = [part.value for part in node.parts]
        return lambda _: items
    if node.kind == "list":
        return lambda scope: [part(scope) for part in parts]
    if node.kind == "map":
        pairs = list(zip(parts[::2], parts[1::2], strict=True))
        return lambda scope: {_key(key(scope), node): item(scope) for key, item in pairs}
    return _call(node, functions[value], parts)


def _key(value: Any, node: Node) -> Any:
    if not isinstance(value, str | int | float):
        raise ConditionError(f"in `{clip(node.text, 80)}`, a {_kind(value)} cannot be a key")
    return value


def _field(node: Node, owner: Program) -> Program:
    name, (target,) = node.value, node.parts
    variable = target.value if target.kind == "name" else None

    def read(scope: Json) -> Any:
        found = scope[variable] if variable else owner(scope)
        try:
            return (found if type(found) is dict else _fields(found, node))[name]
        except KeyError:
            raise ConditionError(f"{node.parts[0].text} has no {name}") from None

    return read


def _fields(owner: Any, field: Node) -> Json:
    if isinstance(owner, Named):
        return owner.fields
    if isinstance(owner, dict):
        return owner
    raise ConditionError(f"{field.parts[0].text} is a {_kind(owner)}, with no {field.value}")


def _call(node: Node, function: Function, parts: list[Program]) -> Program:
    run = function.run
    accepted: set[tuple[type, ...]] = set()

    def apply(scope: Json, *values: Any) -> Any:
        try:
            if (types := tuple(map(type, values))) not in accepted:
                kinds = tuple(map(_kind, values))
                if not function.results(kinds):
                    raise ConditionError(refusal(node.value, function, kinds))
                accepted.add(types)
            return run(scope, *values) if function.scoped else run(*values)
        except _FAILURES as error:
            raise _failed(node, error) from None

    def binary(scope: Json) -> Any:
        """Nearly every call has two arguments, of types that it has seen before."""
        left, right = first(scope), second(scope) if constant is None else constant
        if (type(left), type(right)) not in accepted:
            return apply(scope, left, right)
        try:
            return run(left, right)
        except _FAILURES as error:
            raise _failed(node, error) from None

    if node.value == "!":
        return lambda scope: not v if type(v := parts[0](scope)) is bool else apply(scope, v)
    if len(parts) == 2 and not function.scoped:
        first, second = parts
        constant = node.parts[1].value if node.parts[1].kind == "literal" else None
        return binary
    return lambda scope: apply(scope, *[part(scope) for part in parts])


def _failed(node: Node, error: Exception) -> ConditionError:
    return ConditionError(f"in `{clip(node.text, 80)}`, {clip(str(error), 160)}")


def _decide(decisive: bool, tests: list[Callable[[Json], bool]], scopes: Iterable[Json]) -> bool:
    """One `decisive` outcome settles it, even if another test failed, whatever their order."""
    failure = None
    for scope in scopes:
        for test in tests:
            try:
                if test(scope) is decisive:
                    return decisive
            except ConditionError as error:
                failure = failure or error
    if failure:
        raise failure
    return not decisive


def _macro(node: Node, functions: Mapping[str, Function]) -> Program:
    target, variable, *expressions = node.parts
    collection, name = program(target, functions), variable.value
    make = program(expressions.pop(), functions) if node.value == "map" else lambda one: one[name]
    test = condition(expressions[0], functions) if expressions else lambda _: True

    def scopes(scope: Json) -> Iterable[Json]:
        items = collection(scope)
        if not isinstance(items, list | dict):
            raise ConditionError(f"{target.text} is a {_kind(items)}, not a list")
        return ({**scope, name: item} for item in items)

    if node.value in ("all", "exists"):
        return lambda scope: _decide(node.value == "exists", [test], scopes(scope))
    if node.value == "exists_one":
        return lambda scope: sum(map(test, scopes(scope))) == 1
    return lambda scope: [make(one) for one in scopes(scope) if test(one)]


def _kind(value: Any) -> str:
    return KINDS.get(type(value), type(value).__name__)
