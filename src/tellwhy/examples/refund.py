"""A support agent that refunds orders in a little SQLite shop.

The shop is created on first use, at `TELLWHY_SHOP` or else tellwhy-shop.db.
Delete that file to start over.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path

from tellwhy import Agent, ToolError, tool

SHOP = """
CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY COLLATE NOCASE, item TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS refunds (id INTEGER PRIMARY KEY, order_id TEXT, cents INTEGER, key TEXT);
INSERT OR IGNORE INTO orders VALUES
    ('A-100', 'desk lamp', 4250),
    ('A-200', 'headphones', 8000),
    ('A-300', '紫砂茶壶', 12800),
    ('A-400', 'espresso machine', 90000);
"""


@contextmanager
def shop() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(os.environ.get("TELLWHY_SHOP") or "tellwhy-shop.db")) as db, db:
        db.executescript(SHOP)
        db.execute("BEGIN IMMEDIATE")  # two refunds at once must not both find the order unpaid
        yield db


def find_order(db: sqlite3.Connection, order_id: str) -> tuple[str, str, int, int]:
    """Its id, its item, and the cents that were paid and refunded."""
    order: tuple[str, str, int, int] | None = db.execute(
        "SELECT id, item, cents, (SELECT coalesce(sum(cents), 0) FROM refunds"
        " WHERE order_id = orders.id) FROM orders WHERE id = ?",
        (order_id.strip(),),
    ).fetchone()
    if order is None:
        raise ToolError(f"There is no order {order_id}.")
    return order


@tool(effect="read", failure_modes=["no such order"])
def lookup_order(order_id: str) -> dict[str, object]:
    """Find an order by its id.

    Returns:
        Its item, its total and how much of that was refunded.
    """
    with shop() as db:
        _, item, paid, refunded = find_order(db, order_id)
    return {"item": item, "total": paid / 100, "refunded": refunded / 100}


def was_paid(idempotency_key: str) -> bool:
    """After a crash in the middle of a refund, this tells whether the money left."""
    with shop() as db:
        paid = db.execute("SELECT 1 FROM refunds WHERE key = ?", (idempotency_key,))
        return paid.fetchone() is not None


@tool(
    use_when="The customer wants money back for an order that was looked up.",
    avoid_when="The order is already fully refunded.",
    failure_modes=["no such order", "more than is left to refund"],
    timeout=10,
    reconcile=was_paid,
)
def refund(order_id: str, amount: float, idempotency_key: str) -> dict[str, object]:
    """Pay money back for an order.

    Args:
        amount: The order's total, unless the customer asks for less.
    """
    cents = Decimal(str(amount)) * 100
    if cents <= 0 or cents != int(cents):
        raise ToolError(f"{amount} is not a positive amount in whole cents.")
    with shop() as db:
        known_id, _, paid, refunded = find_order(db, order_id)
        if cents > paid - refunded:
            raise ToolError(f"Only {(paid - refunded) / 100:.2f} of {known_id} is left to refund.")
        row = db.execute(
            "INSERT INTO refunds VALUES (NULL, ?, ?, ?)", (known_id, int(cents), idempotency_key)
        )
    return {"status": "refunded", "amount": amount, "receipt": f"R-{row.lastrowid}"}


agent = Agent(
    name="refund",
    instructions="You handle refunds for a small shop. Look an order up before you refund it.",
    tools=[lookup_order, refund],
    policy=Path(__file__).with_suffix(".yaml"),
)
