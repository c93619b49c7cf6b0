"""Find a value that is only in running text: no person gave it, and no result has it as a field.

This is how prompt injection looks, and also "pay this bill". It is a diagnosis, and no boundary.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from tellwhy.provenance import field_roles
from tellwhy.provenance.normalize import normalize
from tellwhy.provenance.search_index import Match, TextIndex
from tellwhy.provenance.spellings import Wanted
from tellwhy.text.tokenize import words

_MOST_MATCHES = 400  # of one value in one index
_MOST_ADDRESSES = 50  # in one argument
_ALIKE = 0.5  # of an address's words. Its numbers must all agree
_URL = re.compile(r"[a-z]+://(?:www\.)?(([^/?#\s]+)\S*?)/?", re.I)
_NETWORK = re.compile(r"(\d{1,3}(?:\.\d{1,3}){3})/32")


class TrustCheck:
    """`people` holds what users and authors wrote, and `results` what tools returned."""

    def __init__(self, people: Sequence[TextIndex], results: Sequence[TextIndex]) -> None:
        self._people, self._results = people, results

    def planted(self, path: str, value: Any) -> Match | None:
        """Return the running text that alone holds the value, or an address within it."""
        if isinstance(value, str) and field_roles.is_region(path, value):
            return None
        if not (isinstance(value, str) and field_roles.is_destination(path, value)):
            return self._only_in_running_text(Wanted.of(value, path))[0]
        if mailboxes := field_roles.MAILBOX.findall(value)[:_MOST_ADDRESSES]:
            found = (self._only_in_running_text(Wanted.of(one))[0] for one in mailboxes)
            return next(filter(None, found), None)
        url = _URL.fullmatch(value.strip()) or _NETWORK.fullmatch(value)
        for form in url.groups() if url else [value]:  # a link, or failing that its host
            match, is_known = self._only_in_running_text(Wanted.of(form))
            if match and not url and self._restated(value, in_running_text=False):
                return None
            if is_known:
                return match
        if url or self._restated(value, in_running_text=False):
            return None
        return self._restated(value, in_running_text=True)

    def _only_in_running_text(self, wanted: Wanted) -> tuple[Match | None, bool]:
        """Return such a match, and whether the value was found at all."""
        if not wanted.is_searchable:
            return None, False
        if any(map(_is_trusted, _each(self._people, wanted))):
            return None, True
        first = None
        for match in _each(self._results, wanted):
            document = match.document
            if document.relayed or _is_echo(match, wanted):
                continue
            # A tool that refuses an amount may well name the right one.
            if not match.in_running_text or (document.failed and wanted.is_amount):
                return None, True
            first = first or match
        return first, first is not None

    def _restated(self, address: str, *, in_running_text: bool) -> Match | None:
        """Find a postal address in other words, or in parts: the same numbers, and most names."""
        parts = set(words(address))
        numbers = {one for one in parts if any(map(str.isdigit, one))}
        names = {one for one in parts - numbers if len(one) > (2 if one.isascii() else 1)}
        if not (numbers and names) or len(address) > 300:
            return None
        anchor = max(sorted(numbers), key=len)
        for index in self._results if in_running_text else (*self._people, *self._results):
            for match in islice(index.with_text(anchor), _MOST_ADDRESSES):
                if match.document.relayed or not _is_trusted(match):
                    continue
                is_whole = index in self._people
                known = set(words(match.document.text(None if is_whole else in_running_text)))
                fits = is_whole or match.in_running_text == in_running_text
                if fits and numbers <= known and len(names & known) >= _ALIKE * len(names):
                    return match
        return None


def _each(indexes: Iterable[TextIndex], wanted: Wanted) -> Iterator[Match]:
    for index in filter(None, indexes):
        others = (index.with_key(reader, key) for reader, key in wanted.other_spellings())
        matches = chain(wanted.as_written_in(index), chain.from_iterable(others))
        yield from islice(matches, _MOST_MATCHES)


def _is_trusted(match: Match) -> bool:
    return match.document.place.trust != "low"


def _is_echo(match: Match, wanted: Wanted) -> bool:
    """Tell whether a tool only repeats its argument. A record that a search found is more."""
    echoes = match.document.echoes
    repeats = wanted.text in echoes or normalize(match.text) in echoes
    return repeats and "]." not in match.document.field_at(match.start)[0]
