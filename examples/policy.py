"""A rule that reads what was looked up a turn earlier.

It prints:
cancel_order: blocked (only-pending)
"""

from uuid import uuid4

from tellwhy import Agent, tool
from tellwhy.testing import ScriptedModel, call

POLICY = """
default: allow
history: conversation
rules:
  - name: only-pending
    tool: cancel_order
    when: latest('order_id', args.order_id).status != 'pending'
    then: block
"""


@tool(effect="read")
def lookup_order(order_id: str) -> dict:
    """Find an order by its id."""
    return {"order_id": order_id, "status": "shipped"}


def cancel_order(order_id: str) -> str:
    """Cancel an order."""
    return "cancelled"


model = ScriptedModel.conversation(
    [call("lookup_order", order_id="A-100"), "It is on its way."],
    [call("cancel_order", order_id="A-100"), "Sorry, it is too late to cancel."],
)
agent = Agent(model=model, tools=[lookup_order, cancel_order], policy=POLICY)

chat = f"chat-{uuid4()}"
agent.run("Where is order A-100?", conversation=chat)
for made in agent.run("Cancel it.", conversation=chat).calls:
    print(f"{made.tool}: {made.status} ({made.rule})")
