"""An agent under a policy, and a ledger of what its tools really did."""

from pathlib import Path
from textwrap import dedent, indent

from support.journal import sql
from support.shop import lookup_order, scripted

ASK_LARGE = "- {name: large, tool: refund, when: args.amount > 500, then: ask, reason: Too large.}"

APP = """
import os, time
from pathlib import Path
from tellwhy import Agent, tool
from tellwhy.testing import ScriptedModel, call

def refund(order_id: str, amount: float) -> str:
    with open("ledger", "a") as ledger:
        ledger.write(f"{order_id} {amount:g}\\n")
    while Path("hold").exists():
        time.sleep(0.01)
    return "refunded"

why = {"reason": "The lamp broke.", "confidence": 0.9}
script = [call("refund", order_id="A-100", amount=900, _why=why), "Finished."]
agent = Agent(name="refunds", model=ScriptedModel(script), tools=[refund], policy="policy.yaml")
"""


def refund(order_id: str, amount: float) -> str:
    """Pay money back for an order."""
    with Path("ledger").open("a") as file:
        file.write(f"{order_id} {amount:g}\n")
    return "refunded"


def ledger():
    return Path("ledger").read_text().splitlines() if Path("ledger").exists() else []


def policy(rules="", default="allow"):
    text = f"default: {default}\nrules:\n{indent(dedent(rules).strip(), '  ')}\n"
    Path("policy.yaml").write_text(text, "utf-8")
    return "policy.yaml"


def governed(rules, *replies, tools=(lookup_order, refund), default="allow", **settings):
    return scripted(*replies, "done", tools=tools, policy=policy(rules, default), **settings)


def app(rules=ASK_LARGE):
    policy(rules)
    Path("app.py").write_text(APP)
    return "app.py:agent"


def verdicts():
    return sql("SELECT verdict, rule, status FROM tool_calls ORDER BY called_at")
