"""What a `Run` gives its caller, and streams that lose their reader."""

import asyncio
import gc
import json
import threading
from dataclasses import replace

import pytest
from support.governed import ASK_LARGE, governed
from support.processes import until
from support.shop import lookup_order, refund, scripted

from tellwhy import Agent, Journal, RunNotDone, ToolError, tool
from tellwhy.events.model_protocol import Usage
from tellwhy.run import Stream
from tellwhy.testing import ScriptedModel, call

LOOKUP = call("lookup_order", order_id="A-100")
LARGE = call("refund", order_id="A-100", amount=900)
FOUND = {"item": "lamp", "total": 80}


def test_calls_tell_what_ran_what_was_refused_and_what_waits():
    rules = f"- {{name: small, tool: refund, when: args.amount < 5, then: block}}\n{ASK_LARGE}"
    run = governed(rules, LOOKUP, call("refund", order_id="A-100", amount="1"), LARGE).run("Go")
    found, blocked, waiting = run.calls

    assert [(c.step, c.tool, c.status, c.verdict) for c in run.calls] == [
        (1, "lookup_order", "ok", "allow"),
        (2, "refund", "blocked", "block"),
        (3, "refund", "waiting", "ask"),
    ]
    assert found.result == FOUND and "error" in blocked.result and waiting.result is None
    assert (blocked.rule, blocked.arguments) == ("small", {"order_id": "A-100", "amount": 1})
    found.result.clear()
    assert run.calls == Journal().run(run.id).calls


class Metered(ScriptedModel):
    usage = Usage(100, 10, 0.25)

    async def send(self, request, rendered):
        return replace(await super().send(request, rendered), usage=self.usage)


@pytest.mark.parametrize(
    ("usage", "spent"),
    [(Usage(1, 1, 0.5), (224, 1.5)), (Usage(1, 1), (224, None)), (Usage(), (None, None))],
)
def test_a_childs_calls_and_spending_are_its_parents_too(usage, spent):
    (model := Metered([LOOKUP, "80"])).usage = usage
    child = Agent(name="clerk", model=model, tools=[lookup_order])
    run = Agent(model=Metered([call("clerk", task="Find it"), "80"]), tools=[child]).run("Go")

    assert [(c.tool, c.run_id == run.id) for c in run.calls] == [
        ("clerk", True),
        ("lookup_order", False),
    ]
    assert (run.tokens, run.cost) == spent


def test_messages_are_this_turns_in_the_common_form():
    agent = scripted(LOOKUP, "It cost 80.")
    first, second = [agent.run(prompt, conversation="c") for prompt in ("Hello", "And A-100?")]
    asked, calling, result, answer = second.messages
    (made,) = calling["tool_calls"]

    assert asked == {"role": "user", "content": "And A-100?"} and second.conversation == "c"
    assert (calling["role"], calling["content"], made["type"]) == ("assistant", None, "function")
    assert made["function"] == {"name": "lookup_order", "arguments": '{"order_id":"A-100"}'}
    assert (result["role"], result["tool_call_id"]) == ("tool", made["id"])
    assert json.loads(result["content"]) == FOUND
    assert answer == {"role": "assistant", "content": "It cost 80."}
    assert made["id"] != first.messages[2]["tool_call_id"]


def test_messages_lack_a_call_that_waits_and_a_reply_that_was_sent_back():
    def refund(order_id: str, amount: float):
        raise ToolError("The gateway is down.")

    script = [LARGE, "I have refunded your order.", "It failed."]
    corrected = scripted(*script, tools=[refund], guard=True).run("Refund A-100")

    assert [m["content"] for m in corrected.messages if m["role"] == "assistant"] == [
        None,
        "It failed.",
    ]
    assert governed(ASK_LARGE, LARGE).run("Go").messages == [{"role": "user", "content": "Go"}]


def test_only_the_caller_of_a_masked_run_sees_originals():
    def directory() -> dict:
        return {"email": "bob@example.com", "phone": 13800138000}

    child = Agent(name="clerk", model=ScriptedModel([call("directory"), "Ok"]), tools=[directory])
    agent = scripted(call("clerk", task="Find ann@example.com"), "Ok", tools=[child], mask=True)
    run = agent.run("I am ann@example.com", conversation="of ann@example.com")
    stored = Journal().run(run.id)

    assert run.conversation == "of ann@example.com" and run.calls[1].result == directory()
    assert run.calls[0].arguments == {"task": "Find ann@example.com"}
    assert str(run.messages).count("ann@example.com") == 2
    assert "example.com" not in str([stored.conversation, stored.calls, stored.messages])
    assert agent.resume(run.id).messages == run.messages


def test_an_erased_run_keeps_only_the_names_of_its_calls():
    id = scripted(LOOKUP, "80").run("Go", conversation="c").id
    Journal().erase(id)
    run = Journal().run(id)

    assert [(c.tool, c.arguments, c.result) for c in run.calls] == [("lookup_order", {}, None)]
    assert run.messages == [] and run.conversation is None


@pytest.fixture
def slow():
    """An agent whose refund does not end until its reader has left."""
    left = threading.Event()

    @tool
    def slow_refund() -> str:
        assert left.wait(60)
        return "refunded"

    agent = scripted(call("slow_refund"), "Paid.", tools=[slow_refund, refund])
    yield agent, left
    left.set()


def has_run(stream):
    try:
        return stream.run
    except RunNotDone:
        return None


@pytest.mark.parametrize(("detach", "status"), [(True, "done"), (False, "cancelled")])
def test_a_reader_that_breaks_off_cancels_the_run_unless_it_is_detached(detach, status, slow):
    agent, left = slow
    for event in agent.stream("Go", detach=detach):
        if event.kind == "call":
            break
    gc.collect()
    left.set()

    until(lambda: Journal().run(event.run_id).status != "running")
    assert Journal().run(event.run_id).status == status


@pytest.mark.parametrize("leave", ["cancel", "close", "break"])
def test_a_detached_run_outlives_its_async_reader(leave, slow):
    agent, left = slow
    stream, calling = agent.stream("Go", detach=True), asyncio.Event()

    async def read():
        async for event in (events := aiter(stream)):
            if event.kind == "call":
                calling.set()
                if leave == "close":
                    await events.aclose()
                elif leave == "break":
                    break

    async def main():
        reader = asyncio.create_task(read())
        await calling.wait()
        reader.cancel()
        await asyncio.wait([reader])
        del reader
        gc.collect()
        left.set()
        await asyncio.to_thread(until, lambda: has_run(stream))

    asyncio.run(main())
    assert stream.run.answer == "Paid." and stream._put is None


def test_an_error_after_the_reader_left_is_logged(slow, caplog):
    agent, left = slow

    async def breaking(listener):
        await agent._runner.run({"prompt": "Go"}, listener)
        raise OSError("The disk is full.")

    next(iter(Stream(breaking, detach=True)))
    left.set()

    until(lambda: "The disk is full." in caplog.text)


def test_an_error_before_that_is_raised_to_the_reader():
    agent = governed(ASK_LARGE, LARGE)
    agent.run("Go", user={"id": "a"}, conversation="c")

    with pytest.raises(ValueError, match="another scope or user"):
        list(agent.stream("Go", user={"id": "b"}, conversation="c", detach=True))


def test_an_event_loop_that_ends_cancels_its_detached_runs_and_says_so(slow, caplog):
    async def main():
        async for event in (events := aiter(slow[0].stream("Go", detach=True))):
            if event.kind == "call":
                await events.aclose()

    asyncio.run(main())
    assert Journal().run("last").status == "cancelled" and "event loop ends" in caplog.text
