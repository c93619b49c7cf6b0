"""A small agent for scenarios."""

from tellwhy import Agent, ToolError, tool
from tellwhy.testing import ScriptedModel


@tool(effect="read")
def lookup_order(order_id: str) -> dict:
    """Find an order by its id."""
    if order_id != "A-100":
        raise ToolError(f"There is no order {order_id}.")
    return {"item": "lamp", "total": 80}


@tool
def refund(order_id: str, amount: float) -> str:
    """Pay money back for an order."""
    return "refunded"


def scripted(*replies, tools=(lookup_order, refund), **settings):
    return Agent(name="refunds", model=ScriptedModel(replies), tools=tools, **settings)
