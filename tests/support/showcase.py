"""A journal with one run of each kind that the viewer shows."""

from pathlib import Path

from tellwhy import Agent, Journal, ToolError, Workflow, tool
from tellwhy.testing import ScriptedModel, call

ORDERS = {
    "A-100": {"item": "desk lamp", "total": 42.5, "customer": {"email": "buyer@example.com"}},
    "A-300": {"item": "紫砂茶壶", "total": 128, "note": "客户已上传破损照片"},
    "A-400": {"item": "espresso machine", "total": 900},
}
POLICY = """default: allow
rules:
  - {name: large, tool: refund, when: args.amount > 500, then: block, reason: That is for finance.}
  - {name: review, tool: refund, when: args.amount > 100, then: ask, reason: Over 100 is reviewed.}
"""


@tool(effect="read")
def lookup_order(order_id: str) -> dict:
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    return ORDERS[order_id]


@tool
def refund(order_id: str, amount: float) -> dict:
    return {"status": "refunded", "receipt": "R-7781"}


def because(reason, confidence, *alternatives):
    return {"reason": reason, "confidence": confidence, "alternatives": list(alternatives)}


def clerk(order, amount, answer, **settings):
    Path("policy.yaml").write_text(POLICY)
    looking = because("I need the order's total before I can refund it.", 0.96)
    paying = because("The item arrived broken, so the full total is due.", 0.88, "offer a new one")
    script = [
        call("lookup_order", order_id=order, _why=looking),
        call("refund", order_id=order, amount=amount, _why=paying),
        answer,
    ]
    tools, model = [lookup_order, refund], ScriptedModel(script)
    told = "You handle refunds for a small shop."
    return Agent(
        name="refunds",
        instructions=told,
        model=model,
        tools=tools,
        policy="policy.yaml",
        **settings,
    )


def fill():
    paid = "I have refunded $42.50 for order A-100. Your receipt is R-7781."
    request = "Please refund order A-100, it arrived broken."
    states = {
        "handle": {"agent": clerk("A-100", 42.5, paid), "next": "done"},
        "done": {"end": "${{ result }}"},
    }
    runs = {
        "paid": clerk("A-100", 42.5, paid, reflect=True).run(request),
        "lied": clerk("A-400", 900, "Done! I have refunded your order.").run("Refund A-400."),
        "invented": clerk("A-101", 40, "I could not find it.").run(request),
        "team": Workflow(name="intake", start="handle", states=states).run(request),
        "waiting": clerk("A-300", 128, "已退款 128 元。").run("订单 A-300 的茶壶碎了，请退款。"),
    }
    Journal().feedback(runs["paid"].id, good=True, by="support")
    return runs
