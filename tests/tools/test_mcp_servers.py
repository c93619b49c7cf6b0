"""The MCP client, on the reference servers and on one whose tools change."""

import asyncio
import json
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.needs import program
from support.pictures import png
from support.provider import chat, function
from support.shop import scripted

from tellwhy import MCP, Agent
from tellwhy.testing import call

CHANGING = """
import time
from mcp.server import MCPServer

time.sleep(0.5)
server = MCPServer("shelf", instructions="Unlock the shelf first.")

def move(to: tuple[int, str]) -> str:
    return "moved"

@server.tool()
def unlock() -> str:
    server.add_tool(move)
    server.remove_tool("unlock")
    return "open"

server.run()
"""


@pytest.fixture
def shelf():
    Path("shelf.py").write_text(CHANGING)
    with closing(MCP([sys.executable, "shelf.py"])) as server:
        yield server


def test_the_filesystem_server_gives_text_and_pictures():
    Path("a.txt").write_text("茶壶", "utf-8")
    Path("a.png").write_bytes(png())
    script = [
        call("read_text_file", path=str(Path("a.txt").absolute())),
        call("read_media_file", path=str(Path("a.png").absolute())),
        call("write_file", path=str(Path("b.txt").absolute()), content="written"),
        call("read_text_file", path=str(Path("none.txt").absolute())),
    ]
    with closing(MCP([program("mcp-server-filesystem"), "."], effects={"read_*": "read"})) as files:
        run = scripted(*script, "Done.", tools=[files]).run("Go")

    text, picture, _, missing = run.calls
    assert text.result == {"content": "茶壶"} and missing.status == "error"
    assert "image/png" in json.dumps(picture.result) and "iVBOR" not in json.dumps(picture.result)
    assert len(run._state.steps[1].calls[0].result.files) == 1
    assert Path("b.txt").read_text() == "written"


def test_the_memory_server_keeps_what_it_is_told():
    lamp = {"name": "lamp", "entityType": "product", "observations": ["It folds."]}
    script = [call("create_entities", entities=[lamp]), call("search_nodes", query="folds")]
    place = {"MEMORY_FILE_PATH": str(Path("memory.jsonl").absolute())}
    with closing(MCP([program("mcp-server-memory")], env=place)) as memory:
        run = scripted(*script, "Done.", tools=[memory]).run("Go")

    assert run.calls[1].result == {"entities": [lamp], "relations": []}


def test_a_changed_list_is_offered_judged_and_replayed(shelf, provider):
    moves = [{"to": [1, "a"]}, {"to": [1, {}]}]
    provider.will(
        chat(None, function("unlock", {})), chat(None, *(function("move", m) for m in moves))
    )
    rules = [{"tool": "unlock", "then": "allow"}]
    agent = Agent(model="openai:m", tools=[shelf], policy={"default": "block", "rules": rules})

    run = agent.run("Go")

    offered = [[one["function"]["name"] for one in sent["tools"]] for sent in provider.requests]
    assert offered == [["unlock"], ["move"], ["move"]] and "now have: move" in run.why()
    assert [one.status for one in run.calls] == ["ok", "blocked", "invalid"]
    assert "Unlock the shelf first." in provider.requests[0]["messages"][0]["content"]
    assert agent.replay(run.id) is None and agent.run("Again").status == "done"


def test_listing_tools_leaves_the_event_loop_free(shelf):
    async def ticks_before_it_has_listed():
        running, ticks = asyncio.ensure_future(scripted("Hi.", tools=[shelf]).arun("Go")), 0
        while shelf._tools is None:
            await asyncio.sleep(0.01)
            ticks += 1
        await running
        return ticks

    assert asyncio.run(ticks_before_it_has_listed()) > 3
