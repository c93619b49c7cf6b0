"""Read the journal as any SQL client would."""

import gzip
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
from psycopg.types.numeric import FloatLoader

from support import servers
from tellwhy import Journal
from tellwhy.storage.hash_chain import decode_rows


def sql(query, *parameters, db=None):
    db = str(db or os.environ.get("TELLWHY_DB", "tellwhy.db"))
    if not db.startswith("postgresql://"):
        with closing(sqlite3.connect(db)) as connection, connection:
            return connection.execute(query, parameters).fetchall()
    with psycopg.connect(db) as connection:
        connection.adapters.register_loader("numeric", FloatLoader)
        cursor = connection.execute(query.replace("?", "%s"), parameters or None)
        return cursor.fetchall() if cursor.description else []


def restore(stem, database):
    """Make a stored journal the test's own."""
    if database == "sqlite":
        Path("tellwhy.db").write_bytes(gzip.decompress(Path(f"{stem}.db.gz").read_bytes()))
    else:
        dump = gzip.decompress(Path(f"{stem}.sql.gz").read_bytes())
        servers.restore(dump, os.environ["TELLWHY_DB"])


def column(query, *parameters):
    return [row[0] for row in sql(query, *parameters)]


def events_of(run_id):
    return decode_rows(Journal()._store.verified_rows(run_id))


def errors():
    """What the model was told about each call that did not succeed."""
    results = column("SELECT result FROM tool_calls WHERE status != 'ok' ORDER BY call_id")
    return [json.loads(result)["error"] for result in results]


def in_files(*texts):
    """Those that a search of the journal's files finds."""
    data = b"".join(file.read_bytes() for file in Path().glob("tellwhy.db*")).lower()
    return [text for text in texts if text.lower().encode() in data]
