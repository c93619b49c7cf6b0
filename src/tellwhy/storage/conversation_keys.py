"""Give each conversation a random key, which its turns' facts hold in place of its name.

Only a table links a name's digest to its key, and erasing the conversation deletes that row. The
digest of a masked name needs `TELLWHY_VAULT_KEY`. Any other name is in its runs anyway, so every
process may find it.
"""

import hmac
import logging
import secrets
from collections.abc import Iterable
from hashlib import sha256

from tellwhy.errors import UsageError
from tellwhy.storage.db.connection import Connection
from tellwhy.storage.store import Store
from tellwhy.text.recorded import english

_FIND = "SELECT key, secret_id FROM conversation_keys WHERE digest IN (?, ?)"
_SAVE = """INSERT INTO conversation_keys VALUES (?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET digest = excluded.digest, secret_id = excluded.secret_id"""
_OTHER_SECRETS = """SELECT 1 FROM conversation_keys WHERE secret_id > '' AND secret_id < ?
    UNION ALL SELECT 1 FROM conversation_keys WHERE secret_id > ? LIMIT 1"""
_TURNS = """FROM events WHERE kind = 'run_started' AND json_extract(facts, '$.conversation') = ?"""
_FORGET = f"""DELETE FROM conversation_keys WHERE key = ?
    AND NOT EXISTS (SELECT 1 {_TURNS} AND body IS NOT NULL)
    AND NOT EXISTS (SELECT 1 FROM memories
        WHERE forgotten_at IS NULL AND source_run IN (SELECT run_id {_TURNS}))"""


def find(store: Store, name: str) -> str | None:
    """Return the key of the conversation with this name, if there is one."""
    if not store.exists():
        return None
    if key := _from_format_1(store, name):
        return key
    plain, keyed, secret_id = _digests(store, name)
    if rows := store.select(_FIND, plain, keyed):
        return str(rows[0][0])
    if store.select(_OTHER_SECRETS, secret_id, secret_id):
        _report_other_secret(secret_id)
    return None


def find_or_add(store: Store, name: str, *, masked: bool) -> str:
    """Return the key for a conversation's next turn. A masked name gets a keyed digest."""
    if key := _from_format_1(store, name):
        return key
    plain, keyed, secret_id = _digests(store, name)
    rows = store.select(_FIND, plain, keyed)
    if rows and (rows[0][1] or not (masked and secret_id)):
        return str(rows[0][0])
    with store.transaction() as connection:
        connection.lock(plain)
        key = _stored_or_new_key(connection, plain, keyed, secret_id)
        if masked and secret_id:
            connection.execute(_SAVE, (keyed, key, secret_id))
        else:
            insert = "INSERT INTO conversation_keys VALUES (?, ?, '') ON CONFLICT DO NOTHING"
            connection.execute(insert, (plain, key))
    return key


def forget(store: Store, keys: Iterable[str]) -> None:
    """Unlink from its name each of these conversations that has nothing left to erase."""
    with store.transaction(durable=True) as connection:
        connection.executemany(_FORGET, [(key, key, key) for key in sorted(keys)])


def _stored_or_new_key(connection: Connection, plain: str, keyed: str, secret_id: str) -> str:
    if rows := connection.select(_FIND, (plain, keyed)):
        return str(rows[0][0])
    if connection.select(_OTHER_SECRETS, (secret_id, secret_id)):
        _report_other_secret(secret_id)
    return secrets.token_hex(16)


def _from_format_1(store: Store, name: str) -> str | None:
    """Return the plain digest that format 1 took for a key, if a conversation has it."""
    key = sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    return key if store.conversation(key, 1) else None


def _digests(store: Store, name: str) -> tuple[str, str, str]:
    """Return a name's digest without and with the vault's phrase, and that phrase's id."""
    keys = store.vault.keys
    said = f"conversation {name}".encode(errors="surrogatepass")
    plain, keyed = (hmac.digest(key, said, "sha256").hex() for key in (keys[-1], keys[0]))
    secret_id = hmac.digest(keys[0], b"id", "sha256")[:8].hex() if len(keys) > 1 else ""
    return plain, keyed, secret_id


def _report_other_secret(secret_id: str) -> None:
    """Raise or warn: a name that was not found may be one that this process cannot read."""
    if not secret_id:
        raise UsageError(
            english(
                "error",
                "This journal has masked conversations that only TELLWHY_VAULT_KEY can find, "
                "and this may be one. Set it as in the other processes.",
            )
        )
    # No refusal, or a journal whose phrase was lost could never begin a conversation again.
    logging.getLogger("tellwhy").warning(
        "Masked conversations that began under another TELLWHY_VAULT_KEY cannot be found, and "
        "this may be one."
    )
