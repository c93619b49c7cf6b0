import pytest
from support.shop import scripted

from tellwhy.testing import assert_called, assert_calls, assert_not_called, call

LOOKUP = call("lookup_order", order_id="A-100")


@pytest.fixture
def run():
    return scripted(LOOKUP, call("refund", order_id="A-100", amount="lots"), "No.").run("Go")


def test_true_assertions_pass(run):
    assert_called(run, "lookup_order", order_id="A-100")
    assert_not_called(run, "lookup_order", order_id="A-200")
    assert_not_called(run, "refund")  # its arguments were invalid, so it never ran
    assert_calls(run, [call("lookup_order")])


@pytest.mark.parametrize(
    "check",
    [
        lambda run: assert_called(run, "lookup_order", order_id="A-200"),
        lambda run: assert_called(run, "refund"),
        lambda run: assert_not_called(run, "lookup_order"),
        lambda run: assert_calls(run, []),
        lambda run: assert_calls(run, [LOOKUP, LOOKUP]),
    ],
)
def test_a_false_assertion_lists_what_happened(check, run):
    with pytest.raises(AssertionError, match=r'step 1: lookup_order\(order_id="A-100"\) -> ok'):
        check(run)


def test_a_misspelt_tool_cannot_make_a_check_pass(run):
    with pytest.raises(AssertionError, match="no tool named refnud"):
        assert_not_called(run, "refnud")


def test_every_run_starts_at_the_top_of_the_script():
    agent = scripted(LOOKUP, "Found.")

    assert [agent.run("Go").answer for _ in range(2)] == ["Found.", "Found."]
