"""Message logs, however they were saved."""

import gzip
import json
from pathlib import Path

import pytest
from support.journal import column, sql
from support.logs import conversation, imported

from tellwhy import Journal
from tellwhy.importers import json_stream
from tellwhy.importers.formats import messages as message_logs

RUNS = [
    {
        "id": f"订单-{n}",
        "messages": conversation(
            f"退款 A-10{n}", ("refund", {"order_id": f"A-10{n}"}, '{"ok": true}'), reply="已退款。"
        ),
    }
    for n in range(3)
]
LINES = [json.dumps(run, ensure_ascii=False) for run in RUNS]
TEXT = "\n".join(LINES) + "\n"
CALLS = "SELECT step, tool, arguments, status, result FROM tool_calls ORDER BY call_id"


def test_a_log_becomes_ordinary_events_with_nothing_invented(tellwhy):
    Path("runs.jsonl").write_text(LINES[0], "utf-8")

    (run,) = json.loads(tellwhy("import", "runs.jsonl", "--json").stdout)

    assert sql("SELECT id, external_id, status, answer, steps FROM runs") == [
        (run["id"], "订单-0", "done", "已退款。", 2)
    ]
    assert sql(CALLS) == [(1, "refund", '{"order_id":"A-100"}', "ok", '{"ok":true}')]
    unknown = sql(
        "SELECT started_at, r.cost, reason, d.confidence, model, verdict, effect, policy_verdict"
        " FROM runs r, decisions d, tool_calls, flight_events"
    )
    assert {value for row in unknown for value in row} == {None}
    assert "Imported (messages)" in tellwhy("why", "订单-0").stdout and Journal().verify().ok
    assert "was imported" in tellwhy("resume", "last", code=2).stderr


