"""Stands in for your own database. Delete tellwhy-support.db to start over."""

import os
import secrets
import sqlite3
from contextlib import closing
from typing import Any

_TABLES = """
CREATE TABLE IF NOT EXISTS sessions (token TEXT PRIMARY KEY, customer TEXT);
CREATE TABLE IF NOT EXISTS orders (
    order_id TEXT PRIMARY KEY, customer TEXT, item TEXT, total REAL, status TEXT, refunded REAL);
INSERT OR IGNORE INTO orders VALUES
    ('A-100', 'customer-1', 'desk lamp', 42.5, 'pending', 0),
    ('A-200', 'customer-1', 'headphones', 80, 'shipped', 0),
    ('A-300', 'customer-1', '紫砂茶壶', 128, 'pending', 0),
    ('B-100', 'customer-2', 'espresso machine', 900, 'pending', 0);
"""
_ORDER = "order_id, item, total, status, refunded"


class Shop:
    def __init__(self) -> None:
        self.password = os.environ.get("SUPPORT_PASSWORD") or secrets.token_urlsafe(8)

    def log_in(self, customer: str, password: str) -> str | None:
        """Return a new session's token. All customers of this toy share one password."""
        is_right = secrets.compare_digest(password.encode(), self.password.encode())
        if not (is_right and self.orders(customer)):
            return None
        self._query("INSERT INTO sessions VALUES (?, ?)", token := secrets.token_hex(), customer)
        return token

    def customer_of(self, token: str) -> str | None:
        rows = self._query("SELECT customer FROM sessions WHERE token = ?", token)
        return rows[0]["customer"] if rows else None

    def orders(self, customer: str) -> list[dict[str, Any]]:
        return self._query(f"SELECT {_ORDER} FROM orders WHERE customer = ?", customer)

    def change(
        self, customer: str, order_id: str, before: str, after: str, refunded: float
    ) -> dict[str, Any] | None:
        query = f"""UPDATE orders SET status = ?, refunded = ?
            WHERE customer = ? AND order_id = ? AND status = ? RETURNING {_ORDER}"""
        return next(iter(self._query(query, after, refunded, customer, order_id, before)), None)

    def _query(self, query: str, *values: object) -> list[dict[str, Any]]:
        with closing(sqlite3.connect("tellwhy-support.db")) as db, db:
            db.row_factory = sqlite3.Row
            db.executescript(_TABLES)
            return [dict(row) for row in db.execute(query, values)]
