"""The database: connections, schema and guarded queries."""
