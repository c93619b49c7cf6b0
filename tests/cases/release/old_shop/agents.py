"""The agents of the stored runs. A replay compares their instructions and tools."""

import os
import re
import time
from datetime import timedelta
from pathlib import Path

from tellwhy import Agent, Memory, ToolError, Workflow, tool
from tellwhy.testing import ScriptedModel, call

ORDERS = {"A-300": {"item": "紫砂茶壶", "total": 128}, "A-400": {"item": "oven", "total": 900}}


@tool(effect="read")
def lookup_order(order_id: str) -> dict:
    """Find an order by its id."""
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    return ORDERS[order_id]


@tool
def refund(order_id: str, amount: float, email: str = "") -> str:
    """Pay money back for an order."""
    if os.environ.get("OLD_SHOP_CRASH"):
        os._exit(9)
    with Path("refunds.txt").open("a", encoding="utf-8") as ledger:
        print(f"{order_id} {amount:g} {email}".strip(), file=ledger)
    return "refunded"


@tool(effect="read")
def read_page(page: int, lines: int = 8) -> str:
    """Read a page of the handbook."""
    return "\n".join(f"Page {page}, line {line}: keep the receipt." for line in range(lines))


@tool(effect="read")
def count_stock() -> int:
    """Count the stock, slowly."""
    time.sleep(1)
    return 7


@tool(effect="read")
def ask_courier() -> str:
    """Ask where a parcel is."""
    raise ToolError("The courier is busy.", retryable=True)


class ByMail(ScriptedModel):
    """Pays to the placeholder that it is shown."""

    async def send(self, request, rendered):
        (email,) = re.findall(r"\[EMAIL_\w+\]", request.messages[0].text)
        paying = call("refund", order_id="A-300", amount=128, email=email)
        return await ScriptedModel([look, paying, f"Paid to {email}."]).send(request, rendered)


def scripted(name, *replies, model=None, tools=(lookup_order, refund), **settings):
    return Agent(
        name=name,
        instructions="You work for a small shop.",
        model=model or ScriptedModel(replies),
        tools=tools,
        policy=Path(__file__).with_name("policy.yaml") if refund in tools else None,
        approval_expiry=timedelta(days=36_500),
        **settings,
    )


why = {"reason": "The pot arrived broken.", "confidence": 0.9, "alternatives": ["send another"]}
look = call("lookup_order", order_id="A-300")
pay = call("refund", order_id="A-300", amount=128, _why=why)
pages = [call("read_page", page=page) for page in range(1, 9)]

clerk = scripted("clerk", look, pay, "Paid.")
masked = scripted("masked", model=ByMail([]), mask=True)
crashing = scripted("crashing", look, call("refund", order_id="A-300", amount=28), "Paid.")
talker = scripted("talker", look, "It is a teapot.")
lead = scripted("lead", call("clerk", task="Refund order A-300."), "Settled.", tools=[clerk])
repeater = scripted("repeater", *[look] * 4, "It is a teapot.")
boaster = scripted(
    "boaster",
    call("lookup_order", order_id="A-400"),
    call("refund", order_id="A-400", amount=900),
    "Done! I have refunded your order.",
    "I could not refund it: that is for finance.",
    guard=True,
)
inventor = scripted("inventor", call("lookup_order", order_id="A-777"), "Sorry.", reflect=True)
reader = scripted(
    "reader",
    call("read_page", page=0, lines=150),
    *pages,
    "Keep the receipt.",
    tools=[read_page],
    context_budget=500,
)
hurried = scripted("hurried", look, pay, "Paid.", max_steps=1)
slow = scripted("slow", call("count_stock"), "Seven.", tools=[count_stock], max_seconds=0.5)
voter = scripted("voter", look, "It is a teapot.", votes=2, memory=Memory(embedder=None))
tracker = scripted("tracker", call("ask_courier"), "I could not find out.", tools=[ask_courier])
circle = Workflow(
    name="circle",
    start="look",
    states={
        "look": {
            "tool": lookup_order,
            "with": {"order_id": "A-300"},
            "max_visits": 3,
            "next": [{"when": "result.total == 0", "to": "done"}, {"to": "look"}],
        },
        "done": {"end": "Nothing is due."},
    },
)
