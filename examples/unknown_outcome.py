"""A payment times out after the bank has taken it. It is not made again on a guess.

It prints:
waiting: unknown_outcome
done, with 1 payment
"""

from tellwhy import Agent, Journal, tool
from tellwhy.testing import ScriptedModel, call

bank = []


@tool(retries=3)
def pay(amount: float) -> str:
    """Send money."""
    bank.append(amount)
    raise TimeoutError


agent = Agent(model=ScriptedModel([call("pay", amount=80), "Paid."]), tools=[pay])

run = agent.run("Pay 80.")
print(f"{run.status}: {run.approval.kind}")

Journal().resolve(run.approval.id, happened=True, by="operator", note="It is on the statement.")
print(f"{agent.resume(run.id).status}, with {len(bank)} payment")
