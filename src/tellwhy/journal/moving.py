"""Copy a SQLite journal to a server, byte for byte, so that its chains and receipts still hold."""

from contextlib import closing
from pathlib import Path

from tellwhy.core.errors import JournalError, RunHeld, UsageError
from tellwhy.db import pgvector
from tellwhy.db.connection import Connection, Vector
from tellwhy.db.database import postgres_installed, reading
from tellwhy.db.location import Location, Server
from tellwhy.db.schema import names
from tellwhy.journal import holders, leases, proof


def move(source: Location, target: Location) -> proof.Verification:
    """All or nothing. The source stays as it is."""
    if not (isinstance(source, Path) and isinstance(target, Server)):
        raise UsageError("migrate copies a SQLite file (--db) to a postgresql:// URL.")
    postgres_installed()
    from tellwhy.db.postgres.opening import connect

    for damage in proof.verify(source, None).damage:
        raise JournalError(f"Nothing was copied, since the journal is damaged. {damage.message}")
    with reading(source) as old, closing(connect(target, create=True)) as new:
        old.snapshot()
        _check_at_rest(old)
        receipt = proof.receipt(old)
        version = old.select("PRAGMA user_version")[0][0]  # a read-only file was not upgraded
        uses_pgvector = pgvector.in_use(new)
        with new.filling():
            for table in names("TABLE", version):
                rows = old.scan(f"SELECT * FROM {table}")
                if table == "memories" and uses_pgvector:
                    rows = ([*others, vector and Vector(vector)] for *others, vector in rows)
                new.fill(table, rows)
    return proof.verify(target, receipt)


def _check_at_rest(connection: Connection) -> None:
    for id, holder, expires in connection.select("SELECT run_id, holder, expires FROM leases"):
        if leases.is_held(holder, expires, connection.now()):
            raise RunHeld(
                f"Run {id} is at work in {holders.describe(holder)}, so nothing was copied. "
                "Stop whatever writes to the journal first."
            )
