"""The tables and views. Each file in `formats` upgrades the format before it to its own.

A released file never changes. `json_text` gives a string as text, and anything else as JSON.
SQLite uses a partial index only for a condition that is spelt as the index's is.
"""

import re
from collections.abc import Iterator
from pathlib import Path

_FORMAT = 2


def _statements(version: int) -> list[str]:
    text = (Path(__file__).parent / f"formats/{version}.sql").read_text("utf-8")
    return [one.strip() for one in re.sub(r"(?m)^--.*", "", text).split(";")[:-1]]


MIGRATIONS = [_statements(version) for version in range(1, _FORMAT + 1)]


def migrations(version: int = 0, until: int | None = None) -> Iterator[str]:
    """Yield the statements that upgrade a journal from `version`, by default to today's."""
    return (statement for migration in MIGRATIONS[version:until] for statement in migration)


def names(kind: str, version: int | None = None) -> list[str]:
    """Return the name of every TABLE, INDEX or VIEW of a format, by default today's."""
    found = (re.match(rf"CREATE (?:UNIQUE )?{kind} (\w+)", one) for one in migrations(0, version))
    return [*dict.fromkeys(match[1] for match in found if match)]
