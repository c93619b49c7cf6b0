"""Copy a SQLite journal to a server, byte for byte, so that its chains and receipts still hold."""

from contextlib import closing
from pathlib import Path

from tellwhy.errors import JournalError, RunHeld, UsageError
from tellwhy.storage import leases, liveness, verification
from tellwhy.storage.db import pgvector
from tellwhy.storage.db.connection import Connection, Vector
from tellwhy.storage.db.database import own_connection, require_psycopg
from tellwhy.storage.db.location import Location, Server
from tellwhy.storage.db.migrations import names
from tellwhy.text.recorded import english


def copy_to_server(source: Location, target: Location) -> verification.Verification:
    """Copy a journal, all or nothing, and verify the copy. The source stays as it is."""
    if not (isinstance(source, Path) and isinstance(target, Server)):
        raise UsageError("migrate copies a SQLite file (--db) to a postgresql:// URL.")
    require_psycopg()
    from tellwhy.storage.db.postgres import connect

    if damage := verification.verify(source, None).damage:
        raise JournalError(
            english(
                "error",
                "Nothing was copied, since the journal is damaged. {message:damage}",
                message=damage[0].message,
            )
        )
    with own_connection(source) as old, closing(connect(target, create=True)) as new:
        old.snapshot()
        _check_no_run_is_held(old)
        receipt = verification.receipt(old)
        version = old.format()  # a read-only file was not upgraded
        uses_pgvector = pgvector.in_use(new)
        with new.bulk_load():
            for table in names("TABLE", version):
                rows = old.scan(f"SELECT * FROM {table}")
                if table == "memories" and uses_pgvector:
                    rows = ([*rest, Vector(data) if data else data] for *rest, data in rows)
                columns = old.select("SELECT name FROM pragma_table_info(?)", (table,))
                new.copy_rows(table, [row[0] for row in columns], rows)
    return verification.verify(target, receipt)


def _check_no_run_is_held(connection: Connection) -> None:
    for id, holder, expires in connection.select("SELECT run_id, holder, expires FROM leases"):
        if leases.is_held(holder, expires, connection.now()):
            raise RunHeld(
                english(
                    "error",
                    "Run {id} is at work in {holder:process}, so nothing was copied. Stop "
                    "whatever writes to the journal first.",
                    id=id,
                    holder=liveness.describe(holder),
                )
            )
