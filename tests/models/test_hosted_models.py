"""Both adapters, through their real SDKs, against a loopback server."""

import asyncio
import json
import socket
from email.utils import formatdate
from time import time

import pytest
from support.journal import column, errors, events_of, sql
from support.provider import (
    chat,
    delta,
    failure,
    function,
    message,
    message_events,
    sse,
    tool_use,
)
from support.shop import lookup_order, refund

from tellwhy import Agent, RunNotDone, Tool, tool
from tellwhy.models import OpenAIModel
from tellwhy.storage.request_diffs import requests

GPT, CLAUDE = "openai:gpt-4o", "anthropic:claude-sonnet-4-5"
WHY = {"reason": "I need the total.", "confidence": 0.8, "alternatives": ["ask the customer"]}


def calling(model, *calls):
    if model == CLAUDE:
        return message(*(tool_use(*call) for call in calls))
    return chat(None, *(function(*call) for call in calls))


def saying(model, text):
    return message(text) if model == CLAUDE else chat(text)


@pytest.fixture(params=["plain", "streamed"])
def run(request):
    def run(model, tools=(lookup_order, refund), **settings):
        agent = Agent(model=model, tools=tools, instructions="Handle refunds.", **settings)
        if request.param == "plain":
            return agent.run("Refund A-100.")
        stream = agent.stream("Refund A-100.")
        list(stream)
        return stream.run

    run.streamed = request.param == "streamed"
    return run


@pytest.mark.parametrize("model", [GPT, CLAUDE, "ollama:qwen3:4b"])
def test_a_refund_from_request_to_answer(model, run, provider):
    provider.will(
        calling(model, ("lookup_order", {"_why": WHY, "order_id": "A-100"})),
        calling(model, ("refund", {"order_id": "A-100", "amount": 80})),
        saying(model, "退款 80 元已完成。"),
    )
    done = run(model)

    assert done.answer == "退款 80 元已完成。"
    assert sql("SELECT action, reason, confidence, confidence_method FROM decisions") == [
        ("lookup_order", "I need the total.", 0.8, "self_report"),
        ("refund", None, None, None),
        ("answer", None, None, None),
    ]
    assert sql("SELECT arguments, status FROM tool_calls") == [
        ('{"order_id":"A-100"}', "ok"),
        ('{"order_id":"A-100","amount":80}', "ok"),
    ]
    assert sql("SELECT input_tokens, output_tokens FROM runs") == [(3000, 300)]
    assert {request.get("stream", False) for request in provider.requests} == {run.streamed}
    assert provider.requests[0]["model"] == model.partition(":")[2]
    recorded = requests(events_of(done.id))
    assert [request for _, request in recorded] == provider.requests


@pytest.mark.parametrize("model", [GPT, CLAUDE])
def test_text_arrives_in_pieces(model, provider):
    provider.will(saying(model, "Your refund is on its way."))
    pieces = [event.text for event in Agent(model=model).stream("Hi") if event.text]
    assert len(pieces) > 3
    assert "".join(pieces) == "Your refund is on its way."


@pytest.mark.parametrize("model", [GPT, CLAUDE])
def test_the_model_sees_the_catalogue_and_the_ground_rules(model, run, provider):
    notes = {"use_when": "It exists.", "avoid_when": "It is paid.", "returns": "A receipt."}
    run(model, [tool(refund.function, failure_modes=["gateway down"], timeout=5, **notes)])
    sent = json.dumps(provider.requests[0])
    for expected in (
        *notes.values(),
        "gateway down",
        "Effect: write",
        "Handle refunds.",
        "Never claim",
    ):
        assert expected in sent


@pytest.mark.parametrize(
    ("explain", "asked"),
    [
        ("full", {"understanding", "plan", "reason", "confidence", "alternatives"}),
        ("brief", {"reason", "confidence", "alternatives"}),
        ("confidence", {"confidence"}),
        ("off", set()),
    ],
)
def test_explain_sets_what_is_asked_and_kept(explain, asked, provider):
    why = WHY | {"understanding": "A refund.", "plan": ["look up", "refund"]}
    provider.will(calling(GPT, ("lookup_order", {"_why": why, "order_id": "A-100"})))
    Agent(model=GPT, tools=[lookup_order], explain=explain).run("Refund A-100.")

    fields = provider.requests[0]["tools"][0]["function"]["parameters"]["properties"]
    assert set(fields.get("_why", {}).get("properties", ())) == asked
    assert {n for n in why if column(f"SELECT {n} FROM decisions")[0] is not None} == asked
    assert column("SELECT status FROM tool_calls") == ["ok"]
    assert len(provider.requests) == 2


