"""Index what a model was shown, so that a value is found quickly however long the run.

Nothing is read before a search needs it, and nothing is indexed twice.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple

from tellwhy.events.explanation import Source
from tellwhy.provenance.normalize import Mention, in_digits, normalize
from tellwhy.provenance.running_text import Span, running_text
from tellwhy.text.display import clip
from tellwhy.text.json_repair import as_data
from tellwhy.text.json_text import flatten
from tellwhy.text.placeholders import masked_span
from tellwhy.text.tokenize import sentences

Reader = Callable[[str], Iterator[Mention]]
# A `Match` with its document by number, and the place before it. Unlike lists, such tuples cost the
# garbage collector nothing.
_Place = tuple[int, int, int, bool, "_Place | None"]
Field = tuple[str, str, bool]  # its path, its text, and whether that is its key

RECENT = 40  # documents that are searched directly; older ones go into an index

# Chinese has no spaces, so each of its characters counts as a word.
_WORD = re.compile(r"[a-z\d]+|[^\W_]")
_PLAIN_KEY = re.compile(r"[a-z][A-Za-z_]*\d?")
_BETWEEN = "\n\x1e\n"  # no value runs across it
_QUOTE_MARGIN = 24
_QUOTE_LENGTH = 120
_PASSAGE_MARGIN = 160
_PLACES_TRIED = 200  # per value


class Document:
    """A message or a result. `given` is the call's arguments, which a result may only repeat.

    With `unmask`, both are read with their originals, and places are still those on record.
    """

    __slots__ = (
        *("_echoes", "_given", "_read", "_recorded", "_running_text", "_unmask", "_value"),
        *("amounts", "failed", "numbers", "place", "relayed"),
    )

    def __init__(
        self,
        place: Source,
        value: Any,
        given: Any = None,
        unmask: Callable[[Any], Any] | None = None,
    ) -> None:
        self.place = place
        self.failed = False
        self.relayed = False  # it is a sub-agent's answer, which is no better than what that read
        self._running_text: list[Span] | None = None
        self.numbers: tuple[Mention, ...] | None = None
        self.amounts: tuple[Any, ...] | None = None  # as `arithmetic` has read them
        self._unmask = unmask
        self._recorded = Document(place, value) if unmask else None
        self._value, self._given = (unmask(value), unmask(given)) if unmask else (value, given)
        self._echoes: tuple[str, ...] | None = None
        self._read: tuple[str, tuple[Field, ...], tuple[int, ...]] | None = None

    @property
    def folded(self) -> str:
        return (self._read or self._read_fields())[0]

    @property
    def echoes(self) -> tuple[str, ...]:
        if self._echoes is None:
            self._echoes = tuple([_echo(v) for _, v in flatten(self._given) if v is not None])
        return self._echoes

    def mentions(self, reader: Reader) -> tuple[Mention, ...]:
        if reader is not in_digits:
            return tuple(reader(self.folded))
        if self.numbers is None:
            self.numbers = tuple(reader(self.folded))
        return self.numbers

    def field_at(self, at: int) -> tuple[str, str, int]:
        """Return the path and text of the field at a place in `folded`, and where it begins."""
        _, fields, starts = self._read or self._read_fields()
        index = bisect_right(starts, at) - 1
        return fields[index][0], fields[index][1], starts[index]

    def recorded_span(self, start: int, end: int) -> tuple[list[int] | None, bool]:
        """Return where a part of `folded` is in its field's recorded text, and if that is a key."""
        _, fields, starts = self._read or self._read_fields()
        index = bisect_right(starts, start) - 1
        _, text, is_key = fields[index]
        start, end = start - starts[index], end - starts[index]
        if start == 0 and end == len(text):
            return None, is_key
        if self._recorded and self._unmask:
            recorded = (self._recorded._read or self._recorded._read_fields())[1]
            if len(recorded) != len(fields):  # masking has left some JSON text unreadable
                return None, is_key
            start, end = masked_span(recorded[index][1], text, start, end, self._unmask)
        return [start, end], is_key

    @property
    def running_text(self) -> list[Span]:
        """The parts of `folded` that are running text."""
        if self._running_text is None:
            _, fields, starts = self._read or self._read_fields()
            self._running_text = [
                (begins + start, begins + end)
                for (path, text, _), begins in zip(fields, starts, strict=False)
                for start, end in running_text(path, text)
            ]
        return self._running_text

    def text(self, running: bool | None) -> str:
        """Return its running text, or else the rest, or with None all of it."""
        if running is None:
            return self.folded
        edges = [0, *chain.from_iterable(self.running_text), len(self.folded)]
        parts = [self.folded[start:end] for start, end in pairwise(edges)]
        return "\n".join(parts[running::2])

    def _read_fields(self) -> tuple[str, tuple[Field, ...], tuple[int, ...]]:
        fields = fields_of(self._value)
        texts = [text for _, text, _ in fields]
        starts = (0, *accumulate(len(text) + len(_BETWEEN) for text in texts))
        self._read = normalize(_BETWEEN.join(texts)), tuple(fields), starts
        return self._read


