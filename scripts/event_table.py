"""Write the table of event kinds in docs/journal.md from their declarations: `make docs`."""

import re
from pathlib import Path

from tellwhy.events import kinds  # noqa: F401  (declares them)
from tellwhy.events.event import KINDS, BaseEvent

PAGE = Path(__file__).parents[1] / "docs/journal.md"
HEADING = "| Kind | Meaning | Facts | Body |\n| --- | --- | --- | --- |\n"


def updated(page: str) -> str:
    """Return the page with its table made anew."""
    before, after = page.split(HEADING)
    rows = (
        f"| `{name}` | {kind.__doc__} | {_keys(kind, 'facts')} | {_keys(kind, 'body')} |\n"
        for name, kind in KINDS.items()
    )
    return before + HEADING + "".join(rows) + re.sub(r"\A(\|.*\n)*", "", after)


def _keys(kind: type[BaseEvent], part: str) -> str:
    return ", ".join(
        f"`{field.key}` ({field.about})" if field.about else f"`{field.key}`"
        for field in kind.fields.values()
        if field.part == part
    )


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
