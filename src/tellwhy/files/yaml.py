"""YAML in which every value knows its line, and stays the text that was typed."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tellwhy.core.errors import UsageError
from tellwhy.core.wording import clip, suggest

_QUOTE = "Put the value in quotes."


@dataclass(frozen=True)
class Entry:
    """A value in a YAML file. `name` is what messages call it."""

    path: Path
    source: str
    node: Any
    name: str
    line: int

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.path}, line {self.line}: {problem}")

    def text(self) -> str:
        # YAML would read the ! of `when: ! called(...)` as a tag, and drop it.
        if self.source.startswith("!", self.node.start_mark.index):
            raise self.error(f"YAML reads a leading ! as a tag. {_QUOTE}")
        if not isinstance(self.node, ScalarNode):
            raise self.error(f"{self.name} is one value, not a list or a mapping. {_QUOTE}")
        if not self.node.value.strip():
            raise self.error(f"{self.name} is empty. Give it a value, or remove it.")
        return str(self.node.value).strip()

    def choice(self, choices: Collection[str]) -> str:
        word = self.text().lower()
        if word not in choices:
            raise self.error(f"{self.name} cannot be {clip(word, 40)}. {suggest(word, choices)}")
        return word

    def items(self, name: str) -> list["Entry"]:
        """One value counts as a list of one, and nothing as an empty list."""
        if isinstance(self.node, SequenceNode):
            return [self._inner(node, name) for node in self.node.value]
        return [self._inner(self.node, name)] if self.node.value else []

    def fields(self, known: Collection[str]) -> dict[str, "Entry"]:
        """Keys may be in any letter case."""
        if not isinstance(self.node, MappingNode):
            raise self.error(
                f"{self.name} needs lines of `key: value`, each with a plain colon and a space. "
                f"Its keys are {', '.join(known)}."
            )
        found = {}
        for key_node, node in self.node.value:
            place = self._inner(key_node, "a key")
            key = place.text().lower()
            if key not in known:
                raise place.error(f"{self.name} has no key {clip(key, 40)}. {suggest(key, known)}")
            if key in found:
                raise place.error(f"{key} is given twice. Remove one, or start a new item with -.")
            found[key] = replace(self._inner(node, key), line=place.line)
        return found

    def _inner(self, node: Any, name: str) -> "Entry":
        return Entry(self.path, self.source, node, name, node.start_mark.line + 1)


def read_yaml(path: Path, source: str, what: str) -> Entry:
    try:
        node = YAML(typ="safe", pure=True).compose(source)
    except (YAMLError, RecursionError) as error:
        raise _unreadable(path, source, error) from None
    if node is None:
        raise UsageError(f"{path}, line 1: the {what} is empty.")
    return Entry(path, source, node, f"a {what}", node.start_mark.line + 1)


def _unreadable(path: Path, source: str, error: Exception) -> UsageError:
    problem, at = "it holds a control character", getattr(error, "position", 0)
    if isinstance(error, RecursionError):
        problem = "it nests too deeply"
    elif isinstance(error, MarkedYAMLError):
        quoting = "scanning" in str(error.context) and error.context_mark
        problem, at = error.problem, (quoting or error.problem_mark).index
    number = source.count("\n", 0, at)
    line = source.split("\n")[number]
    if "\t" in line:
        advice = "Use spaces, not tabs."
    elif wide := re.search(r"(?m)^[ -]*[a-z]*(?:：|:?[\u3000\xa0])", source):
        number = source.count("\n", 0, wide.start())
        advice = "Use a plain colon and plain spaces, not full-width or non-breaking ones."
    else:
        advice = (
            "Check the indentation, and quote a value that has `: ` or begins with ! * or a quote."
        )
    return UsageError(f"{path}, line {number + 1}: this is not valid YAML ({problem}). {advice}")
