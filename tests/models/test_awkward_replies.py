"""Replies that real servers have sent, each streamed and not."""

import json
from pathlib import Path

import pytest
from support.journal import column, errors, sql
from support.provider import chat, delta, function, sse

from tellwhy import Agent, tool

LINES = (Path(__file__).parents[1] / "cases/replies.jsonl").read_text("utf-8").splitlines()
CASES = {case["id"]: case for case in map(json.loads, LINES)}


@pytest.fixture(params=["plain", "streamed"])
def play(request, provider):
    """Serve the replies to an agent, and return its run and what its functions received."""
    received = []

    def get_weather(city: str, days: int = 1, metric: bool = True):
        received.append(["get_weather", {"city": city, "days": days, "metric": metric}])

    async def tag(items: list[str]):
        received.append(["tag", {"items": items}])

    def ping():
        received.append(["ping", {}])

    def lookup(order_id: str):
        received.append(["lookup", {"order_id": order_id}])

    def play(*replies):
        provider.will(*replies)
        tools = [tool(one, effect="read") for one in (get_weather, tag, ping, lookup)]
        agent = Agent(model="openai:test-model", tools=tools)
        if request.param == "plain":
            return agent.run("Go."), received
        stream = agent.stream("Go.")
        shown = "".join(event.text for event in stream)
        assert "<think>" not in shown
        return stream.run, received

    return play


@pytest.mark.parametrize("name", CASES)
def test_the_functions_receive_what_was_meant(name, play):
    run, received = play(*CASES[name]["http"])

    # As JSON, so that 3 is not "3" and true is not 1. Reads run together, so in any order.
    assert sorted(map(json.dumps, received)) == sorted(
        map(json.dumps, CASES[name]["expect"]["calls"])
    )
    if name != "http_401-1":
        assert run.answer == "done"
    assert run.why().encode()
    for view in ("runs", "decisions", "tool_calls"):
        sql(f"SELECT * FROM {view}")


def test_a_repair_is_on_record(play):
    run, _ = play(*CASES["scalars_as_strings-1"]["http"])
    assert 'days: read "5" as 5' in run.why()


def test_reasoning_goes_back_unchanged(play, provider):
    play(*CASES["reasoning_passback-1"]["http"])
    said = [m for m in provider.requests[-1]["messages"] if m["role"] == "assistant"]
    assert [m["reasoning_content"] for m in said] == [
        "I need the forecast first.",
        "Now I can label it.",
    ]


@pytest.mark.parametrize("arguments", ['{"city": "Bos', '{"city": "Boston", "days": 1', ""])
def test_cut_arguments_are_reported_and_never_completed(arguments, play):
    _, received = play(chat(None, function("get_weather", arguments), finish="length"))
    assert received == []
    assert [error["kind"] for error in errors()] == ["truncated"]


def test_a_whole_call_runs_beside_one_that_was_cut(play):
    calls = function("ping", ""), function("lookup", '{"order_id": "A')
    _, received = play(chat(None, *calls, finish="length"))
    assert received == [["ping", {}]]


def test_an_unknown_tool_is_answered_with_the_real_ones(play, provider):
    play(chat(None, function("web.search now", {})))
    assert "get_weather, tag, ping, lookup" in provider.requests[1]["messages"][-1]["content"]


def test_unknown_usage_stays_unknown(play):
    play(*CASES["usage_null-1"]["http"])
    assert column("SELECT input_tokens FROM decisions ORDER BY step") == [None, 1000]
    assert column("SELECT input_tokens FROM runs") == [None]


def test_an_error_sent_with_200_keeps_its_message(play):
    run, _ = play(*CASES["error_in_200-1"]["http"])
    assert "The upstream model stopped responding" in run.why()


def test_a_rate_limit_is_waited_out(play, provider):
    play(*CASES["http_429-1"]["http"])
    assert provider.times[1] - provider.times[0] >= 1
    assert provider.requests[0] == provider.requests[1]


def test_a_bad_key_is_not_retried(play, provider):
    run, _ = play(*CASES["http_401-1"]["http"])
    assert (run.status, len(provider.requests)) == ("failed", 1)
    assert "OPENAI_API_KEY" in column("SELECT cause FROM runs")[0]


