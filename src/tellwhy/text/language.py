"""Translate what people read, with the gettext catalogues in `locales`.

Nothing is translated outside `speaking`. So what is stored, told to a model or printed as JSON
stays English, even where the same function words it.
"""

import gettext as _gettext
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from io import BytesIO
from pathlib import Path

import polib

from tellwhy.errors import UsageError

LANGUAGES = ("en", "zh")
LOCALES = Path(__file__).with_name("locales")

_spoken = ContextVar("spoken", default="en")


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


def _(message: str) -> str:
    return _catalogue(spoken()).gettext(message)


def ngettext(one: str, other: str, count: int) -> str:
    return _catalogue(spoken()).ngettext(one, other, count)


def pgettext(context: str, message: str) -> str:
    """Translate a word that has several meanings."""
    return _catalogue(spoken()).pgettext(context, message)


def N_(message: str) -> str:
    """Mark a message in a table, which is translated where it is used."""
    return message


def _primary(tag: str) -> str:
    return re.split(r"[-_.;@]", tag.strip().lower())[0]


@cache
def _catalogue(language: str) -> _gettext.NullTranslations:
    """Read the catalogues as they are written, so that there is no compiled copy to go stale."""
    merged = _gettext.NullTranslations()
    for file in sorted((LOCALES / language).glob("*.po")):
        merged.add_fallback(_gettext.GNUTranslations(BytesIO(polib.pofile(str(file)).to_binary())))
    return merged
