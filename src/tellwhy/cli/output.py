"""What every command shares: its options, and how it writes."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Annotated, Any

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import dumps
from tellwhy.explain.page import Piece, safe, styled

Db = Annotated[
    str | None,
    typer.Option(
        "--db", metavar="PATH_OR_URL", help="The journal. Default: TELLWHY_DB, else tellwhy.db."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
RunName = Annotated[str, typer.Argument(help="A run's id, the start of one, or `last`.")]
Target = Annotated[
    str, typer.Argument(help="file.py:name, module:name, a workflow.yaml or a bundled example.")
]

Since = Annotated[
    str | None, typer.Option(metavar="WHEN", help="A span such as 12h or 7d, or a date.")
]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_SPAN = re.compile(r"(\d{1,5}(?:\.\d+)?) ?([smhdw])")
_WIDEST_PAGE = 100
_NARROWEST_COLUMN = 12


def moment(text: str | None) -> datetime | None:
    if not text:
        return None
    try:
        if _SPAN.fullmatch(text.strip().lower()):
            return datetime.now().astimezone() - span(text, "--since")
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise UsageError(f"--since is like 30m, 12h, 7d or 2026-03-01, not {text!r}.") from None


def span(text: str, option: str) -> timedelta:
    if not (match := _SPAN.fullmatch(text.strip().lower())):
        raise UsageError(f"{option} is like 30s, 12h or 7d, not {text!r}.")
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def json_option(text: str, option: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise UsageError(f"""{option} is JSON, such as '"sent"' or '{{"id": 7}}'.""") from None


def page_width() -> int:
    return min(shutil.get_terminal_size((_WIDEST_PAGE, 0)).columns, _WIDEST_PAGE)


def show(text: Text, *, end: str = "\n", to_stderr: bool = False) -> None:
    Console(stderr=to_stderr).print(text, end=end, soft_wrap=True)


def show_json(value: Any) -> None:
    print(_printable(value))


def show_json_list(items: Iterable[Any]) -> None:
    """Item by item, so that a long list is never held whole."""
    sys.stdout.write("[")
    try:
        for index, item in enumerate(items):
            sys.stdout.write(",\n" * bool(index) + _printable(item))
    finally:
        print("]")


@contextmanager
def progress_bar(doing: str, total: int, *, wanted: bool = True) -> Iterator[Callable[[int], None]]:
    if not (wanted and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(doing, total=total or None)
        yield lambda amount: bar.advance(task, amount)


def complain(message: str) -> None:
    show(styled(("error: ", "bold red"), " ".join(message.split())), to_stderr=True)


def show_table(columns: Sequence[str], rows: Sequence[Sequence[Piece]]) -> None:
    """One line a row. On a terminal, the widest columns are shortened until it fits."""
    table = [[_cell(piece) for piece in row] for row in ([(c, "bold") for c in columns], *rows)]
    widths = [max(cell_len(row[at].plain) for row in table) for at in range(len(columns))]
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - 2 * (len(columns) - 1)
        limit = min(max(widths), room)
        while limit > _NARROWEST_COLUMN and sum(min(width, limit) for width in widths) > room:
            limit -= 1
        widths = [min(width, limit) for width in widths]
    lines = []
    for row in table:
        for cell, width in zip(row, widths, strict=True):
            cell.truncate(width, overflow="ellipsis", pad=cell is not row[-1])
        lines.append(Text("  ").join(row))
        lines[-1].rstrip()
    show(Text("\n").join(lines))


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
