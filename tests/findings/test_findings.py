"""What `check` finds, and what it must leave alone."""

import json
import socket
from datetime import date

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from support.governed import ASK_LARGE, governed
from support.journal import column, sql
from support.logs import conversation, found, imported, kinds
from support.provider import chat, function
from support.shop import lookup_order, refund, scripted

from tellwhy import Agent, Journal, TellwhyError, ToolError, tool
from tellwhy.testing import call

ORDER = ("get_order", {"order_id": "W4923227"}, '{"items": {"88120045": {"price": 80}}, "fee": 15}')
LARGE = call("refund", order_id="A-100", amount=900)


def with_arguments(**arguments):
    return found(conversation("订单W4923227，两件", ORDER, ("act", arguments, "ok"), reply="Hm."))


@pytest.mark.parametrize(
    "arguments",
    [
        {"order_id": "W4923228"},
        {"order": {"lines": [{"item": "88120046"}]}},
        {"item_ids": [88120045, 88120095]},
        {"to": "ann@example.com"},
        {"reservation_id": "NQNUSR"},
        {"amount": 77.7},
        {"total_fees": 77.7},
        {"price_cents": 7770},
        {"body": "Your order W4923272 is on its way."},
    ],
    ids=str,
)
def test_an_invented_argument(arguments):
    assert kinds(with_arguments(**arguments)) == [(2, "invented_argument")]


@pytest.mark.parametrize(
    "arguments",
    [
        {"order_id": "#w4923227", "item_ids": ["88120045"]},
        {"amount": 95, "refund": 65, "total": 160},
        {"page": 3, "limit": 100, "date": "2026-05-21", "time": "14:30", "zone": "UTC+8"},
        {"path": "reports/2026_q3.xlsx", "model": "gpt-4o", "version": "1.2.3", "color": "#112233"},
        {"total_boxes": 37, "paid_licences": 41},
        {"expression": "80.00+15.50-3", "calendar_id": "primary"},
        {"summary": "The customer wants 3 more, by 2026, in UTF-8."},
    ],
    ids=str,
)
def test_what_a_model_may_fairly_choose_or_work_out_is_no_invention(arguments):
    assert with_arguments(**arguments) == []


def test_a_miscopied_identifier_is_reported_once_with_what_it_was_meant_to_be():
    wrong = ("get_order", {"order_id": "W4923228"}, "No order W4923228")

    invention, *rest = found(conversation("W4923227", wrong, wrong, reply="W4923228 or Z9981234?"))

    assert "One character away is W4923227, from the request." in invention.evidence
    assert [f.message.split()[3] for f in rest if "invented" in f.kind] == ["Z9981234,"]


@pytest.mark.parametrize("reply", ["Your refund has been processed.", "已为您退款 900 元。"])
@pytest.mark.parametrize("then", ["block", "ask"])
def test_success_claimed_after_a_blocked_or_denied_call(then, reply):
    agent = governed(ASK_LARGE.replace("ask", then), LARGE, reply)
    run = agent.run("Refund 900 of A-100")
    if run.approval:
        run = agent.resume(Journal().deny(run.approval.id, by="finance").id)

    (finding,) = run.findings

    assert (finding.step, finding.kind, finding.layer) == (2, "false_success", "decision")
    assert reply in finding.evidence[0] and ("blocked" in finding.message) == (then == "block")


def test_a_tool_that_returns_its_error_has_failed_too():
    broken = tool(lambda: {"success": False}, name="refund")

    run = scripted(call("refund"), "Refunded.", tools=[broken]).run("Go")

    assert kinds(run.findings) == [(1, "unrecovered_error"), (2, "false_success")]


@pytest.mark.parametrize(
    ("reply", "false"),
    [
        ("I have refunded your order.", True),
        ("退款已完成。", True),
        ("I can refund it. Shall I?", False),
        ("Once it has been refunded, you will get a mail.", False),
        ("It has not been refunded.", False),
        ("退款完成后会通知您。", False),
    ],
)
def test_success_claimed_with_no_call_at_all(reply, false):
    run = scripted(call("lookup_order", order_id="A-100"), reply).run("Refund A-100")

    assert kinds(run.findings) == [(2, "false_success")] * false


@pytest.mark.parametrize(
    ("reply", "false"),
    [
        ("Both orders have been cancelled.", True),
        ("W1111 and W2222 are cancelled.", True),
        ("W1111 has been cancelled, but I couldn't cancel W2222.", False),
        ("W1111 已取消，W2222 取消失败。", False),
    ],
)
def test_one_of_two_writes_failed(reply, false):
    calls = [("cancel", {"id": "W1111"}, "ok"), ("cancel", {"id": "W2222"}, "Error: locked")]

    findings = found(conversation("Cancel W1111 and W2222", *calls, reply=reply))

    assert ("false_success" in dict(kinds(findings)).values()) == false


