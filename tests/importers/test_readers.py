"""Each format, as its producer writes it."""

import gzip
import json
import random
from pathlib import Path

import pytest
from support.journal import column, sql
from support.logs import conversation, imported

from tellwhy import Journal

CASES = Path(__file__).parents[1] / "cases/imports"
TRUTH = json.loads((CASES / "truth.json").read_bytes())
ASKED = {"role": "user", "content": "Go"}


def load(name):
    text = (CASES / name).read_text("utf-8")
    return [*map(json.loads, text.splitlines())] if name.endswith("l") else json.loads(text)


def lines(records):
    return "\n".join(map(json.dumps, records))


def calls(done):
    query = "SELECT tool, arguments, status FROM tool_calls WHERE run_id = ? ORDER BY call_id"
    rows = [row for run in done.runs for row in sql(query, run["id"])]
    return [[tool, json.loads(arguments), status] for tool, arguments, status in rows]


def outcomes():
    return sql("SELECT status, result FROM tool_calls ORDER BY call_id")


def codes():
    return [finding.code for finding in Journal().check()]


@pytest.mark.parametrize("name", TRUTH)
def test_each_shape_gives_its_true_runs_calls_and_answer(name):
    truth = TRUTH[name]

    done = Journal().import_runs(CASES / name)

    assert not done.problems and len(done.runs) == truth["runs"] and calls(done) == truth["calls"]
    assert column("SELECT answer FROM runs WHERE id = ?", done.runs[-1]["id"]) == [truth["answer"]]
    failed = set(
        sql("SELECT run_id, step, 'unrecovered_error' FROM tool_calls WHERE status != 'ok'")
    )
    assert {(found.run_id, found.step, found.kind) for found in Journal().check()} <= failed


@pytest.mark.parametrize("name", TRUTH)
def test_each_shape_is_the_same_run_however_it_is_saved(name):
    first, value = Journal().import_runs(CASES / name), load(name)
    records = value if isinstance(value, list) else [value]
    windows = lines(records).replace("\n", "\r\n").encode("utf-8-sig")

    for saved in windows, gzip.compress(json.dumps(records, indent=2).encode("utf-16")):
        again = imported(saved)

        assert not again.problems and again.runs == [run | {"new": False} for run in first.runs]


@pytest.mark.parametrize("name", TRUTH)
def test_a_misshapen_record_is_imported_or_named(name):
    chance = random.Random(name)

    def spoilt(value):
        if chance.random() < 0.02:
            return chance.choice([None, 7, "x", [], {}, [None], {"type": []}, True])
        if isinstance(value, dict):
            return {key: spoilt(item) for key, item in value.items() if chance.random() > 0.01}
        return [*map(spoilt, value)] if isinstance(value, list) else value

    for number in range(8):
        Path(f"{number}.json").write_text(json.dumps(spoilt(load(name))))

    done = Journal().import_runs(".")

    assert (done.runs or done.problems) and Journal().verify().ok
    assert all(Journal().run(run["id"]).why() for run in done.runs)


@pytest.mark.parametrize("file", sorted((CASES / "frameworks").iterdir()), ids=lambda f: f.stem)
def test_what_the_frameworks_themselves_dumped(file):
    done = Journal().import_runs(file)

    assert not done.problems and codes() == ["unrecovered_error.unclear"]
    assert calls(done) == [
        ["renew", {"loan_id": "LN-2041"}, "ok"],
        ["renew", {"loan_id": "LN-2077"}, "error"],
    ]
    assert sql("SELECT prompt, steps FROM runs") == [("Renew LN-2041 and LN-2077.", 2)]


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("otlp_adk.json", (6460, 100)),
        ("jaeger.json", (8540, 100)),
        ("tempo.json", (10620, 100)),
        ("langfuse_trace.json", (4380, 80)),
        ("claude_code.jsonl", (21048, 180)),
        ("codex_rollout.jsonl", (33720, 320)),
    ],
)
def test_tokens_count_once(name, tokens):
    Journal().import_runs(CASES / name)

    assert sql("SELECT input_tokens, output_tokens FROM runs") == [tokens]


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 5, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 15},
        {"input_tokens": 0, "cache_read_input_tokens": 100},
        {"prompt_tokens": 100, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 15},
    ],
    ids=["anthropic", "all cached", "litellm"],
)
def test_cached_tokens_count_once(usage):
    imported([ASKED, {"role": "assistant", "content": "Hi", "usage": usage}])

    assert column("SELECT input_tokens FROM runs") == [100]


