import asyncio
import contextvars
import json
import threading
from datetime import date

import pytest
from pydantic import BaseModel, Field
from support.journal import column, errors, sql
from support.shop import scripted

from tellwhy import Agent, RunNotDone, TellwhyError, ToolError, tool
from tellwhy.testing import assert_calls, call

LOOKUP = call("lookup_order", order_id="A-100")
REFUND = call("refund", order_id="A-100", amount=80)


def test_a_run_goes_from_request_to_answer():
    run = scripted(LOOKUP, REFUND, "Refunded.").run("Refund A-100", user={"role": "support"})

    assert (run.status, run.answer) == ("done", "Refunded.")
    assert_calls(run, [LOOKUP, REFUND])
    assert sql("SELECT id, agent, status, answer, steps FROM runs") == [
        (run.id, "refunds", "done", "Refunded.", 3)
    ]
    assert column("SELECT json_extract(body, '$.user.role') FROM events WHERE seq = 1") == [
        "support"
    ]


def test_the_last_allowed_steps_calls_run_and_then_the_run_stops():
    run = scripted(LOOKUP, REFUND, "Refunded.", max_steps=2).run("Refund A-100")

    assert run.status == "stopped"
    assert_calls(run, [LOOKUP, REFUND])
    with pytest.raises(RunNotDone, match="max_steps"):
        _ = run.answer


def test_the_answer_may_be_the_last_allowed_step():
    assert scripted(LOOKUP, "Found.", max_steps=2).run("Find A-100").status == "done"


def test_reads_run_together_and_writes_in_order():
    log, meeting = [], threading.Barrier(2, timeout=10)

    @tool(effect="read")
    def read(name: str):
        meeting.wait()  # only passes if both reads are running
        log.append("read")

    async def write(name: str):
        log.append(f"{name} begins")
        await asyncio.sleep(0.01)
        log.append(f"{name} ends")

    reads = [call("read", name="a"), call("read", name="b")]
    step = [*reads, call("write", name="x"), call("write", name="y"), *reads]
    scripted(step, "Done.", tools=[read, write]).run("Go")

    assert log == ["read", "read", "x begins", "x ends", "y begins", "y ends", "read", "read"]
    assert column("SELECT status FROM tool_calls") == ["ok"] * 6


def test_the_intent_is_stored_before_the_tool_runs():
    def pay(amount: int):
        return sql("SELECT tool, arguments, status FROM tool_calls")

    scripted(call("pay", amount=5), "Paid.", tools=[pay]).run("Pay 5")
    assert json.loads(column("SELECT result FROM tool_calls")[0]) == [
        ["pay", '{"amount":5}', "running"]
    ]


@pytest.mark.parametrize(
    ("raised", "effect", "message", "retryable"),
    [
        (ToolError("Card declined."), "write", "Card declined.", False),
        (ToolError("Busy.", retryable=True), "write", "Busy.", True),
        (KeyError("total"), "read", "KeyError: 'total'", False),
        (ConnectionError("reset"), "read", "ConnectionError: reset", True),
        (ConnectionError("reset"), "write", "ConnectionError: reset", False),
        (SystemExit(3), "read", "RuntimeError: SystemExit(3)", False),
        (StopIteration(), "read", "RuntimeError: StopIteration()", False),
        (asyncio.CancelledError(), "read", "CancelledError", False),
    ],
)
def test_a_failure_reaches_the_model_as_a_structured_error(raised, effect, message, retryable):
    @tool(effect=effect)
    def fragile():
        raise raised

    assert scripted(call("fragile"), "Sorry.", tools=[fragile]).run("Go").answer == "Sorry."
    assert errors() == [{"kind": "tool_failed", "message": message, "retryable": retryable}]


