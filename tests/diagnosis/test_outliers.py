import json
from typing import Literal

import pytest
from support.logs import conversation, imported
from support.shop import lookup_order, refund, scripted

from tellwhy import Agent, Journal, TellwhyError, ToolError, tool
from tellwhy.testing import ScriptedModel, call

LOOKUP = call("lookup_order", order_id="A-100")


def pay(amount, order="A-100"):
    return call("refund", order_id=order, amount=amount)


def ship(
    items: list[str],
    address: str = "",
    note: str = "",
    details: str = "",
    reason: Literal["not needed", "wrong size"] = "not needed",
    express: bool = False,
):
    if not items:
        raise ToolError("Nothing to ship.")
    return "shipped"


@tool(effect="idempotent")
def set_flag(on: bool):
    return "set"


def run_of(*calls, prompt="Refund A-100", user=None, **settings):
    tools = [lookup_order, refund, ship, set_flag]
    return scripted(*calls, "Done.", tools=tools, **settings).run(prompt, user=user).id


def standings(*runs):
    return [(one["score"], one["step"]) for one in Journal().outliers(*runs)]


def test_the_run_that_paid_another_amount_stands_out_at_that_step():
    runs = [run_of(LOOKUP, pay(80)), run_of(pay(80.0)), run_of(LOOKUP, LOOKUP, pay(8))]
    runs += [run_of(LOOKUP, pay(80)), run_of(LOOKUP)]

    assert standings(*runs) == [(0.4, None), (0.4, None), (0.8, 3), (0.4, None), (0.8, None)]


def test_a_run_with_some_writes_in_common_is_nearer_than_one_with_none():
    good = [run_of(pay(1), pay(2)) for _ in range(3)]

    *_, partly, wholly = standings(*good, run_of(pay(1), pay(3)), run_of(pay(4), pay(5)))

    assert partly[0] < wholly[0] and (partly[1], wholly[1]) == (2, 1)


def shipping(*items, **arguments):
    return call("ship", items=[*items], **arguments)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([pay(1), pay(2)], [pay(2), pay(1)]),
        ([shipping("a", "b")], [shipping("b", "A")]),
        ([shipping("a")], [shipping("a", express=False)]),
        ([shipping("a", note="broken")], [shipping("a", note="台灯坏了")]),
        ([shipping("a", details="Broken")], [shipping("a", details="The lamp arrived broken.")]),
        ([shipping("a", details="台灯坏了，请补发")], [shipping("a", details="补发台灯")]),
        ([shipping("a")], [shipping(), shipping("a")]),
        ([call("set_flag", on=True)], [call("set_flag", on=True)] * 2),
    ],
)
def test_what_makes_no_difference(one, other):
    assert standings(run_of(*one), run_of(*other)) == [(0, None), (0, None)]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (shipping("a"), shipping("a", "a")),
        (shipping("a"), shipping("a", reason="wrong size")),
        (
            shipping("a", address="12 Elm St. Apt 4, Salt Lake City, UT 84101"),
            shipping("a", address="21 Elm St. Apt 4, Salt Lake City, UT 84101"),
        ),
        (shipping("a", address="北京市朝阳区建国路88号"), shipping("a", address="上海市南京路8号")),
    ],
)
def test_what_makes_one(one, other):
    assert standings(run_of(one), run_of(other)) == [(0.5, 1), (0.5, 1)]


def test_paying_twice_differs_at_the_second_time():
    assert standings(run_of(pay(80)), run_of(pay(80)), run_of(pay(80), pay(80)))[2] == (0.5, 2)


def test_a_blocked_write_changed_nothing():
    assert standings(run_of(pay(9), policy="default: block"), run_of()) == [(0, None), (0, None)]


def test_a_run_counts_with_its_earlier_turns_and_its_sub_agents():
    def chat(name, amount):
        clerk = Agent(name="clerk", model=ScriptedModel([pay(amount), "Paid."]), tools=[refund])
        model = ScriptedModel.conversation([LOOKUP, call("clerk", task=name), "Paid."], "Bye.")
        agent = Agent(model=model, tools=[lookup_order, clerk])
        return [agent.run(said, conversation=name).id for said in ("Refund it", "Thanks")]

    chats = [chat("a", 80), chat("b", 80), chat("c", 8)]

    found = Journal().outliers(*(last for _, last in chats))

    assert [(one["step"], one["step_run_id"]) for one in found] == [
        (None, None),
        (None, None),
        (2, chats[2][0]),
    ]


