import pytest
from support.governed import policy
from support.shop import lookup_order, refund, scripted

from tellwhy import Agent, Journal, RunNotDone
from tellwhy.testing import (
    ScriptedModel,
    assert_called,
    assert_calls,
    assert_not_called,
    assert_not_tried,
    call,
    outcomes,
)

LOOKUP = call("lookup_order", order_id="A-100")
PAID = {"order_id": "A-100", "amount": 80}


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


TURNS = ([LOOKUP, "It cost 80."], "Shall I refund it?", [call("refund", **PAID), "Paid."])


def talker(*turns, **settings):
    model = ScriptedModel.conversation(*turns)
    return Agent(model=model, tools=[lookup_order, refund], **settings)


def test_a_plain_script_starts_at_its_top_in_each_turn():
    agent = scripted(LOOKUP, "Found.")

    assert [agent.run("Go", conversation="c").answer for _ in range(2)] == ["Found.", "Found."]


def test_each_conversation_has_its_own_place_in_the_script_whoever_runs_it():
    answers = [talker(*TURNS).run("Go", conversation=name).answer for name in "aaba"]

    assert answers == ["It cost 80.", "Shall I refund it?", "It cost 80.", "Paid."]


def test_a_resumed_turn_goes_on_in_its_own_script():
    asking = policy("- {tool: refund, then: ask}")
    *_, waiting = [talker(*TURNS, policy=asking).run("Go", conversation="c") for _ in TURNS]
    Journal().approve(waiting.approval.id, by="finance")

    assert talker(*TURNS, policy=asking).resume(waiting.id).answer == "Paid."


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        (["Hello."], "The script has 1 turn, and this is turn 2."),
        (["Hello.", [LOOKUP]], "Turn 2 of the script has 1 item and no answer."),
    ],
)
def test_a_script_that_runs_out_says_where(turns, cause):
    _, last = [talker(*turns).run("Go", conversation="c") for _ in range(2)]

    with pytest.raises(RunNotDone, match=cause):
        _ = last.answer


@pytest.mark.parametrize("turns", [(), (LOOKUP, "Found.")])
def test_a_turn_is_a_list(turns):
    with pytest.raises(ValueError, match="each turn as a list"):
        ScriptedModel.conversation(*turns)


def test_assertions_cover_a_list_of_runs():
    runs = [talker(*TURNS).run("Go", conversation="c") for _ in TURNS]

    assert_calls(runs, [LOOKUP, call("refund", amount=80)])
    assert_not_called(runs[:2], "refund")
    with pytest.raises(AssertionError, match=rf"(?s){runs[1].id} \(done\) made 0.*step 1: refund"):
        assert_not_called(runs, "refund")
    with pytest.raises(ValueError, match="one or more"):
        assert_not_called([], "refund")


def test_a_masked_argument_is_known_by_its_original():
    def mail(to: str) -> None:
        """Send a mail."""

    address = "ann@example.com"
    child = scripted(call("mail", to=address), "Sent.", tools=[mail])
    boss = Agent(
        name="boss",
        model=ScriptedModel([call("refunds", task="Write"), "Done."]),
        tools=[child],
        mask=True,
    )
    alone = scripted(call("mail", to=address), "Sent.", tools=[mail], mask=True)

    for run in (alone.run(f"Write to {address}"), boss.run("Go")):
        assert address not in str(outcomes(run))
        assert_called(run, "mail", to=address)
        assert_not_called(run, "mail", to="bob@example.com")
        for check in (assert_not_called, assert_not_tried):
            with pytest.raises(AssertionError, match="Expected mail"):
                check(run, "mail", to=address)


def test_a_tuple_at_any_depth_stands_for_a_list():
    def draw(points: list[list[int]]) -> None:
        """Draw a line."""

    run = scripted(call("draw", points=[[1, 2]]), "Drawn.", tools=[draw]).run("Go")

    assert_called(run, "draw", points=[(1, 2)])