@pytest.mark.parametrize(("effect", "status"), [("read", "error"), ("write", "unknown")])
@pytest.mark.parametrize("style", ["sync", "async"])
def test_a_tool_that_hangs_times_out(effect, status, style):
    release = threading.Event()

    async def sleep():
        await asyncio.Event().wait()

    hang = sleep if style == "async" else lambda: release.wait()
    slow = tool(hang, name="slow", effect=effect, timeout=0.05)

    scripted(call("slow"), "Sorry.", tools=[slow]).run("Go")
    release.set()
    assert column("SELECT status FROM tool_calls") == [status]
    assert errors()[0]["retryable"] is (effect == "read")


def test_a_tool_cannot_change_the_record_of_its_call():
    kept = {"count": 0}

    def bump(items):
        items.append("added")
        kept["count"] += 1
        return kept

    run = scripted(*[call("bump", items=["a"])] * 2, "Done.", tools=[bump]).run("Go")
    assert_calls(run, [call("bump", items=["a"])] * 2)
    assert '{"count": 1}' in run.why()


def test_a_cancelled_run_ends_on_record_with_a_result_for_every_call():
    async def scenario():
        began = asyncio.Event()

        async def pay():
            began.set()
            await asyncio.Event().wait()

        agent = scripted([call("pay"), call("pay")], "Paid.", tools=[pay])
        task = asyncio.create_task(agent.arun("Pay"))
        await began.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(scenario())
    assert column("SELECT status FROM runs") == ["cancelled"]
    assert column("SELECT status FROM tool_calls") == ["unknown", "cancelled"]


def test_the_sync_facade_works_inside_a_running_loop_and_keeps_the_context():
    tenant = contextvars.ContextVar("tenant")
    agent = scripted(call("whose"), "Done.", tools=[tool(lambda: tenant.get(), name="whose")])

    async def notebook():
        tenant.set("acme")
        return agent.run("Go")

    assert asyncio.run(notebook()).answer == "Done."
    assert column("SELECT result FROM tool_calls") == ["acme"]


def test_a_tool_may_run_another_agent():
    inner = scripted("Inner.")

    def from_a_thread():
        return inner.run("Go").answer

    async def from_the_loop():
        return inner.run("Go").answer

    step = [call("from_a_thread"), call("from_the_loop")]
    scripted(step, "Done.", tools=[from_a_thread, from_the_loop]).run("Go")
    assert column("SELECT result FROM tool_calls")[0] == "Inner."
    assert "await agent.arun" in errors()[0]["message"]


def test_concurrent_runs_of_one_agent_stay_apart():
    agent = scripted(LOOKUP, REFUND, "Refunded.")

    async def crowd():
        return await asyncio.gather(*(agent.arun(f"Refund A-100, {n}") for n in range(30)))

    runs = asyncio.run(crowd())
    assert len({run.id for run in runs}) == 30
    assert column("SELECT count(*) FROM tool_calls GROUP BY run_id") == [2] * 30


STREAMED = "run_started request decision call result request text decision run_ended"


def test_a_stream_yields_events_and_text_then_the_run():
    stream = scripted(LOOKUP, "Found.").stream("Find A-100")
    with pytest.raises(RunNotDone):
        _ = stream.run
    events = list(stream)

    assert " ".join(event.kind for event in events) == STREAMED
    assert "".join(event.text for event in events) == stream.run.answer == "Found."
    with pytest.raises(TellwhyError, match="once"):
        list(stream)


def test_an_async_stream_is_live():
    async def scenario():
        seen = asyncio.Event()
        wait = tool(lambda: seen.wait(), name="wait", timeout=10)
        stream, kinds = scripted(call("wait"), "Done.", tools=[wait]).stream("Go"), []
        async for event in stream:
            kinds.append(event.kind)
            if event.kind == "call":
                seen.set()
        return " ".join(kinds)

    assert asyncio.run(scenario()) == STREAMED
    assert column("SELECT status FROM tool_calls") == ["ok"]


