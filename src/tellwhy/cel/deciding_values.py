"""Find the values that decided a condition, by going over it again once it is known to matter."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tellwhy.cel.builtins import STANDARD, Function
from tellwhy.cel.cost import BUDGET, Budget
from tellwhy.cel.evaluator import LETS, Program, inner_program
from tellwhy.cel.parser import ConditionError, Interruption, Node
from tellwhy.text.json_text import Json

_FAILED = object()
_ITEM_OF = "@item of "  # before a macro's variable, it names the collection


class Value(NamedTuple):
    """An expression's value. `holder` is the map or list that it was read from, if any."""

    expression: str
    value: Any
    holder: Any
    is_guard: bool  # it only says that a record is there


class DecidingValues:
    """It keeps the parts of conditions compiled, so one serves all of a policy's calls."""

    def __init__(self, functions: Mapping[str, Function]) -> None:
        self._functions = functions
        self._programs: dict[int, tuple[Node, Program]] = {}  # the node is held so its id stays

    def of(self, tree: Node, variables: Json) -> Iterator[Value]:
        """Yield what decided `tree`, or made it fail. What they were made from comes last.

        Of those inputs, only named values and fields are given, and no intermediate results.
        """
        search, ahead = _Search(self), [(tree, {**variables, BUDGET: Budget()})]
        for node, scope in ahead:
            for part, inner, value in search.deciding(node, scope):
                if node is tree or not _is_computed(part):
                    yield Value(part.text, value, search.holder(part, inner), _is_null_test(part))
                ahead += search.made_from(part, inner)

    def program(self, node: Node) -> Program:
        if id(node) not in self._programs:
            self._programs[id(node)] = node, inner_program(node, self._functions)
        return self._programs[id(node)][1]


class _Search:
    """One walk of a condition. It goes only where the evaluation went."""

    def __init__(self, compiled: DecidingValues) -> None:
        self._compiled = compiled
        self._opened: set[str] = set()

    def deciding(self, node: Node, scope: Json) -> Iterator[tuple[Node, Json, Any]]:
        if _is_constant(node):
            return
        if node.kind == "logic":
            for part in self._settling_parts(node, scope):
                yield from self.deciding(part, scope)
        elif node.kind == "if":
            yield from self.deciding(node.parts[0], scope)
            if branch := self._branch(node, scope):
                yield from self.deciding(branch, scope)
        elif _is_null_test(node) and isinstance(self._value(_tested(node), scope), dict):
            yield node, scope, self._value(node, scope)
        elif _is_standard(node) and STANDARD[node.value].is_a_test:
            for part in self._reached(node, scope):
                yield from self.deciding(part, scope)
        elif node.kind == "macro" and (inner := self._settling_item(node, scope)):
            name = node.parts[1].value
            yield Node("name", name, (), name), inner, inner[name]
            yield from self.deciding(node.parts[2], inner)
        elif (value := self._value(node, scope)) is not _FAILED:
            yield node, scope, value
        elif node.kind == "let":
            for part, inner in self._open(node, scope):
                yield from self.deciding(part, inner)
        else:
            for part in self._reached(node, scope):
                yield from self.deciding(part, scope)

    def made_from(self, node: Node, scope: Json) -> list[tuple[Node, Json]]:
        """Return the parts of a value that was worked out, and not just read."""
        if node.kind == "let":
            tree = scope[LETS].lets[node.value].tree
            is_read = tree.kind in ("field", "name") or _is_read_item(tree)
            is_found = tree.kind == "call" and not _is_standard(tree)
            return [] if is_read or is_found else self._open(node, scope)
        if node.kind == "macro":
            inside = (one for part in node.parts[2:] for one in part.walk() if _is_argument(one))
            given = [one for one in inside if self._value(one, scope) is not _FAILED]
            return [(part, scope) for part in (node.parts[0], *given)]
        if _is_computed(node) and not _is_null_test(node):
            return [(part, scope) for part in node.parts]
        return []

    def holder(self, node: Node, scope: Json) -> Any:
        if node.kind == "field" or _is_item(node):
            return self._value(node.parts[0], scope)
        if node.kind == "let":
            return self.holder(scope[LETS].lets[node.value].tree, self._outside(scope))
        if node.kind == "if" and (branch := self._branch(node, scope)):
            return self.holder(branch, scope)
        return scope.get(_ITEM_OF + node.value) if node.kind == "name" else None

    def _open(self, node: Node, scope: Json) -> list[tuple[Node, Json]]:
        """Go into a let, only once: lets that each use the last one twice would never end."""
        if node.value in self._opened:
            return []
        self._opened.add(node.value)
        return [(scope[LETS].lets[node.value].tree, self._outside(scope))]

    def _outside(self, scope: Json) -> Json:
        return {**scope[LETS].scope, BUDGET: scope[BUDGET]}

    def _settling_parts(self, node: Node, scope: Json) -> list[Node]:
        decisive, failed = node.value == "||", []
        for part in node.parts:
            value = self._value(part, scope)
            if value is decisive:
                return [part]
            if type(value) is not bool:
                failed.append(part)
        return failed[:1] or list(node.parts)

    def _settling_item(self, node: Node, scope: Json) -> Json | None:
        """Return the scope of the item that settled `all` or `exists`, or else made it fail."""
        items = self._value(node.parts[0], scope)
        if node.value not in ("all", "exists") or not isinstance(items, list | dict):
            return None
        name, decisive, failed = node.parts[1].value, node.value == "exists", None
        for item in items:
            inner = {**scope, name: item, _ITEM_OF + name: items}
            value = self._value(node.parts[2], inner)
            if value is decisive:
                return inner
            if type(value) is not bool:
                failed = failed or inner
        return failed

    def _branch(self, node: Node, scope: Json) -> Node | None:
        test = self._value(node.parts[0], scope)
        if type(test) is not bool:
            return None
        return node.parts[1 if test else 2]

    def _reached(self, node: Node, scope: Json) -> Iterator[Node]:
        """Yield the operands up to the first that fails."""
        for part in node.parts[:1] if node.kind == "macro" else node.parts:
            yield part
            if part is not node.parts[-1] and self._value(part, scope) is _FAILED:
                return

    def _value(self, node: Node, scope: Json) -> Any:
        try:
            return self._compiled.program(node)(scope)
        except (ConditionError, Interruption, RecursionError, TypeError):
            return _FAILED


def _is_standard(node: Node) -> bool:
    return node.kind == "call" and node.value in STANDARD


def _is_item(node: Node) -> bool:
    return node.kind == "call" and node.value in ("[]", "last")


def _is_read_item(node: Node) -> bool:
    """Tell whether it is an item of data, and not of a table that the rule spells out."""
    return _is_item(node) and not _is_constant(node.parts[0])


def _is_computed(node: Node) -> bool:
    if node.kind in ("macro", "list", "map"):
        return True
    return _is_standard(node) and not _is_read_item(node) and node.value != "size"


def _is_argument(node: Node) -> bool:
    return node.kind == "field" and (node.parts[0].kind, node.parts[0].value) == ("name", "args")


def _is_null_test(node: Node) -> bool:
    is_comparison = node.kind == "call" and node.value in ("==", "!=")
    return is_comparison and any(map(_is_null, node.parts))


def _is_null(node: Node) -> bool:
    return node.kind == "literal" and node.value is None


def _tested(null_test: Node) -> Node:
    left, right = null_test.parts
    return right if _is_null(left) else left


def _is_constant(node: Node) -> bool:
    if node.kind in ("name", "let") or (node.kind == "call" and not _is_standard(node)):
        return False
    return all(map(_is_constant, node.parts))
