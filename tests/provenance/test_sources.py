import json

import pytest
from support.journal import column
from support.shop import scripted

from tellwhy.events.explanation import Source
from tellwhy.provenance.tracer import SourceTracer
from tellwhy.testing import call
from tellwhy.text.placeholders import unmasked


def source_of(value, prompt, schema=None):
    evidence = SourceTracer("Sign as Acme Support. The limit is 500.")
    evidence.add_user_text(prompt)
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
        (30, "今天打七折", "derived"),
        (15, "全场八五折", "derived"),
        (0.88, "会员 8.8 折", "derived"),
        (12, "88折", "derived"),
        (40, "今天打七折", "none"),
        (2318, "See https://code.example/tides.py#L2318", "derived"),
        (96, "See https://code.example/tides.py#L90-L96", "derived"),
        (2318, "The part is XL2318", "none"),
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


def test_null_keywords_in_a_schema_count_as_absent():
    tracer = SourceTracer("")
    schema = {"properties": {"a": {"enum": None}, "b": {"properties": None}, "c": {"items": None}}}

    sources = tracer.trace({"a": "Z-901", "b": {"x": "Z-902"}, "c": ["Z-903"]}, schema)

    assert [one.kind for one in sources.values()] == ["none"] * 3


@pytest.mark.parametrize(
    "reference", ["#/$defs/size/anyOf/1", "#/$defs/a~1b~0", "#/$defs/with%20space"]
)
def test_a_reference_is_a_json_pointer(reference):
    choice = {"enum": ["large"]}
    known = {"size": {"anyOf": [{"type": "null"}, choice]}, "a/b~": choice, "with space": choice}
    schema = {"properties": {"x": {"$ref": reference}}, "$defs": known}

    assert SourceTracer("").trace({"x": "large"}, schema)["x"].kind == "schema"


def test_a_result_is_named_by_step_tool_and_field():
    evidence = SourceTracer("")
    evidence.add_result(
        1, "lookup", {}, {"note": "80 were sold", "lines": [{"total": "80.00"}]}, ok=True
    )
    assert evidence.trace({"refunds": [{"amount": 80}]}, {}) == {
        "refunds[0].amount": Source("tool", "tool", 1, "lookup", "lines[0].total", "80.00")
    }


@pytest.mark.parametrize(
    ("value", "recorded"),
    [("R-5521", "R-5521"), ("ann@example.com", "[EMAIL_0000000a]"), (1111, "[CARD_0000000b]")],
)
def test_a_span_counts_in_the_masked_text(value, recorded):
    originals = {"EMAIL_0000000a": "ann@example.com", "CARD_0000000b": "4111 1111 1111 1111"}
    text = "To [EMAIL_0000000a] [CARD_0000000b] for R-5521."
    evidence = SourceTracer("", lambda one: unmasked(one, originals))
    evidence.add_user_text(text)

    assert text[slice(*evidence.trace({"x": value}, {})["x"].span)] == recorded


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


ORDER = {"items": [{"price": 10.1}, {"price": 20.2}, {"price": 5}], "shipping": 8, "sku": 4000}


@pytest.mark.parametrize(
    ("amount", "formula"),
    [
        (35.3, "10.1 + 20.2 + 5"),
        (28.2, "20.2 + 8"),
        (12.2, "20.2 − 8"),
        (60.6, "20.2 × 3"),
        (4, "8 × 0.5"),
        (4005, None),
        (99.99, None),
    ],
)
def test_an_amount_may_be_worked_out_from_earlier_ones(amount, formula):
    evidence = SourceTracer("")
    evidence.add_user_text("退三件，或者退 50%" if formula and "×" in formula else "Refund it")
    evidence.add_result(1, "lookup", {}, ORDER, ok=True)

    source = evidence.trace({"amount": amount}, {})["amount"]

    assert (source.kind, source.formula) == ("derived" if formula else "none", formula)


@pytest.mark.parametrize(
    ("value", "prompt"),
    [
        ("13800138000", "电话 138 0013 8000"),
        ("#W9502126", "order 9502126"),
        ("AB123", "it is AB 123"),
    ],
)
def test_an_identifier_may_be_spaced_or_shortened(value, prompt):
    assert source_of(value, prompt).kind == "derived"


def test_a_value_from_long_ago_is_still_found():
    evidence = SourceTracer("")
    for step in range(1, 200):
        evidence.add_result(step, "list", {}, {f"K-{step}": {"note": f"n{step}"}}, ok=True)

    assert [evidence.trace({"x": x}, {})["x"].step for x in ("K-3", "n190", "K-200")] == [
        3,
        190,
        None,
    ]


def test_the_identifiers_and_amounts_of_the_answer_are_traced():
    run = scripted(call("lookup_order", order_id="A-100"), "A-100 是 80元，不是 $91。").run(
        "A-100?"
    )

    assert "80元 comes from the total that lookup_order returned" in run.why()
    assert "$91 has no source" in run.why()