def test_leaving_a_stream_cancels_its_run():
    @tool(effect="read")
    async def wait():
        await asyncio.Event().wait()

    for event in scripted(call("wait"), "Done.", tools=[wait]).stream("Go"):
        if event.kind == "call":
            break
    assert sql("SELECT runs.status, tool_calls.status FROM runs, tool_calls") == [
        ("cancelled",) * 2
    ]


class Receipt(BaseModel):
    amount: float = Field(gt=0)
    paid_on: date


RECEIPT = '{"amount": 80, "paid_on": "2026-03-10"}'


@pytest.mark.parametrize(
    "text", [RECEIPT, f"```json\n{RECEIPT}\n```", f"Here:\n```\n{RECEIPT}\n```"]
)
def test_a_typed_answer_is_an_instance(text):
    run = scripted(text, output=Receipt).run("Refund A-100")
    assert run.answer == Receipt(amount=80, paid_on=date(2026, 3, 10))
    assert json.loads(column("SELECT answer FROM runs")[0]) == json.loads(RECEIPT)


def test_an_answer_of_the_wrong_shape_is_sent_back():
    run = scripted("Done!", RECEIPT.replace("80", "-1"), RECEIPT, output=Receipt).run("Go")
    assert run.answer.amount == 80
    assert "amount: Input should be greater than 0" in " ".join(run.why().split())


def test_a_model_that_cannot_answer_fails_the_run():
    with pytest.raises(RunNotDone, match=r"three tries.*empty"):
        _ = scripted("", " ", "", "Too late.").run("Go").answer


@pytest.mark.parametrize(
    ("why", "recorded"),
    [
        ({"reason": "Needed.", "confidence": "0.5"}, ("Needed.", 0.5)),
        ('{"reason": "Needed.", "confidence": "90%"}', ("Needed.", 0.9)),
        ("Needed.", ("Needed.", None)),
        ({"reason": " ", "confidence": 0}, (None, 0)),
        ({"reason": 5, "confidence": 80, "alternatives": {}}, (None, None)),
        ({"confidence": True}, (None, None)),
        ({"confidence": float("nan")}, (None, None)),
        ([1], (None, None)),
    ],
)
def test_a_malformed_explanation_is_missing_and_the_call_still_runs(why, recorded):
    run = scripted(call("lookup_order", order_id="A-100", _why=why), "Found.").run("Go")
    assert sql("SELECT reason, confidence FROM decisions")[0] == recorded
    assert_calls(run, [LOOKUP])


def test_a_step_is_as_sure_as_its_least_sure_call():
    sure, unsure = (
        call("lookup_order", order_id="A-100", _why={"reason": reason, "confidence": confidence})
        for reason, confidence in (("First.", 0.9), ("Second.", 0.4))
    )
    scripted([sure, unsure], [sure, LOOKUP], "Done.").run("Go")
    assert sql("SELECT reason, confidence FROM decisions")[:2] == [
        ("First. Second.", 0.4),
        ("First.", None),
    ]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"model": "gpt-5"}, "openai:NAME"),
        ({"model": "openai:"}, "openai:NAME"),
        ({"model": []}, "empty"),
        ({"max_steps": 0}, "from 1 up"),
        ({"explain": "verbose"}, "full, brief"),
        ({"output": dict}, "pydantic model"),
        ({"tools": errors}, r"tools=\[errors\]"),
        ({"tools": [errors, errors]}, "Two tools"),
        ({"tools": ["refund"]}, "a function or a Tool"),
        (
            {"db": "mysql://me:hunter2@host/db"},
            "^The journal is a SQLite file's path, or a URL that begins postgresql://.$",
        ),
    ],
)
def test_a_wrong_setting_is_refused_at_once(settings, advice):
    with pytest.raises(TellwhyError, match=advice):
        Agent(**settings)


def test_making_an_agent_touches_nothing(tmp_path):
    Agent(model=["local", "openai:gpt-5", "anthropic:claude"])
    assert list(tmp_path.iterdir()) == []