class Match(NamedTuple):
    document: Document
    start: int
    end: int
    literal: bool

    @property
    def text(self) -> str:
        """The match as it was written."""
        _, text, begins = self.document.field_at(self.start)
        return text[self.start - begins : self.end - begins]

    @property
    def whole(self) -> bool:
        """Whether it is all of its field."""
        return self.text == self.document.field_at(self.start)[1].strip()

    @property
    def in_running_text(self) -> bool:
        if self.whole:
            return False
        spans = self.document.running_text
        at = bisect_right(spans, self.start, key=lambda span: span[0])
        return at > 0 and self.start < spans[at - 1][1]

    @property
    def passage(self) -> str:
        """The sentence around it, and the one before if that is short."""
        _, text, begins = self.document.field_at(self.start)
        first = max(self.start - begins - _PASSAGE_MARGIN, 0)
        near = text[first : self.end - begins + _PASSAGE_MARGIN]
        at, until, spans = self.start - begins - first, self.end - begins - first, sentences(near)
        start = max((start for start, _ in spans if start <= max(at - 40, 0)), default=0)
        end = min((end for _, end in spans if end >= until), default=len(near))
        before = "…" if first and not start else ""
        after = "…" if end == len(near) and first + end < len(text) else ""
        return before + clip(near[start:end], 3 * _PASSAGE_MARGIN) + after

    def source(self) -> Source:
        document, start, end, literal = self
        field, text, begins = document.field_at(start)
        span, in_key = document.recorded_span(start, end)
        if literal:
            start = max(start - begins - _QUOTE_MARGIN, 0)
            end = min(end - begins + _QUOTE_MARGIN, start + _QUOTE_LENGTH)
            before, after = "…" if start > 0 else "", "…" if end < len(text) else ""
            kind, quote = document.place.kind, before + text[start:end] + after
        else:
            kind, quote = "derived", self.text[:_QUOTE_LENGTH]
        return document.place._replace(
            kind=kind, field=field or None, quote=quote, span=span, in_key=in_key or None
        )


class TextIndex:
    """The documents of one origin. Searches go newest first, and then through `earlier`."""

    __slots__ = ("_earlier", "_indexed", "_indexes", "documents")

    def __init__(self, earlier: "TextIndex | None" = None) -> None:
        self._earlier = earlier
        self.documents: list[Document] = []
        self._indexes: dict[Reader | None, dict[Hashable, Any]] = {}  # None is for words
        self._indexed: dict[Reader | None, int] = {}  # how many documents each holds

    def __bool__(self) -> bool:
        return bool(self.documents or self._earlier)

    def with_text(self, wanted: str) -> Iterator[Match]:
        for document in self._candidates(wanted):
            folded, start = document.folded, -1
            for _ in range(_PLACES_TRIED):
                if (start := folded.find(wanted, start + 1)) < 0:
                    break
                if _stands_alone(folded, start, start + len(wanted)):
                    yield Match(document, start, start + len(wanted), literal=True)
        if self._earlier:
            yield from self._earlier.with_text(wanted)

    def with_key(self, reader: Reader, key: Hashable) -> Iterable[Match]:
        index, documents = self._indexes.setdefault(reader, {}), self.documents
        if (known := self._indexed.get(reader, 0)) < len(documents):
            for at in range(known, len(documents)):
                for found, start, end, literal in documents[at].mentions(reader):
                    index[found] = at, start, end, literal, index.get(found)
            self._indexed[reader] = len(documents)
        own = islice(self._matches(index[key]), _PLACES_TRIED) if key in index else ()
        return chain(own, self._earlier.with_key(reader, key)) if self._earlier else own

    def _matches(self, place: _Place | None) -> Iterator[Match]:
        while place:
            at, start, end, literal, place = place
            yield Match(self.documents[at], start, end, literal)

    def _candidates(self, wanted: str) -> Iterator[Document]:
        yield from reversed(self.documents[-RECENT:])
        if (older := len(self.documents) - RECENT) <= 0:
            return
        index = self._indexes.setdefault(None, {})
        for document in self.documents[self._indexed.get(None, 0) : older]:
            for word in set(_WORD.findall(document.folded)):
                index.setdefault(word, []).append(document)
        self._indexed[None] = older
        places = (index.get(word, []) for word in _WORD.findall(wanted))
        yield from islice(reversed(min(places, key=len, default=[])), _PLACES_TRIED)


def _echo(value: Any) -> str:
    return normalize(
        str(int(value) if type(value) is float and value.is_integer() else value)
    ).strip()


def fields_of(value: Any) -> list[Field]:
    """List each value's path and text. A key that is data, such as an id, counts as a value."""
    found: list[Field] = []
    _gather(value, "", found)
    return found


def _gather(value: Any, path: str, found: list[Field]) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{key}" if path else key
            _gather(item, inner, found)
            if not _PLAIN_KEY.fullmatch(key):
                found.append((inner, key, True))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _gather(item, f"{path}[{index}]", found)
    elif (data := as_data(value)) is not value:
        _gather(data, path, found)
    elif value is not None and not isinstance(value, bool):
        found.append((path, str(value), False))


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Tell whether a match is a whole word: A-10 is not in A-100, nor ann@x.com in jo.ann@x.com."""
    joined = r"[a-z\d]" if text[start:end].isalpha() else r"[-_.@]?[a-z\d]"
    edges = (
        (text[start], text[max(start - 2, 0) : start][::-1]),
        (text[end - 1], text[end : end + 2]),
    )
    return not any(
        edge.isascii() and edge.isalnum() and re.match(joined, beyond) for edge, beyond in edges
    )