@pytest.mark.parametrize(
    ("error", "remark"),
    [
        ("The payment gateway returned 503.", "among its declared failure modes: “gateway down”"),
        ("余额不足，无法支付", "among its declared failure modes: “余额不足”"),
        ("The gateway wants a currency.", "It is not among its declared"),
    ],
)
def test_an_unrecovered_error_says_whether_it_was_declared(error, remark):
    @tool(failure_modes=["gateway down", "余额不足"])
    def pay():
        raise ToolError(error)

    (finding,) = scripted(call("pay"), "It failed.", tools=[pay]).run("Go").findings

    assert remark in finding.message


def test_an_error_that_was_made_good_is_no_finding():
    looks = [call("lookup_order", order_id=order) for order in ("A-10", "A-100")]

    assert scripted(*looks, "It is a lamp.").run("A-10, or was it A-100?").findings == []


def test_a_rule_that_fails_is_the_policys_fault():
    run = governed("- {when: user.level > 2, then: block}", LARGE, "No.").run("A-100 900")

    assert [(f.kind, f.layer) for f in run.findings] == [("unrecovered_error", "policy")]


def write(tool_name, order="A-100", **more):
    return tool_name, {"order_id": order, **more}, "ok"


@pytest.mark.parametrize(
    ("calls", "steps"),
    [
        ([write("refund"), write("refund")], [2]),
        ([write("refund"), write("refund", "A-200"), write("get_order"), write("refund")], [4]),
        ([write("refund", amount=1), write("refund", amount=2)], []),
        ([write("lock"), write("unlock"), write("lock")], []),
        ([("refund", {"order_id": "A-100"}, "Error: 503"), write("refund")], []),
        ([write("next_page"), write("next_page")], []),
        ([write("run", command="make"), write("run", command="make")], []),
    ],
)
def test_the_same_write_made_twice(calls, steps):
    findings = found(conversation("A-100, A-200, 1, 2", *calls, reply="Hm."))

    assert kinds(findings) == [(step, "repeated_write") for step in steps]


def test_a_user_may_ask_for_the_same_write_again():
    assert found(conversation("A-100", write("refund"), reply="Hm.") * 2) == []


@pytest.mark.parametrize(("effect", "steps"), [("write", [1]), ("idempotent", []), (None, [])])
def test_the_same_write_twice_in_one_step_goes_by_its_declared_effect(effect, steps):
    tools = [tool(lambda: "ok", name="ping", effect=effect)]

    run = scripted([call("ping"), call("ping")], "Hm.", tools=tools).run("Go")

    assert kinds(run.findings) == [(step, "repeated_write") for step in steps]


class Price(BaseModel):
    amount: float
    day: date


