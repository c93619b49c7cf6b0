"""Entities: the values of their attributes, each with the memory that holds it, and its history."""

from collections.abc import Iterable
from typing import NamedTuple, get_args

from tellwhy.events.memories import Trust
from tellwhy.provenance.normalize import normalize
from tellwhy.storage.db.connection import Connection
from tellwhy.storage.db.database import Database
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, encodable

_TRUST = get_args(Trust)
_MOST = 500  # values that are read of one entity, the newest
_COLUMNS = """v.entity, v.attribute, v.value, v.value_key, v.adds, v.memory_id AS memory, v.trust,
    v.source_run, v.source_step, v.created_at, m.superseded_by"""


class Value(NamedTuple):
    """One that `adds` stands beside the earlier ones, as things that were tried do."""

    entity: str
    attribute: str
    value: str
    adds: bool = False
    trust: Trust | None = None  # unless its memory's
    step: int | None = None


def key_of(name: str) -> str:
    return _storable(normalize(name), 120).removeprefix("#")


def add_values(connection: Connection, memory: Json, values: Iterable[Value]) -> None:
    rows = [
        (
            *(memory["id"], memory["created_at"], place, memory["scope"]),
            *(_storable(one.entity, 120), key_of(one.entity), key_of(one.attribute)),
            *(_storable(one.value, 400), key_of(one.value), int(one.adds)),
            *(
                one.trust or memory["trust"],
                memory["source_run"],
                one.step or memory["source_step"],
            ),
        )
        for place, one in enumerate(values)
    ]
    if rows:
        marks = ", ".join("?" * len(rows[0]))
        connection.executemany(f"INSERT INTO entity_values VALUES ({marks})", rows)


def describe(database: Database, scope: str, name: str) -> Json:
    """Return an entity's attributes, each with its values newest first, and who names it."""
    attributes: dict[str, list[Json]] = {}
    for row in _rows(database, scope, "entity_key", name):
        history = attributes.setdefault(row["attribute"], [])
        if history and key_of(history[-1]["value"]) == row["value_key"] and history[-1]["current"]:
            continue  # it was only seen again
        trust = _TRUST.index(row["trust"])
        replaced = not row["adds"] and any(_TRUST.index(one["trust"]) >= trust for one in history)
        related = _rows(database, scope, "entity_key", row["value"], most=1)
        history.append(_shown(row, current=not (replaced or row["superseded_by"])))
        history[-1]["is_entity"] = bool(related)
    naming = {
        (row["entity"], row["attribute"]): row
        for row in reversed(_rows(database, scope, "value_key", name))
    }
    named_by = [
        {"entity": entity, "attribute": attribute, **_shown(row, current=not row["superseded_by"])}
        for (entity, attribute), row in naming.items()
    ]
    return {"name": name, "attributes": attributes, "named_by": named_by}


def _rows(database: Database, scope: str, column: str, name: str, most: int = _MOST) -> list[Json]:
    query = f"""SELECT {_COLUMNS} FROM entity_values v JOIN memories m ON m.id = v.memory_id
        WHERE v.scope = ? AND v.{column} = ? ORDER BY v.created_at DESC, v.place DESC LIMIT ?"""
    return [*map(dict, database.select(query, scope, key_of(name), most))]


def _shown(row: Json, *, current: bool) -> Json:
    names = ("value", "memory", "trust", "source_run", "source_step", "created_at")
    return {name: row[name] for name in names} | {"current": current}


def _storable(text: str, length: int) -> str:
    return clip(encodable(text).replace("\0", "\ufffd"), length)
