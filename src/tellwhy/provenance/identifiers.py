"""Recognise identifiers, and find what a miscopied identifier was meant to be."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from tellwhy.provenance.field_roles import names_an_id
from tellwhy.provenance.normalize import moments, normalize
from tellwhy.provenance.search_index import Document, Match

TOKEN = re.compile(r"[A-Za-z0-9]+(?:[-_.@+][A-Za-z0-9]+)*")

_SHORTEST_NEAR = 5  # characters; among shorter ones, a near miss is chance
_CODE = re.compile(r"[A-Z\d]{5,}|[A-Za-z]+[-_]\d")
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
_NOT_AN_ID = re.compile(r".*(?:[/\\*^(=]|\.[a-z][a-z\d]{0,3}$)|v?\d+(?:\.\d+){1,2}$|#[\da-f]{6}$")


def is_identifier(path: str, value: Any) -> bool:
    """Tell whether a value must have been copied, unlike a file's name, a date or a count."""
    if isinstance(value, (bool, float)) or (isinstance(value, int) and not names_an_id(path)):
        return False
    text = normalize(str(value)).strip()
    if not text or len(text) > 128:
        return False
    if _EMAIL.fullmatch(text):
        return True
    digits = sum(map(str.isdigit, text))
    if names_an_id(path):
        return (digits > 1 and len(text.split()) <= digits) or bool(_CODE.fullmatch(str(value)))
    if not isinstance(value, str) or not text.isascii() or len(text.split()) > 1:
        return False
    if re.fullmatch(r"\d\d-\d\d|[\d.]*\d\.\d+(?:[-+][\d.]+)+|\d+(?:\+[\d.]+)+", text):
        return False  # a day, or arithmetic
    timed = any(start == 0 for _, start, _, _ in moments(text))
    plain_number = re.fullmatch(r"-?\d{1,5}(?:\.\d+)?", text)
    return digits >= 3 and not (timed or plain_number or _NOT_AN_ID.match(text))


def in_text(text: str) -> Iterator[str]:
    """Yield the words of a text that look like identifiers."""
    for word in dict.fromkeys(TOKEN.findall(text)):
        if len(word) >= _SHORTEST_NEAR and not word.isalpha() and is_identifier("", word):
            yield word


def near_miss(wanted: str, documents: Iterable[Document]) -> Match | None:
    """Find an identifier that differs from `wanted` by one character, or by two swapped ones."""
    core = max(TOKEN.findall(wanted), key=len, default="")
    if len(core) < _SHORTEST_NEAR or len(core) > 128:
        return None
    middle = len(core) // 2
    halves = core[:middle], core[middle + 1 :]  # one of them is untouched
    for document in documents:
        if any(half in document.folded for half in halves):
            for match in TOKEN.finditer(document.folded):
                if abs(len(match[0]) - len(core)) < 2 and _one_edit_apart(core, match[0]):
                    return Match(document, *match.span(), literal=True)
    return None


def _one_edit_apart(a: str, b: str) -> bool:
    at = next((i for i, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]), None)
    if at is None:
        return a != b
    a, b = a[at:], b[at:]
    return a[1:] in (b[1:], b) or a == b[1:] or a == b[1::-1] + b[2:]
