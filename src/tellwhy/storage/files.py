"""Images and PDFs. Each is kept once, by its digest, for as long as any run uses it."""

import hashlib
from collections.abc import Iterable, Iterator

from tellwhy.errors import RunDamaged
from tellwhy.events.messages import Attachment
from tellwhy.storage.db.connection import Connection
from tellwhy.storage.db.database import Database
from tellwhy.storage.db.migrations import names
from tellwhy.text.recorded import english

_UNUSED = """DELETE FROM files WHERE digest = :digest
    AND NOT EXISTS (SELECT 1 FROM file_uses WHERE digest = :digest)"""


def add(connection: Connection, run_id: str, files: Iterable[Attachment]) -> None:
    """Note that a run uses these files. One that has no `data` is kept already."""
    for file in sorted(files, key=lambda one: one.digest):
        connection.lock(file.digest)
        if file.data is not None:
            query = "INSERT INTO files VALUES (?, ?) ON CONFLICT DO NOTHING"
            connection.execute(query, (file.digest, file.data))
        query = "INSERT INTO file_uses VALUES (?, ?) ON CONFLICT DO NOTHING"
        connection.execute(query, (run_id, file.digest))


def drop(connection: Connection, run_id: str) -> None:
    """Delete a run's files, but for those that another run uses too."""
    query = "SELECT digest FROM file_uses WHERE run_id = ? ORDER BY digest"
    for (digest,) in map(tuple, connection.select(query, (run_id,))):
        connection.lock(digest)
        query = "DELETE FROM file_uses WHERE run_id = ? AND digest = ?"
        connection.execute(query, (run_id, digest))
        connection.execute(_UNUSED, {"digest": digest})


def read(database: Database, digest: str) -> bytes:
    rows = database.select("SELECT data FROM files WHERE digest = ?", digest)
    if not (rows and _is_intact(digest, rows[0][0])):
        raise RunDamaged(
            english(
                "error",
                "The file {digest} is missing or changed. Restore a backup.",
                digest=digest[:12],
            )
        )
    return bytes(rows[0][0])


def damage(connection: Connection) -> Iterator[tuple[str, str]]:
    """For each file that is missing or changed, yield one run that uses it, and its digest."""
    if "file_uses" not in names("TABLE", connection.format()):  # a read-only file is not upgraded
        return
    uses = connection.select("SELECT digest, min(run_id) FROM file_uses GROUP BY digest")
    for digest, run_id in map(tuple, uses):
        rows = connection.select("SELECT data FROM files WHERE digest = ?", (digest,))
        if not (rows and _is_intact(digest, rows[0][0])):
            yield run_id, digest


def _is_intact(digest: str, data: object) -> bool:
    return isinstance(data, bytes | memoryview) and hashlib.sha256(data).hexdigest() == digest
