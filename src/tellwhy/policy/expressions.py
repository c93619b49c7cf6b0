"""Read a policy's expressions and its `let`, and check them for the tools of each rule."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tellwhy.cel import lets
from tellwhy.cel.lets import Let
from tellwhy.cel.parser import ConditionError, Node, is_name, parse
from tellwhy.cel.type_checker import Checker
from tellwhy.cel.values import ANY, Type
from tellwhy.policy.variables import VARIABLES, ConditionTypes
from tellwhy.text.display import clip
from tellwhy.text.yaml_nodes import YamlNode


class ExpressionReader:
    """Parses and checks expressions. A let's type is that for the tools of the rule using it."""

    def __init__(self, types: ConditionTypes, let: YamlNode | None) -> None:
        self._types = types
        self._places = let.pairs(" Write each as `name: expression`.") if let else {}
        self._variables: dict[tuple[str, ...], dict[str, Type]] = {}  # by tools
        self.lets: dict[str, Let] = {}
        trees = {name: self._parse_let(name, place) for name, place in self._places.items()}
        for name, tree in trees.items():
            self._add(name, tree, trees)

    def condition(self, text: str, tools: Sequence[str], place: YamlNode, rule: str) -> Node:
        tree = self._parse(text, place)
        with _reported_at(place):
            self._checker([tree], tools, rule).condition(tree)
        return tree

    def value(self, tools: Sequence[str], place: YamlNode, rule: str) -> tuple[Node, Type]:
        tree = self._parse(place.text(), place)
        with _reported_at(place):
            return tree, self._checker([tree], tools, rule).type_of(tree)

    def with_lets(self, tree: Node) -> list[Node]:
        return [tree, *(self.lets[name].tree for name in lets.used_by([tree], self.lets))]

    def check_unused(self) -> None:
        """Check the lets that no rule has used, as if for every tool."""
        used = {name for variables in self._variables.values() for name in variables}
        unused = [Node("let", name, (), name) for name in self.lets if name not in used]
        self._checker(unused, self._types.tools or (), None)

    def _parse(self, text: str, place: YamlNode) -> Node:
        with _reported_at(place):
            return lets.bind(parse(text), self._places)

    def _parse_let(self, name: str, place: YamlNode) -> Node:
        if not is_name(name):
            raise place.error(f"{clip(name, 40)} cannot be a name. Use letters, digits and _.")
        if name in VARIABLES:
            raise place.error(f"{name} is a variable already. Give the let another name.")
        return self._parse(place.text(), place)

    def _add(self, name: str, tree: Node, trees: dict[str, Node]) -> None:
        place = self._places[name]
        for other in lets.named_in(tree):
            if other not in self.lets:
                raise place.error(_used_too_soon(name, other, trees))
        if (depth := lets.depth_of(tree, self.lets)) > lets.DEEPEST:
            raise place.error(f"With the lets it uses, {name} nests over {lets.DEEPEST} deep.")
        self.lets[name] = Let(place.text(), tree, self._types.functions, depth)

    def _checker(self, trees: list[Node], tools: Sequence[str], rule: str | None) -> Checker:
        """Return a checker that knows the types of the lets that `trees` use."""
        for tree in trees:
            for name in lets.named_in(tree):
                self._type_of_let(name, tuple(tools), rule)
        # The others are there to be suggested for a misspelt name.
        variables = dict.fromkeys(self.lets, ANY) | self._variables_for(tuple(tools))
        return Checker(variables, self._types.functions, "args")

    def _type_of_let(self, name: str, tools: tuple[str, ...], rule: str | None) -> Type:
        """Infer a let's type. One that tests `has(args.x)` is checked against every tool."""
        variables, tree = self._variables_for(tools), self.lets[name].tree
        if name in variables:
            return variables[name]
        every_tool = tuple(self._types.tools or ())
        asks = any(
            one.kind == "has" and one.parts[0].parts[0].text == "args" for one in tree.walk()
        )
        if asks and tools != every_tool:
            variables[name] = self._type_of_let(name, every_tool, rule)
        else:
            checker = self._checker([tree], tools, rule)
            with _reported_at(self._places[name], f" ({name} is used by {rule}.)" if rule else ""):
                variables[name] = checker.type_of(tree)
        return variables[name]

    def _variables_for(self, tools: tuple[str, ...]) -> dict[str, Type]:
        if tools not in self._variables:
            self._variables[tools] = self._types.types(tools)
        return self._variables[tools]


@contextmanager
def _reported_at(place: YamlNode, note: str = "") -> Iterator[None]:
    try:
        yield
    except (ConditionError, RecursionError) as error:
        raise place.error(f"{error}{note}") from None


def _used_too_soon(name: str, other: str, trees: dict[str, Node]) -> str:
    if other == name:
        return f"{name} uses itself, which is a cycle."
    reached, ahead = set(), [other]
    while ahead:
        if (one := ahead.pop()) not in reached:
            reached.add(one)
            ahead += lets.named_in(trees[one])
    if name in reached:
        return f"{name} uses {other}, which leads back to {name}. That is a cycle."
    return f"{name} uses {other}, which comes later. Move {other} above it."
