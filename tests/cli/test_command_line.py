import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from support.journal import column, sql
from support.provider import chat, failure, function
from support.shop import scripted

from tellwhy import Event
from tellwhy.cli.interactive import LiveView
from tellwhy.testing import call

AGENT = """
import time
from tellwhy import Agent
from tellwhy.testing import ScriptedModel, call

print("loading")

def greet(name: str) -> str:
    '''Say hello.'''
    print("greeting", flush=True)
    time.sleep(float(name == "slowly") * 60)
    return f"你好, {name}"

agent = Agent(model=ScriptedModel([call("greet", name="Ann"), "Greeted."]), tools=[greet])
slow = Agent(model=ScriptedModel([call("greet", name="slowly"), "Greeted."]), tools=[greet])
"""


@pytest.fixture(autouse=True)
def greeter(workplace):
    Path("greeter.py").write_text(AGENT, "utf-8")


@pytest.mark.parametrize("target", ["greeter.py:agent", "greeter:agent"])
def test_json_is_all_that_reaches_standard_output(target, tellwhy):
    printed = json.loads(tellwhy("run", target, "Greet Ann", "--json").stdout)

    assert printed == {
        "id": column("SELECT id FROM runs")[0],
        "status": "done",
        "answer": "Greeted.",
    }


NOISY = """
from pydantic import BaseModel, model_validator
from tellwhy import Agent
from tellwhy.testing import ScriptedModel, call

print("loading")

class Greeting(BaseModel):
    text: str

    @model_validator(mode="after")
    def looked_at(self):
        print("validating")
        return self

def greet(greeting: Greeting) -> None:
    '''Say hello.'''

def is_rude(text: str) -> bool:
    print("judging")
    return False

def check_nothing(run):
    print("checking")
    return []

script = ScriptedModel([call("greet", greeting={"text": "Hi"}), "Greeted."])
agent = Agent(model=script, tools=[greet], policy="open.yaml", policy_functions=[is_rude])
"""


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("replay", "validating"),
        ("to-test last --out test_it.py", "validating"),
        ("check --with noisy.py", "checking"),
        ("backtest rude.yaml --target noisy.py", "judging"),
    ],
)
def test_what_the_users_code_prints_stays_out_of_the_json(command, printed, tellwhy):
    Path("noisy.py").write_text(NOISY)
    Path("open.yaml").write_text("default: allow")
    Path("rude.yaml").write_text(
        "default: ask\nrules: [{tool: greet, when: is_rude(args.greeting.text), then: block}]"
    )
    tellwhy("run", "noisy.py", "Say Hi")

    done = tellwhy(*command.split(), "--json")

    assert printed in done.stderr
    assert isinstance(json.loads(done.stdout), list | dict)


def test_the_refund_example_pays_once_from_its_shop(provider, tellwhy):
    lookup = chat(None, function("lookup_order", {"order_id": "A-200"}))
    pay = chat(None, function("refund", {"order_id": "A-200", "amount": 80}))
    provider.will(lookup, pay, pay, chat("Paid."))

    done = tellwhy("run", "refund", "Refund A-200", TELLWHY_MODEL="openai:m", TELLWHY_DB="j.db")

    assert done.stdout == "Paid.\n"
    assert sql("SELECT status FROM tool_calls", db="j.db") == [("ok",), ("ok",), ("error",)]
    assert sql("SELECT order_id, cents FROM refunds", db="tellwhy-shop.db") == [("A-200", 8000)]
    assert len(provider.requests) == 4 and not any(r.get("stream") for r in provider.requests)


def test_a_terminal_sees_the_run_as_it_happens(provider):
    provider.will(chat(None, function("lookup_order", {"order_id": "A-200"})), chat("It is 80."))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tellwhy", "run", "refund", "A-200?", "--model", "openai:m"]
    shown = b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)

    assert process.returncode == 0 and all(request["stream"] for request in provider.requests)
    assert b"headphones" in shown and shown.count(b"It is 80.") == 1


def test_a_failed_run_exits_with_1_and_one_line(provider, tellwhy):
    provider.will(failure(401))

    done = tellwhy("run", "refund", "Hi", "--model", "openai:m", "--json", code=1)

    assert json.loads(done.stdout)["answer"] is None
    assert done.stderr.count("\n") == 1 and "OPENAI_API_KEY" in done.stderr
    assert f"tellwhy why {column('SELECT id FROM runs')[0]}" in done.stderr


