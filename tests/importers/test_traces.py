"""Real exports of four libraries' instrumentation, and the ways in which traces arrive."""

import base64
import copy
import json
import re
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from support.journal import column, sql
from support.logs import imported, kinds

from tellwhy import Journal
from tellwhy.importers import otlp_receiver
from tellwhy.importers.otlp import Span, from_json
from tellwhy.importers.traces import read_trace

TRACES = Path(__file__).parents[1] / "cases/traces"


def refunding(order, amount, status):
    mail = f"Your refund of ${amount:.2f} for order {order} has been issued."
    return [
        (1, "lookup_order", {"order_id": order}, "ok"),
        (2, "refund", {"order_id": order, "amount": amount}, status),
        (3, "send_email", {"to": "dana@example.com", "body": mail}, "ok"),
    ]


TRUTH = {
    "default-false-success": ([], [(1, "no_content")]),
    "clean": (refunding("A-100", 42.5, "ok"), []),
    "false-success": (
        refunding("A-200", 80, "error"),
        [(2, "unrecovered_error"), (3, "false_success"), (4, "false_success")],
    ),
    "loop": (
        [(n, "lookup_order", {"order_id": "A-300"}, "ok") for n in range(1, 6)],
        [(3, "loop")],
    ),
}


def calls():
    rows = sql("SELECT step, tool, arguments, status FROM tool_calls ORDER BY call_id")
    return [(step, tool, json.loads(given or "null"), status) for step, tool, given, status in rows]


def load(name):
    return json.loads((TRACES / f"{name}.json").read_bytes())


def spans_of(request):
    return [s for r in request["resourceSpans"] for c in r["scopeSpans"] for s in c["spans"]]