@pytest.mark.parametrize(
    "saved",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n\r\n  \r\n"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        gzip.compress(TEXT.encode("utf-16")),
        json.dumps(RUNS),
        json.dumps(RUNS, indent=2),
        "".join(json.dumps(run, indent=1) for run in RUNS),
        "".join(f"\ufeff{line}\n" for line in LINES),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("chunk", [7, 2**18])
def test_any_way_of_saving_gives_the_same_runs_and_so_adds_nothing(saved, chunk, monkeypatch):
    first = imported(TEXT)
    monkeypatch.setattr(json_stream, "_CHUNK", chunk)

    again = imported(saved, "other.json")

    assert not again.problems and again.runs == [run | {"new": False} for run in first.runs]


@pytest.mark.parametrize(
    ("broken", "problem"),
    [
        (LINES[1][:-30], "cut off"),
        (LINES[1][: LINES[1].index("[") + 1], "cut off|not JSON"),
        ("Traceback: oops", "not JSON"),
        (LINES[1][:-1] + ",}", "not JSON"),
        ('{"id": "x"}', "none of"),
        ('{"id": "x", "messages": "hello"}', "not a list"),
        ('{"id": "x", "messages": [{"role": "robot"}]}', "message 1 has the unknown role"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "without a name"),
        ('{"messages": ' + "[" * 100_000, "nested more than"),
        ('{"messages": [], "x": ' + "[" * 150 + "]" * 150 + "}", "nested more than"),
        (LINES[1].encode("gbk"), "neither UTF-8"),
    ],
    ids=range(11),
)
def test_a_broken_line_is_named_and_the_others_are_kept(broken, problem):
    middle = broken if isinstance(broken, bytes) else broken.encode()

    done = imported(b"\n".join([LINES[0].encode(), b"", middle, LINES[2].encode()]))

    (said,) = done.problems
    assert said.startswith("runs.jsonl, line 3: ") and any(p in said for p in problem.split("|"))
    assert [run["external_id"] for run in done.runs] == ["订单-0", "订单-2"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_broken_item_of_an_array_spoils_no_other(indent):
    done = imported(json.dumps(RUNS, indent=indent).replace('"\\u8ba2\\u5355-1",', "oops,"))

    assert len(done.problems) == 1 and len(done.runs) == 2


def test_each_of_several_broken_lines_is_named(tellwhy):
    Path("runs.jsonl").write_text("\n".join(["{", "oops", LINES[0], LINES[1][:50]]), "utf-8")

    done = tellwhy("import", "runs.jsonl", "--json", code=2)

    assert [line.split(":")[1] for line in done.stderr.splitlines()] == [
        f" runs.jsonl, line {number}" for number in (1, 2, 4)
    ]
    assert len(json.loads(done.stdout)) == 1


def test_a_record_past_the_size_limit_is_refused_and_the_next_is_read(monkeypatch):
    monkeypatch.setattr(json_stream, "MOST_MEGABYTES", 1)
    huge = json.dumps({"id": "big", "messages": conversation("x" * 3_000_000)})

    done = imported(f"{huge}\n{LINES[0]}")

    assert "over 1 MB" in done.problems[0] and len(done.runs) == len(done.problems) == 1


def test_folders_are_searched_and_files_of_other_kinds_are_named_once(tellwhy):
    Path("logs/deep").mkdir(parents=True)
    Path("logs/deep/a.JSONL.gz").write_bytes(gzip.compress(TEXT.encode()))
    Path("logs/README.md").write_text("Not read.")
    Path("logs/labels.jsonl").write_text('{"label": 1}\n' * 50)
    Path("logs/cut.gz").write_bytes(gzip.compress(TEXT.encode())[:-20])
    Path("logs/empty.json").touch()

    done = tellwhy("import", "logs", code=2)

    assert "Imported 3 runs" in done.stdout and len(done.stderr.splitlines()) == 4
    assert "There is no file" in tellwhy("import", "nowhere", code=2).stderr


def test_anthropic_blocks():
    uses = [{"type": "tool_use", "id": f"t{n}", "name": "pay", "input": {"n": n}} for n in (1, 2)]
    results = [
        {"type": "tool_result", "tool_use_id": "t2", "content": "Odd.", "is_error": True},
        {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "paid"}]},
    ]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Pay"}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "…"}, *uses]},
        {"role": "user", "content": results},
        {"role": "assistant", "content": [{"type": "text", "text": "One failed."}]},
    ]

    imported({"system": [{"type": "text", "text": "Pay 1."}], "model": "m", "messages": messages})

    assert sql(CALLS) == [
        (1, "pay", '{"n":1}', "ok", "paid"),
        (1, "pay", '{"n":2}', "error", "Odd."),
    ]
    assert sql("SELECT prompt, answer FROM runs") == [("Pay", "One failed.")]
    assert '"instructions"' in column("SELECT sources FROM tool_calls")[0]


def test_items_of_the_responses_api_as_a_bare_list():
    calls = [
        {"type": "function_call", "call_id": c, "name": "get", "arguments": "{}"} for c in "ab"
    ]
    outputs = [{"type": "function_call_output", "call_id": c, "output": c} for c in "ba"]
    reply = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "Hi"}],
    }

    imported([{"role": "user", "content": "Go"}, *calls, *outputs, reply])

    assert sql("SELECT step, result FROM tool_calls") == [(1, "a"), (1, "b")]
    assert column("SELECT answer FROM runs") == ["Hi"]