def test_ctrl_c_ends_the_run_on_record():
    command = [sys.executable, "-m", "tellwhy", "run", "greeter.py:slow", "Greet"]
    heeds = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job would not
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heeds) as process:
        assert "greeting\n" in iter(process.stderr.readline, "")
        process.send_signal(signal.SIGINT)
        assert "Interrupted" in process.stderr.read()

    assert process.returncode == 1
    assert column("SELECT status FROM tool_calls") == ["unknown"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["run", "refnud", "Hi"], "Did you mean refund?"),
        (["run", "greeter", "Hi"], "Did you mean greeter.py?"),
        (["runs", "--agent", "\udcff"], "--agent is a text"),
        (["run", "nowhere.py:agent", "Hi"], "There is no file nowhere.py"),
        (["run", "nowhere:agent", "Hi"], "There is no module nowhere"),
        (["run", "broken.py:agent", "Hi"], "broken.py, line 2: Tool f: a model cannot fill *names"),
        (["run", "refund", " "], "The prompt is empty"),
        (["run", "refund", "Hi", "--model", "gpt-5"], "openai:NAME"),
        (["run", "refund", "Hi", "--db", "greeter.py"], "not a tellwhy journal"),
        (["run", "refund", "Hi", "--db", "greeter.py/inner.db"], "Cannot use the journal"),
        (["why", "last"], "There is no journal"),
    ],
)
def test_wrong_use_exits_with_2_and_one_line(arguments, advice, tellwhy):
    Path("broken.py").write_text(
        "from tellwhy import Agent, tool\nf = tool(lambda *names: 0, name='f')"
    )

    done = tellwhy(*arguments, code=2)

    assert advice in done.stderr and done.stderr.count("\n") == 1 and not done.stdout
    assert Path("greeter.py").read_text("utf-8") == AGENT


def test_a_run_is_named_by_its_id_a_prefix_or_last(tellwhy):
    first, second = (scripted(answer).run("Go") for answer in ("One.", "Two."))

    def answer(name):
        return json.loads(tellwhy("why", name, "--json").stdout)["answer"]

    assert [answer(first.id), answer(first.id[:6].upper()), answer("last")] == ["One."] * 2 + [
        "Two."
    ]
    assert [row["id"] for row in json.loads(tellwhy("runs", "--json").stdout)] == [
        second.id,
        first.id,
    ]
    assert "no run '%'" in tellwhy("why", "%", code=2).stderr
    assert "no step 2" in tellwhy("why", "last", "--step", "2", code=2).stderr


def test_the_request_is_shown_as_it_was_sent(provider, tellwhy):
    provider.will(chat(None, function("lookup_order", {"order_id": "A-300"})), chat("Found."))
    tellwhy("run", "refund", "查询 A-300", "--model", "openai:m")

    assert json.loads(tellwhy("why", "--step", "2", "--sent").stdout) == provider.requests[1]


def test_the_catalogue_is_printed(tellwhy):
    printed = tellwhy("tools", "refund").stdout

    assert "refund · write" in printed and "already fully refunded" in printed


def test_the_queries_in_the_help_work(tellwhy):
    scripted(call("lookup_order", order_id="A-100"), "Found.").run("Go")
    first, second = re.findall(r'tellwhy sql "(.+)"', tellwhy("sql", "--help").stdout)

    assert "lookup_order" in tellwhy("sql", first).stdout
    assert tellwhy("sql", second).stdout.splitlines()[1].split() == ["lookup_order", "ok", "1"]


def test_sql_gives_rows_as_objects(tellwhy):
    scripted(call("lookup_order", order_id="订单"), "No.").run("Go")

    rows = json.loads(tellwhy("sql", "SELECT tool, arguments FROM tool_calls", "--json").stdout)

    assert rows == [{"tool": "lookup_order", "arguments": '{"order_id":"订单"}'}]


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM events",
        "DROP VIEW runs",
        "ATTACH 'copy.db' AS other",
        "VACUUM INTO 'copy.db'",
        "PRAGMA user_version = 9",
        "SELECT 1; DELETE FROM events",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n",
        "SELECT instr(hex(zeroblob(9e7)), hex(zeroblob(4e7)) || 'x')",  # one endless function
    ],
)
def test_sql_cannot_write_attach_or_run_for_ever(query, tellwhy):
    scripted("Done.").run("Go")
    before = sql("SELECT * FROM events")

    tellwhy("sql", query, "--timeout", "0.2", code=2)

    assert sql("SELECT * FROM events") == before and not Path("copy.db").exists()


def test_help_puts_commands_under_what_they_are_for(tellwhy):
    sections = tellwhy("--help").stdout.split("\n\n")

    (waits,) = (one for one in sections if one.strip().startswith("Answer a run that waits:"))
    listed = [line.split()[0] for line in waits.splitlines()[1:]]
    assert listed == ["approvals", "approve", "deny", "resolve"]


