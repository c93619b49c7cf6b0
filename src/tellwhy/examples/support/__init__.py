"""A support chat for a shop. Copy this folder to make it your own.

`app.py` is the web application, and `policy.yaml` says who has to agree to what.
"""

from pathlib import Path

from tellwhy import Agent, Context, ToolError, tool
from tellwhy.examples.support.store import Shop


@tool(effect="read")
def list_orders(context: Context[Shop]) -> list[dict[str, object]]:
    """List this customer's orders, each with its status and total."""
    return context.deps.orders(context.user["id"])


@tool
def cancel_order(order_id: str, context: Context[Shop]) -> dict[str, object]:
    """Cancel an order that has not been shipped."""
    return _changed(context, order_id, "pending", "cancelled")


@tool
def refund(order_id: str, amount: float, context: Context[Shop]) -> dict[str, object]:
    """Pay money back for a cancelled order."""
    return _changed(context, order_id, "cancelled", "refunded", refunded=amount)


def _changed(
    context: Context[Shop], order_id: str, before: str, after: str, refunded: float = 0
) -> dict[str, object]:
    if not (order := context.deps.change(context.user["id"], order_id, before, after, refunded)):
        raise ToolError(f"This customer has no {before} order {order_id}.")
    return order


shop = Shop()
agent = Agent(
    name="support",
    instructions="You help a shop's customers. List their orders before you change one. "
    "After cancelling an order, refund its total.",
    tools=[list_orders, cancel_order, refund],
    policy=Path(__file__).with_name("policy.yaml"),
    deps=shop,
    talk_while_waiting=True,
)
