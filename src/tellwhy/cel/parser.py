"""From a condition's text to its tree."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

MACROS = ("all", "exists", "exists_one", "filter", "map")

_LONGEST = 20_000  # characters
_DEEPEST = 50
_LEVELS = [("==", "!=", "<", "<=", ">", ">=", "in"), ("+", "-"), ("*", "/", "%")]
_CONSTANTS = {"true": True, "false": False, "null": None}
_TOKEN = re.compile(
    r"""(?P<skip> \s+ | //[^\n]* )
    | (?P<string> [rR](?:\"{3}.*?\"{3} | '{3}.*?'{3} | "[^"\n]*" | '[^'\n]*')
        | \"{3}(?:\\.|[^\\])*?\"{3} | '{3}(?:\\.|[^\\])*?'{3}
        | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' )
    | (?P<number> 0[xX][0-9a-fA-F]+ | (?:[0-9]*\.)?[0-9]+(?:[eE][+-]?[0-9]+)? )[uU]?
    | (?P<name> [^\W\d]\w* )
    | (?P<sign> [=!<>]= | && | \|\| | [-+*/%<>!?:.,()\[\]{}] )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(
    r"\\(?:([xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|([0-3][0-7]{2})|(.))"
)
_ESCAPED = dict(zip("abfnrtv\\?\"'`", "\a\b\f\n\r\t\v\\?\"'`", strict=True))
_HINTS = {
    "=": "Write == to compare.",
    "&": "Write &&.",
    "and": "Write &&.",
    "|": "Write ||.",
    "or": "Write ||.",
    "not": "Write !(...).",
    ",": "Write numbers without commas.",
    **dict.fromkeys("\"'", "Close the quote."),
    **dict.fromkeys("“”‘’", "Use straight quotes."),
    **dict.fromkeys("（），＞＜＝！", "Use the half-width character."),
}


class ConditionError(Exception):
    """A condition is wrong, or cannot be decided for these values."""


class Interruption(Exception):
    """A function stops the whole evaluation, which `||` and `&&` cannot overrule."""


def sentence(problem: object) -> str:
    """End a problem with a full stop, unless its advice has a last sign already."""
    return text if (text := str(problem)).endswith((".", "?")) else f"{text}."


@dataclass(frozen=True, slots=True)
class Node:
    """A node. `value` is a literal's, or the name of a variable, let, field, function or macro.

    An operator is a call, and so is a method: its receiver comes first. A macro's parts are the
    collection, its variable's name and then its expressions.
    """

    kind: Literal[
        "literal", "name", "let", "field", "has", "call", "macro", "list", "map", "logic", "if"
    ]
    value: Any
    parts: tuple["Node", ...]
    text: str

    def walk(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


def parse(text: str) -> Node:
    if len(text) > _LONGEST:
        raise ConditionError(f"A condition has at most {_LONGEST:,} characters. Split the rule.")
    parser = _Parser(text)
    tree = parser.expression()
    parser.expect("")
    return tree


def is_name(text: object) -> bool:
    """Tell whether a condition can spell a variable or a function so."""
    match = _TOKEN.fullmatch(text) if isinstance(text, str) else None
    return bool(match and match.lastgroup == "name") and text not in (*_CONSTANTS, "in", "not")


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [*_tokens(text), _Token("end", "", len(text), len(text))]
        self._at = 0
        self._depth = 0

    def expression(self) -> Node:
        start = self._at
        self._deeper()
        node = self._logic("||")
        if self._take("?"):
            then = self._logic("||")
            self.expect(":")
            node = self._node(start, "if", None, node, then, self.expression())
        self._depth -= 1
        return node

    def expect(self, sign: str) -> None:
        if self._tokens[self._at].text != sign:
            raise self._unexpected(sign or "the end")
        self._at += 1

    def _logic(self, sign: str) -> Node:
        start, parts = self._at, list[Node]()
        while not parts or self._take(sign):
            parts.append(self._logic("&&") if sign == "||" else self._binary(0))
        return self._node(start, "logic", sign, *parts) if len(parts) > 1 else parts[0]

    def _binary(self, level: int) -> Node:
        if level == len(_LEVELS):
            return self._unary()
        start, depth = self._at, self._depth
        node = self._binary(level + 1)
        while sign := self._take(*_LEVELS[level]):
            self._deeper()
            node = self._node(start, "call", sign, node, self._binary(level + 1))
        self._depth = depth
        return node

    def _unary(self) -> Node:
        start, depth = self._at, self._depth
        if sign := self._take("!", "-"):
            self._deeper()
            node = self._node(start, "call", sign, self._unary())
        else:
            node = self._primary()
            while sign := self._take(".", "["):
                self._deeper()
                node = self._member(start, node) if sign == "." else self._index(start, node)
        self._depth = depth
        return node

    def _index(self, start: int, target: Node) -> Node:
        key = self.expression()
        self.expect("]")
        if key.kind == "literal" and isinstance(key.value, str):
            return self._node(start, "field", key.value, target)
        return self._node(start, "call", "[]", target, key)

    def _member(self, start: int, target: Node) -> Node:
        name = self._name()
        if not self._take("("):
            return self._node(start, "field", name, target)
        parts = self._items(")")
        if name not in MACROS:
            return self._node(start, "call", name, target, *parts)
        if len(parts) not in ((2, 3) if name == "map" else (2,)) or parts[0].kind != "name":
            raise ConditionError(f"Write it as {target.text}.{name}(x, an expression with x).")
        variable = Node("literal", parts[0].value, (), parts[0].text)
        return self._node(start, "macro", name, target, variable, *parts[1:])

    def _primary(self) -> Node:
        start, token = self._at, self._tokens[self._at]
        if token.kind in ("string", "number") or token.text in _CONSTANTS:
            self._at += 1
            return self._node(start, "literal", _literal(token))
        if self._take("("):
            node = self.expression()
            self.expect(")")
            return node
        if self._take("["):
            return self._node(start, "list", None, *self._items("]"))
        if self._take("{"):
            return self._node(start, "map", None, *self._items("}"))
        name = self._name()
        if not self._take("("):
            return self._node(start, "name", name)
        parts = self._items(")")
        if name != "has":
            return self._node(start, "call", name, *parts)
        if [part.kind for part in parts] != ["field"]:
            raise ConditionError("has() takes one field, as in has(args.note).")
        return self._node(start, "has", None, *parts)

    def _items(self, closing: str) -> list[Node]:
        """Parse the items up to `closing`. A map's keys and values come in turn."""
        items = []
        while not self._take(closing):
            items.append(self.expression())
            if closing == "}":
                self.expect(":")
                items.append(self.expression())
            if not self._take(","):
                self.expect(closing)
                break
        return items

    def _name(self) -> str:
        token = self._tokens[self._at]
        if token.kind != "name" or token.text == "not":
            raise self._unexpected("a value")
        self._at += 1
        return token.text

    def _take(self, *signs: str) -> str | None:
        text = self._tokens[self._at].text
        if text not in signs:
            return None
        self._at += 1
        return text

    def _deeper(self) -> None:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise ConditionError(f"It nests more than {_DEEPEST} deep. Split the rule.")

    def _node(self, start: int, kind: Any, value: Any, *parts: Node) -> Node:
        text = self._text[self._tokens[start].start : self._tokens[self._at - 1].end]
        return Node(kind, value, parts, text)

    def _unexpected(self, wanted: str) -> ConditionError:
        token = self._tokens[self._at]
        found = repr(token.text) if token.text else "the end"
        after = self._text[: token.start].strip()[-30:]
        place = f" after `{after}`" if after else ""
        advice = _HINTS.get(token.text.lower(), "")
        return ConditionError(f"Expected {wanted}{place}, but found {found}. {advice}".strip())


def _tokens(text: str) -> Iterator[_Token]:
    at = 0
    while at < len(text):
        if not (match := _TOKEN.match(text, at)):
            raise ConditionError(f"Unexpected {text[at]!r}. {_HINTS.get(text[at], '')}".strip())
        if (kind := str(match.lastgroup)) != "skip":
            yield _Token(kind, match[kind], at, match.end())
        at = match.end()


def _literal(token: _Token) -> Any:
    text = token.text
    if token.kind == "name":
        return _CONSTANTS[text]
    if token.kind == "number":
        number = int(text, 16) if text[:2].lower() == "0x" else float(text)
        if number > sys.float_info.max:
            raise ConditionError(f"The number {text[:20]} is too large.")
        return int(text.lstrip("0") or "0") if text.isdigit() else number
    quoted = text.lstrip("rR")
    quotes = 3 if quoted.startswith(("'''", '"""')) else 1
    content = quoted[quotes:-quotes]
    return content if text[0] in "rR" else _ESCAPE.sub(_unescape, content)


def _unescape(match: re.Match[str]) -> str:
    hexadecimal, octal, letter = match.groups()
    if letter in _ESCAPED:
        return _ESCAPED[letter]
    if letter or (point := int(octal, 8) if octal else int(hexadecimal[1:], 16)) > 0x10FFFF:
        raise ConditionError(f"{match[0]} is no escape. Double the backslash, or write r'...'.")
    return chr(point)
