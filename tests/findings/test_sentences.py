"""A finding's code and parameters, and the sentences that are made from them."""

from typing import get_args

from tellwhy import Agent, Finding, ToolError, tool
from tellwhy.findings.finding import Kind
from tellwhy.findings.sentences import WORDINGS, advice_for, message_for
from tellwhy.testing import ScriptedModel, call


def test_every_code_begins_with_a_kind():
    assert {code.partition(".")[0] for code in WORDINGS} == set(get_args(Kind))


def test_a_count_chooses_the_singular_or_the_plural():
    code = "context_limit.constraints_lost"
    assert message_for(code, {"count": 1}) == "Working memory had no room for 1 constraint."
    assert message_for(code, {"count": 1200}) == "Working memory had no room for 1,200 constraints."


def test_an_imported_run_is_not_advised_to_resume():
    code = "unrecovered_error.run_failed"
    assert advice_for(code, {}, imported=False).endswith("then resume it.")
    assert advice_for(code, {}, imported=True) == "Check the model and its settings."


def test_a_finding_can_still_be_made_without_a_code():
    assert Finding("run", 1, "loop", "decision", "It looped.", [], "Stop.").params == {}


def test_the_code_and_its_parameters_are_stored_beside_the_text():
    @tool
    def refund() -> str:
        """Refund the order."""
        raise ToolError("The gateway is down.")

    model = ScriptedModel([call("refund"), "I have refunded your order."])
    run = Agent(model=model, tools=[refund]).run("Refund my order.")
    [finding] = [one for one in run.findings if one.kind == "false_success"]
    assert finding.code == "false_success.failed"
    assert finding.params == {"tool": "refund", "step": 1, "status": "failed"}
    assert finding.message == "The reply claims success, but refund failed in step 1."
    stored = run._state.turn.findings[-1]
    assert (stored["code"], stored["params"]) == (finding.code, finding.params)
