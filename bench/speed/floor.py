"""The least that any chained journal in SQLite must do."""

import asyncio
import hashlib
import json
import sqlite3
import time
from contextlib import asynccontextmanager, closing

from bench.speed.script import adecide, lookup


@asynccontextmanager
async def floor(db, concurrent, synchronous):
    """Three hash-chained events and two commits per step, and nothing else.

    Concurrent runs that are ready in the same event-loop turn share one commit.
    """
    conn = sqlite3.connect(db)
    conn.execute("PRAGMA journal_mode=WAL")
    conn.execute(f"PRAGMA synchronous={synchronous}")
    conn.execute(
        "CREATE TABLE events (run TEXT, seq INTEGER, body TEXT, hash BLOB, PRIMARY KEY (run, seq))"
    )
    encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
    group = None

    async def group_commit():
        nonlocal group
        group = None
        conn.commit()

    async def commit():
        nonlocal group
        if not concurrent:
            conn.commit()
            return
        group = group or asyncio.create_task(group_commit())
        await group

    async def run(run_id):
        seq, head = 0, bytes(32)

        def append(kind, **data):
            nonlocal seq, head
            seq += 1
            body = encode({"seq": seq, "ts": time.time(), "type": kind, "data": data})
            head = hashlib.sha256(head + body.encode()).digest()
            conn.execute("INSERT INTO events VALUES (?,?,?,?)", (run_id, seq, body, head))

        while (n := await adecide()) is not None:
            append("model_response", id=f"c{n}", tool="lookup", args={"n": n})
            append("tool_started", id=f"c{n}")
            await commit()
            append("tool_finished", id=f"c{n}", result=lookup(n))
            await commit()
        append("model_response", text="done")
        await commit()
        return "done"

    with closing(conn):
        yield run
