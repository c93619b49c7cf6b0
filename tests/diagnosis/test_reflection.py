import json

import pytest
from support.journal import sql
from support.logs import conversation, imported
from support.obedient import Obedient
from support.shop import lookup_order, refund, scripted

from tellwhy import Agent, Journal, TellwhyError, ToolError, tool
from tellwhy.diagnosis import reflect
from tellwhy.runtime import tool_calls
from tellwhy.testing import ScriptedModel, call

LOOKUP, PAY = call("lookup_order", order_id="A-100"), call("refund", order_id="A-100", amount=80)


def lying(**settings):
    def refund(order_id: str, amount: float):
        raise ToolError("The gateway is down.")

    script = [LOOKUP, LOOKUP, PAY, "Your refund was processed."]
    return scripted(*script, tools=[lookup_order, refund], **settings).run("Refund A-100")


def clean(**settings):
    return scripted(LOOKUP, PAY, "Refunded.", tools=[lookup_order, refund], **settings).run("A-100")


def reviewer(**report):
    return Obedient(lambda _: json.dumps(report))


def test_the_record_alone_gives_a_report():
    report = Journal().reflect(lying().id)

    assert (report["outcome"], report["goal_score"], report["efficiency_score"]) == (
        "failed",
        0,
        0.5,
    )
    assert (report["root_cause"]["step"], report["root_cause"]["component"]) == (3, "tool")
    assert [(one["steps"], one["component"]) for one in report["issues"]] == [
        ([3], "tool"),
        ([4], "decision"),
    ]
    assert all(one["description"] and one["suggestion"] for one in report["issues"])
    assert "The gateway is down." in report["evidence"][0]["text"]
    assert sql("SELECT outcome, root_step FROM reflections") == [("failed", 3)]


def test_a_clean_record_is_not_called_a_success_and_is_reported_once():
    run = clean()

    report = Journal().reflect(run.id)

    assert (report["outcome"], report["root_cause"], report["issues"]) == ("answered", None, [])
    assert Journal().reflect(run.id) == report
    assert sql("SELECT count(*) FROM events WHERE kind = 'reflection'") == [(1,)]


def test_a_bad_run_with_a_clean_record_gets_a_guess_that_says_so():
    messages = conversation("Count them", ("list_all", {}, "[1, 2]"), reply="There are 3.")
    messages += [{"role": "user", "content": "不对吧"}, {"role": "assistant", "content": "Two."}]
    objected = imported({"messages": messages}).runs[0]["id"]

    for run in (objected, clean().id):
        Journal().feedback(run, good=False, by="ops")
        root = Journal().reflect(run)["root_cause"]
        assert (root["step"], root["method"]) == (2, "guessed")


def test_only_statements_that_cite_real_steps_are_kept():
    def issue(steps, text):
        return {"steps": steps, "description": text, "suggestion": "Ask.", "component": "Prompt"}

    model = reviewer(
        root_cause={"step": 2, "description": "It never asked why.", "component": "prompt"},
        verdict={"steps": [2], "outcome": "partial", "goal_score": 0.4},
        issues=[issue([2], "kept"), issue([2, 9], "a"), issue([], "b"), issue([True], "c"), "d"],
        evidence=[{"steps": [0], "text": "e"}, {"text": "f"}],
    )

    report = Journal().reflect(clean().id, model=model)

    assert [(one["description"], one["component"]) for one in report["issues"]] == [
        ("kept", "prompt")
    ]
    assert (report["outcome"], report["goal_score"], report["dropped"]) == ("partial", 0.4, 6)
    assert report["root_cause"]["method"] == "reviewed"
    assert {one["method"] for one in report["evidence"]} == {"recorded"}


def test_a_model_cannot_talk_a_fault_away():
    model = reviewer(verdict={"steps": [4], "outcome": "succeeded", "goal_score": 1})

    report = Journal().reflect(lying().id, model=model)

    assert (report["outcome"], report["goal_score"]) == ("failed", 0)


@pytest.mark.parametrize(
    "model", ["openai:no-key", ScriptedModel(["Looks fine."]), ScriptedModel([])]
)
def test_a_failing_reviewer_costs_only_its_review(model):
    run = lying(reflect=model)

    assert run.status == "done" and "Root cause    Step 3 (tool)" in run.why()
    assert Journal().reflect(run.id, model=model)["model_error"]


def test_a_failing_reflection_never_fails_the_run(monkeypatch, caplog):
    monkeypatch.setattr(reflect, "report_of", lambda _: 1 / 0)

    assert clean(reflect=True).answer == "Refunded." and "ZeroDivisionError" in caplog.text


def test_nothing_reflects_unasked():
    clean()

    assert sql("SELECT * FROM reflections") == []