def test_chinese_is_readable_in_the_journal(play):
    play(*CASES["chinese_text-1"]["http"])
    assert "乌鲁木齐" in column("SELECT arguments FROM tool_calls")[0]


@pytest.mark.parametrize(
    "arguments",
    [
        "{'city': 'Oslo', 'metric': true}",
        '{city: "Oslo"}',
        "```\n{'city': 'Oslo',}\n```",
        json.dumps(json.dumps(json.dumps({"city": "Oslo"}))),
        '{"city": "Oslo", "days": null}',
        '{"city": "Oslo", "days": 1.0, "metric": "True"}',
        '{"city": "Oslo", "city": "Oslo"}',
    ],
)
def test_arguments_that_can_mean_only_one_thing_are_read(arguments, play):
    _, received = play(chat(None, function("get_weather", arguments)))
    assert received == [["get_weather", {"city": "Oslo", "days": 1, "metric": True}]]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"city": "Oslo", "city": "Rome"}',
        '{"city": "Oslo"}{"city": "Rome"}',
        '{"city": "Oslo"',
        "{'city': __import__('os').getcwd()}",
        '["Oslo"]',
        '{"city": "Oslo", "days": NaN}',
        '{"city": ' + "[" * 5000 + "]" * 5000 + "}",
    ],
    ids=lambda arguments: arguments[:34],
)
def test_other_arguments_go_back_to_the_model(arguments, play):
    run, received = play(chat(None, function("get_weather", arguments)))
    assert (received, run.answer) == ([], "done")
    assert [error["kind"] for error in errors()] == ["invalid_arguments"]


TAGGED = '<tool_call>{"name": "tag", "arguments": {"items": ["%s"]}}</tool_call>'


@pytest.mark.parametrize(
    ("content", "items"),
    [
        (f"Let me see.\n{TAGGED % 'a'}\n{TAGGED % 'b'}", ["a", "b"]),
        (f"I could {TAGGED % 'draft'} </think>{TAGGED % 'a'}", ["a"]),
        (f"<think>I could {TAGGED % 'draft'}", []),
        (TAGGED % "</tool_call> </think>", ["</tool_call> </think>"]),
        ((TAGGED % "a").removesuffix("</tool_call>"), ["a"]),
        (TAGGED[:50], []),
    ],
)
def test_calls_left_in_the_text(content, items, play):
    run, received = play(chat(content))
    assert [arguments["items"][0] for _, arguments in received] == items
    assert run.answer == "done"


@pytest.mark.parametrize("text", [f"Write `{TAGGED % 'a'}`.", "Use the <tool_call> tag.", "1 < 2"])
def test_an_answer_that_only_mentions_a_call_is_an_answer(text, play):
    run, received = play(chat(text))
    assert (run.answer, received) == (text, [])


@pytest.mark.parametrize("blocks", [1, 2])
def test_thinking_is_not_part_of_the_answer(blocks, play):
    run, _ = play(chat("<think>Hmm.</think>\n\n" * blocks + "Sunny."))
    assert run.answer == "Sunny."


def test_a_cut_answer_is_not_an_answer(play):
    run, _ = play(chat("The refund was not", finish="length"))
    assert run.answer == "done"


def test_streamed_calls_that_share_an_index_stay_apart(provider):
    seen = []
    whole = [function("note", {"text": text}, id="", index=0) for text in ("a", "b")]
    provider.will(sse([*(delta(tool_calls=[call]) for call in whole), delta("stop")]))
    note = tool(lambda text: seen.append(text), name="note")
    list(Agent(model="openai:m", tools=[note]).stream("Go."))
    assert seen == ["a", "b"]


def test_an_emoji_split_between_chunks_is_whole_again(provider):
    provider.will(sse([delta(content="Hi \ud83d"), delta(content="\ude00"), delta("stop")]))
    stream = Agent(model="openai:m").stream("Go.")
    list(stream)
    assert stream.run.answer == "Hi 😀"
