"""A gate judges and records the calls of a loop that is not tellwhy's.

It prints:
80: ok
900: blocked
"""

from tellwhy import Gate

POLICY = {
    "default": "allow",
    "rules": [{"tool": "refund", "when": "args.amount > 500", "then": "block"}],
}


def refund(amount: float) -> str:
    """Pay money back."""
    return "refunded"


turn = Gate(name="refunds", policy=POLICY, tools=[refund]).turn("Refund 80 and 900.")
for amount in (80, 900):  # as your model proposes them
    (proposal,) = turn.decide([("refund", {"amount": amount})])
    print(f"{amount}: {turn.call(proposal, refund).status}")
turn.answer("I refunded 80, and could not refund 900.")
