"""The SDK's client, through `tellwhy gateway`, to real servers."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import mcp_types as types
import pytest
import uvicorn
from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import Response
from support import mcp_server
from support.journal import column, sql
from support.needs import program
from support.processes import until

from tellwhy import Journal

FILES = """
default: allow
rules:
  - {name: no-moves, tool: move_file, then: block}
  - {name: writes, tool: write_file, then: ask}
  - {name: read-first, tool: edit_file, when: "count('read_text_file') == 0", then: block}
"""
GATEWAY = [sys.executable, "-m", "tellwhy", "gateway", "--policy", "policy.yaml"]
NOTES = ["--read", "notes.read", "--", sys.executable, mcp_server.__file__]


@pytest.fixture
def files():
    Path("policy.yaml").write_text(FILES)
    Path("shelf").mkdir()
    Path("shelf/a.txt").write_text("茶壶", "utf-8")
    return ["--read", "read_*", "--", program("mcp-server-filesystem"), "shelf"]


def path(name):
    return str(Path("shelf", name).absolute())


def described(listed):
    """Only the older protocol has `execution`."""
    return [one.model_dump(exclude={"execution"}) for one in listed.tools]


def started_by(command):
    return StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ))


@contextmanager
def over_http(arguments):
    command = [*GATEWAY, "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stderr if line.startswith("http")).strip(), process
        finally:
            process.terminate()


@pytest.fixture
def till_url():
    """A server over HTTP that wants a token, and reports its progress."""
    till = MCPServer("till", log_level="CRITICAL")

    @till.tool()
    async def refund(amount: float, context: Context) -> str:
        await context.report_progress(1, 2, "Half way.")
        return f"Refunded {amount:g}."

    served = till.streamable_http_app()

    async def guarded(scope, receive, send):
        is_known = scope["type"] != "http" or (b"authorization", b"Bearer t:1") in scope["headers"]
        await (served if is_known else Response(status_code=401))(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(guarded, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        (thread := threading.Thread(target=server.run, args=([listening],), daemon=True)).start()
        yield f"http://127.0.0.1:{listening.getsockname()[1]}/mcp"
        server.should_exit = True
        thread.join()


def call(server, tool, arguments, **settings):
    async def main():
        async with Client(server, **settings) as client:
            return await client.call_tool(tool, arguments)

    return asyncio.run(main())


def test_one_call_is_allowed_one_blocked_and_one_approved(files):
    read, write = {"path": path("a.txt")}, {"path": path("b.txt"), "content": "new"}
    edit = {"path": path("a.txt"), "edits": [{"oldText": "茶", "newText": "水"}]}

    async def main():
        async with Client(started_by(files[3:])) as direct:
            listed, content = (
                await direct.list_tools(),
                await direct.call_tool("read_text_file", read),
            )
        async with Client(started_by([*GATEWAY, *files])) as client:
            assert described(await client.list_tools()) == described(listed)
            assert "read-first" in (await client.call_tool("edit_file", edit)).content[0].text
            allowed = await client.call_tool("read_text_file", read)
            assert allowed.content == content.content
            assert allowed.structured_content == content.structured_content
            move = {"source": path("a.txt"), "destination": path("c.txt")}
            blocked = await client.call_tool("move_file", move)
            assert blocked.is_error and "no-moves" in blocked.content[0].text
            for _ in range(2):
                waiting = await client.call_tool("write_file", write)
                assert waiting.is_error and "tellwhy approve" in waiting.content[0].text
            assert not (await client.call_tool("edit_file", edit)).is_error

    asyncio.run(main())
    (asked,) = Journal().approvals()
    assert [*Path("shelf").iterdir()] == [Path("shelf/a.txt")] and asked.sources["path"][
        "kind"
    ] == "unknown"
    Journal().approve(asked.id, by="ops")

    assert not call(started_by([*GATEWAY, *files]), "write_file", write).is_error
    assert Path("shelf/b.txt").read_text() == "new" and not Journal().approvals()
    assert column("SELECT status FROM runs") == ["done"] * 5 and Journal().verify().ok
    assert not Journal().run(asked.run_id).findings


def test_the_clients_user_is_asked_and_an_approval_is_used_once(files):
    asked = []

    def answering(action):
        async def answer(context, question):
            asked.append(question.message)
            return types.ElicitResult(action=action)

        return answer

    with over_http(["--user", "id=ann", *files]) as (url, _):
        for mode in ("auto", "legacy"):
            write = {"path": path(mode), "content": "new"}
            for action in ("cancel", "decline", "accept", "decline"):
                result = call(
                    url, "write_file", write, mode=mode, elicitation_callback=answering(action)
                )
                assert result.is_error == (action != "accept")
                assert Path(path(mode)).exists() == (action == "accept")
                Path(path(mode)).unlink(missing_ok=True)

    assert len(asked) == 8 and all("write_file" in one and "writes" in one for one in asked)
    assert sorted(column("SELECT status FROM tool_calls")) == ["denied"] * 4 + ["ok"] * 2


def test_the_clients_user_cannot_approve_what_a_rule_keeps_for_others(files):
    async def accept(*_):
        return types.ElicitResult(action="accept")

    Path("policy.yaml").write_text(FILES.replace("then: ask", "then: ask, approvers: ['*']"))
    write = {"path": path("b.txt"), "content": "new"}
    with over_http(["--user", "id=u1", *files]) as (url, _):
        assert call(url, "write_file", write, elicitation_callback=accept).is_error
        assert not sql("SELECT * FROM answers")
        Journal().approve(Journal().approvals()[0].id, by="ops")
        assert not call(url, "write_file", write).is_error


def test_with_inbox_only_the_client_is_not_asked_and_a_change_is_told(files):
    async def accept(*_):
        return types.ElicitResult(action="accept")

    write = {"path": path("b.txt"), "content": "new"}
    with over_http(["--inbox-only", *files]) as (url, _):
        assert call(url, "write_file", write, elicitation_callback=accept).is_error
        Journal().approve(Journal().approvals()[0].id, by="ops", arguments={"content": "newer"})
        result = call(url, "write_file", write)

    assert Path("shelf/b.txt").read_text() == "newer" and "newer" in result.content[-1].text


def test_a_server_that_dies_in_a_write_leaves_it_unknown_and_is_started_again():
    Path("policy.yaml").write_text("default: allow")

    with over_http(NOTES) as (url, _):
        assert "tellwhy resolve" in call(url, "crash", {}).content[0].text
        assert call(url, "notes.read", {"name": "a"}).content[0].text == "笔记 a"
        assert "tellwhy resolve" in call(url, "crash", {}).content[0].text
        assert call(url, "broken", {}).content[0].text == "The disk is full."
        assert "notes.read" in call(url, "notes.raed", {}).content[0].text
        Journal().resolve(Journal().approvals()[0].id, happened=True, by="ops")
        assert not call(url, "crash", {}).is_error

    assert Path("ledger").read_text().count("crash") == 1


def test_a_gateway_that_is_killed_in_a_write_does_not_make_it_again():
    Path("policy.yaml").write_text("default: allow")

    async def kill_inside(url, process):
        async with Client(url) as client:
            calling = asyncio.create_task(client.call_tool("hang", {}))
            await asyncio.to_thread(until, Path("ledger").exists)
            process.send_signal(signal.SIGKILL)
            await calling

    with over_http(NOTES) as (url, process), pytest.raises(ExceptionGroup):
        asyncio.run(kill_inside(url, process))

    assert "tellwhy resolve" in call(started_by([*GATEWAY, *NOTES]), "hang", {}).content[0].text
    assert sql("SELECT tool, status FROM tool_calls") == [("hang", "unknown")]


def test_a_server_at_a_url_gets_its_header_and_its_progress_comes_through(till_url):
    rule = "{name: large, tool: refund, when: args.amount > 100, then: block}"
    Path("policy.yaml").write_text(f"{{default: allow, rules: [{rule}]}}")
    heard = []

    async def main(url, mode):
        came = asyncio.Event()

        async def hear(*progress):
            heard.append(progress)
            came.set()

        async with Client(url, mode=mode) as client:
            paid = await client.call_tool("refund", {"amount": 20}, progress_callback=hear)
            assert paid.content[0].text == "Refunded 20."
            await asyncio.wait_for(came.wait(), 30)
            assert "large" in (await client.call_tool("refund", {"amount": 450})).content[0].text

    with over_http(["--header", "Authorization: Bearer t:1", "--", till_url]) as (url, _):
        for mode in ("auto", "legacy"):
            asyncio.run(main(url, mode))

    assert heard == [(1, 2, "Half way.")] * 2
    assert sorted(column("SELECT status FROM tool_calls")) == ["blocked", "blocked", "ok", "ok"]
    assert "t:1" not in str(sql("SELECT facts, body FROM events"))


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        ("Authorization: Bearer t:2", "401"),
        ("Bearer t", "NAME: VALUE"),
        ("Authorization: 令牌", "ASCII"),
    ],
)
def test_a_wrong_header_is_named_as_the_cause(header, complaint, till_url, tellwhy):
    Path("policy.yaml").write_text("default: allow")

    said = tellwhy(*GATEWAY[3:], "--header", header, "--", till_url, code=2).stderr

    assert complaint in said and "Bearer t" not in said


def test_instructions_resources_and_prompts_pass_through():
    Path("policy.yaml").write_text("default: allow")
    Path("server.py").write_text(
        "from mcp.server import MCPServer\n"
        "server = MCPServer('library', instructions='Whisper.')\n"
        "server.resource('book://one', name='one')(lambda: 'Once.')\n"
        "@server.prompt()\ndef greet(name: str): return f'Greet {name}.'\n"
        "server.run()\n"
    )

    async def main():
        async with Client(started_by([*GATEWAY, "--", sys.executable, "server.py"])) as client:
            assert (client.server_info.name, client.instructions) == ("library", "Whisper.")
            (listed,) = (await client.list_resources()).resources
            assert (await client.read_resource(listed.uri)).contents[0].text == "Once."
            prompt = await client.get_prompt("greet", {"name": "Bo"})
            assert prompt.messages[0].content.text == "Greet Bo."

    asyncio.run(main())


@pytest.mark.parametrize(
    ("policy", "arguments", "complaint"),
    [
        ("default: allow", ["--", "no-such-program"], "Cannot reach the MCP server"),
        ("default: allow", ["--read", "nots.*", *NOTES], "has no tool nots.*"),
        ("{default: allow, rules: [{tool: crush, then: ask}]}", NOTES, "crush"),
    ],
)
def test_wrong_use_is_refused_before_serving(policy, arguments, complaint, tellwhy):
    Path("policy.yaml").write_text(policy)

    assert complaint in tellwhy(*GATEWAY[3:], *arguments, code=2).stderr
