"""Lists of runs and of conversations, from their summaries."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from tellwhy.events.state import total
from tellwhy.storage import team_findings
from tellwhy.storage.rollups import OPEN, Summary
from tellwhy.storage.run_filters import chosen, plain
from tellwhy.storage.store import Store
from tellwhy.storage.text_search import Condition
from tellwhy.text.json_text import Json, as_text

PAGE = 50
_BATCH = 500  # ids in one query
_COLUMNS = ", ".join(name for name in Summary._fields if name != "words")
_FIGURES = ("steps", "seconds", "cost")
_ORDERS = {  # of runs, and of conversations
    "": ("recorded_at DESC, id DESC", "max(recorded_at) DESC"),
    "oldest": ("recorded_at, id", "min(recorded_at)"),
} | {
    name: (f"coalesce({name}, -1) DESC, id", f"coalesce(sum({name}), -1) DESC") for name in _FIGURES
}
_OTHER_TURNS = """SELECT count(*), max(changed_at) FROM summaries WHERE id IN (
    SELECT run_id FROM events WHERE kind = 'run_started' AND json_extract(facts, '$.conversation') =
    (SELECT json_extract(facts, '$.conversation') FROM events WHERE run_id = ? AND seq = 1))"""


def runs(
    store: Store, asked: Mapping[str, str], limit: int = PAGE, among: Condition | None = None
) -> tuple[list[Json], str | None]:
    """Return a page of the runs that were asked for, and the `before` of the next.

    A run has the findings of those that worked for it too.
    """
    where, sort, before = chosen(asked, among), _sort(asked), plain(asked.get("before", ""))
    if before and not sort:  # a cursor and not an offset, since new runs push the others down
        recorded_at, _, id = before.partition("~")
        where = Condition.all(where, Condition("(recorded_at, id) < (?, ?)", (recorded_at, id)))
    offset = _offset(asked) if sort else 0
    query = f"SELECT {_COLUMNS} FROM summaries WHERE {where.sql} ORDER BY {_ORDERS[sort][0]}"
    rows = store.select(f"{query} LIMIT ? OFFSET ?", *where.values, limit + 1, offset)
    page = _with_teams(store, [dict(row) for row in rows[:limit]])
    if len(rows) <= limit:
        return page, None
    return page, str(offset + limit) if sort else f"{page[-1]['recorded_at']}~{page[-1]['id']}"


def conversations(
    store: Store, asked: Mapping[str, str], among: Condition | None
) -> tuple[list[Json], str | None]:
    """As `runs`, with a row for each whole conversation of which a turn was asked for."""
    where, offset = chosen(asked, among), _offset(asked)
    if where != chosen({}):
        where = Condition(
            f"thread IN (SELECT thread FROM summaries WHERE {where.sql})", where.values
        )
    query = f"""SELECT thread FROM summaries WHERE {where.sql} AND thread IS NOT NULL
        GROUP BY thread ORDER BY {_ORDERS[_sort(asked)][1]}, thread LIMIT ? OFFSET ?"""
    threads = [row[0] for row in store.select(query, *where.values, PAGE + 1, offset)]
    turns: dict[str, list[Json]] = {thread: [] for thread in threads[:PAGE]}
    own = Condition.among("thread", [*turns])
    query = f"SELECT {_COLUMNS} FROM summaries WHERE {own.sql} ORDER BY recorded_at"
    for turn in _with_teams(store, [dict(row) for row in store.select(query, *own.values)]):
        turns[turn["thread"]].append(turn)
    following = str(offset + PAGE) if threads[PAGE:] else None
    return [*map(_merged, filter(None, turns.values()))], following


def how_many(
    store: Store, asked: Mapping[str, str], among: Condition | None, *, of_conversations: bool
) -> int:
    where, what = chosen(asked, among), "DISTINCT thread" if of_conversations else "*"
    query = f"SELECT count({what}) FROM summaries WHERE {where.sql}"
    return int(store.select(query, *where.values)[0][0])


def with_names(store: Store, rows: list[Json]) -> list[Json]:
    """Add each run's `user`, `conversation` and `turn`, as its first event has them."""
    names = defaultdict[str, Json](lambda: dict.fromkeys(("user", "conversation", "turn")))
    for ids in _batches([row["id"] for row in rows]):
        own = Condition.among("run_id", ids)
        query = f"SELECT run_id, facts, body FROM events WHERE {own.sql} AND seq = 1"
        for id, facts, body in store.select(query, *own.values):
            with suppress(ValueError, TypeError, AttributeError):  # a damaged run is still listed
                names[id]["turn"], said = json.loads(facts).get("turn"), json.loads(body or "{}")
                user = said.get("user", {}).get("id")
                names[id]["user"] = None if user is None else as_text(user)
                names[id]["conversation"] = said.get("conversation")
    return [row | names[row["id"]] for row in rows]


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


def _with_teams(store: Store, rows: list[Json]) -> list[Json]:
    """Add the findings below each run. With no fault of its own, it has the first of those."""
    by_id = {row["id"]: row for row in rows}
    for ids in _batches([*by_id]):
        for id, flagged in team_findings.below(store, ids).items():
            row, first = by_id[id], flagged[0]
            row["findings"] = " ".join([*row["findings"].split(), *(f.findings for f in flagged)])
            if row["fault_step"] is None:
                row["fault_step"] = first.top_step or row["steps"]
                row["fault_below"] = {"id": first.id, "fault_step": first.fault_step}
    return rows


def _merged(turns: list[Json]) -> Json:
    """Sum a conversation up, under the id of its last turn and with its first request."""
    judged = {turn["judged"] for turn in turns}
    waits = any(turn["status"] == "waiting" for turn in turns)  # a later turn may overtake it
    return turns[-1] | {
        **{name: total([turn[name] for turn in turns]) for name in (*_FIGURES, "blocked")},
        "request": next((turn["request"] for turn in turns if turn["request"]), ""),
        "status": "waiting" if waits else turns[-1]["status"],
        "findings": " ".join(turn["findings"] for turn in turns),
        "judged": next((word for word in ("bad", "good") if word in judged), None),
    }


def _batches(ids: list[str]) -> Iterator[list[str]]:
    return (ids[at : at + _BATCH] for at in range(0, len(ids), _BATCH))


def _sort(asked: Mapping[str, str]) -> str:
    return sort if (sort := asked.get("sort", "")) in _ORDERS else ""


def _offset(asked: Mapping[str, str]) -> int:
    before = asked.get("before", "")
    return int(before) if before.isdecimal() and len(before) < 10 else 0
