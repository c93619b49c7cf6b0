"""Trace each argument to the place where the model could have read it. No model is asked."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import islice
from typing import Any

from tellwhy.core.explanation import Source
from tellwhy.core.jsontext import Json, leaves
from tellwhy.core.schema import branches
from tellwhy.evidence.spellings import Mention, code, fold, mentions, moments

# Chinese has no spaces, so each of its characters counts as a word.
_WORD = re.compile(r"[a-z\d]+|[^\W_]")
_QUOTE_MARGIN = 24
_QUOTE_LENGTH = 120
_PLACES_TRIED = 200  # per value, so that a step's work does not grow with the run


@dataclass(frozen=True, slots=True)
class _Passage:
    place: Source
    text: str
    folded: str
    echoes: frozenset[Hashable]

    def source(self, start: int, end: int, *, literal: bool) -> Source:
        if literal:
            start, end = max(start - _QUOTE_MARGIN, 0), end + _QUOTE_MARGIN
        end = min(end, start + _QUOTE_LENGTH)
        if not literal:
            return replace(self.place, kind="derived", quote=self.text[start:end])
        before, after = "…" * (start > 0), "…" * (end < len(self.text))
        return replace(self.place, quote=before + self.text[start:end] + after)


class _Shelf:
    """The passages of one origin, indexed as they arrive. Searches go newest first."""

    def __init__(self) -> None:
        self._by_word: dict[str, list[_Passage]] = defaultdict(list)
        self._by_key: dict[Hashable, list[tuple[_Passage, Mention]]] = defaultdict(list)

    def add(self, passage: _Passage) -> None:
        for word in set(_WORD.findall(passage.folded)):
            self._by_word[word].append(passage)
        for mention in mentions(passage.folded):
            self._by_key[mention.key].append((passage, mention))

    def find(self, wanted: Hashable, keys: list[Hashable]) -> Iterator[tuple[int, Source]]:
        """Ranked matches: 0 is a whole field, 1 a part of a text and 2 another spelling."""
        found = [
            match
            for key in keys
            for match in islice(reversed(self._by_key.get(key, ())), _PLACES_TRIED)
        ]
        if isinstance(wanted, str):
            found += self._find_text(wanted)
        for passage, (_, start, end, literal) in found:
            if wanted not in passage.echoes:
                rank = 2 if not literal else 0 if end - start == len(passage.text) else 1
                yield rank, passage.source(start, end, literal=literal)

    def holds(self, value: Any) -> bool:
        wanted, text = _forms(value)[0], str(value).lower()
        found = self._find_text(wanted) if isinstance(wanted, str) else self._by_key.get(wanted, ())
        return any(
            literal
            and (not isinstance(value, str) or passage.text[start:end].lower() == text)
            and not any(_echoes(echo, wanted) for echo in passage.echoes)
            for passage, (_, start, end, literal) in found
        )

    def _find_text(self, wanted: str) -> Iterator[tuple[_Passage, Mention]]:
        places = (self._by_word.get(word, []) for word in _WORD.findall(wanted))
        for passage in islice(reversed(min(places, key=len, default=[])), _PLACES_TRIED):
            start = passage.folded.find(wanted)
            while start >= 0 and not _stands_alone(passage.folded, start, start + len(wanted)):
                start = passage.folded.find(wanted, start + 1)
            if start >= 0:
                yield passage, Mention(wanted, start, start + len(wanted), literal=True)


class Evidence:
    """Everything that a run's model has been shown."""

    def __init__(self, instructions: str) -> None:
        self._user, self._tools, self._instructions = _Shelf(), _Shelf(), _Shelf()
        self._successes: dict[str, _Shelf] = {}
        self._unshelved: dict[str, list[_Passage]] = defaultdict(list)
        self._instructions.add(_passage(Source("instructions", "instructions"), instructions))

    def heard(self, text: str, step: int | None = None) -> None:
        """The request, or a note that a person added in `step`."""
        self._user.add(_passage(Source("user", "user", step), text))

    def received(self, step: int, tool: str, arguments: Json, result: Any, *, ok: bool) -> None:
        # A tool that repeats its argument ("no order Z-9") is not where that value came from.
        given = [value for _, value in leaves(arguments)]
        echoes = frozenset(form for value in given for form in _forms(value))
        for field, value in leaves(result):
            if value is not None and not isinstance(value, bool):
                place = Source("tool", "tool", step, tool, field or None)
                passage = _passage(place, str(value), echoes)
                self._tools.add(passage)
                if ok:
                    self._unshelved[tool].append(passage)

    def returned(self, value: Any, tool: str) -> bool:
        """Whether a successful call of `tool` gave back `value`, letter for letter or in another
        letter case, without having been given it. A policy rests on this, so nothing else counts.
        """
        shelf = self._successes.setdefault(tool, _Shelf())
        for passage in self._unshelved.pop(tool, ()):  # only for the tools that a policy names
            shelf.add(passage)
        return bool(_forms(value)) and shelf.holds(value)

    def trace(self, arguments: Json, schema: Json) -> dict[str, Source]:
        """The source of every value in `arguments`, by its path."""
        offered = dict(_offered(arguments, [schema], schema))
        return {path: self._trace(value, offered[path]) for path, value in leaves(arguments)}

    def _trace(self, value: Any, offered: bool) -> Source:
        if value is None or isinstance(value, bool):
            return Source("schema")
        wanted = _forms(value)[0]
        keys = _other_spellings(wanted) if isinstance(wanted, str) else [wanted]
        respelt = None
        for shelf in (self._user, self._tools, self._instructions):
            rank, source = min(shelf.find(wanted, keys), key=lambda hit: hit[0], default=(2, None))
            if source and rank < 2:
                return source
            respelt = respelt or source
        if offered:
            return Source("schema")
        return respelt or Source("none" if _is_exact_value(wanted) else "composed")


