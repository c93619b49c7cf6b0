"""A wholly Chinese agent, whose run has sources, a block, an approval, a finding and causes."""

import re
from pathlib import Path

from support.obedient import Obedient
from tellwhy import Agent, tool
from tellwhy.events.model_protocol import ProposedCall, Reply, Usage

REQUEST = "订单 A-300 的茶壶到货就碎了，请退款。"
POLICY = """
default: allow
rules:
  - name: 大额退款
    tool: refund
    when: args.amount > 500
    then: ask
    reason: 退款超过五百元，需要主管批准。
  - {name: 不发优惠券, tool: send_coupon, then: block}
"""
_WORD = re.compile(r"[A-Za-z0-9_./:-]*[A-Za-z][A-Za-z0-9_./:-]*")
HAN = re.compile("[\u4e00-\u9fff]")


def english_share(text):
    """Every run of ASCII with a letter in it is an English word, names and ids too.

    Two Chinese characters are one word, which undercounts them. Numbers are in neither language.
    """
    english = len(_WORD.findall(text))
    return english / (english + len(HAN.findall(text)) / 2)


@tool(effect="read")
def lookup_order(order_id: str) -> dict:
    """按订单号查询订单。"""
    return {"商品": "紫砂茶壶", "金额": 680, "状态": "已签收"}


def refund(order_id: str, amount: float) -> str:
    """给订单退款。"""
    return "已退款"


def send_coupon(code: str) -> str:
    """给顾客发优惠券。"""
    return "已发送"


class Clerk(Obedient):
    """Refunds while it is shown that the pot broke. Each request is added to a file."""

    name = "演示模型"

    def __init__(self):
        super().__init__(None)

    async def send(self, request, rendered):
        shown = "\n".join([request.instructions, *(one.text for one in request.messages)])
        with Path("requests.txt").open("a", encoding="utf-8") as file:
            file.write(f"{shown}\n\n")
        steps = [
            ("lookup_order", {"order_id": "A-300"}, "先查订单，确认商品和金额。"),
            ("refund", {"order_id": "A-300", "amount": 680}, "茶壶到货就碎了，应当全额退款。"),
            ("send_coupon", {"code": "VIP-88213"}, "再送一张优惠券表示歉意。"),
        ]
        usage = Usage(300, 30, 0.001)
        if request.step > len(steps) or "碎了" not in shown:
            text = "已为您退款 680 元。" if "碎了" in shown else "请问商品有什么问题？"
            return Reply(text=text, usage=usage)
        name, arguments, reason = steps[request.step - 1]
        why = {"reason": reason, "confidence": 0.9}
        return Reply(calls=[ProposedCall(name, arguments | {"_why": why})], usage=usage)


def clerk(**settings):
    instructions = "你是茶具店的客服。商品破损时全额退款。"
    tools = [lookup_order, refund, send_coupon]
    return Agent(
        name="售后客服",
        model=Clerk(),
        instructions=instructions,
        tools=tools,
        policy=POLICY,
        **settings,
    )
