"""A workflow's conditions and `${{ }}` templates. Only the file's own text is ever compiled."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Self

from tellwhy.cel.builtins import STANDARD, to_string
from tellwhy.cel.evaluator import condition, program
from tellwhy.cel.parser import ConditionError, Node, parse
from tellwhy.cel.type_checker import Checker
from tellwhy.cel.values import ANY, NUMBER, STRING, Type
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json
from tellwhy.text.yaml_nodes import YamlNode

Make = Callable[[Json], Any]  # from the variables to a value, or `ConditionError`

_WITHOUT_DOLLAR = re.compile(
    r"""(?<![$'"])\{\{ ?(?:input|results?|kept(?=\.))\b[\w.]{0,99} ?\}\}"""
)
# An expression ends at the first }} that is outside its own strings and braces.
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[{}'"]""")


@dataclass(frozen=True)
class Expression:
    text: str
    run: Make


class Expressions:
    def __init__(self, variables: dict[str, Type]) -> None:
        self._variables = variables
        self._checker = Checker(variables, STANDARD, "result")

    @classmethod
    def of(cls, states: Mapping[str, Collection[str]], kept: Collection[str]) -> Self:
        """`states` has the branches of each, if it is parallel."""
        results = {
            name: Type("any", dict.fromkeys(branches, ANY)) if branches else ANY
            for name, branches in states.items()
        }
        variables = {
            "input": ANY,
            "user": Type("map"),
            "result": ANY,
            "results": Type("map", results),
            "visits": Type("map", dict.fromkeys(states, NUMBER)),
            "error": Type("any", dict.fromkeys(("state", "branch", "kind", "message"), STRING)),
            "memories": Type("list"),
            "kept": Type("map", dict.fromkeys(kept, ANY)),
        }
        return cls(variables)

    def after(self, state: str) -> Self:
        """Return those in which `result` is this state's."""
        results = self._variables["results"].fields or {}
        return type(self)(self._variables | {"result": results[state]})

    def test(self, entry: YamlNode) -> Expression:
        text = _bare(entry.text())
        return Expression(
            text, condition(self._tree(text, entry, self._checker.condition), STANDARD)
        )

    def value(self, entry: YamlNode) -> Expression:
        text = _bare(entry.text())
        return Expression(text, self._program(text, entry))

    def template(self, entry: YamlNode) -> Make:
        """Compile a value of any shape. A text that is one expression keeps that one's type."""
        if entry.is_mapping:
            fields = {name: self.template(inner) for name, inner in entry.pairs().items()}
            return lambda scope: {name: make(scope) for name, make in fields.items()}
        if entry.is_list:
            items = [*map(self.template, entry.items(entry.name))]
            return lambda scope: [make(scope) for make in items]
        value = entry.scalar()
        if isinstance(value, str) and (meant := _WITHOUT_DOLLAR.search(value)):
            raise entry.error(f"`{meant[0]}` would stay as it is. Write `${meant[0]}`.")
        if not isinstance(value, str) or "${{" not in value:
            return lambda _: value
        pieces = [*self._pieces(value, entry)]
        solid = [piece for piece in pieces if callable(piece) or piece.strip()]
        if len(solid) == 1 and callable(solid[0]):
            return solid[0]
        return lambda scope: "".join(_shown(p(scope)) if callable(p) else p for p in pieces)

    def _pieces(self, text: str, entry: YamlNode) -> Iterator[str | Make]:
        at = 0
        while (opening := text.find("${{", at)) >= 0:
            start = opening + 3
            if (end := _end_of_expression(text, start)) < 0:
                raise entry.error(f"`${{{{{clip(text[start:], 40)}` is not closed. Add }}}}.")
            yield text[at:opening]
            yield self._program(text[start:end].strip(), entry)
            at = end + 2
        yield text[at:]

    def _program(self, text: str, entry: YamlNode) -> Make:
        tree = self._tree(text, entry, self._checker.type_of)
        run = program(tree, STANDARD)
        if any(node.value in ("timestamp", "duration") for node in tree.walk()):
            return lambda scope: _plain(run(scope))
        return run

    def _tree(self, text: str, entry: YamlNode, check: Callable[[Node], object]) -> Node:
        try:
            check(tree := parse(text))
        except (ConditionError, RecursionError) as error:
            raise entry.error(str(error)) from None
        return tree


def _end_of_expression(text: str, start: int) -> int:
    """Find the `}}` that closes an expression, or return -1."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token[0] in ("'", '"'):  # never closed, which the parser will say
            return text.find("}}", token.start())
        if not depth and text.startswith("}}", token.start()):
            return token.start()
        depth += {"{": 1, "}": -1}.get(token[0], 0)
    return -1


def _plain(value: Any) -> Any:
    """Turn times, which JSON lacks, into the texts that `timestamp` and `duration` read."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return to_string(value) if isinstance(value, datetime | timedelta) else value


def _bare(text: str) -> str:
    """Strip the `${{ }}` that a condition may have."""
    return text[3:-2].strip() if text.startswith("${{") and text.endswith("}}") else text


def _shown(value: Any) -> str:
    return "" if value is None else to_string(value)
