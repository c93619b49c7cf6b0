"""Read the journal as any SQL client would."""

import json
import sqlite3
from contextlib import closing


def sql(query, *parameters, db="tellwhy.db"):
    with closing(sqlite3.connect(db)) as connection:
        return connection.execute(query, parameters).fetchall()


def column(query, *parameters):
    return [row[0] for row in sql(query, *parameters)]


def errors():
    """What the model was told about each call that did not succeed."""
    results = column("SELECT result FROM tool_calls WHERE status != 'ok' ORDER BY call_id")
    return [json.loads(result)["error"] for result in results]
