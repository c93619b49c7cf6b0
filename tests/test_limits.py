"""Budgets, loops, retries and fallbacks."""

import asyncio
from datetime import UTC, datetime, timedelta
from itertools import count
from urllib.error import HTTPError

import pytest
from support.governed import ASK_LARGE, governed
from support.journal import column, sql
from support.provider import chat, function
from support.shop import lookup_order, scripted

from tellwhy import Agent, Journal, TellwhyError, Tool, ToolError, tool
from tellwhy.events import event
from tellwhy.gate import writer
from tellwhy.testing import call

LOOK = call("lookup_order", order_id="A-100")


def cause():
    return column("SELECT cause FROM runs")[0]


def warnings():
    return column("SELECT step FROM events WHERE kind = 'notice'")


def looking(provider, usage):
    for number in range(9):
        reply = chat(None, function("lookup_order", {"order_id": f"B-{number}"}))
        reply["json"]["usage"] = usage
        provider.will(reply)


@pytest.mark.parametrize(("limit", "steps"), [({"max_tokens": 2500}, 3), ({"max_cost": 0.004}, 2)])
def test_a_budget_stops_the_run_before_its_next_request(provider, limit, steps):
    looking(provider, {"prompt_tokens": 900, "completion_tokens": 100})

    run = Agent(model="openai:gpt-4o", tools=[lookup_order], **limit).run("Go")

    assert run.status == "stopped" and len(provider.requests) == steps
    assert f"reached {next(iter(limit))}" in cause()


@pytest.mark.parametrize("limit", ["max_tokens", "max_cost"])
def test_a_budget_that_cannot_be_counted_is_not_ignored(provider, limit):
    looking(provider, None)

    run = Agent(model="openai:m", tools=[lookup_order], **{limit: 10**6}).run("Go")

    assert run.status == "stopped" and "cannot be kept" in cause()


def test_the_time_limit_ends_a_call_that_hangs():
    async def hang():
        await asyncio.Event().wait()

    run = scripted(call("hang"), tools=[tool(hang, effect="read")], max_seconds=0.2).run("Go")

    assert run.status == "stopped" and "max_seconds" in cause()


def test_waiting_for_a_person_uses_no_time_and_a_resume_refills_no_limit(monkeypatch):
    large = call("refund", order_id="A-100", amount=900)
    agent = governed(ASK_LARGE, large, LOOK, LOOK, max_steps=2, max_seconds=600)
    with monkeypatch.context() as yesterday:
        moment = datetime.now(UTC) - timedelta(days=1)
        yesterday.setattr(writer, "timestamp", lambda: event.timestamp(moment))
        run = agent.run("Go")
    Journal().approve(run.approval.id, by="finance")

    assert agent.resume(run.id).status == "stopped" and "max_steps" in cause()


@pytest.mark.parametrize(
    "setting",
    [{"max_tokens": 0}, {"max_cost": "1"}, {"max_seconds": float("nan")}, {"min_confidence": 80}],
)
def test_a_limit_that_means_nothing_is_refused(setting):
    with pytest.raises(TellwhyError, match=next(iter(setting))):
        scripted(**setting)


def test_an_identical_call_is_warned_at_the_third_and_stopped_at_the_sixth(provider):
    provider.will(*[chat(None, function("lookup_order", {"order_id": "A-100"}))] * 9)

    run = Agent(model="openai:m", tools=[lookup_order]).run("Go")

    warned = ["in a loop" in str(request["messages"]) for request in provider.requests]
    assert run.status == "stopped" and warned == [False] * 3 + [True] * 3
    assert 'lookup_order(order_id="A-100") was called 6 times' in cause()


def test_a_cycle_is_a_loop():
    other = call("refund", order_id="A-100", amount=1)

    run = scripted(*[LOOK, other] * 9).run("Go")

    assert (run.status, warnings()[0]) == ("stopped", 5) and "cycle" in cause()
    assert column("SELECT steps FROM runs") == [11]