def _passage(place: Source, text: str, echoes: frozenset[Hashable] = frozenset()) -> _Passage:
    return _Passage(place, text, fold(text), echoes)


def _forms(value: Any) -> list[Hashable]:
    """A value as it is searched for, then as the other type that could carry it."""
    text = fold(str(value)).strip()
    if not isinstance(value, str):
        return [] if value is None or isinstance(value, bool) else [Decimal(text), text]
    return [text, Decimal(text)] if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text) else [text]


def _echoes(given: Hashable, wanted: Hashable) -> bool:
    return given == wanted or (isinstance(given, str) and str(wanted) in given)


def _other_spellings(text: str) -> list[Hashable]:
    keys = [code(text), *_forms(text)[1:]]
    for key, start, _, _ in moments(text):
        if start == 0 and isinstance(key, tuple):
            # "March 5" supports that day in any year.
            return [*keys, key, (None, *key[1:])] if len(key) == 3 else [*keys, key]
    return keys


def _stands_alone(text: str, start: int, end: int) -> bool:
    """A-10 is not in A-100, nor ann@x.com in jo.ann@x.com."""
    joined = r"[a-z\d]" if text[start:end].isalpha() else r"[-_.@]?[a-z\d]"
    edges = (
        (text[start], text[max(start - 2, 0) : start][::-1]),
        (text[end - 1], text[end : end + 2]),
    )
    return not any(
        edge.isascii() and edge.isalnum() and re.match(joined, beyond) for edge, beyond in edges
    )


def _is_exact_value(wanted: Hashable) -> bool:
    """Numbers, ids, addresses and paths must come from somewhere. Prose may be composed."""
    if not isinstance(wanted, str):
        return True
    if re.fullmatch(r"[!-~]+", wanted):
        formula = re.search(r"[*^(]", wanted)
        return bool(
            re.search(r"@|^[~.]*/|://", wanted) or (re.search(r"\d", wanted) and not formula)
        )
    return sum(map(str.isdigit, wanted)) > sum(map(str.isalpha, wanted))


def _offered(
    value: Any, schemas: list[Json], root: Json, path: str = ""
) -> Iterator[tuple[str, bool]]:
    """For each scalar's path, whether its schema lists it as a choice or a default."""
    options = [branch for schema in schemas for branch in branches(schema, root)]
    if isinstance(value, dict):
        for key, item in value.items():
            inner = [option.get("properties", {}).get(key, {}) for option in options]
            yield from _offered(item, inner, root, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        inner = [option.get("items", {}) for option in options]
        for index, item in enumerate(value):
            yield from _offered(item, inner, root, f"{path}[{index}]")
    else:
        yield (
            path,
            any(
                value in (*option.get("enum", ()), option.get("const"), option.get("default"))
                for option in options
            ),
        )
