"""The database: one schema and one SQL, on SQLite or PostgreSQL."""
