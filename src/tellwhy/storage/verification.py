"""Show that a journal is as it was written.

A chain shows a changed, added or missing event. It cannot show a cut tail, a deleted run, or a
chain that was rebuilt whole. A receipt, kept where the database's writers cannot reach, can.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.event import timestamp
from tellwhy.storage import files
from tellwhy.storage.db.connection import Connection, Unreadable
from tellwhy.storage.db.database import own_connection
from tellwhy.storage.db.location import Location
from tellwhy.storage.hash_chain import COLUMNS, Row, first_damage, unpack
from tellwhy.text.display import count
from tellwhy.text.files import read_text
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

_FORMAT = "tellwhy receipt 1"
_HEADS = """SELECT run_id, seq, hash FROM events WHERE (run_id, seq) IN (
    SELECT run_id, max(seq) FROM events GROUP BY run_id)
    AND run_id NOT IN (SELECT run_id FROM trace_runs) ORDER BY run_id"""


@dataclass(frozen=True, slots=True)
class Damage:
    """`run_id` and `seq` name a run's first damaged event; both are None for the file itself."""

    run_id: str | None
    seq: int | None
    message: str


@dataclass(frozen=True, slots=True)
class Verification:
    runs: int
    events: int
    covered: int  # the events that the receipt vouches for
    damage: list[Damage]

    @property
    def ok(self) -> bool:
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok


def receipt(connection: Connection) -> Json:
    """Return a receipt: each run's last hash so far, and nothing that anyone said.

    A trace that is still being received may yet be replaced by a fuller one, and is left out.
    """
    runs = {id: {"seq": seq, "hash": _hex(head)} for id, seq, head in connection.select(_HEADS)}
    return {"format": _FORMAT, "taken_at": timestamp(), "runs": runs}


def read_receipt(path: Path) -> Json:
    try:
        found: Json = json.loads(read_text(path, "receipt", most_megabytes=1024))
    except (json.JSONDecodeError, RecursionError):
        raise UsageError(
            english(
                "error", "{path} is not a whole receipt. `tellwhy receipt` makes one.", path=path
            )
        ) from None
    return found or {}


def verify(location: Location, against: Mapping[str, Any] | None) -> Verification:
    """Check the schema and every run's hash chain, and the chains against a receipt if given."""
    heads = {} if against is None else _receipt_heads(against)
    covered = sum(seq for seq, _ in heads.values())
    runs, events, damage = 0, 0, list[Damage]()
    try:
        with own_connection(location) as connection:
            connection.snapshot()  # while runs go on
            # An edited view would show what the events do not say, and a trigger could drop one.
            damage += (Damage(None, None, problem) for problem in connection.schema_damage())
            stored = connection.scan(f"SELECT {COLUMNS} FROM events ORDER BY run_id, seq")
            for run_id, group in groupby(map(Row._make, stored), lambda row: row.run_id):
                rows = unpack(list(group))
                runs, events = runs + 1, events + len(rows)
                found = first_damage(rows) or _damage_against(rows, heads.get(run_id))
                heads.pop(run_id, None)
                if found:
                    damage.append(_in_run(str(run_id), *found))
            damage += (
                _in_run(run_id, 1, NP_("fault", "is missing, with the whole run"))
                for run_id in heads
            )
            for id, digest in files.damage(connection):
                problem = english(
                    "damage",
                    "Run {id}: its file {digest} is missing or has been changed.",
                    id=id,
                    digest=digest[:12],
                )
                damage.append(Damage(id, None, problem))
    except Unreadable as error:
        damage.append(
            Damage(
                None,
                None,
                english("damage", "The journal cannot be read: {problem}.", problem=error.problem),
            )
        )
    return Verification(runs, events, covered, damage)


def _receipt_heads(against: Any) -> dict[str, tuple[int, bytes]]:
    try:
        heads = {
            run_id: (head["seq"], head["hash"].lower()) for run_id, head in against["runs"].items()
        }
        whole = against["format"] == _FORMAT and all(
            type(seq) is int and seq > 0 and re.fullmatch("[0-9a-f]{64}", head)
            for seq, head in heads.values()
        )
    except (AttributeError, KeyError, TypeError):
        whole = False
    if not whole:
        raise UsageError(
            english(
                "error", "That is not a receipt. Give what `tellwhy receipt` printed, unchanged."
            )
        )
    return {run_id: (seq, bytes.fromhex(head)) for run_id, (seq, head) in heads.items()}


def _damage_against(rows: list[Row], head: tuple[int, bytes] | None) -> tuple[int, str] | None:
    if head is None:
        return None
    seq, link = head
    if seq > len(rows):
        return len(rows) + 1, english(
            "fault",
            "is missing: the run had {events:count}, and its tail was cut",
            events=count(seq, "event"),
        )
    if rows[seq - 1].hash != link:
        return seq, NP_("fault", "differs from the receipt: it or an earlier one was rewritten")
    return None


def _in_run(run_id: str, seq: int, problem: str) -> Damage:
    return Damage(
        run_id,
        seq,
        english(
            "damage",
            "Run {run_id}: event {seq:d} {problem:fault}.",
            run_id=run_id,
            seq=seq,
            problem=problem,
        ),
    )


def _hex(link: object) -> str:
    return (link if isinstance(link, bytes) else str(link).encode(errors="replace")).hex()
