"""The values that `why` gives for a rule's verdict."""

import pytest

from tellwhy import Agent, tool
from tellwhy.testing import ScriptedModel, call


def pay(amount: int): ...


RECORD = {"id": "u1", "tier": "gold", **{f"field_{n}": n for n in range(20)}}
LETS = {
    "profile": "latest('id', 'u1')",
    "free": "{'basic': 1, 'gold': 3}[profile.tier]",
    "most": "[0, args.amount - [free, 5].min() * 10].max()",
}


@pytest.mark.parametrize(
    ("when", "because"),
    [
        (
            "profile != null && args.amount > most",
            "args.amount was 80; most was 50; free was 3; "
            "profile.tier was 'gold', from step 1 (me)",
        ),
        ("profile != null", "profile != null was true"),
        (
            "profile.tier == 'gold' && profile.field_2 == 2",
            "profile.tier was 'gold' and profile.field_2 was 2, from step 1 (me)",
        ),
    ],
)
def test_a_rules_grounds_are_named_values_and_not_its_working(when, because):
    rule = {"name": "r", "tool": "pay", "when": when, "then": "block"}
    run = Agent(
        model=ScriptedModel([call("me"), call("pay", amount=80), "No."]),
        tools=[tool(lambda: RECORD, name="me", effect="read"), pay],
        policy={"default": "allow", "let": LETS, "rules": [rule]},
    ).run("Pay 80.")

    assert f"Because {because} 3 Answered" in " ".join(run.why().split())
