"""Named expressions. Each is worked out when it is first used, and then remembered."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tellwhy.cel.builtins import Function
from tellwhy.cel.cost import BUDGET, Budget
from tellwhy.cel.evaluator import LETS, Program, inner_program
from tellwhy.cel.parser import ConditionError, Node
from tellwhy.text.json_text import Json

DEEPEST = 200  # with the lets written out; Python's stack must hold it


@dataclass(frozen=True)
class Let:
    text: str
    tree: Node
    functions: Mapping[str, Function]
    depth: int

    @cached_property
    def run(self) -> Program:
        return inner_program(self.tree, self.functions)


class LetValues:
    """The lets' values for one set of variables. They share one budget of work."""

    def __init__(self, lets: Mapping[str, Let], variables: Json) -> None:
        self.lets = lets
        self._variables = variables
        self._budget = Budget()
        self._values: Json = {}

    @property
    def scope(self) -> Json:
        """The variables as a let sees them: with none of a macro that it is used in."""
        return {**self._variables, LETS: self, BUDGET: self._budget}

    def value(self, name: str) -> Any:
        if name not in self._values:
            try:
                self._values[name] = self.lets[name].run(self.scope)
            except ConditionError as error:
                self._values[name] = error
        if isinstance(value := self._values[name], ConditionError):
            raise value.with_traceback(None)
        return value


def bind(node: Node, names: Collection[str]) -> Node:
    """Mark the uses of these lets in a tree. A macro's variable hides a let of its name."""
    if node.kind == "name" and node.value in names:
        return replace(node, kind="let")
    if not node.parts:
        return node
    inner = names
    if node.kind == "macro" and node.parts[1].value in names:
        inner = set(names) - {node.parts[1].value}
    first, *others = node.parts
    return replace(node, parts=(bind(first, names), *(bind(part, inner) for part in others)))


def named_in(tree: Node) -> list[str]:
    return [node.value for node in tree.walk() if node.kind == "let"]


def used_by(trees: Iterable[Node], lets: Mapping[str, Let]) -> list[str]:
    """Name the lets that the trees use, directly or not. Each comes after those that it uses."""
    found: set[str] = set()
    ahead = [name for tree in trees for name in named_in(tree)]
    while ahead:
        if (name := ahead.pop()) not in found:
            found.add(name)
            ahead += named_in(lets[name].tree)
    return [name for name in lets if name in found]


def depth_of(node: Node, lets: Mapping[str, Let]) -> int:
    if node.kind == "let":
        return 1 + lets[node.value].depth
    return 1 + max((depth_of(part, lets) for part in node.parts), default=0)
