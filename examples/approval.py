"""A call waits for a person, who approves it with a lower amount.

It prints:
waiting: refund {'amount': 450}
paying 300
done
"""

from tellwhy import Agent, Journal
from tellwhy.testing import ScriptedModel, call

POLICY = {
    "default": "allow",
    "rules": [{"tool": "refund", "when": "args.amount > 100", "then": "ask"}],
}


def refund(amount: int) -> str:
    """Pay money back."""
    print("paying", amount)
    return "refunded"


model = ScriptedModel([call("refund", amount=450), "A supervisor agreed to 300."])
agent = Agent(model=model, tools=[refund], policy=POLICY)

run = agent.run("Refund 450.")
print(f"{run.status}: {run.approval.tool} {run.approval.arguments}")

# This could be another process, days later.
Journal().approve(run.approval.id, by="supervisor", arguments={"amount": 300})
print(agent.resume(run.id).status)