def test_tau_bench_in_both_generations_and_without_its_answers():
    call = {"id": "c", "name": "cancel", "arguments": {"order": "#W1"}}
    second = [
        {"role": "assistant", "content": "Hi!", "tool_calls": None},
        {"role": "user", "content": "Cancel #W1"},
        {"role": "assistant", "tool_calls": [call], "usage": {"prompt_tokens": 9}, "cost": 0.5},
        {"role": "tool", "id": "c", "content": "Odd.", "error": True},
    ]

    imported([{"task_id": 7, "trial": 2, "info": {"x": "s3cret"}, "traj": RUNS[0]["messages"]}])
    imported({"simulations": [{"id": "u", "task_id": "1", "trial": 0, "messages": second}]})

    assert sql("SELECT external_id, imported, prompt, answer FROM runs ORDER BY 1") == [
        ("7-2", "tau-bench", "退款 A-100", "已退款。"),
        ("u", "tau-bench", "Cancel #W1", "Hi!"),
    ]
    assert (2, "cancel", '{"order":"#W1"}', "error", "Odd.") in sql(CALLS)
    assert "s3cret" not in str(sql("SELECT body FROM events"))


def test_repeated_ids_missing_results_and_unreadable_arguments_lose_nothing(tellwhy):
    messages = conversation("Go", ("a", {}, "one"), ("b", {}, "two\ud800\0"), ("c", {}, "x"))
    messages[3]["tool_calls"][0]["id"] = messages[4]["tool_call_id"] = "call_0"
    messages[5]["tool_calls"][0]["function"]["arguments"] = '{"cut": '
    del messages[6]

    imported({"id": "\ud800", "messages": messages})

    assert column("SELECT status FROM tool_calls") == ["ok", "ok", "unknown"]
    assert "cut" in column("SELECT body FROM events WHERE kind = 'decision' AND step = 3")[0]
    assert (
        "not recorded" in tellwhy("why").stdout and tellwhy("approvals", "--json").stdout == "[]\n"
    )


def test_a_cut_gzip_gives_the_records_that_it_holds():
    done = imported(gzip.compress(TEXT.encode())[:-8])

    assert len(done.runs) == 3 and "cut off" in done.problems[0]


def test_requests_with_their_responses():
    asked = {"messages": [{"role": "user", "content": "ping"}]}
    choices = [{"message": {"role": "assistant", "content": "pong"}}]
    output = [
        {"type": "web_search_call", "id": "ws", "action": {"query": "ping"}},
        {"type": "message", "role": "assistant", "content": "found"},
    ]
    pairs = [(asked, {"id": id, "choices": choices}) for id in "ab"]
    pairs += [(asked, {"id": "c", "error": {"message": "Rate limit"}})]
    pairs += [({"input": "ping"}, {"id": "d", "output": output})]

    imported([{"request": request, "response": response} for request, response in pairs])

    assert sql("SELECT external_id, coalesce(answer, cause) FROM runs ORDER BY 1") == [
        ("a", "pong"),
        ("b", "pong"),
        ("c", "Rate limit"),
        ("d", "found"),
    ]


def test_an_error_beside_a_result_and_a_custom_tool():
    messages = conversation("Go", ("refund", {}, None))
    messages[1]["tool_calls"][0] = {"id": "call_0", "custom": {"name": "sh", "input": "ls"}}
    messages[2]["error"] = "Odd."

    imported({"messages": messages})

    assert sql("SELECT tool, status, result FROM tool_calls") == [("sh", "error", "Odd.")]


@pytest.mark.parametrize("named", [True, False])
def test_every_result_finds_its_call_among_very_many(named):
    ids = [f"c{n}" if named else None for n in range(30_000)]
    asked = {"role": "assistant", "tool_calls": [{"id": id, "name": "look"} for id in ids]}
    results = [{"role": "tool", "tool_call_id": id, "content": str(n)} for n, id in enumerate(ids)]

    (turn,) = message_logs.read([asked, *(results[::-1] if named else results)]).turns

    assert [call.result for call in turn.calls] == [*map(str, range(30_000))]


def test_each_redacted_result_ends_a_call_of_its_own():
    asked = {"role": "assistant", "tool_calls": [{"name": "look"}] * 2}

    imported({"messages": [asked, *[{"role": "tool", "content": "__REDACTED__"}] * 2]})

    assert column("SELECT status FROM tool_calls") == ["ok", "ok"]
