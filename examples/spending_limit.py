"""A cap for each customer and day, which holds across runs and processes.

It prints:
ok
ok
blocked
"""

from uuid import uuid4

from tellwhy import Agent
from tellwhy.testing import ScriptedModel, call

POLICY = """
default: allow
rules:
  - name: daily-cap
    tool: refund
    limit: {sum: args.amount, per: user.id, within: 24h, max: 500}
    then: block
"""


def refund(amount: float) -> str:
    """Pay money back."""
    return "refunded"


model = ScriptedModel([call("refund", amount=200), "I have passed that on."])
agent = Agent(model=model, tools=[refund], policy=POLICY)

customer = {"id": str(uuid4())}
for _ in range(3):
    print(agent.run("Refund 200.", user=customer).calls[0].status)
