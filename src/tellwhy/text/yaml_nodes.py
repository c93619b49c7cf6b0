"""YAML in which every value knows its line, and stays the text that was typed."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scanner import Scanner, ScannerError

from tellwhy.errors import UsageError
from tellwhy.text.display import clip, suggest

_QUOTE = "Put the value in quotes."
# Only what JSON would also take for one, so that 007 and 2026-03-01 stay as they were typed.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?([eE][-+]?\d{1,2})?", re.ASCII)
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_MOST_VALUES = 200_000  # once aliases are written out
_MOST_CHARACTERS = 2_000_000  # likewise
_DEEPEST = 50


@dataclass(frozen=True)
class YamlNode:
    """A value in a YAML file. `name` is what messages call it.

    One that was given in Python has no `path`, and its `trail` of keys says where it is.
    """

    path: Path | None
    source: str
    node: Any
    name: str
    line: int
    trail: str = ""

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, SequenceNode)

    def error(self, problem: str) -> UsageError:
        place = f"{self.path}, line {self.line}" if self.path else f"In {self.trail}"
        return UsageError(f"{place}: {problem}")

    def text(self) -> str:
        if not (text := self._typed().strip()):
            raise self.error(f"{self.name} is empty. Give it a value, or remove it.")
        if "\0" in text:
            raise self.error(f"{self.name} holds a NUL character. Remove it.")
        return text

    def scalar(self) -> Any:
        text = self._typed()
        if self.node.style:
            return text
        return json.loads(text) if _NUMBER.fullmatch(text) else _WORDS.get(text.lower(), text)

    def value(self) -> Any:
        if self.is_mapping:
            return {key: inner.value() for key, inner in self.pairs().items()}
        return [item.value() for item in self.items(self.name)] if self.is_list else self.scalar()

    def whole(self, *, least: int) -> int:
        if not re.fullmatch(r"\d{1,9}", text := self.text(), re.ASCII) or int(text) < least:
            raise self.error(
                f"{self.name} is a whole number from {least} up, not {clip(text, 40)}."
            )
        return int(text)

    def saying(self, text: str) -> "YamlNode":
        """Make a node of a text in this one's place, as its key is."""
        return replace(self, node=_node(text, 0))

    def choice(self, choices: Collection[str]) -> str:
        word = self.text().lower()
        if word not in choices:
            raise self.error(f"{self.name} cannot be {clip(word, 40)}. {suggest(word, choices)}")
        return word

    def items(self, name: str) -> list["YamlNode"]:
        """Return its items. One value counts as a list of one, and nothing as an empty list."""
        if isinstance(self.node, SequenceNode):
            inner = enumerate(self._inner(node, name) for node in self.node.value)
            return [replace(item, trail=f"{self.trail}[{index}]") for index, item in inner]
        return [self._inner(self.node, name)] if self.node.value else []

    def fields(self, known: Collection[str]) -> dict[str, "YamlNode"]:
        """Return the entries of a mapping that has only `known` keys, in any letter case."""
        found = {}
        for written, inner in self.pairs(f" Its keys are {', '.join(known)}.").items():
            if (key := written.lower()) not in known:
                raise inner.error(f"{self.name} has no key {clip(key, 40)}. {suggest(key, known)}")
            if key in found:
                raise _twice(key, inner)
            found[key] = replace(inner, name=key)
        return found

    def pairs(self, advice: str = "") -> dict[str, "YamlNode"]:
        """Return the entries of a mapping that may have any keys."""
        if not self.is_mapping:
            problem = "needs lines of `key: value`, each with a plain colon and a space."
            raise self.error(f"{self.name} {problem}{advice}")
        found = {}
        for key_node, node in self.node.value:
            place = self._inner(key_node, "a key")
            if (key := place.text()) in found:
                raise _twice(key, place)
            if key == "<<" and not key_node.style:
                raise place.error("merging with << is not supported. Write the keys out.")
            found[key] = replace(place, node=node, name=key, trail=f"{self.trail}.{key}")
        return found

    def _typed(self) -> str:
        # YAML would read the ! of `when: ! called(...)` as a tag, and drop it.
        if self.node.start_mark and self.source.startswith("!", self.node.start_mark.index):
            raise self.error(f"YAML reads a leading ! as a tag. {_QUOTE}")
        if not isinstance(self.node, ScalarNode):
            raise self.error(f"{self.name} is one value, not a list or a mapping. {_QUOTE}")
        try:  # JSON, which is YAML too, escapes an emoji as two halves
            return str(self.node.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self.error(f"{self.name} holds half a surrogate pair. Remove it.") from None

    def _inner(self, node: Any, name: str) -> "YamlNode":
        line = node.start_mark.line + 1 if node.start_mark else 0
        return replace(self, node=node, name=name, line=line)


class _ShallowScanner(Scanner):
    """At every token it looks at each open bracket, so too many are refused as they open."""

    def fetch_flow_collection_start(self, TokenClass: Any, to_push: str) -> None:
        if self.flow_level > _DEEPEST:
            raise ScannerError(None, None, f"it nests over {_DEEPEST} deep", self.reader.get_mark())
        super().fetch_flow_collection_start(TokenClass, to_push)


def read_yaml(path: Path, source: str, what: str) -> YamlNode:
    reader = YAML(typ="safe", pure=True)
    reader.Scanner = _ShallowScanner
    try:
        node = reader.compose(source)
    except (YAMLError, RecursionError) as error:
        raise _unreadable(path, source, error) from None
    except (ValueError, OverflowError, KeyError, AssertionError):  # ruamel.yaml lets these out
        suspect = re.search(r"(?m)^%YAML|\\U(?!000|0010)", source)
        line = source.count("\n", 0, suspect.start() if suspect else 0) + 1
        problem = "this is not valid YAML (no such character or version of YAML)"
        raise UsageError(f"{path}, line {line}: {problem}. Remove it.") from None
    if node is None:
        raise UsageError(f"{path}, line 1: the {what} is empty.")
    _check_size(path, node)
    return YamlNode(path, source, node, f"a {what}", node.start_mark.line + 1)


def entry_of(value: Any, what: str) -> YamlNode:
    """Make a node of what was given in Python, as if a file had said it."""
    return YamlNode(None, "", _node(value, 0), f"a {what}", 0, what)


def _node(value: Any, depth: int) -> Any:
    if depth > _DEEPEST:
        raise UsageError(f"Values nest at most {_DEEPEST} deep.")
    if isinstance(value, Mapping):
        return MappingNode("", [(_node(k, 0), _node(v, depth + 1)) for k, v in value.items()])
    if isinstance(value, list | tuple):
        return SequenceNode("", [_node(item, depth + 1) for item in value])
    if isinstance(value, str):
        return ScalarNode("", value, style='"')
    if not isinstance(value, int | float | None):
        raise UsageError(f"{clip(repr(value), 60)} is no plain JSON value.")
    return ScalarNode("", "" if value is None else json.dumps(value))


def _check_size(path: Path, root: Any) -> None:
    """Aliases let a few lines stand for billions of values, or for a value inside itself."""
    ahead, seen, characters = [(root, 0)], 0, 0
    while ahead:
        node, depth = ahead.pop()
        if (seen := seen + 1) + len(ahead) > _MOST_VALUES or depth > _DEEPEST:
            problem = f"it nests over {_DEEPEST} deep, or has over {_MOST_VALUES:,} values"
            raise UsageError(f"{path}, line {node.start_mark.line + 1}: {problem}.")
        characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if characters > _MOST_CHARACTERS:
            problem = f"its aliases stand for over {_MOST_CHARACTERS:,} characters"
            raise UsageError(f"{path}, line {node.start_mark.line + 1}: {problem}.")
        if isinstance(node, ScalarNode):
            continue
        for item in node.value:
            ahead += ((one, depth + 1) for one in (item if isinstance(item, tuple) else [item]))


def _twice(key: str, place: YamlNode) -> UsageError:
    return place.error(f"{key} is given twice. Remove one, or start a new item with -.")


def _unreadable(path: Path, source: str, error: Exception) -> UsageError:
    problem, at = "it holds a control character", getattr(error, "position", 0)
    if isinstance(error, RecursionError):
        problem = f"it nests over {_DEEPEST} deep"
    elif isinstance(error, MarkedYAMLError):
        quoting = "scanning" in str(error.context) and error.context_mark
        problem, at = error.problem, (quoting or error.problem_mark).index
    number = source.count("\n", 0, at)
    line = source.split("\n")[number]
    if line.startswith("```"):
        advice = "Remove the lines of ``` around it."
    elif "\t" in line:
        advice = "Use spaces, not tabs."
    elif re.search(r"[:,\[] *\$\{\{", line):
        advice = "Put each ${{ }} in quotes."
    elif wide := re.search(r"(?m)^[ -]*[a-z]*(?:：|:?[\u3000\xa0])", source):
        number = source.count("\n", 0, wide.start())
        advice = "Use a plain colon and plain spaces, not full-width or non-breaking ones."
    else:
        advice = (
            "Check the indentation, and quote a value that has `: ` or begins with ! * or a quote."
        )
    return UsageError(f"{path}, line {number + 1}: this is not valid YAML ({problem}). {advice}")
