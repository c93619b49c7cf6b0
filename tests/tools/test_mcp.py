"""A real MCP server, over stdio and HTTP, under the same policy and record."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.flows import made
from support.governed import governed, ledger, verdicts
from support.journal import column, errors
from support.provider import chat, function

from tellwhy import MCP, Agent, TellwhyError
from tellwhy.testing import call

COMMAND = [sys.executable, str(Path(__file__).parents[1] / "support/mcp_server.py")]
READ = call("notes.read", name="a")


@pytest.fixture(params=["stdio", "http"])
def server(request):
    """Makes an `MCP`, and ends whatever that started."""
    opened, address, process = [], COMMAND, None
    if request.param == "http":
        with socket.create_server(("127.0.0.1", 0)) as listening:
            number, address = (
                listening.fileno(),
                f"http://127.0.0.1:{listening.getsockname()[1]}/mcp",
            )
            process = subprocess.Popen([*COMMAND, str(number)], pass_fds=[number])

    def make(**settings):
        opened.append(MCP(address, **settings))
        return opened[-1]

    yield make
    for one in opened:
        one.close()
    if process:
        process.kill()
        process.wait()


def test_one_call_is_allowed_and_one_is_blocked(server):
    rule = "- {name: keep, tool: notes.delete, when: args.name == 'a', then: block}"
    tools = [server(effects={"*.read": "read"})]
    agent = governed(rule, READ, call("notes.delete", name="a"), call("broken"), tools=tools)

    run = agent.run("Go")

    assert made() == ["notes.read", "broken"]
    assert verdicts() == [
        ("allow", None, "ok"),
        ("block", "keep", "blocked"),
        ("allow", None, "error"),
    ]
    assert column("SELECT effect FROM tool_calls ORDER BY step") == ["read", "write", "write"]
    assert column("SELECT result FROM tool_calls WHERE step = 1") == ["笔记 a"]
    assert errors()[-1]["message"] == "The disk is full."
    offline = governed(rule, tools=[MCP(["no-such-server"])])
    assert offline.replay(run.id) is None


def test_every_page_is_offered_under_names_that_a_provider_takes(server, provider):
    notes = server(prefix="my.")
    provider.will(chat("Hello."))
    agent = Agent(model="openai:m", tools=[notes])
    agent.run("Go")
    names = [tool["function"]["name"] for tool in provider.requests[0]["tools"]]
    provider.will(chat(None, function(names[0], {"name": "a"})))

    agent.run("Go")

    assert len(names) == 5 and not any("." in name for name in names)
    assert column("SELECT tool FROM tool_calls") == ["my.notes.read"]


@pytest.mark.parametrize("tool", ["crash", "hang"])
@pytest.mark.parametrize(("effect", "status"), [("read", "error"), ("write", "unknown")])
def test_a_server_that_dies_or_hangs_in_a_call_is_an_error_or_an_unknown_write(
    server, tool, effect, status
):
    notes = server(effects={tool: effect})
    notes.tools()[-1].timeout = 0.5

    governed("", call(tool), tools=[notes]).run("Go")

    assert column("SELECT status FROM tool_calls") == [status]
    assert made() == [tool]


def test_a_server_that_died_between_calls_is_started_again_or_is_a_plain_error(server, request):
    agent = governed("", READ, tools=[server()])
    agent.run("Go")
    os.kill(int(ledger()[0].split()[1]), signal.SIGKILL)

    run = agent.run("Go")

    status = column("SELECT status FROM tool_calls WHERE run_id = ?", run.id)
    assert status == ["ok" if "stdio" in request.node.name else "error"]


@pytest.mark.parametrize("command", [["no-such-server"], [sys.executable, "-c", "pass"]])
def test_a_server_that_cannot_start_is_named(command):
    with pytest.raises(TellwhyError, match="Cannot reach the MCP server"):
        governed("", tools=[MCP(command)]).run("Go")


def test_an_effect_for_a_tool_that_the_server_lacks_is_refused(server):
    with pytest.raises(TellwhyError, match=r"Did you mean notes\.read"):
        server(effects={"notes.raed": "read"}).tools()


@pytest.mark.parametrize(
    "url",
    [
        "https://me:p@ss@notes.example/mcp",
        "https://notes.example?key=a@secret",
        "https://notes.example/o'brien",
    ],
)
def test_a_server_is_named_by_its_host_alone(url):
    assert MCP(url).name == "notes.example"


def test_a_command_with_an_open_quote_is_refused():
    with pytest.raises(TellwhyError, match="No closing quotation"):
        MCP("notes --folder 'My notes")