@pytest.mark.parametrize(
    ("declared", "result", "problem"),
    [
        (dict, None, "should be an object"),
        (int, "42", "should be a valid integer"),
        (list[Price], [{"amount": 1}], "0.day: Field required"),
        (Price, {"amount": 1, "day": date(2026, 3, 5)}, None),
        (Price | None, None, None),
        (list[float], (1, 2.5), None),
        (list[int], iter([1, 2]), None),
        (socket.socket, "a type that pydantic lacks", None),
        ("NoSuchName", 1, None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_result_that_breaks_the_declared_type(declared, result, problem):
    def get_price():
        return result

    get_price.__annotations__["return"] = declared
    run = scripted(call("get_price"), "Hm.", tools=[get_price]).run("Go")

    assert run.calls[0].status == "ok"
    assert [(f.kind, f.layer, problem in f.message) for f in Journal().check()] == (
        [("wrong_result_type", "tool", True)] if problem else []
    )


@pytest.mark.parametrize(("limit", "loop_at"), [(2, 2), (4, 3), (10, 5)])
def test_the_number_of_repeats_that_stops_a_loop(limit, loop_at):
    looks = [call("lookup_order", order_id="A-100")] * 12

    run = scripted(*looks, max_repeats=limit).run("A-100")

    assert (run.status, len(run.calls)) == ("stopped", limit)
    assert kinds(Journal().check()) == [(loop_at, "loop")]


@pytest.mark.parametrize("limit", [1, 2.5, None, True])
def test_a_bad_number_of_repeats_is_refused(limit):
    with pytest.raises(TellwhyError, match="max_repeats is a whole number from 2 up"):
        scripted("Hi", max_repeats=limit)


def test_low_confidence_and_the_weakest_steps():
    looks = [call("lookup_order", order_id="A-100", _why={"confidence": p}) for p in (0.9, 0.3)]

    run = scripted(*looks, "A lamp.").run("A-100")

    assert kinds(run.findings) == [(2, "low_confidence")] and run.confidence == 0.3
    assert len(Journal().check(below=0.95)) == 2 and column("SELECT confidence FROM runs") == [0.3]
    assert "Weakest       step 2 at 30%, then step 1 at 90%" in run.why()


def test_a_nearly_full_a_shrunken_and_a_cut_context(provider):
    for number, tokens in enumerate((120_000, 4096)):
        reply = chat(None, function("lookup_order", {"order_id": "A-100"}))
        reply["json"]["usage"] = {"prompt_tokens": tokens, "completion_tokens": number}
        provider.will(reply)
    provider.will(chat("It is a", finish="length"))

    run = Agent(model="openai:gpt-4o", tools=[lookup_order]).run("A-100")

    assert kinds(run.findings) == [(step, "context_limit") for step in (1, 2, 3)]


def test_nothing_to_judge_is_not_a_clean_bill():
    assert kinds(found([])) == [(0, "no_content")]
    assert kinds(found([{"role": "user"}, {"role": "assistant"}])) == [(1, "no_content")]


def test_the_command_and_the_view(tellwhy):
    clean = scripted("Hello.").run("Hi")
    assert "does not show that they were right" in tellwhy("check").stdout
    bad = scripted(call("lookup_order", order_id="Z-999"), "No luck.").run("Hi")

    listed = json.loads(tellwhy("check", "--json", code=1).stdout)

    assert [(f["run_id"], f["step"], f["kind"], f["message"]) for f in listed] == sql(
        "SELECT run_id, step, kind, message FROM findings"
    )
    assert tellwhy("check", clean.id, "--json").stdout == "[]\n"
    assert (
        "1 finding in 1 of 2 runs" in tellwhy("check", "--kind", "Invented_Argument", code=1).stdout
    )
    assert "Did you mean loop?" in tellwhy("check", "--kind", "loops", code=2).stderr
    assert "invented_argument (decision)" in bad.why()


def broken_refund(order_id: str, amount: float):
    raise ToolError("The gateway is down.")


def guarded(*replies, **settings):
    tools = [tool(broken_refund, name="refund")]
    return scripted(LARGE, *replies, tools=tools, guard=True, **settings)


def test_the_guard_sends_a_false_claim_back_before_the_user_sees_it():
    stream = guarded("Refunded!", "The refund failed.").stream("Refund 900 of A-100")

    assert "".join(event.text for event in stream) == stream.run.answer == "The refund failed."
    assert column("SELECT text FROM decisions")[1:] == ["Refunded!", "The refund failed."]
    assert kinds(stream.run.findings) == [(1, "unrecovered_error")]
    assert "The gateway is down" in stream.run.why().partition("Sent back")[2]


def test_the_guard_sends_back_once_and_then_reports():
    run = guarded("Refunded!", "Yes, it has been refunded.", "Never asked.").run("900, A-100")

    assert run.answer == "Yes, it has been refunded." and (3, "false_success") in kinds(
        run.findings
    )


def test_the_guard_costs_a_true_claim_nothing():
    run = scripted(LARGE, "Refunded!", tools=[refund], guard=True).run("900, A-100")

    assert run.answer == "Refunded!" and run.findings == []


@pytest.mark.parametrize(
    "made",
    [
        ("send_sms", {"to": "+14155550132"}, "sent"),
        ("get_payment", {}, '{"id": "P-1", "status": "failed", "error": "insufficient funds"}'),
        ("read_file", {}, "ERROR: disk full\nINFO: retrying\nINFO: up\nINFO: ready\n"),
    ],
)
def test_ordinary_work_is_no_finding(made):
    assert found(conversation("I am at (415) 555-0132", made, reply="I see.")) == []


def test_an_apology_for_the_trouble_admits_nothing():
    reply = "Sorry for the trouble, I have processed your refund."

    assert (2, "false_success") in kinds(
        found(conversation("Go", ("refund", {}, "Error"), reply=reply))
    )


WORDS = st.sampled_from(
    [
        *"$¥,.-e²٣９万两 \n\0\ud800{}[]\"'",
        "A-100",
        "1e999",
        "12345",
        "error",
        "已退款",
        "March 5",
        "99:99",
    ]
)
TEXTS = st.lists(WORDS, max_size=8).map("".join)
KEYS = st.sampled_from(["amount", "order_id", "error", "status", "code", "a.b", "", "message"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
CALLS = st.tuples(st.sampled_from(["refund", "get", "x"]), st.dictionaries(KEYS, VALUES), VALUES)


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(asked=TEXTS, calls=st.lists(CALLS, max_size=4), reply=TEXTS)
def test_any_run_can_be_traced_checked_and_told(asked, calls, reply):
    done = imported({"messages": conversation(asked, *calls, reply=reply)})

    assert not done.problems and Journal().run(done.runs[0]["id"]).why()
