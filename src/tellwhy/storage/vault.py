"""The originals of masked values, encrypted, beside the chain and not in it.

The key comes from `TELLWHY_VAULT_KEY` and a salt in the journal. Without that variable, whoever has
the database has the key.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache

from tellwhy.storage.db.database import Database

_NONCE = 12  # bytes


class Vault:
    def __init__(self, database: Database) -> None:
        self._database = database

    @property
    def secret(self) -> bytes:
        """The key for making placeholders, which are then the same in every run."""
        return hashlib.sha256(b"placeholders" + self.keys[0]).digest()

    @property
    def shared_secret(self) -> bytes:
        """A key that every process has, whatever its environment."""
        return self._salt

    def encrypt(
        self, run_id: str, originals: Iterable[tuple[str, str]]
    ) -> list[tuple[object, ...]]:
        """Encrypt a run's originals, and return them as rows for the table."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        rows: list[tuple[object, ...]] = []
        for name, original in originals:
            nonce, data = os.urandom(_NONCE), original.encode(errors="surrogatepass")
            rows.append(
                (run_id, name, nonce + AESGCM(self.keys[0]).encrypt(nonce, data, name.encode()))
            )
        return rows

    def originals(self, run_id: str) -> dict[str, str]:
        """Return a run's originals by placeholder, as far as today's keys decrypt them."""
        opened = {name: self._decrypt(name, sealed) for name, sealed in self._rows(run_id)}
        return {name: original for name, original in opened.items() if original is not None}

    def placeholders(self, run_id: str) -> list[str]:
        return [name for name, _ in self._rows(run_id)]

    def _rows(self, run_id: str) -> list[tuple[str, bytes]]:
        query = "SELECT placeholder, sealed FROM vault WHERE run_id = ?"
        return [(row[0], row[1]) for row in self._database.select(query, run_id)]

    def _decrypt(self, name: str, sealed: bytes) -> str | None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        for key in self.keys:
            with suppress(InvalidTag, ValueError):
                data = AESGCM(key).decrypt(sealed[:_NONCE], sealed[_NONCE:], name.encode())
                return data.decode(errors="surrogatepass")
        return None

    @property
    def keys(self) -> list[bytes]:
        """Today's key, and then the one from before the variable was set."""
        phrase = os.environ.get("TELLWHY_VAULT_KEY", "").strip()
        return [_derive_key(phrase, self._salt), self._salt] if phrase else [self._salt]

    @cached_property
    def _salt(self) -> bytes:
        return bytes.fromhex(self._database.setting("vault", default=os.urandom(32).hex()))


@lru_cache(8)
def _derive_key(phrase: str, salt: bytes) -> bytes:
    return hashlib.scrypt(os.fsencode(phrase), salt=salt, n=2**14, r=8, p=1, dklen=32)
