"""Render a message or a result: data as a tree that folds, and each source in it marked.

What does not fit is left out, but never a source.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from itertools import islice, pairwise
from typing import Any

from markupsafe import Markup

from tellwhy.explain.layout import safe
from tellwhy.text.display import clip, shorten
from tellwhy.text.json_repair import as_data
from tellwhy.text.json_text import dumps, flatten
from tellwhy.text.language import _
from tellwhy.web.source_links import Link, Mark, Text

_OPEN_UP_TO = 12  # values
_ROW = 60  # characters of markup
_AROUND = 120  # characters on each side of a source in a long text
_LONGEST_KEY = 200
_WIDEST_COLUMN = 26  # characters


def shown(text: str) -> str:
    """Escape a text, and whatever in it could reorder the characters around it."""
    return escape(safe(text))


def linked(text: str, link: Link | None, *, titled: bool = False) -> Markup:
    """Render a value, which leads to its source if that can be shown."""
    if not link:
        return Markup(shown(text))
    style = " untrusted" if link.untrusted else " doubtful" if link.warning else ""
    title = f' title="{shown(f"{link.words} {link.warning}".strip())}"' if titled else ""
    if link.href:
        return Markup(f'<a class="value{style}" href="{shown(link.href)}"{title}>{shown(text)}</a>')
    return Markup(f'<span class="value plain{style}"{title}>{shown(text)}</span>')


def with_links(text: str, links: Mapping[str, Link]) -> str:
    """Link each of these words where it stands whole: 50 is not in 142.50."""
    if not (words := sorted((one for one in links if one and one in text), key=len, reverse=True)):
        return shown(text)
    pieces = re.split(f"({'|'.join(map(_whole, words))})", text)
    return "".join(
        linked(piece, links[piece], titled=True) if at % 2 else shown(piece)
        for at, piece in enumerate(pieces)
    )


def _whole(word: str) -> str:
    first, last = (one.isascii() and one.isalnum() for one in (word[0], word[-1]))
    before = r"(?<![A-Za-z0-9])(?<![0-9][.,])" if first else ""
    return before + re.escape(word) + (r"(?![A-Za-z0-9]|[.,][0-9])" if last else "")


class Tree:
    """`room` is in characters, and `longest` that of one text. An answer has `links` to sources."""

    def __init__(
        self, text: Text, room: int, longest: int, links: Mapping[str, Link] | None = None
    ) -> None:
        self.is_shortened = False
        self._marks, self._room, self._longest, self._links = text.marks, room, longest, links
        self._marked_paths = {  # of each marked field, and of all that contain one
            path[: step.start()]
            for path, *_ in text.marks
            for step in re.finditer(r"[.\[]|\Z", path)
        }
        value = as_data(text.value)
        self._is_small = len([*islice(_leaves(value), _OPEN_UP_TO + 1)]) <= _OPEN_UP_TO
        kind = "tree" if _has_rows(value) else "text"
        inner = self._rows(value, "") if _has_rows(value) else self._leaf(value, "")
        self.html = Markup(f'<div class="{kind}" data-text="{shown(text.name)}">{inner}</div>')

    def _rows(self, value: Any, path: str) -> str:
        rows, left_out, widest = [], 0, 0
        for key, inner, item in _items(value, path):
            if self._room <= 0 and inner not in self._marked_paths:
                left_out += 1
                continue
            self._room -= _ROW + len(key) + len(inner)
            name = self._marked(key, self._marks.get((inner, key, True), ()), _LONGEST_KEY)
            label = f'<span class="label">{name}</span>'
            if _has_rows(item := as_data(item)):
                rows.append(self._branch(label, item, inner))
            else:
                widest = max(widest, len(key) if key.isascii() else 2 * len(key))
                rows.append(f"<div>{label}{self._leaf(item, inner)}</div>")
        if left_out:
            self.is_shortened = True
            more = _("and {number} more").format(number=f"{left_out:,}")
            rows.append(f'<div class="meta">{shown(more)}</div>')
        width = min(widest, _WIDEST_COLUMN)
        return f'<div class="rows" style="--label:{width}ch">{"".join(rows)}</div>'

    def _branch(self, label: str, value: Any, path: str) -> str:
        size = f"[{len(value)}]" if isinstance(value, list) else f"{{{len(value)}}}"
        first = clip(" · ".join(_written(one)[:60] for one in islice(_leaves(value), 4)), 60)
        gist = f'<span class="gist">{size} {shown(first)}</span>'
        opened = " open" if self._is_small else ""
        self._room -= _ROW + len(gist)
        return (
            f"<details{opened}><summary>{label}{gist}</summary>{self._rows(value, path)}</details>"
        )

    def _leaf(self, value: Any, path: str) -> str:
        text, length = _written(value), max(min(self._room, self._longest), _AROUND)
        self._room -= min(len(text), length)
        if self._links:
            self.is_shortened |= len(text) > length
            inner = with_links(shorten(text, length), self._links)
        else:
            inner = self._marked(text, self._marks.get((path, text, False), ()), length)
        return f'<span data-field="{shown(path)}">{inner}</span>'

    def _marked(self, text: str, marks: Iterable[Mark], length: int) -> str:
        """Render a text's beginning, and what stands around each source that comes later."""
        if not marks and len(text) <= length:
            return shown(text)
        kept = [[0, min(length, len(text))]]
        for start, end in sorted(one[:2] for one in marks):
            until = min(min(end, start + self._longest) + _AROUND, len(text))
            if start - _AROUND <= kept[-1][1]:
                kept[-1][1] = max(kept[-1][1], until)
            else:
                kept.append([start - _AROUND, until])
        self.is_shortened |= kept != [[0, len(text)]]
        pieces = ["".join(_segments(text, start, end, marks)) for start, end in kept]
        if kept[-1][1] < len(text):
            pieces.append("")  # so that it ends with a gap
        return '<span class="gap"> … </span>'.join(pieces)


def _segments(text: str, start: int, end: int, marks: Iterable[Mark]) -> Iterator[str]:
    """Cut a stretch at each mark's edges, since marks may overlap."""
    inside = [one for one in marks if one.start < end and one.end > start]
    edges = {start, end, *(max(one.start, start) for one in inside)}
    for begins, ends in pairwise(sorted(edges | {min(one.end, end) for one in inside})):
        piece = shown(text[begins:ends])
        if over := [one for one in inside if one.start <= begins < one.end]:
            style = ' class="untrusted"' if any(one.untrusted for one in over) else ""
            ids = " ".join(sorted(one.id for one in over))
            piece = f'<span data-marks="{ids}"{style}>{piece}</span>'
        yield piece


def _leaves(value: Any) -> Iterator[Any]:
    for _path, one in flatten(value):
        yield from [one] if (data := as_data(one)) is one else _leaves(data)


def _has_rows(value: Any) -> bool:
    return isinstance(value, dict | list) and bool(value)


def _items(value: Any, path: str) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, dict):
        return ((key, f"{path}.{key}" if path else key, item) for key, item in value.items())
    return ((str(index), f"{path}[{index}]", item) for index, item in enumerate(value))


def _written(value: Any) -> str:
    """Write a text or a number as the tracer read it, so that its offsets hold."""
    return str(value) if type(value) in (str, int, float) and value != "" else dumps(value)
