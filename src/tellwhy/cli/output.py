"""How commands write: text, tables, JSON, progress and files."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer
from rich.cells import cell_len
from rich.console import Console, OverflowMethod
from rich.progress import Progress
from rich.text import Text

from tellwhy.errors import UsageError
from tellwhy.explain.layout import Piece, safe, styled
from tellwhy.explain.wording import error_words
from tellwhy.text.json_text import as_text, dumps
from tellwhy.text.language import _
from tellwhy.text.recorded import english

VERDICT_STYLES = {"allow": "green", "confirm": "yellow", "ask": "yellow", "block": "red"}

_WIDEST_PAGE = 100
_NARROWEST_COLUMN = 12


def page_width() -> int:
    return min(shutil.get_terminal_size((_WIDEST_PAGE, 0)).columns, _WIDEST_PAGE)


def show(text: Text, *, end: str = "\n", to_stderr: bool = False) -> None:
    Console(stderr=to_stderr).print(text, end=end, soft_wrap=True)


def say(*pieces: Piece, to_stderr: bool = False) -> None:
    """Print one line of texts, each plain or with a style."""
    show(styled(*pieces), to_stderr=to_stderr)


def show_answer(answer: Any) -> None:
    """Print an answer with its tabs, as it may be piped into a file."""
    print("\t".join(map(safe, as_text(answer).split("\t"))), flush=True)


def show_json(value: Any) -> None:
    print(_printable(value))


def show_json_list(items: Iterable[Any]) -> None:
    """Print a JSON list item by item, so that a long list is never held whole."""
    sys.stdout.write("[")
    try:
        for index, item in enumerate(items):
            sys.stdout.write(f",\n{_printable(item)}" if index else _printable(item))
    finally:
        print("]")


@contextmanager
def progress_bar(doing: str, total: int, *, wanted: bool = True) -> Iterator[Callable[[int], None]]:
    if not (wanted and sys.stderr.isatty()):
        yield lambda _: None
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(doing, total=total or None)
        yield lambda amount: bar.advance(task, amount)


def hint(message: str) -> None:
    say((message, "dim"), to_stderr=True)


def warn(message: str) -> None:
    say((message, "yellow"), to_stderr=True)


def complain(message: str) -> None:
    """Print an error. One that was raised in English is translated."""
    said = " ".join(error_words(message).split())
    say((_("error: "), "bold red"), said, to_stderr=True)


def exit_if_damaged(problems: Sequence[str]) -> None:
    """Name the damaged runs that a command left out, and exit with 2 if there are any."""
    for problem in problems:
        complain(problem)
    if problems:
        raise typer.Exit(2)


def show_table(columns: Sequence[str], rows: Sequence[Sequence[Piece]]) -> None:
    """Print a table. On a terminal, the widest columns are shortened until it fits."""
    table = [[_cell(piece) for piece in row] for row in ([(c, "bold") for c in columns], *rows)]
    widths = [max(cell_len(row[at].plain) for row in table) for at in range(len(columns))]
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - 2 * (len(columns) - 1)
        limit = min(max(widths), room)
        while limit > _NARROWEST_COLUMN and sum(min(width, limit) for width in widths) > room:
            limit -= 1
        widths = [min(width, limit) for width in widths]
    else:  # nothing is shortened, and one huge cell does not widen every row
        widths = [min(width, _WIDEST_PAGE) for width in widths]
    overflow: OverflowMethod = "ellipsis" if sys.stdout.isatty() else "ignore"
    lines = []
    for row in table:
        for cell, width in zip(row, widths, strict=True):
            cell.truncate(width, overflow=overflow)
            cell.pad_right(max(width - cell.cell_len, 0))
        lines.append(Text("  ").join(row))
        lines[-1].rstrip()
    show(Text("\n").join(lines))


def write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    except OSError as error:
        raise UsageError(
            english("error", "Cannot write {path}: {strerror}.", path=path, strerror=error.strerror)
        ) from None


@contextmanager
def interruptible(consequence: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        complain(_("Interrupted. {consequence}", consequence=consequence))
        raise typer.Exit(1) from None


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send whatever the user's code or its child processes print to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _printable(value: Any) -> str:
    text = dumps(value, spaced=True)
    utf8 = sys.stdout.encoding.lower().replace("-", "") == "utf8"
    return text if utf8 else json.dumps(json.loads(text))


def _cell(piece: Piece) -> Text:
    text, style = (piece, "") if isinstance(piece, str) else piece
    return Text(safe(text).replace("\n", "\\n"), style)
