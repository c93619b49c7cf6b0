"""What a model was shown, kept so that a value is found quickly however long the run.

Nothing is read before a search needs it, and nothing is indexed twice.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, islice
from typing import Any, NamedTuple

from tellwhy.core.explanation import Source
from tellwhy.core.jsontext import leaves
from tellwhy.evidence.spellings import Mention, fold

Reader = Callable[[str], Iterator[Mention]]

RECENT = 40  # documents that are searched directly; older ones go into an index

# Chinese has no spaces, so each of its characters counts as a word.
_WORD = re.compile(r"[a-z\d]+|[^\W_]")
_PLAIN_KEY = re.compile(r"[a-z][A-Za-z_]*\d?")
_BETWEEN = "\n\x1e\n"  # no value runs across it
_QUOTE_MARGIN = 24
_QUOTE_LENGTH = 120
_PLACES_TRIED = 200  # per value


class Document:
    """A message or a result. `given` is the call's arguments, which a result may only repeat."""

    def __init__(self, place: Source, value: Any, given: Any = None) -> None:
        self.place = place
        self._value = value
        self._given = given

    @cached_property
    def fields(self) -> list[tuple[str, str]]:
        """Each value's path and text. A key that is data, such as an id, counts as a value."""
        found: list[tuple[str, str]] = []
        _gather(self._value, "", found)
        return found

    @cached_property
    def folded(self) -> str:
        return fold(_BETWEEN.join([text for _, text in self.fields]))

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(len(text) + len(_BETWEEN) for _, text in self.fields)]

    @cached_property
    def echoes(self) -> list[str]:
        given = (value for _, value in leaves(self._given) if value is not None)
        return [
            fold(str(int(v) if type(v) is float and v.is_integer() else v)).strip() for v in given
        ]

    def field_at(self, at: int) -> tuple[str, str, int]:
        """The path and text of the field at a place in `folded`, and where it begins."""
        index = bisect_right(self._starts, at) - 1
        return *self.fields[index], self._starts[index]


class Hit(NamedTuple):
    document: Document
    mention: Mention

    @property
    def text(self) -> str:
        """As it was written."""
        _, text, begins = self.document.field_at(self.mention.start)
        return text[self.mention.start - begins : self.mention.end - begins]

    @property
    def whole(self) -> bool:
        return self.text == self.document.field_at(self.mention.start)[1].strip()

    def source(self) -> Source:
        _, start, end, literal = self.mention
        field, text, begins = self.document.field_at(start)
        place = replace(self.document.place, field=field or None)
        if not literal:
            return replace(place, kind="derived", quote=self.text[:_QUOTE_LENGTH])
        start = max(start - begins - _QUOTE_MARGIN, 0)
        end = min(end - begins + _QUOTE_MARGIN, start + _QUOTE_LENGTH)
        before, after = "…" * (start > 0), "…" * (end < len(text))
        return replace(place, quote=before + text[start:end] + after)


class Shelf:
    """The documents of one origin. Searches go newest first."""

    def __init__(self) -> None:
        self.documents: list[Document] = []
        self._by_word: dict[str, list[Document]] = defaultdict(list)
        self._by_key: dict[Reader, dict[Hashable, list[Hit]]] = defaultdict(dict)
        self._indexed: dict[Reader | None, int] = defaultdict(int)

    def with_text(self, wanted: str) -> Iterator[Hit]:
        for document in self._that_may_hold(wanted):
            folded, start = document.folded, -1
            for _ in range(_PLACES_TRIED):
                if (start := folded.find(wanted, start + 1)) < 0:
                    break
                if _stands_alone(folded, start, start + len(wanted)):
                    yield Hit(document, Mention(wanted, start, start + len(wanted), literal=True))

    def with_key(self, reader: Reader, key: Hashable) -> Iterator[Hit]:
        index = self._by_key[reader]
        for document in self._not_indexed(reader, len(self.documents)):
            for mention in reader(document.folded):
                index.setdefault(mention.key, []).append(Hit(document, mention))
        return islice(reversed(index.get(key, ())), _PLACES_TRIED)

    def _that_may_hold(self, wanted: str) -> Iterator[Document]:
        yield from reversed(self.documents[-RECENT:])
        for document in self._not_indexed(None, max(len(self.documents) - RECENT, 0)):
            for word in set(_WORD.findall(document.folded)):
                self._by_word[word].append(document)
        places = (self._by_word.get(word, []) for word in _WORD.findall(wanted))
        yield from islice(reversed(min(places, key=len, default=[])), _PLACES_TRIED)

    def _not_indexed(self, index: Reader | None, end: int) -> list[Document]:
        start, self._indexed[index] = self._indexed[index], end
        return self.documents[start:end]


def _gather(value: Any, path: str, found: list[tuple[str, str]]) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{key}" if path else key
            _gather(item, inner, found)
            if not _PLAIN_KEY.fullmatch(key):
                found.append((inner, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _gather(item, f"{path}[{index}]", found)
    elif value is not None and not isinstance(value, bool):
        found.append((path, str(value)))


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
