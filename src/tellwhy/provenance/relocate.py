"""Find the place of a source that was recorded without one, as those of format 1 are."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from tellwhy.provenance.normalize import in_digits
from tellwhy.provenance.search_index import Document, Match, TextIndex
from tellwhy.provenance.spellings import Wanted
from tellwhy.text.json_text import Json

_MOST_MATCHES = 400


def relocate(source: Json, value: Any, documents: Sequence[Document]) -> Match | None:
    """Search as the tracer did. Its match is the one that has the recorded field and quote."""
    index = TextIndex()
    index.documents += documents
    if "near" in source:
        value = source["near"]
    elif "formula" in source:
        value = float(source["formula"].split()[0])
    elif source["kind"] == "derived":
        value = source.get("quote", value)

    def fit(match: Match) -> tuple[bool, bool, bool]:
        found = match.source()
        is_quoted = source.get("quote") in (found.quote, match.text)
        return found.field == source.get("field"), is_quoted, match.whole

    return max(islice(_matches(index, Wanted.of(value)), _MOST_MATCHES), key=fit, default=None)


def _matches(index: TextIndex, wanted: Wanted) -> Iterator[Match]:
    if not wanted.is_searchable:
        return
    yield from wanted.as_written_in(index)
    spellings = [*wanted.other_spellings()]
    if len(amounts := [*in_digits(wanted.text)]) == 1 and wanted.text[0].isdigit():
        spellings.append((in_digits, amounts[0][0]))  # as an answer writes "42 dollars"
    yield from chain.from_iterable(index.with_key(*one) for one in spellings)
