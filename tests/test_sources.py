import json

import pytest
from support.journal import column
from support.shop import scripted

from tellwhy.core.explanation import Source
from tellwhy.evidence.sources import Evidence
from tellwhy.testing import call


def source_of(value, prompt, schema=None):
    evidence = Evidence("Sign as Acme Support. The limit is 500.")
    evidence.heard(prompt)
    return evidence.trace({"x": value}, {"properties": {"x": schema or {}}})["x"]


@pytest.mark.parametrize(
    ("value", "prompt", "kind"),
    [
        ("A-100", "Refund order a-100.", "user"),
        ("A-100", "请把订单Ａ－１００退款", "user"),
        ("李明", "把纪要发给李明：周一上线", "user"),
        ("ann@x.com", "Write to <ann@x.com>.", "user"),
        ("Raj Patel", "Mail Raj Patel's notes", "user"),
        (15, "Refund $15.00 please", "user"),
        (1200.5, "It was 1,200.50", "user"),
        (80, "退80元", "user"),
        (-4, "It is -4 outside", "user"),
        (500, "Refund the most you can", "instructions"),
        ("Acme Support", "Write to them", "instructions"),
        (0.05, "at 5%", "derived"),
        (50_000_000, "50 million USD", "derived"),
        (125, "one hundred and twenty-five euros", "derived"),
        (25_000, "转两万五", "derived"),
        (105, "一百零五元", "derived"),
        (15_000, "1.5万", "derived"),
        ("2026-03-05", "on March 5th", "derived"),
        ("2026-03-05", "2026年3月5日", "derived"),
        ("15:00", "at 3pm", "derived"),
        ("A-100", "order A100", "derived"),
        ("A-10", "Refund order A-100.", "none"),
        ("A-100", "Refund order A-100-2.", "none"),
        ("ann@x.com", "Write to jo.ann@x.com", "none"),
        (100, "Refund order A-100.", "none"),
        (15, "It was 150, or 0.15", "none"),
        ("2025-03-05", "on March 5, 2026", "none"),
        ("/etc/passwd", "Show my files", "none"),
        ("We have refunded 80 dollars.", "Tell them", "composed"),
        ("Beijing", "北京的天气", "composed"),
        ("2*x**2", "Derive 2x^2", "composed"),
        (True, "Go", "schema"),
    ],
)
def test_where_a_value_came_from(value, prompt, kind):
    assert source_of(value, prompt).kind == kind


@pytest.mark.parametrize(
    "schema", [{"enum": ["v2"]}, {"default": "v2"}, {"anyOf": [{"const": "v2"}]}]
)
def test_a_choice_comes_from_the_schema(schema):
    assert source_of("v2", "Go", schema) == Source("schema")


def test_a_result_is_named_by_step_tool_and_field():
    evidence = Evidence("")
    evidence.received(
        1, "lookup", {}, {"note": "80 were sold", "lines": [{"total": "80.00"}]}, ok=True
    )
    assert evidence.trace({"refunds": [{"amount": 80}]}, {}) == {
        "refunds[0].amount": Source("tool", "tool", 1, "lookup", "lines[0].total", "80.00")
    }


def kinds():
    found = map(json.loads, column("SELECT sources FROM tool_calls ORDER BY call_id"))
    return [{path: source["kind"] for path, source in sources.items()} for sources in found]


def test_a_tool_that_repeats_an_invented_value_is_not_its_source():
    guess = call("lookup_order", order_id="Z-9")
    scripted(guess, guess, "Sorry.").run("Refund my order")
    assert kinds() == [{"order_id": "none"}] * 2


def test_a_result_of_the_same_step_is_not_a_source():
    refund = call("refund", order_id="A-100", amount=80)
    scripted([call("lookup_order", order_id="A-100"), refund], refund, "Done.").run("Refund A-100")
    assert [sources["amount"] for sources in kinds()[1:]] == ["none", "tool"]