@pytest.mark.parametrize(
    ("model", "cost"),
    [(GPT, 0.0035), (CLAUDE, 0.0045), ("openai:our-own-model", None), ("ollama:gpt-4o", None)],
)
def test_cost_is_known_or_null(model, cost, run, provider):
    run(model)
    assert column("SELECT cost FROM runs") == [pytest.approx(cost)]


@pytest.mark.parametrize("model", [GPT, CLAUDE])
@pytest.mark.parametrize("status", [408, 429, 500, 529])
def test_a_passing_failure_is_retried_and_recorded(model, status, run, provider):
    provider.will(failure(status), failure(status))
    assert run(model).answer == "done"
    assert column("SELECT kind FROM events WHERE kind LIKE 'request%'") == [
        *["request", "request_failed"] * 2,
        "request",
    ]


def test_waits_double_and_attempts_end(provider):
    provider.will(*[failure(503)] * 9)
    assert Agent(model=GPT).run("Hi").status == "failed"
    assert len(provider.requests) == 4  # so the SDK's own retries are off
    *waits, last = column(
        "SELECT json_extract(facts, '$.retry_in') FROM events WHERE kind = 'request_failed'"
    )
    assert (waits == sorted(waits), waits[0] < waits[2], last) == (True, True, None)


@pytest.mark.parametrize("form", ["milliseconds", "date"])
def test_every_form_of_retry_after_is_obeyed(form, provider):
    moment = int(time()) + 3
    later = {"retry_after": formatdate(moment, usegmt=True)}
    provider.will(failure(429, **later if form == "date" else {"retry_after_ms": "300"}))
    Agent(model=GPT).run("Hi")
    assert provider.times[1] >= (moment if form == "date" else provider.times[0] + 0.3) - 0.01


@pytest.mark.parametrize(
    "refusal",
    [
        failure(400),
        failure(429, retry_after="3600"),
        failure(429, code="insufficient_quota"),
        failure(500, x_should_retry="false"),
        {"status": 400, "json": [{"error": {"message": "It went wrong."}}]},
    ],
)
def test_a_lasting_failure_is_not_retried(refusal, run, provider):
    provider.will(refusal)
    with pytest.raises(RunNotDone, match="It went wrong"):
        _ = run(GPT).answer
    assert len(provider.requests) == 1


def test_a_fallback_takes_over_and_gets_no_foreign_reasoning(run, provider):
    lookup = function("lookup_order", {"order_id": "A-100"})
    provider.will(chat(None, lookup, reasoning_content="private"), failure(404))
    provider.will(calling(CLAUDE, ("refund", {"order_id": "A-100", "amount": 80})))

    assert run([GPT, CLAUDE]).answer == "done"
    assert column("SELECT model FROM decisions") == [GPT, CLAUDE, CLAUDE]
    assert "private" not in json.dumps(provider.requests[2:])


def test_the_cause_names_every_model_that_failed(provider):
    provider.will(failure(404, "No such model."), failure(400, "Too long."))
    with pytest.raises(RunNotDone, match=f"{GPT}.*No such model.*{CLAUDE}.*Too long"):
        _ = Agent(model=[GPT, CLAUDE]).run("Hi").answer


@pytest.mark.parametrize(("model", "key"), [(GPT, "OPENAI_API_KEY"), (CLAUDE, "ANTHROPIC_API_KEY")])
def test_a_missing_key_is_named_and_nothing_is_sent(model, key, provider, monkeypatch):
    monkeypatch.delenv(key)
    with pytest.raises(RunNotDone, match=f"Set {key}"):
        _ = Agent(model=model).run("Hi").answer
    assert provider.requests == []


