"""Find the runs of a user or of a conversation, by an index.

A user's index is on the body of a run's first event, so erasing that takes the entry with it.
"""

import hmac
from collections.abc import Iterator
from itertools import islice
from typing import get_args

from tellwhy.errors import UsageError
from tellwhy.events.kinds import Status
from tellwhy.storage import conversation_keys
from tellwhy.storage.store import Store
from tellwhy.storage.text_search import NONE, Condition
from tellwhy.text.display import checked_name
from tellwhy.text.json_text import Json
from tellwhy.text.placeholders import PLACEHOLDER, unmasked_text

# Spelt as in the indexes user_runs and masked_users.
_USER = """CASE WHEN json_valid(body) THEN substr(coalesce(
    json_extract(body, '$.user_key'), json_extract(body, '$.user.id')), 1, 513) END"""
_STARTS = "FROM events WHERE kind = 'run_started' AND json_extract(facts, '$.parent_step') IS NULL"
_TURNS = f"{_STARTS} AND json_extract(facts, '$.conversation') = ? AND body IS NOT NULL"
_MASKED = f"SELECT time, run_id, {_USER} {_STARTS} AND instr({_USER}, '[') > 0 AND time > ''"
_CHOSEN = "(SELECT 1 FROM runs WHERE id = events.run_id AND {} = ?)"


def user_key(store: Store, user: Json, *, masked: bool) -> str | None:
    """Return what the index holds for a user whose id it cannot take as it is recorded."""
    id = user.get("id")
    if type(id) not in (str, int):
        return None
    if masked:
        return _digest(store.vault.keys[0], str(id))
    return None if isinstance(id, str) else str(id)  # SQLite rounds a number of over 64 bits


def search(
    store: Store,
    limit: int,
    *,
    user: object = None,
    conversation: object = None,
    agent: str | None = None,
    status: str | None = None,
) -> list[str]:
    """Return the ids of the runs that match all that is given, newest first."""
    name = None if conversation is None else checked_name(conversation, "conversation")
    id = None if user is None else checked_name(user, "user")
    if status not in (None, *get_args(Status)):
        raise UsageError(f"status is one of {', '.join(get_args(Status))}, not {status!r}.")
    if type(limit) is not int or not 0 < limit < 2**31:
        raise UsageError(f"limit is a number of runs, such as 50, not {limit!r}.")
    only = {"agent": None if agent is None else checked_name(agent, "agent"), "status": status}
    if not store.exists():
        return []
    if name is not None:
        return [*islice(_turns(store, name, id, limit, only), limit)]
    if id is not None:
        return _runs_of(store, id, limit, only)
    return [row["id"] for row in store.runs(limit, agent, status)]


def of_user(store: Store, id: str) -> Condition:
    """Return what chooses a user's runs among the summaries."""
    keys = Condition.among(_USER, _keys(store, id))
    masked = Condition.among("id", [run_id for _, run_id in _masked_runs(store, id, {})])
    own = Condition(f"id IN (SELECT run_id {_STARTS} AND {keys.sql})", keys.values)
    return Condition.any(own, masked)


def of_conversation(store: Store, name: str) -> Condition:
    """Return what chooses a conversation's turns among the summaries."""
    key = conversation_keys.find(store, name)
    return Condition(f"id IN (SELECT run_id {_TURNS})", (key,)) if key else NONE


def _turns(store: Store, name: str, id: str | None, limit: int, only: Json) -> Iterator[str]:
    if not (key := conversation_keys.find(store, name)):
        return
    filters, values = _filters(only)
    query = f"SELECT run_id, {_USER} {_TURNS}{filters} ORDER BY json_extract(facts, '$.turn') DESC"
    keys = [] if id is None else _keys(store, id)
    # Several users may share a conversation, so a page of its turns may hold none of this one's.
    offset = 0
    while rows := store.select(f"{query} LIMIT ? OFFSET ?", key, *values, limit + offset, offset):
        for run_id, indexed in rows:
            if id is None or indexed in keys or _unmasked(store, run_id, indexed) == id:
                yield run_id
        offset += len(rows)


def _runs_of(store: Store, id: str, limit: int, only: Json) -> list[str]:
    filters, values = _filters(only)
    query = f"SELECT time, run_id {_STARTS} AND {_USER} = ?{filters} ORDER BY time DESC LIMIT ?"
    found = {
        (time, run_id)
        for key in _keys(store, id)
        for time, run_id in store.select(query, key, *values, limit)
    }
    found.update(_masked_runs(store, id, only))
    return [run_id for _, run_id in sorted(found, reverse=True)[:limit]]


def _masked_runs(store: Store, id: str, only: Json) -> Iterator[tuple[str, str]]:
    """Format 1 has no key for a masked id, and two people's placeholders may be the same."""
    filters, values = _filters(only)
    for time, run_id, indexed in store.select(_MASKED + filters, *values):
        if _unmasked(store, run_id, indexed) == id:
            yield time, run_id


def _filters(columns: Json) -> tuple[str, list[str]]:
    """Return the conditions on these columns of the view `runs`, and their values."""
    given = {name: value for name, value in columns.items() if value is not None}
    return "".join(f" AND EXISTS {_CHOSEN.format(name)}" for name in given), [*given.values()]


def _keys(store: Store, id: str) -> list[str]:
    """List what the index may hold for a user. A placeholder is nobody's id."""
    plain = [] if PLACEHOLDER.search(id) else [id]
    has_vault = store.select("SELECT 1 FROM settings WHERE name = 'vault'")  # or it would be made
    if not has_vault:
        return plain
    return plain + [_digest(key, id) for key in store.vault.keys]


def _unmasked(store: Store, run_id: str, indexed: str | None) -> str | None:
    if indexed and PLACEHOLDER.search(indexed):
        return unmasked_text(indexed, store.vault.originals(run_id))
    return indexed


def _digest(key: bytes, id: str) -> str:
    return hmac.digest(key, f"user {id}".encode(errors="surrogatepass"), "sha256").hex()