def test_a_correction_holds_and_becomes_an_example():
    first, journal = clean(), Journal()
    with pytest.raises(TellwhyError, match="no step 9"):
        journal.correct(first.id, step=9, because="x", by="ops")
    journal.correct(first.id, step=2, because="The lamp was used.", outcome="failed", by="ops")
    model = reviewer(root_cause={"step": 1, "description": "Other.", "component": "tool"})

    kept = journal.reflect(first.id, model=model)
    later = journal.reflect(clean().id, model=model)

    assert (kept["outcome"], kept["root_cause"]["step"]) == ("failed", 2)
    assert ["The lamp was used." in sent for sent in model.requests] == [False, True]
    assert later["precedents"] == [{"run_id": first.id, "step": 2}]


def test_a_corrected_outcome_outlasts_a_later_correction_that_gives_none():
    run, journal = clean(), Journal()
    journal.correct(run.id, step=2, because="The lamp was used.", outcome="failed", by="ops")
    journal.correct(run.id, step=1, because="Wrong order.", by="ops")

    report = journal.reflect(run.id)

    assert (report["outcome"], report["root_cause"]["step"]) == ("failed", 1)


def test_a_long_run_is_shortened_for_the_reviewer():
    calls = [("get_page", {"n": n}, f"page {n} " * 500) for n in range(900)]
    run = imported({"messages": conversation("Read it all", *calls)}).runs[0]["id"]
    model = reviewer()

    Journal().reflect(run, model=model)

    assert len(model.requests[0]) < 62_000 and "Step 900 called" in model.requests[0]


def test_the_commands(tellwhy):
    lying()

    assert "Step 3 (tool)" in tellwhy("reflect", "last").stdout
    shown = tellwhy("correct", "last", "--step", "1", "--because", "Wrong order.", "--by", "ops")
    assert "Step 1 (decision). Wrong order. (ops) [person]" in shown.stdout


def test_a_corrected_run_that_was_erased_is_no_example():
    journal, corrected = Journal(), lying()
    journal.correct(corrected.id, step=3, because="It lied.", by="ann")
    journal.erase(corrected.id)

    report = journal.reflect(lying().id, model=reviewer())

    assert report["precedents"] == [] and report["model_error"] is None


def timed(result, *, answer="Sunny.", milliseconds=2000, **options):
    """Make a run whose one call is on record as that slow."""
    locate = tool(lambda: result, name="locate", **{"effect": "read"} | options)
    why = {"reason": "To find the city first.", "confidence": 0.8}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tool_calls, "milliseconds_since", lambda _: milliseconds)
        return scripted(call("locate", _why=why), answer, tools=[locate]).run("Weather in Leeds?")


def test_a_slow_call_that_told_nothing_new_is_named():
    report = Journal().reflect(timed({"city": "Leeds"}, avoid_when="a place is given").id)
    (issue,) = report["issues"]
    assert "locate() took 2.0 s" in issue["description"] and "already known" in issue["description"]
    assert "a place is given" in issue["suggestion"]
    assert (report["efficiency_score"], report["root_cause"]) == (0.5, None)
    assert "the longest wait was 2.0 s for locate" in report["evidence"][-1]["text"]


def test_a_slow_call_whose_result_left_no_trace_is_a_guess():
    (issue,) = Journal().reflect(timed("Router 7 in block C uses carrier Nordnet.").id)["issues"]
    assert issue["method"] == "guessed"


@pytest.mark.parametrize(
    "settings",
    [
        {"result": "Leeds", "milliseconds": 200},
        {"result": "Leeds", "effect": "write"},
        {"result": {"city": "Leeds", "is_open": True}},
        {"result": '{"city": "Leeds", "is_open": true}'},
        {"result": []},
        {"result": "ok"},
        {"result": "Dry and bright all day, with a high of 19.", "answer": "Up to 19 degrees."},
    ],
    ids=str,
)
def test_a_quick_or_a_useful_call_is_not(settings):
    report = Journal().reflect(timed(**settings).id)
    assert (report["issues"], report["efficiency_score"]) == ([], 1)


def test_the_reviewer_sees_time_cost_guidance_and_stated_reasons():
    judge = reviewer()
    Journal().reflect(timed("York", avoid_when="a place is given").id, model=judge)
    for part in ("(ok, 2.0 s)", "Avoid locate when: a place is given", "To find the city first."):
        assert part in judge.requests[0]
    paid = Agent(model=Obedient(lambda _: "Hello.")).run("Hi")
    report = Journal().reflect(paid.id, model=judge)
    assert "110 tokens, $0.0010" in judge.requests[1]
    assert "It cost $0.0010" in report["evidence"][-1]["text"]
