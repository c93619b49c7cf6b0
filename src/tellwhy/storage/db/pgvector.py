"""Whether a journal on a server keeps its vectors in pgvector's type, or as plain bytes.

That is settled when its tables are made.
"""

from tellwhy.storage.db.connection import Connection

_IN_USE = """SELECT 1 FROM pg_attribute
    WHERE attrelid = 'memories'::regclass AND attname = 'vector' AND atttypid != 'bytea'::regtype"""


def in_use(connection: Connection) -> bool:
    return bool(connection.select(_IN_USE))