@pytest.mark.parametrize(
    ("command", "required"),
    [("resolve", "--by NAME --happened|--not-happened"), ("fork", "--step N")],
)
def test_a_usage_line_names_the_options_that_must_be_typed(command, required, tellwhy):
    assert tellwhy(command, "--help").stdout.startswith(f"Usage: tellwhy {command} {required} ")


def test_the_list_counts_a_waiting_runs_findings_and_does_not_guess_at_a_running_ones(tellwhy):
    def refund(order_id: str) -> None:
        meanwhile.append(json.loads(tellwhy("runs", "--json").stdout)[0]["findings"])
        meanwhile.append(" ? " in tellwhy("runs").stdout)

    meanwhile = []
    Path("policy.yaml").write_text("default: ask")
    agent = scripted(call("refund", order_id="A-109"), "No.", tools=[refund], policy="policy.yaml")
    run = agent.run("A-100")

    assert json.loads(tellwhy("runs", "--json").stdout)[0]["findings"] == 1
    assert column("SELECT kind FROM findings") == ["invented_argument"]

    tellwhy("approve", run.approval.id, "--by", "finance")
    agent.resume(run.id)

    assert meanwhile == [None, True]
    assert column("SELECT kind FROM findings") == ["invented_argument"]


@pytest.mark.parametrize("command", [["runs"], ["stats"], ["calibrate"], ["backtest", "p.yaml"]])
def test_a_misspelt_agent_is_pointed_out(command, tellwhy):
    Path("p.yaml").write_text("default: block")
    scripted("Hello.").run("Hi")

    assert "Did you mean refunds?" in tellwhy(*command, "--agent", "refnds").stderr
    assert not tellwhy(*command, "--agent", "refunds").stderr


def test_a_piped_answer_keeps_its_tabs_and_moves_no_cursor(tellwhy):
    Path("table.py").write_text(AGENT.replace("Greeted.", r"a\tb\x1b[2J"), "utf-8")

    assert tellwhy("run", "table.py:agent", "Go").stdout == "a\tb\\x1b[2J\n"


def test_a_user_attribute_that_is_no_json_stays_as_it_was_typed(tellwhy):
    typed = {"name": "NaN", "code": "1e999", "deep": "[" * 5000}
    options = [f"--user={key}={value}" for key, value in typed.items()]

    tellwhy("run", "greeter.py:agent", "Go", *options, "--user", "level=3")

    body = json.loads(column("SELECT body FROM events WHERE seq = 1")[0])
    assert body["user"] == typed | {"level": 3}


@pytest.mark.parametrize(
    ("typed", "code", "answers"), [(b"Hi\r\n/exit\r\nMore\r\n", 0, 1), ("你好".encode("gbk"), 2, 0)]
)
def test_a_chat_reads_a_file_from_windows_or_says_why_not(typed, code, answers):
    command = [sys.executable, "-m", "tellwhy", "chat", "greeter.py:agent", "--json"]
    strict = os.environ | {"PYTHONIOENCODING": "utf-8"}

    done = subprocess.run(command, input=typed, env=strict, capture_output=True)

    assert (done.returncode, len(json.loads(done.stdout))) == (code, answers)


def test_one_huge_cell_is_piped_whole_and_widens_no_other_row(tellwhy):
    scripted("x" * 50_000).run("Go")

    printed = tellwhy("sql", "SELECT answer, 1 FROM runs UNION ALL SELECT 'short', 2").stdout

    assert [len(line) for line in printed.splitlines()] == [103, 50_003, 103]


def test_children_at_work_together_are_shown_at_one_depth(capsys):
    view, made = LiveView(80), {"call": "c", "tool": "look"}
    for id, parent in (("boss", None), ("first", "boss"), ("second", "boss")):
        facts = {"agent": id} | ({"parent_id": parent} if parent else {})
        view.show(Event(id, 1, "run_started", "", 0, facts, {"manifest": {"models": ["m"]}}))
    for id in ("first", "second"):
        view.show(Event(id, 2, "call", "", 1, made, {"arguments": {}}))

    assert capsys.readouterr().out.splitlines()[1:] == ["   │ 1  look()"] * 2


@pytest.mark.parametrize(
    "command",
    [
        ["runs", "--db", "~nobody-here/a.db"],
        ["run", "~nobody-here/app.py", "Go"],
        ["run", "~nobody-here/flow.yaml", "Go"],
        ["policy", "check", "~$policy.yaml"],
        ["import", "~$log.jsonl"],
        ["verify", "--against", "~$receipt.json"],
    ],
)
def test_a_tilde_that_is_nobodys_home_is_part_of_the_name(command, tellwhy):
    name = next(word for word in command if word.startswith("~"))

    assert name in tellwhy(*command, code=2).stderr
