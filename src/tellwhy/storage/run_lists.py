"""Lists of runs, from their summaries."""

import csv
import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

from tellwhy.storage.rollups import OPEN
from tellwhy.storage.store import Store
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, encodable

PAGE = 50
_MAX_WORDS = 8
_ONLY = {
    "findings": "findings != ''",
    "blocked": "blocked > 0",
    "faults": "fault_step IS NOT NULL",
    "bad": "judged = 'bad'",
}
_COLUMNS = (
    *("id", "recorded_at", "agent", "status", "steps", "blocked", "failures", "findings"),
    *("seconds", "tokens", "cost", "request"),
)


def runs(
    store: Store, asked: Mapping[str, str], limit: int = PAGE
) -> tuple[list[Json], str | None]:
    """Return a page of runs, newest first, and where the next begins.

    A sub-agent's run is listed only if it is looked for.
    """
    terms: list[tuple[Any, ...]] = [
        (f"{key} = ?", _plain(asked[key])) for key in ("agent", "status") if asked.get(key)
    ]
    for word in _plain(asked.get("q", "")).casefold().split()[:_MAX_WORDS]:
        terms.append(
            ("(instr(words, ?) > 0 OR instr(id, ?) = 1 OR lower(agent) = ?)", word, word, word)
        )
    if asked.get("only") in _ONLY:
        terms.append((_ONLY[asked["only"]],))
    terms = terms or [("is_child = 0",)]
    if before := _plain(asked.get("before", "")):
        terms.append(("(recorded_at, id) < (?, ?)", *before.partition("~")[::2]))
    rows = store.select(
        f"SELECT * FROM summaries WHERE {' AND '.join(term[0] for term in terms)}"
        " ORDER BY recorded_at DESC, id DESC LIMIT ?",
        *(value for term in terms for value in term[1:]),
        limit + 1,
    )
    page = [dict(row) for row in rows[:limit]]
    return page, f"{page[-1]['recorded_at']}~{page[-1]['id']}" if len(rows) > limit else None


def waiting(store: Store) -> int:
    query = f"SELECT count(*) FROM summaries WHERE {OPEN} AND status = 'waiting' AND is_child = 0"
    return int(store.select(query)[0][0])


def fault_in(store: Store, run: Json) -> str | None:
    """Say what is wrong at a run's `fault_step`."""
    there = "WHERE run_id = ? AND step = ?"
    blamed = f"SELECT note FROM feedback {there} AND good = 0 ORDER BY judged_at DESC"
    found = f"SELECT message, evidence FROM findings {there}"
    place = run["id"], run["fault_step"]
    cause = store.select("SELECT cause FROM runs WHERE id = ?", run["id"])[0][0]
    said = [row[0] for row in store.select(blamed, *place)]
    for message, evidence in store.select(found, *place):
        # A finding that only quotes the run's cause says less than that does.
        if evidence and json.loads(evidence) != [clip(cause or "", 240)]:
            said.append(message)
    said.append(cause)
    return next(filter(None, said), None)


_OTHER_TURNS = """SELECT count(*), max(changed_at) FROM summaries WHERE id IN (
    SELECT run_id FROM events WHERE kind = 'run_started' AND json_extract(facts, '$.conversation') =
    (SELECT json_extract(facts, '$.conversation') FROM events WHERE run_id = ? AND seq = 1))"""


def change_marker(store: Store, run_id: str | None) -> str:
    """Return a text that changes whenever the page of a run, or of all runs, would."""
    if not run_id:
        return str(store.select("SELECT max(changed_at) FROM summaries")[0][0])
    query = "SELECT max(seq) FROM events WHERE run_id = ?"
    children = store.select(f"SELECT id FROM summaries WHERE parent_id = ? AND {OPEN}", run_id)
    return "-".join(
        [
            str(store.select(query, run_id)[0][0]),
            *map(str, store.select(_OTHER_TURNS, run_id)[0]),
            *(change_marker(store, row[0]) for row in children),
        ]
    )


def as_csv(rows: Iterable[Json]) -> bytes:
    """Write runs as CSV, with a BOM, or Excel would not read Chinese."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerows([_COLUMNS, *([_cell(row[name]) for name in _COLUMNS] for row in rows)])
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _cell(value: Any) -> Any:
    """Escape a text that a spreadsheet would run as a formula."""
    formula = isinstance(value, str) and value.lstrip().startswith((*"=+-@＝＋－＠",))
    return f"'{value}" if formula else value


def _plain(text: str) -> str:
    return encodable(text).replace("\0", " ")[:500]
