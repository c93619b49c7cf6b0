"""Turn a condition's tree into plain closures, once, so that running it costs microseconds.

The shortcuts for tests, fields and two arguments stay, as conditions take three times as long
without them. docs/policy.md has the cost.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from tellwhy.cel.builtins import Function, signature_error
from tellwhy.cel.cost import BUDGET, Budget, to_compare, to_read
from tellwhy.cel.parser import ConditionError, Node
from tellwhy.cel.values import KINDS, Named
from tellwhy.text.display import clip, did_you_mean
from tellwhy.text.json_text import Json

Program = Callable[[Json], Any]  # from the variables to a value, or `ConditionError`
Test = Callable[[Json], bool]

LETS = "@lets"  # a variable that no condition can spell
_STEPS_OF_AN_ITEM = 5  # besides those of a macro's expressions
_FAILURES = (ConditionError, ArithmeticError, OSError, RecursionError, TypeError, ValueError)


def condition(tree: Node, functions: Mapping[str, Function]) -> Test:
    compiler = _Compiler(tree, functions)
    return compiler.with_budget(compiler.test(tree))


def program(tree: Node, functions: Mapping[str, Function]) -> Program:
    compiler = _Compiler(tree, functions)
    return compiler.with_budget(compiler.value(tree))


def inner_program(tree: Node, functions: Mapping[str, Function]) -> Program:
    """Compile a part of a larger evaluation, whose scope has the budget."""
    compiler = _Compiler(tree, functions)
    return compiler.charged(compiler.value(tree))


class _Compiler:
    def __init__(self, tree: Node, functions: Mapping[str, Function]) -> None:
        self._functions = functions
        # Any other condition does at most its length times its input, and so pays for no counting.
        self._counts = any(
            node.kind in ("macro", "let") or (node.kind, node.value) == ("call", "replace")
            for node in tree.walk()
        )

    def with_budget(self, run: Program) -> Program:
        charged = self.charged(run)
        return (lambda scope: charged({**scope, BUDGET: Budget()})) if self._counts else run

    def charged(self, run: Program) -> Program:
        def counted(scope: Json) -> Any:
            value = run(scope)
            if isinstance(value, list | dict):  # [x, x] is cheap until it is written out
                scope[BUDGET].spend(to_read(value))
            return value

        return counted if self._counts else run

    def test(self, node: Node) -> Test:
        run = self.value(node)
        if node.kind in ("logic", "has"):
            return run
        if node.kind == "call" and self._functions[node.value].is_a_test:
            return run

        def test(scope: Json) -> bool:
            value = run(scope)
            if value is True or value is False:
                return value
            raise ConditionError(f"`{clip(node.text, 80)}` is a {_kind(value)}, not true or false")

        return test

    def value(self, node: Node) -> Program:
        value = node.value
        match node.kind:
            case "literal":
                return lambda _: value
            case "name":
                return lambda scope: scope[value]
            case "let":
                return lambda scope: scope[LETS].value(value)
            case "field":
                return _field(node, self.value(node.parts[0]))
            case "has":
                owner, name = self.value(node.parts[0].parts[0]), node.parts[0].value
                return lambda scope: _fields(owner(scope), node.parts[0]).get(name) is not None
            case "logic":
                tests = [*map(self.test, node.parts)]
                return lambda scope: _short_circuit(value == "||", tests, (scope,))
            case "if":
                test, (then, otherwise) = self.test(node.parts[0]), map(self.value, node.parts[1:])
                return lambda scope: then(scope) if test(scope) else otherwise(scope)
            case "macro":
                return self._macro(node)
        if _is_constant(node):
            items = [part.value for part in node.parts]
            return lambda _: items
        parts = [*map(self.value, node.parts)]
        if node.kind == "list":
            return lambda scope: [part(scope) for part in parts]
        if node.kind == "map":
            pairs = list(zip(parts[::2], parts[1::2], strict=True))
            return lambda scope: {_key(key(scope), node): item(scope) for key, item in pairs}
        return self._call(node, self._functions[value], parts)

    def _call(self, node: Node, function: Function, parts: list[Program]) -> Program:
        run, cost = function.run, function.steps if self._counts else None
        if cost is to_compare and any(part.kind == "literal" for part in node.parts):
            cost = None
        accepted: set[tuple[type, ...]] = set()

        def apply(scope: Json, *values: Any) -> Any:
            try:
                if (types := tuple(map(type, values))) not in accepted:
                    kinds = tuple(map(_kind, values))
                    if not function.results(kinds):
                        raise ConditionError(signature_error(node.value, function, kinds))
                    accepted.add(types)
                if cost:
                    scope[BUDGET].spend(cost(*values))
                return run(scope, *values) if function.scoped else run(*values)
            except _FAILURES as error:
                raise _failed(node, error) from None

        def binary(scope: Json) -> Any:
            """Apply it at once to two arguments of types seen before, as in nearly every call."""
            left, right = first(scope), second(scope) if constant is None else constant
            if cost or (type(left), type(right)) not in accepted:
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

    def _macro(self, node: Node) -> Program:
        target, variable, *expressions = node.parts
        collection, name = self.value(target), variable.value
        each = (_STEPS_OF_AN_ITEM + sum(map(_steps, expressions)),)
        make = self.value(expressions.pop()) if node.value == "map" else lambda one: one[name]
        test = self.test(expressions[0]) if expressions else lambda _: True

        def scopes(scope: Json) -> Iterator[Json]:
            items, spend, inner = collection(scope), scope[BUDGET].spend, dict(scope)
            if not isinstance(items, list | dict):
                raise ConditionError(f"{target.text} is a {_kind(items)}, not a list")
            for item in items:
                spend(each)
                inner[name] = item
                yield inner

        if node.value in ("all", "exists"):
            return lambda scope: _short_circuit(node.value == "exists", [test], scopes(scope))
        if node.value == "exists_one":
            return lambda scope: sum(map(test, scopes(scope))) == 1
        return lambda scope: [make(one) for one in scopes(scope) if test(one)]


def _is_constant(node: Node) -> bool:
    return node.kind == "list" and all(part.kind == "literal" for part in node.parts)


def _steps(node: Node) -> int:
    return 1 if _is_constant(node) else 1 + sum(map(_steps, node.parts))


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
            raise _NoField(node, _fields(found, node)) from None

    return read


class _NoField(ConditionError):
    """A missing field. It is worded only if shown, since a macro may pass over thousands."""

    def __str__(self) -> str:
        field, known = self.args
        advice = did_you_mean(field.value, map(str, islice(known, 1000)))
        problem = f"{field.parts[0].text} has no {field.value}"
        return f"{problem}.{advice}" if advice else problem


def _fields(owner: Any, field: Node) -> Json:
    if isinstance(owner, Named):
        return owner.fields
    if isinstance(owner, dict):
        return owner
    raise ConditionError(f"{field.parts[0].text} is a {_kind(owner)}, with no {field.value}")


def _failed(node: Node, error: Exception) -> ConditionError:
    return ConditionError(f"in `{clip(node.text, 80)}`, {clip(str(error), 160)}")


def _short_circuit(decisive: bool, tests: list[Test], scopes: Iterable[Json]) -> bool:
    """Run tests until one is `decisive`, which settles it even if an earlier one failed."""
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


def _kind(value: Any) -> str:
    return KINDS.get(type(value), type(value).__name__)
