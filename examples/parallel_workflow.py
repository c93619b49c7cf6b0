"""A workflow runs two checks side by side, and routes on both.

It prints:
Ship A-100.
"""

from tellwhy import Workflow, tool


@tool(effect="read")
def in_stock(order_id: str) -> bool:
    """Tell whether the order's items are in stock."""
    return True


@tool(effect="read")
def fraud_score(order_id: str) -> float:
    """Score the order from 0 to 1."""
    return 0.1


order = {"order_id": "${{ input }}"}
states = {
    "check": {
        "parallel": {
            "stock": {"tool": in_stock, "with": order},
            "fraud": {"tool": fraud_score, "with": order},
        },
        "next": [{"when": "result.stock && result.fraud < 0.5", "to": "ship"}, {"to": "hold"}],
    },
    "ship": {"end": "Ship ${{ input }}."},
    "hold": {"end": "Hold ${{ input }}."},
}

print(Workflow(start="check", states=states).run("A-100").answer)