def test_an_unreachable_server_is_named_without_its_password(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        failed = run(OpenAIModel("m", base_url=f"http://me:hunter2@{address}/v1", api_key="k"))
    assert f"Cannot reach http://{address}/v1" in " ".join(failed.why().split())
    assert "hunter2" not in str(sql("SELECT * FROM events"))


def test_the_key_is_sent_but_never_recorded(provider):
    provider.will(failure(401, "The key sk-test-0123456789 is wrong."))
    Agent(model=GPT).run("Hi")
    assert provider.headers[0]["authorization"] == "Bearer sk-test-0123456789"
    assert "0123456789" not in str(sql("SELECT facts, body FROM events"))


def test_a_key_is_taken_out_of_an_odd_reply_before_that_is_clipped(provider):
    key = "opensesame" * 4
    provider.will({"status": 200, "json": {"echo": "." * 160 + key}})
    Agent(model=OpenAIModel("m", api_key=lambda: key)).run("Hi")
    recorded = str(sql("SELECT facts, body FROM events"))
    assert "[key]" in recorded and "opensesame" not in recorded


@pytest.mark.parametrize(
    ("model", "refusal"),
    [
        (GPT, chat(None, refusal="I cannot help.")),
        (
            GPT,
            chat("So", function("refund", {"order_id": "A", "amount": 1}), finish="content_filter"),
        ),
        (CLAUDE, message(tool_use("refund", {"order_id": "A", "amount": 1}), stop="refusal")),
    ],
)
def test_a_refusal_fails_the_run_and_runs_nothing(model, refusal, run, provider):
    provider.will(refusal)
    with pytest.raises(RunNotDone, match="refused"):
        _ = run(model).answer
    assert sql("SELECT * FROM tool_calls") == []


@pytest.mark.parametrize(
    ("model", "broken"),
    [
        (GPT, [delta(tool_calls=[function("refund", {"order_id": "A", "amount": 1}, index=0)])]),
        (GPT, [delta(content="Half"), {"error": {"message": "Lost.", "type": "server_error"}}]),
        (CLAUDE, list(message_events(message("Half")["json"]))[:-2]),
        (CLAUDE, [{"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}]),
    ],
)
def test_a_broken_stream_is_retried_and_nothing_of_it_runs(model, broken, provider):
    provider.will(sse(broken))
    stream = Agent(model=model, tools=[refund]).stream("Hi")
    assert "request_failed" in [event.kind for event in stream]
    assert (stream.run.answer, sql("SELECT * FROM tool_calls")) == ("done", [])


@pytest.mark.parametrize("ready_client", [False, True])
def test_a_connection_that_drops_in_a_stream_is_retried(ready_client, provider):
    """A client of openai 2 raises the errors of httpx, and not those of httpx2."""
    import openai

    provider.will(sse([delta(content="Half")]) | {"length": 10_000})
    model = OpenAIModel("m", client=openai.AsyncOpenAI() if ready_client else None)
    stream = Agent(model=model).stream("Hi")
    assert "request_failed" in [event.kind for event in stream]
    assert stream.run.answer == "done"


def test_a_server_that_does_not_stream_still_answers_a_stream(provider):
    provider.will({"status": 200, "text": json.dumps(chat("Whole.")["json"])})
    assert "".join(event.text for event in Agent(model=GPT).stream("Hi")) == "Whole."


@pytest.mark.parametrize("model", [GPT, CLAUDE])
def test_names_that_providers_forbid_are_mapped_both_ways(model, provider):
    tools = [Tool(name=name, function=lambda: "ok") for name in ("math.add", "查询", "退款")]
    agent = Agent(model=model, tools=tools)
    agent.run("Hi")
    names = [entry.get("function", entry)["name"] for entry in provider.requests[0]["tools"]]
    provider.will(calling(model, *((name, {}) for name in names)))
    agent.run("Hi")
    assert sql("SELECT tool, status FROM tool_calls") == [(one.name, "ok") for one in tools]


def test_one_agent_serves_several_event_loops(provider):
    agent = Agent(model=GPT)
    answers = [asyncio.run(agent.arun("Hi")).answer for _ in range(2)]
    assert [*answers, agent.run("Hi").answer] == ["done"] * 3


def test_settings_go_into_the_request(provider):
    Agent(model=OpenAIModel("qwen3", temperature=0, enable_thinking=False)).run("Hi")
    assert provider.requests[0].items() >= {"temperature": 0, "enable_thinking": False}.items()


def test_gemini_gets_its_signature_back(run, provider):
    signed = {"google": {"thought_signature": "abc"}}
    provider.will(chat(None, function("lookup_order", {"order_id": "A-100"}, extra_content=signed)))
    run("openai:gemini-3-pro")
    assert provider.requests[1]["messages"][2]["tool_calls"][0]["extra_content"] == signed


def test_claude_gets_its_thinking_back_in_place_and_errors_marked(run, provider):
    thinking = [
        {"type": "thinking", "thinking": "Look both up.", "signature": "c2lnbmVk"},
        {"type": "redacted_thinking", "data": "opaque"},
    ]
    uses = [tool_use("lookup_order", {"order_id": order}) for order in ("A-100", "Z-9")]
    provider.will(message(*thinking, "Looking.", *uses, cache_read_input_tokens=500))
    run(CLAUDE)

    _, said, results = provider.requests[1]["messages"]
    assert said["content"][:3] == [*thinking, {"type": "text", "text": "Looking."}]
    assert [block.get("is_error", False) for block in results["content"]] == [False, True]
    assert column("SELECT input_tokens FROM decisions")[0] == 1500


def test_claude_cut_off_in_a_call_does_not_run_it(run, provider):
    provider.will(
        message(tool_use("refund", {"order_id": "A-100", "amount": 8}), stop="max_tokens")
    )
    run(CLAUDE)
    assert [error["kind"] for error in errors()] == ["truncated"]


@pytest.mark.parametrize("stop", ["pause_turn", "schema_enforcement_failed"])
def test_claude_is_asked_again_when_it_has_not_finished(stop, run, provider):
    provider.will(message("Working on it", stop=stop))
    assert run(CLAUDE).answer == "done"