@pytest.mark.parametrize(
    "usage",
    [
        {"usageDetails": {"input": 20, "cache_read_input_tokens": 80, "output": 7, "total": 107}},
        {"usage": {"input": 100, "output": 7, "inputCost": 0.01, "outputCost": 0.02}},
    ],
    ids=["cached", "with costs"],
)
def test_langfuses_tokens_are_summed_as_langfuse_does(usage):
    observation = {"id": "o", "traceId": "t", "type": "GENERATION", "input": "Go", "output": "Hi"}

    imported(observation | {"startTime": "2026-03-04T09:00:00Z"} | usage)

    assert sql("SELECT input_tokens, output_tokens FROM runs") == [(100, 7)]


@pytest.mark.parametrize(
    "name", ["codex_rollout.jsonl", "gemini_cli.json", "mini_swe_agent.json", "openhands.json"]
)
def test_a_command_keeps_its_exit_code(name):
    Journal().import_runs(CASES / name)

    query = "SELECT status, result ->> 'exit_code' FROM tool_calls WHERE arguments LIKE '%cat %'"
    assert sorted(sql(query)) == [("error", 1), ("ok", 0)]
    assert column("SELECT prompt FROM runs") == ["The tide table prints the wrong hour. Fix it."]


# What is not understood


def test_a_refusal_names_the_known_formats():
    (problem,) = imported({"events": [{"what": "ran"}]}).problems

    assert all(name in problem for name in ("OTLP", "Codex", "Gemini", "Langfuse", "Pydantic AI"))


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (b"PK\x03\x04" + bytes(30), "inspect log convert"),
        ({"schema_version": "ATIF-v2.0"}, "only ATIF-v1"),
        ({"status": "started", "eval": {"task": "t"}}, "of Inspect, but holds no run"),
        ({"messages": [{"speaker": "me", "words": "Hi"}]}, "have no role"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(record, problem):
    done = imported(record)

    assert not done.runs and problem in done.problems[0]


@pytest.mark.parametrize(
    ("later", "named"),
    [
        ([{"role": "assistant", "content": [{"type": "act", "tool": "pay"}]}], "act"),
        ([{"role": "assistant", "content": [{"invoke": {"name": "pay"}}]}], "invoke"),
        ([{"role": "assistant", "content": "", "toolRequests": [{"name": "pay"}]}], "toolRequests"),
        ([{"role": "assistant", "content": "<tool_call>{}</tool_call>"}], "written as text"),
        ([{"role": "assistant", "content": "Hm"}, {"role": "tool", "content": "1"}], "its call"),
        ([{"type": "item_reference"}, {"role": "assistant", "content": "Hi"}], "item_reference"),
    ],
)
def test_a_part_that_is_not_understood_is_marked(later, named):
    done = imported([ASKED, *later])

    (finding,) = Journal().check()
    assert len(done.runs) == 1 and finding.code == "no_content.unread" and named in finding.message


@pytest.mark.parametrize("broken", [0, 11])
def test_a_broken_line_does_not_split_a_session(broken):
    written = lines(load("claude_code.jsonl")).splitlines()
    written[broken] = written[broken][:60]

    done = imported("\n".join(written))

    assert len(done.runs) == len(done.problems) == 1 and len(calls(done)) == 6
    assert ("no_content.unread" in codes()) == bool(broken)


def test_a_run_is_still_judged_after_an_unanswered_call():
    made = [("get_order", {"order_id": "A-100"}, "lost"), ("refund", {"order_id": "Z-999"}, "ok")]
    messages = conversation("Refund A-100", *made)
    del messages[2]
    rule = "{name: guessed, tool: refund, when: source.order_id == 'none', then: block}"
    Path("policy.yaml").write_text(f"default: allow\nrules: [{rule}]")

    imported(messages)

    assert codes() == ["no_content.result", "invented_argument.value"]
    (change,) = Journal().backtest("policy.yaml")
    assert (change["rule"], change["undecided"]) == ("guessed", False)


@pytest.mark.parametrize("result", [None, "__REDACTED__", [{"type": "image", "source": {}}]])
def test_nothing_is_called_invented_after_a_result_that_the_record_hides(result):
    messages = conversation("Go", ("look", {}, result), ("refund", {"order_id": "Z-999"}, "ok"))

    imported([one for one in messages if result or one["role"] != "tool"])

    assert codes() == ["no_content.steps"]


# Other versions of the formats


def test_claude_codes_sessions_sub_agents_and_exit_codes():
    def line(role, content, session="s", id=None, **more):
        message = {"role": role, "content": content, "id": id}
        return {"type": role, "sessionId": session, "message": message, **more}

    def use(id):
        return [{"type": "tool_use", "id": id, "name": "Bash", "input": {"command": id}}]

    def result(id, text, failed):
        return [{"type": "tool_result", "tool_use_id": id, "content": text, "is_error": failed}]

    log = [
        {"type": "queue-operation", "sessionId": "s"},
        line("user", "Go", uuid="1"),
        line("assistant", use("a"), id="m"),
        line("user", result("a", "Exit code 2\nNo.", True)),
        line("assistant", use("b"), id="m"),
        line("user", result("b", "Error: in a log", False)),
        line("user", "Look", uuid="2", isSidechain=True),
        line("assistant", "Seen", uuid="3", parentUuid="2", isSidechain=True),
        {"type": "a-later-kind-of-bookkeeping"},
        line("user", "Hi", "t"),
        line("assistant", "API Error: 529", "t", isApiErrorMessage=True),
    ]

    imported(lines(log))

    assert outcomes() == [("error", '{"exit_code":2,"output":"No."}'), ("ok", "Error: in a log")]
    assert sql("SELECT external_id, steps, status, parent_id IS NULL FROM runs ORDER BY 1") == [
        ("s", 1, "done", 1),
        ("s/2", 1, "done", 0),
        ("t", 0, "failed", 1),
    ]


@pytest.mark.parametrize(
    ("output", "outcome"),
    [
        ("Exit code: 1\nWall time: 0.1 seconds\nOutput:\nx", ("error", 1)),
        (
            "Chunk ID: 1a\nWall time: 1 seconds\nProcess exited with code 0\nOutput:\nFail",
            ("ok", 0),
        ),
        ("Wall time: 9 seconds\nProcess running with session ID 4\nOutput:\nerror", ("ok", None)),
        ("apply_patch verification failed: no lines\na\nb\nc\nd\ne", ("error", None)),
    ],
)
def test_codexs_outputs(output, outcome):
    call = {"type": "custom_tool_call", "call_id": "c", "name": "exec", "input": "ls"}
    items = [ASKED, call, {"type": "custom_tool_call_output", "call_id": "c", "output": output}]

    done = imported(lines({"type": "response_item", "payload": item} for item in items))

    ((status, result),) = outcomes()
    assert (status, json.loads(result)["exit_code"] if result[0] == "{" else None) == outcome
    assert calls(done)[0][1] == {"input": "ls"}


def test_gemini_cli_with_a_line_for_each_change():
    chat = load("gemini_cli.json")
    first, messages = imported(chat), chat.pop("messages")
    growing = [one for whole in messages for one in (whole | {"toolCalls": []}, whole)]

    again = imported(lines([chat, *growing, {"$set": {"lastUpdated": "now"}}]))

    assert again.runs == [first.runs[0] | {"new": False}]


def test_geminis_python_sdk_without_ids():
    def part(**fields):
        return {"text": None, "function_call": None, "function_response": None} | fields

    asked = [part(function_call={"id": None, "name": "get", "args": {"n": n}}) for n in (1, 2)]
    got = [part(function_response={"name": "get", "response": {"result": n}}) for n in (1, 2)]
    thought = part(text="Hm.", thought=True)
    contents = [{"parts": [part(text="Go")]}, {"role": "model", "parts": [thought, *asked]}]

    imported({"contents": [*contents, {"role": "user", "parts": got}]})

    assert outcomes() == [("ok", '{"result":1}'), ("ok", '{"result":2}')]
    assert sql("SELECT prompt, answer FROM runs") == [("Go", None)] and not codes()


def test_mini_swe_agent_with_tool_calls_and_a_submission():
    submit = ("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}, "")
    messages = conversation("Go", ("bash", {}, '{"returncode": 2, "output": "No."}'), submit)[:-2]
    messages.append({"role": "exit", "content": "diff", "extra": {"exit_status": "Submitted"}})

    imported({"messages": messages, "trajectory_format": "mini-swe-agent-1.1"})

    assert outcomes() == [("error", '{"exit_code":2,"output":"No."}'), ("ok", "diff")]


def test_swe_agent_without_function_calling():
    replies = [{"role": "assistant", "content": "", "action": f"{c}\n"} for c in ("ls", "submit")]
    history = [ASKED, replies[0], {"role": "user", "content": "a.py"}, replies[1]]

    done = imported({"history": history, "trajectory": [{"action": "submit", "observation": "d"}]})

    assert calls(done) == [["bash", {"command": c}, "ok"] for c in ("ls", "submit")]


def test_vercels_messages_for_a_page():
    step, pay = {"type": "step-start"}, {"type": "tool-pay", "input": {}}
    parts = [
        *(step, pay | {"toolCallId": "a", "state": "output-error", "errorText": "Odd."}),
        *(step, pay | {"toolCallId": "b", "state": "output-available", "output": "Paid"}),
        *(step, {"type": "text", "text": "Paid."}),
    ]

    imported([ASKED, {"role": "assistant", "parts": parts}])

    assert outcomes() == [("error", "Odd."), ("ok", "Paid")]
    assert sql("SELECT steps, answer FROM runs") == [(3, "Paid.")]


def test_sharegpt_with_the_tags_of_hermes():
    said = [
        ("human", "Go"),
        ("gpt", "<tool_call>\n{'name': 'get', 'arguments': {'n': 1}}\n</tool_call>"),
        ("tool", '<tool_response>\n{"name": "get", "content": {"n": 2}}\n</tool_response>'),
    ]

    done = imported({"conversations": [{"from": who, "value": text} for who, text in said]})

    assert calls(done) == [["get", {"n": 1}, "ok"]] and outcomes() == [("ok", '{"n":2}')]


def test_phoenixs_data_frame_and_the_pages_of_two_apis():
    reply = {"message.role": "assistant", "message.content": "Hi"}
    row = {
        "context.trace_id": "t",
        "context.span_id": "s",
        "span_kind": "LLM",
        "start_time": 1772614840000,
        "attributes.llm.input_messages": [{"message.role": "user", "message.content": "Go"}],
        "attributes.llm.output_messages": [reply],
    }
    observations = load("langfuse_trace.json")["observations"]

    done = imported(lines([row, {"data": load("phoenix_spans.json")}, {"data": observations}]))

    assert not done.problems and sorted(column("SELECT steps FROM runs")) == [1, 4, 4]
    assert not codes()


@pytest.mark.parametrize("kept", [True, False])
def test_langfuse_with_or_without_the_attributes_of_opentelemetry(kept):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}}
    attributes = {"openinference.span.kind": "LLM", "llm.output_messages.0.message.content": "Hi"}
    observation = {
        **{"id": "o", "traceId": "t", "type": "GENERATION", "startTime": "2026-03-04T09:00:00Z"},
        "input": json.dumps(json.dumps({"messages": [ASKED]})),
        "output": None if kept else choice,
        "metadata": {"attributes": attributes if kept else {}},
        "usageDetails": {"input": 5, "input_cached_tokens": 4, "output": 1, "total": 10},
    }

    imported({"id": "t", "observations": [observation]})

    assert sql("SELECT prompt, answer, input_tokens FROM runs") == [("Go", "Hi", 9)] and not codes()
