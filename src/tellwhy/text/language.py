"""Translate what people read, with the gettext catalogues in `locales`.

Nothing is translated outside `speaking`. What is also stored, told to a model or printed as JSON
is worded with `recorded.english`, and translated only as it is shown.
"""

import gettext as _gettext
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from io import BytesIO
from pathlib import Path
from string import Formatter

import polib

from tellwhy.errors import UsageError

LANGUAGES = ("en", "zh")
LOCALES = Path(__file__).with_name("locales")

_spoken = ContextVar("spoken", default="en")
_PUNCTUATION = "，。、；：？！（）《》「」“”"
_NO_GAP = re.compile(rf"[{_PUNCTUATION}] \S|\S [{_PUNCTUATION}]|[\u3400-\u9fff] [\u3400-\u9fff]")


def preferred(accept_language: str | None = None) -> str:
    """Return the reader's language: `TELLWHY_LANG`, else their browser's, else the locale's."""
    if given := os.environ.get("TELLWHY_LANG", "").strip():
        if (language := _primary(given)) not in LANGUAGES:
            raise UsageError(f"TELLWHY_LANG is {' or '.join(LANGUAGES)}, not {given!r}.")
        return language
    if accept_language:  # which browsers list in the order of preference
        wanted = accept_language.split(",")
    else:
        settings = map(os.environ.get, ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG"))
        wanted = next(filter(None, settings), "").split(":")
    return next((one for one in map(_primary, wanted) if one in LANGUAGES), "en")


def spoken() -> str:
    return _spoken.get()


@contextmanager
def speaking(language: str) -> Iterator[None]:
    token = _spoken.set(language)
    try:
        yield
    finally:
        _spoken.reset(token)


def _(message: str, /, **params: object) -> str:
    """Translate a message, and fill in any `params` as `str.format` would."""
    template = _catalogue(spoken()).gettext(message)
    return filled(template, lambda name, spec: format(params[name], spec)) if params else template


def ngettext(one: str, other: str, count: int) -> str:
    return _catalogue(spoken()).ngettext(one, other, count)


def pgettext(context: str, message: str) -> str:
    """Translate a word that has several meanings."""
    return _catalogue(spoken()).pgettext(context, message)


def N_(message: str) -> str:
    """Mark a message in a table, which is translated where it is used."""
    return message


def NP_(context: str, message: str) -> str:
    """Mark a message in a table, which is translated in `context` where it is used."""
    return message


def L_(label: str) -> str:
    """Translate a line's label or a column's heading. A label has room for ten columns."""
    return pgettext("label", label)


def filled(template: str, value: Callable[[str, str], str]) -> str:
    """Fill in a template with what `value` gives for each placeholder's name and format."""
    pieces = []
    for literal, name, spec, _conversion in Formatter().parse(template):
        pieces += [literal, value(name, spec or "") if name else ""]
    return "".join(joined(pieces))


def in_a_row(sentences: Iterable[str | None]) -> str:
    """Join sentences as the language does. Empty ones are left out."""
    first, *rest = [*filter(None, sentences)] or [""]
    return "".join(joined([first, *(f" {one}" for one in rest)]))


def joined(pieces: Iterable[str]) -> list[str]:
    """Drop the spaces between pieces that Chinese does not write: by punctuation, or in a phrase.

    So a translation has spaces around a placeholder, for a value that is a name or a number.
    """
    kept, last = list[str](), 0  # the place of the last piece that has any text
    if spoken() == "en":
        return [*pieces]
    for piece in pieces:
        before = "".join(one[-2:] for one in kept[-4:])[-2:]
        if before.endswith(" ") and _NO_GAP.fullmatch(before + piece[:1]):
            kept[last] = kept[last][:-1]
        elif piece.startswith(" ") and _NO_GAP.fullmatch(before[-1:] + piece[:2]):
            piece = piece[1:]
        last = len(kept) if piece else last
        kept.append(piece)
    return kept


@cache
def catalogue(language: str) -> polib.POFile:
    """Read a catalogue as it is written, so that there is no compiled copy to go stale."""
    return polib.pofile(str(LOCALES / language / "messages.po"))


def _primary(tag: str) -> str:
    return re.split(r"[-_.;@]", tag.strip().lower())[0]


@cache
def _catalogue(language: str) -> _gettext.NullTranslations:
    if language == "en":
        return _gettext.NullTranslations()
    return _gettext.GNUTranslations(BytesIO(catalogue(language).to_binary()))
