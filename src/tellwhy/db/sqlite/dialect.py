"""The schema as SQLite takes it."""

import re
from collections.abc import Iterator

from tellwhy.db.schema import migrations


def statements(version: int = 0, until: int | None = None) -> Iterator[str]:
    """Those that bring a journal from that version to another, by default today's."""
    for statement in migrations(version, until):
        if replaced := re.match(r"CREATE OR REPLACE (VIEW \w+)", statement):
            yield f"DROP {replaced[1]}"
            statement = statement.replace(" OR REPLACE", "", 1)
        yield re.sub(r"json_text\(([\w.]+), ('[^']+')\)", _text, statement)


def _text(call: re.Match[str]) -> str:
    """Decoded, half a surrogate pair is invalid UTF-8 and NUL ends a text, so both stay escaped."""
    json, path = call.groups()
    unambiguous = rf"replace({json}, '\\', '\u005c')"
    escaped = rf"replace(replace({unambiguous}, '\ud', '\\ud'), '\u0000', '\\u0000')"
    return (
        f"CASE json_type({json}, {path}) WHEN 'text' THEN json_extract({escaped}, {path})"
        " WHEN 'true' THEN 'true' WHEN 'false' THEN 'false'"
        f" ELSE CAST(json_extract({json}, {path}) AS TEXT) END"
    )