def test_masked_values_are_compared_as_they_were_and_shown_masked(tellwhy):
    mails = ["ann@example.com", "ann@example.com", "bob@example.com"]
    runs = [run_of(shipping("a", address=mail), mask=True) for mail in mails]

    assert [step for _, step in standings(*runs)] == [None, None, 1]
    assert "example.com" not in tellwhy("outliers", *runs).stdout


def test_an_imported_call_that_is_all_text_is_no_change():
    paid = ("refund", {"order": "A-1"}, "ok")
    handed = ("hand_over", {"summary": "She wants more."}, "ok")
    logs = [
        conversation("Refund", *calls) for calls in ([paid], [paid, handed], [("wipe", {}, "ok")])
    ]
    runs = imported("\n".join(json.dumps({"messages": log}) for log in logs)).runs

    assert [step for _, step in standings(*(run["id"] for run in runs))] == [None, None, 1]


def test_a_null_in_an_imported_schema_limits_nothing():
    unset = dict.fromkeys(["enum", "format", "pattern", "properties"])  # as Google's SDK dumps it
    fields = {"note": unset | {"type": "STRING"}, "more": unset | {"type": "OBJECT"}}
    tools = [{"name": "refund", "parameters": {"type": "OBJECT", "properties": fields}}]
    calls = [{"order": "A-1", "note": text, "more": {"memo": text}} for text in ("Torn", "Ripped")]
    logs = [conversation("Refund", ("refund", arguments, "ok")) for arguments in calls]
    runs = imported("\n".join(json.dumps({"messages": log, "tools": tools}) for log in logs)).runs

    assert standings(*(run["id"] for run in runs)) == [(0, None), (0, None)]


def test_one_run_or_an_erased_one_is_refused():
    first, second = run_of(), run_of()
    Journal().erase(second)

    with pytest.raises(TellwhyError, match="at least two"):
        Journal().outliers(first, first)
    with pytest.raises(TellwhyError, match=f"{second} was erased"):
        Journal().outliers(first, second)


def test_the_command(tellwhy):
    runs = [run_of(pay(80)), run_of(pay(80)), run_of(LOOKUP, pay(8)), run_of(pay(80)), run_of()]

    shown = tellwhy("outliers", *runs).stdout

    assert shown.splitlines()[1] == f'{runs[2]}  0.80   step 2: refund(order_id="A-100", amount=8)'
    assert 'never made refund(order_id="A-100", amount=80)' in shown
    assert f"tellwhy why {runs[2]} --step 2" in shown
    assert json.loads(tellwhy("outliers", *runs, "--json").stdout) == Journal().outliers(*runs)
    assert "changed the same" in tellwhy("outliers", *runs[:2]).stdout


def test_a_report_compares_with_runs_that_were_asked_the_same(database):
    alike = [run_of(LOOKUP, pay(80)) for _ in range(2)]
    run_of(pay(80), prompt="Another task"), run_of(pay(80), user={"id": "another"})
    odd = run_of(LOOKUP, pay(80), pay(80))

    report = Journal().reflect(odd)

    assert {*report["compared"]["others"]} == {*alike}
    assert (3, "compared") in [(one["steps"][0], one["method"]) for one in report["issues"]]


def test_a_difference_is_a_root_cause_only_in_a_run_that_went_wrong(tellwhy):
    others = [run_of(shipping("a"), shipping("secret"), prompt=f"Try {n}") for n in range(2)]
    odd, journal = run_of(shipping("a"), shipping("b")), Journal()
    assert journal.reflect(odd)["compared"] is None
    assert journal.reflect(odd, against=others)["root_cause"] is None
    journal.feedback(odd, good=False, by="ops")

    report = journal.reflect(odd, against=others)

    assert (report["root_cause"]["step"], report["root_cause"]["method"]) == (2, "compared")
    assert "secret" not in json.dumps(report)
    shown = tellwhy("reflect", odd, "--against", others[0], "--against", others[1]).stdout
    assert "0 of 2 other runs of this task made this write" in shown and "[compared]" in shown


def test_a_report_names_a_write_that_was_left_out_and_passes_over_an_erased_run():
    paid = [run_of(LOOKUP, pay(80)) for _ in range(3)]
    Journal().erase(paid[0])

    (issue,) = Journal().reflect(run_of(LOOKUP))["issues"]

    assert issue["description"].startswith(
        "Of 2 other runs of this task, most made a call to refund"
    )
