"""Whose fault a failed call is, and the advice that follows."""

import pytest
from support.logs import conversation, found
from support.shop import scripted

from tellwhy import Journal, ToolError, tool
from tellwhy.testing import call


def raising(error, **options):
    def rent(item: str):
        raise error

    tools = [tool(rent, **{"effect": "read", **options})]
    return scripted(call("rent", item="socket set"), "It failed.", tools=tools).run("socket set")


@pytest.mark.parametrize(
    ("error", "fault", "layer"),
    [
        (ToolError("There is no such item."), "refused", "decision"),
        (ToolError("socket set not found"), "refused", "decision"),
        (ToolError("The deposit is 500, but 429 is not enough."), "refused", "decision"),
        (ToolError("timeout must be positive"), "refused", "decision"),
        (ToolError("日期格式错误"), "refused", "decision"),
        (ValueError("no good"), "refused", "decision"),
        (KeyError("socket set"), "refused", "decision"),
        (ToolError("Not now.", retryable=True), "outage", "tool"),
        (ConnectionRefusedError(), "outage", "tool"),
        (TimeoutError(), "outage", "tool"),
        (ToolError("The stock service is not available."), "outage", "tool"),
        (ToolError("库存系统暂时不可用"), "outage", "tool"),
        (ToolError("Invalid API key"), "access", "tool"),
        (KeyError("shelf"), "defect", "tool"),
        (AttributeError("'NoneType' object has no attribute 'id'"), "defect", "tool"),
        (ToolError("Could not rent socket set."), "unclear", "unknown"),
    ],
    ids=repr,
)
def test_what_a_tool_raises(error, fault, layer):
    (finding,) = raising(error).findings

    assert (finding.code, finding.layer) == (f"unrecovered_error.{fault}", layer)
    assert ("retries" in finding.advice) == (fault == "outage")


@pytest.mark.parametrize(
    ("result", "layer"),
    [
        ('{"status": 422, "title": "Hm"}', "decision"),
        ('{"status": 503, "title": "Item not found in the cache"}', "tool"),
        ("HTTP 429", "tool"),
        ('{"error": {"code": -32602, "message": "Hm"}}', "decision"),
        ("Error: 403 Forbidden", "unknown"),
    ],
)
def test_a_status_counts_before_words(result, layer):
    (finding,) = found(conversation("Go", ("rent", {}, result), reply="It failed."))

    assert finding.layer == layer


@pytest.mark.parametrize(("code", "layer"), [(127, "decision"), (1, "unknown")])
def test_a_commands_output_blames_nobody(code, layer):
    made = ("shell", {"command": "pytest"}, f"Exit code: {code}\nOutput:\nConnection refused")

    (finding,) = found(conversation("Go", made, reply="It failed."))

    assert finding.layer == layer


@pytest.mark.parametrize(
    ("mode", "error", "among"),
    [
        ("网关超时", "支付网关拒绝", False),
        ("网络超时", "请求超时", True),
        ("库存不足", "余额不足", False),
        ("订单不存在", "找不到该订单", True),
        ("order not found", "No such user", False),
        ("gateway timeout", "The gateway declined it", False),
    ],
)
def test_a_declared_failure_mode_names_the_same_trouble(mode, error, among):
    (finding,) = raising(ToolError(error), failure_modes=[mode]).findings

    assert finding.params["mode"] == (mode if among else None)


def test_a_refusal_that_the_run_got_past_is_not_met_with_retries():
    looks = [call("lookup_order", order_id=order) for order in ("A-10", "A-100")]
    run = scripted(*looks, "It is a lamp.").run("A-10, or was it A-100?")

    (issue,) = Journal().reflect(run.id)["issues"]

    assert issue["component"] == "decision" and "retries" not in issue["suggestion"]