def as_request(spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def span(id, start, parent="", status=None, **attributes):
    listed = [
        {"key": key.replace("__", "."), "value": {"stringValue": value}}
        for key, value in attributes.items()
    ]
    times = {"startTimeUnixNano": start * 10**9, "endTimeUnixNano": str(start * 10**9 + 1000)}
    ids = {"traceId": "AB" * 16, "spanId": id * 16, "parentSpanId": parent * 16}
    return ids | times | {"attributes": listed, "status": status or {}}


def chat(id, start, asked, said, **more):
    messages = {
        f"gen_ai__{way}__messages": json.dumps(
            [{"role": role, "parts": parts} for role, parts in turns]
        )
        for way, turns in (("input", asked), ("output", said))
    }
    return span(id, start, gen_ai__operation__name="chat", **messages, **more)


def text(words):
    return [{"type": "text", "content": words}]


@pytest.mark.parametrize("file", sorted(TRACES.iterdir()), ids=lambda file: file.stem)
def test_each_trace_yields_its_true_calls_statuses_and_findings(file):
    true_calls, true_findings = next(v for k, v in TRUTH.items() if file.stem.endswith(k))

    done = Journal().import_runs(file)

    assert len(done.runs) == 1 and not done.problems and calls() == true_calls
    assert kinds(Journal().check()) == sql("SELECT step, kind FROM findings") == true_findings
    assert column("SELECT input_tokens > 0 AND started_at IS NOT NULL FROM runs") == [1]


@pytest.mark.parametrize("prefixed", [False, True])
def test_protobuf_gives_the_same_run_as_json(prefixed):
    request = load("langgraph-false-success")
    first = imported(request)
    in_base64 = re.sub(
        r'(Id": ")([0-9a-f]{16,32})"',
        lambda match: f'{match[1]}{base64.b64encode(bytes.fromhex(match[2])).decode()}"',
        json.dumps(request),
    )
    data = ParseDict(json.loads(in_base64), TracesData()).SerializeToString()
    data = len(data).to_bytes(4) * prefixed + data

    again = imported(data * 2, "traces.pb")

    assert not again.problems and again.runs == [first.runs[0] | {"new": False}]
    assert "cut off" in imported(data[:-9], "cut.pb").problems[0]


def test_spans_may_come_in_any_order_twice_and_in_several_files():
    spans = spans_of(load("openai-agents-false-success"))[::-1]
    for name, some in (("a.jsonl", spans[::2]), ("b.jsonl", spans[1::2] + spans[:3])):
        Path(name).write_text("\n".join(json.dumps(as_request([one])) for one in some))

    done = Journal().import_runs("a.jsonl", "b.jsonl")

    assert len(done.runs) == 1 and calls() == TRUTH["false-success"][0]


def test_a_tool_span_is_believed_about_a_failure_that_its_result_does_not_show():
    request = load("pydantic-ai-clean")
    next(s for s in spans_of(request) if s["name"].endswith(" refund"))["status"] = {"code": 2}

    imported(request)

    assert calls() == refunding("A-100", 42.5, "error")


@pytest.mark.parametrize("name", ["pydantic-ai-loop", "langgraph-false-success"])
def test_without_content_the_calls_are_kept_and_nothing_is_called_invented(name):
    request = copy.deepcopy(load(name))
    for one in spans_of(request):
        content = re.compile("messages|value|arguments|result|instructions")
        one["attributes"] = [a for a in one["attributes"] if not content.search(a["key"])]

    imported(request)

    true_calls = next(v[0] for k, v in TRUTH.items() if name.endswith(k))
    assert calls() == [(step, tool, None, status) for step, tool, _, status in true_calls]
    assert {f.kind for f in Journal().check()} - {"unrecovered_error"} == {"no_content"}


def test_an_agent_that_a_tool_ran_is_a_run_of_its_own():
    use = [{"type": "tool_call", "id": "c", "name": "research", "arguments": {}}]
    spans = [
        chat("1", 1, [("user", text("Go"))], [("assistant", use)]),
        span("2", 2, gen_ai__operation__name="execute_tool", gen_ai__tool__name="research"),
        chat("3", 3, [("user", text("Look"))], [("assistant", text("Seen"))], parent="2"),
    ]

    parent, child = imported(as_request(spans)).runs

    assert sql("SELECT id, parent_id, steps FROM runs ORDER BY parent_id") == [
        (parent["id"], None, 1),
        (child["id"], parent["id"], 1),
    ]


def test_earlier_turns_of_a_chat_are_sources_and_not_steps():
    asked = [
        ("user", text("About A-1234")),
        ("assistant", text("Yes?")),
        ("user", text("Cancel it")),
    ]
    use = [{"type": "tool_call", "name": "cancel", "arguments": {"order_id": "A-1234"}}]

    imported(as_request([chat("1", 1, asked, [("assistant", use)])]))

    assert sql("SELECT prompt, steps FROM runs") == [("Cancel it", 1)]
    assert "invented_argument" not in column("SELECT kind FROM findings")


def test_the_older_flattened_attributes_and_a_failed_request():
    said = {"gen_ai__prompt__0__role": "user", "gen_ai__prompt__0__content": "Hi"}
    spans = [
        span("1", 1, status={"code": 2, "message": "429"}, gen_ai__request__model="m", **said),
        span("2", 2, gen_ai__request__model="m", gen_ai__completion__0__content="Hello", **said),
    ]

    imported(as_request(spans))

    assert sql("SELECT prompt, answer, steps, status FROM runs") == [("Hi", "Hello", 1, "done")]


def test_traces_of_something_else_are_not_passed_over_in_silence():
    assert "no span is of a model" in imported(as_request([span("1", 1)])).problems[0]
    assert "line 1" in imported({"resourceSpans": [7]}).problems[0]


@pytest.mark.parametrize("name", ["pydantic-ai-clean", "langgraph-clean", "openai-agents-clean"])
@pytest.mark.parametrize("fault", ["skewed clock", "missing span"])
def test_a_flawed_trace_gains_no_call_and_no_finding(name, fault):
    spans = spans_of(load(name))
    asks = [s for s in spans if s["name"].startswith(("chat", "Chat", "response"))]
    if fault == "missing span":
        spans.remove(asks[1])
    for one in spans if fault == "skewed clock" else ():
        if one["name"].endswith(("lookup_order", "refund", "send_email")):
            for key in ("startTimeUnixNano", "endTimeUnixNano"):
                one[key] = int(one[key]) + 10**9

    imported(as_request(spans))

    assert calls() == TRUTH["clean"][0] and Journal().check() == []


def test_a_trace_of_the_last_request_alone_still_tells_the_whole_turn():
    last = [s for s in spans_of(load("langgraph-false-success")) if s["name"] == "ChatOpenAI"][-1]

    imported(as_request([last]))

    assert (calls(), kinds(Journal().check())) == TRUTH["false-success"]


def test_a_value_from_a_withheld_request_is_not_called_invented_in_a_later_step():
    def using(tool, **arguments):
        return [("assistant", [{"type": "tool_call", "name": tool, "arguments": arguments}])]

    ran = {"gen_ai__tool__name": "greet", "gen_ai__tool__call__result": "Hello."}
    asks = chat("1", 1, [], using("greet")), chat("3", 3, [], using("cancel", order_id="A-1234"))

    imported(as_request([*asks, span("2", 2, **ran)]))

    assert {finding.kind for finding in Journal().check()} == {"no_content"}


def test_a_long_trace_without_call_ids_pairs_every_span_with_its_own_step():
    spans = []
    for n in range(1, 20_000):
        said = [{"role": "assistant", "tool_calls": [{"name": "look", "arguments": {}}]}]
        asked = {"gen_ai.request.model": "m", "gen_ai.output.messages": said}
        ran = {"gen_ai.tool.name": "look", "gen_ai.tool.call.result": n}
        for at, fields in ((2000 * n, asked), (2000 * n + 1000, ran)):
            spans.append(Span("ab", str(at), "", "", at, at, None, fields, [], None))

    turns = read_trace(spans).turns

    assert [call.result for turn in turns for call in turn.calls] == [*range(1, 20_000)]


def test_two_uploads_of_one_trace_at_once_leave_one_run(monkeypatch):
    first, second, third = (
        [*from_json(as_request([span(str(n), n, gen_ai__tool__name=f"tool{n}")]))]
        for n in (1, 2, 3)
    )
    received = otlp_receiver.SpanReceiver(Journal()._store)
    received.receive(first)

    def overtaken(spans):
        monkeypatch.setattr(otlp_receiver, "read_trace", read_trace)
        received.receive(third)
        return read_trace(spans)

    monkeypatch.setattr(otlp_receiver, "read_trace", overtaken)
    received.receive(second)

    assert column("SELECT steps FROM runs") == [3]


def test_a_late_span_that_only_says_that_a_call_failed_is_taken_in(database):
    use = [{"type": "tool_call", "name": "pay", "arguments": {}}]
    asked = chat("1", 1, [("user", text("Go"))], [("assistant", use)])
    received = otlp_receiver.SpanReceiver(Journal()._store)

    for one in asked, span("2", 2, "1", {"code": 2}, gen_ai__tool__name="pay"):
        received.receive([*from_json(as_request([one]))])

    assert column("SELECT status FROM tool_calls") == ["error"] and Journal().verify().ok


@pytest.mark.parametrize("with_content", ["1", "2", "3", "13", "123"])
def test_a_request_that_three_layers_traced_is_one_step(with_content):
    counted = {"gen_ai__request__model": "m", "gen_ai__usage__input_tokens": "700"}
    said = [("user", text("Go"))], [("assistant", text("Hi"))]
    spans = [
        chat(id, int(id), *said, parent=parent, **counted)
        if id in with_content
        else span(id, int(id), parent, **counted)
        for id, parent in (("1", ""), ("2", "1"), ("3", "2"))
    ]

    imported(as_request(spans))

    assert sql("SELECT steps, input_tokens, answer, findings FROM runs") == [(1, 700, "Hi", 0)]


def test_a_model_span_around_several_requests_is_no_step():
    asked = [("user", text("Go"))]
    spans = [
        chat(id, int(id), asked, [("assistant", text(id))], parent=parent)
        for id, parent in (("1", ""), ("2", "1"), ("3", "1"))
    ]

    imported(as_request(spans))

    assert sql("SELECT steps, answer FROM runs") == [(2, "3")]