def test_the_same_failure_under_ever_new_arguments_is_no_progress():
    def search(query: str):
        raise ToolError("The index is down.")

    run = scripted(*(call("search", query=str(n)) for n in range(9)), tools=[search]).run("Go")

    assert (run.status, warnings()[0]) == ("stopped", 3) and "failed 6 times" in cause()


def test_polling_whose_result_changes_is_no_loop_even_with_a_pause_between():
    progress = count()
    tools = [tool(lambda: next(progress), name="poll"), tool(lambda: "ok", name="pause")]

    run = scripted(*[call("poll"), call("pause")] * 9, "done", tools=tools).run("Go")

    assert run.status == "done" and not warnings()


def test_a_model_that_heeds_the_warning_goes_on():
    other = call("refund", order_id="A-100", amount=1)

    assert scripted(*[LOOK] * 5, other, *[LOOK] * 3, "done").run("Go").status == "done"


@pytest.mark.parametrize(
    ("effect", "error", "tries"),
    [
        ("read", ConnectionError(), 3),
        ("idempotent", TimeoutError(), 3),
        ("write", ToolError("busy", retryable=True), 3),
        ("write", ConnectionError(), 1),
        ("read", ValueError(), 1),
    ],
)
def test_only_what_is_safe_and_may_help_is_retried_and_under_one_key(effect, error, tries):
    keys = []

    def flaky(idempotency_key: str):
        keys.append(idempotency_key)
        raise error

    made = tool(flaky, effect=effect, retries=2)
    scripted(call("flaky"), call("flaky"), "done", tools=[made]).run("Go")

    assert len(keys) == 2 * tries and len(set(keys)) == 2 and not made.parameters["properties"]


def test_a_tool_from_a_schema_receives_the_key_too():
    def send(to, idempotency_key):
        return idempotency_key

    made = Tool(name="send", parameters={"properties": {"to": {}}}, function=send)

    run = scripted(call("send", to="x"), "done", tools=[made]).run("Go")

    assert column("SELECT result FROM tool_calls")[0].startswith(run.id)


def test_a_fallback_answers_for_a_failed_call_and_the_model_is_told(provider):
    def cached(order_id: str):
        return {"total": 79}

    provider.will(chat(None, function("lookup_order", {"order_id": "Z"})))
    tools = [tool(lookup_order.function, effect="read", fallback=cached)]

    run = Agent(model="openai:m", tools=tools).run("Go")

    told = provider.requests[1]["messages"][-1]["content"]
    assert "cached stood in" in told and "79" in told and "Fallback   cached" in run.why()
    assert sql("SELECT tool, status FROM tool_calls") == [
        ("lookup_order", "error"),
        ("cached", "ok"),
    ]


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ({"fallback": tool(lambda order: 1, name="other")}, "same arguments"),
        ({"reconcile": lambda order: True}, "Did you mean order_id?"),
        ({"retries": -1}, "whole number"),
    ],
)
def test_a_way_to_recover_that_could_not_work_is_refused_at_once(option, advice):
    with pytest.raises(TellwhyError, match=advice):
        tool(lookup_order.function, **option)


@pytest.mark.parametrize(
    ("effect", "errors", "falls_back"),
    [
        ("write", [ToolError("Declined.")], True),
        ("write", [ConnectionRefusedError()], True),
        ("write", [KeyError("receipt")], False),
        ("write", [HTTPError("", 504, "Gateway Timeout", {}, None)], False),
        ("idempotent", [TimeoutError(), ConnectionRefusedError()], False),
        ("read", [TimeoutError(), KeyError()], True),
    ],
)
def test_a_fallback_never_repeats_what_may_have_happened(effect, errors, falls_back):
    def pay():
        raise errors.pop(0)

    def backup(): ...

    scripted(call("pay"), "Hm.", tools=[tool(pay, effect=effect, retries=1, fallback=backup)]).run(
        "Go"
    )

    assert ("backup" in column("SELECT tool FROM tool_calls")) == falls_back
