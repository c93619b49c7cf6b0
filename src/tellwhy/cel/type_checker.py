"""Find a condition's mistakes before it is ever run: unknown names and impossible comparisons."""

from collections.abc import Mapping
from typing import Any

from tellwhy.cel.builtins import Function, signature_error
from tellwhy.cel.parser import MACROS, ConditionError, Node, sentence
from tellwhy.cel.values import ANY, BOOL, KINDS, STRING, Type, either
from tellwhy.text.display import clip, did_you_mean, suggest

_UNQUOTE = "Write a number, true or false without quotes, and a text with them."


class Checker:
    """Infers types. `holder` is the variable that an unknown name is likeliest a field of."""

    def __init__(
        self, variables: Mapping[str, Type], functions: Mapping[str, Function], holder: str = ""
    ) -> None:
        self._variables = variables
        self._functions = functions
        self._holder = holder
        # A comparison looks at its sides again, which would double the work at each level.
        self._typed: dict[int, tuple[Node, Type]] = {}  # the node is held so that its id stays

    def condition(self, node: Node) -> None:
        kind = self.type_of(node).kind
        if kind not in ("bool", "any"):
            raise ConditionError(
                f"{_quoted(node)} is a {kind}, not true or false. Compare it with something."
            )

    def type_of(self, node: Node) -> Type:
        if id(node) not in self._typed:
            self._typed[id(node)] = node, self._infer(node)
        return self._typed[id(node)][1]

    def _infer(self, node: Node) -> Type:
        match node.kind:
            case "literal":
                return Type(KINDS[type(node.value)])
            case "name" | "let":
                return self._variable(node.value)
            case "field":
                return self._field(node)
            case "has":
                self.type_of(node.parts[0])
                return BOOL
            case "list":
                return Type("list", item=either(map(self.type_of, node.parts)))
            case "map":
                return Type("map", item=either([*map(self.type_of, node.parts)][1::2]))
            case "logic":
                for part in node.parts:
                    self.condition(part)
                return BOOL
            case "if":
                self.condition(node.parts[0])
                return either(map(self.type_of, node.parts[1:]))
            case "macro":
                return self._macro(node)
            case "call":
                return self._call(node)

    def _variable(self, name: str) -> Type:
        if name in self._variables:
            return self._variables[name]
        raise ConditionError(f"There is no variable {name}. {self._suggestion(name)}")

    def _suggestion(self, name: str) -> str:
        for variable, known in self._variables.items():
            if name in (known.fields or ()):
                return f"Did you mean {variable}.{name}?"
        names = [*self._variables, "true", "false", "null"]
        advice = suggest(name, names)
        if self._holder and self._variables[self._holder].fields is None:  # it may have any
            close, field = did_you_mean(name, names).strip(), f"{self._holder}.{name}?"
            advice = f"{close} Or {field}" if close else f"Did you mean {field}"
        return f"{advice} A text needs quotes."

    def _field(self, node: Node) -> Type:
        (target,), name = node.parts, node.value
        owner = self.type_of(target)
        if owner.fields is not None:
            if name not in owner.fields:
                raise ConditionError(f"{target.text} has no {name}. {suggest(name, owner.fields)}")
            return owner.fields[name]
        if owner.kind not in ("map", "any"):
            advice = f" Did you mean {name}()?" if name in self._functions else ""
            raise ConditionError(f"{_quoted(target)} is a {owner.kind}, with no {name}.{advice}")
        return owner.item or ANY

    def _macro(self, node: Node) -> Type:
        target, variable, *expressions = node.parts
        collection = self.type_of(target)
        if collection.kind not in ("list", "map", "any"):
            raise ConditionError(
                f"{node.value}() needs a list, and {_quoted(target)} is a {collection.kind}."
            )
        item = (collection.item or ANY) if collection.kind == "list" else ANY
        inner = Checker({**self._variables, variable.value: item}, self._functions, self._holder)
        made = inner.type_of(expressions.pop()) if node.value == "map" else item
        for test in expressions:
            inner.condition(test)
        return Type("list", item=made) if node.value in ("filter", "map") else BOOL

    def _call(self, node: Node) -> Type:
        name, function = node.value, self._functions.get(node.value)
        if function is None:
            known = [*filter(str.isidentifier, self._functions), *MACROS, "has"]
            raise ConditionError(f"There is no function {name}. {suggest(name, known)}")
        types = [self.type_of(part) for part in node.parts]
        kinds = tuple(one.kind for one in types)
        if not (results := function.results(kinds)):
            advice = _advice(name, kinds)
            raise ConditionError(
                f"In {_quoted(node)}, {signature_error(name, function, kinds)}.{advice}"
            )
        if name in ("==", "!="):
            self._check_comparison(node, *node.parts)
        elif name == "in":
            self._check_membership(node, *node.parts)
        elif function.check:
            try:
                function.check(*map(_literal_value, node.parts))
            except (ConditionError, ArithmeticError, ValueError) as error:
                raise ConditionError(f"In {_quoted(node)}, {sentence(error)}") from None
        if name in ("[]", "last"):
            return types[0].item or ANY
        return Type(results.pop()) if len(results) == 1 else ANY

    def _check_membership(self, node: Node, item: Node, collection: Node) -> None:
        known = self.type_of(collection)
        if collection.kind == "list":
            for other in collection.parts:
                self._check_comparison(node, item, other)
        elif known.kind == "list":
            _check_pair(node, item, self.type_of(item), collection.text, known.item or ANY)
        elif known.fields is not None:
            keys = Type(STRING.kind, choices=frozenset(known.fields))
            _check_pair(node, item, self.type_of(item), f"a key of {collection.text}", keys)

    def _check_comparison(self, node: Node, left: Node, right: Node) -> None:
        types = self.type_of(left), self.type_of(right)
        _check_pair(node, right, types[1], left.text, types[0])
        _check_pair(node, left, types[0], right.text, types[1])


def _check_pair(whole: Node, node: Node, known: Type, other_name: str, other: Type) -> None:
    """Refuse a comparison that can never be true, which would silently switch its rule off."""
    if known.kind != other.kind and not {known.kind, other.kind} & {"any", "null"}:
        raise ConditionError(
            f"{_quoted(whole)} compares a {other.kind} with a {known.kind}, "
            f"which are never equal. {_UNQUOTE}"
        )
    written = node.kind == "literal" and isinstance(node.value, str)
    if written and other.choices and node.value not in other.choices:
        advice = suggest(node.value, sorted(other.choices))
        raise ConditionError(f"{other_name} is never {node.text}. {advice}")


def _advice(name: str, kinds: tuple[str, ...]) -> str:
    if name == "in" and kinds[1:] == ("string",):
        return " To search a text, write text.contains(part)."
    if name == "contains" and kinds[:1] == ("list",):
        return " To search a list, write item in list."
    if name in ("<", "<=", ">", ">=") and "bool" in kinds:
        return " Join two comparisons with &&."
    if set(kinds) == {"string", "timestamp"}:
        return " Convert the text with timestamp(...)."
    if set(kinds) == {"string", "number"}:
        return " Write a number without quotes, or convert a text with double(...)."
    return ""


def _literal_value(node: Node) -> Any:
    if node.kind == "map":
        return {key.value if key.kind == "literal" else ...: ... for key in node.parts[::2]}
    return node.value if node.kind == "literal" else ...


def _quoted(node: Node) -> str:
    return f"`{clip(node.text, 80)}`"
