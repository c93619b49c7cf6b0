"""What each API expects over a long conversation: reasoning, caching, overflow and schemas."""

import asyncio
import hashlib
import json
import re
import threading
from pathlib import Path

import anthropic
import openai
import pytest
from jsonschema import ValidationError
from pydantic import BaseModel
from support.journal import column, in_files
from support.provider import (
    chat,
    failure,
    function,
    function_call,
    message,
    output_message,
    reasoning,
    response,
    tool_use,
)
from support.sdk_types import check_type

from tellwhy import Agent, Context, Journal, TellwhyError, Tool, tool
from tellwhy.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel, Reply, Usage
from tellwhy.models.names import resolve
from tellwhy.testing import ScriptedModel, call

CHAT, RESPONSES, CLAUDE = APIS = "openai-chat:m", "openai-responses:m", "anthropic:m"


@tool(effect="read")
def fetch(page: int, size: int = 400) -> str:
    """Get a page."""
    return f"page {page} lorem ipsum " * (size // 19)


def calling(api, page, **more):
    arguments = {"page": page, **more}
    if api == CHAT:
        return chat(None, function("fetch", arguments))
    if api == CLAUDE:
        return message(tool_use("fetch", arguments) | {"id": f"toolu_{page}"})
    return response(reasoning(f"rs_{page}"), function_call("fetch", arguments, f"call_{page}"))


def saying(api, text):
    return {CHAT: chat, RESPONSES: response, CLAUDE: message}[api](text)


def history(request):
    return request.get("messages") or request["input"]


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_sends_reasoning_back_in_its_place_and_stores_nothing(streamed, provider):
    first = [reasoning("rs_1"), output_message("Let me see.", phase="commentary")]
    provider.will(response(*first, function_call("fetch", {"page": 1})), response("It is long."))
    agent = Agent(model=RESPONSES, tools=[fetch])

    if streamed:
        assert "".join(e.text for e in agent.stream("Go")) == "Let me see.It is long."
    else:
        assert agent.run("Go").answer == "It is long."

    told, _, thought, said, made, result = (sent := provider.requests[1])["input"]
    assert (told["role"], sent["store"], sent["tools"][0]["strict"]) == ("developer", False, False)
    assert thought == reasoning("rs_1") and said["phase"] == "commentary"
    assert made["call_id"] == result["call_id"] == "call_1"


@pytest.mark.parametrize(
    ("reply", "status", "words"),
    [
        (response("Par", status="incomplete", cause="max_output_tokens"), "done", "cut off"),
        (response(status="incomplete", cause="content_filter"), "failed", "refused"),
        (response(status="failed"), "done", "response is failed"),
        (
            response(output_message("") | {"content": [{"type": "refusal", "refusal": "No."}]}),
            "failed",
            "refused to answer. No.",
        ),
    ],
)
def test_a_response_that_is_no_answer(reply, status, words, provider):
    provider.will(reply)

    run = Agent(model=RESPONSES).run("Go")

    assert run.status == status and words in run.why()


def test_reasoning_that_a_server_cannot_read_is_left_out_from_then_on(provider):
    stale = failure(400, "It could not be verified.", "invalid_encrypted_content")
    provider.will(calling(RESPONSES, 1), stale, calling(RESPONSES, 2))

    assert Agent(model=RESPONSES, tools=[fetch]).run("Go").status == "done"
    assert re.findall(r"sealed (\w+)", json.dumps(provider.requests[-1])) == ["rs_2"]


@pytest.mark.parametrize(
    ("address", "key"),
    [
        ("", "input"),
        ("https://eu.api.openai.com/v1", "input"),
        ("https://shop.openai.azure.com/openai/v1", "input"),
        ("https://api.deepseek.com", "messages"),
        ("https://api.openai.com.example.org/v1", "messages"),
    ],
)
def test_the_address_picks_the_api_of_an_openai_name(address, key, monkeypatch):
    requests = []
    Agent(
        model=type("Spy", (ScriptedModel,), {"render": lambda _, r: requests.append(r) or {}})(
            ["Hi"]
        )
    ).run("Go")
    (model,) = resolve("openai:m")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_BASE_URL", address)

    assert key in model.render(requests[0])  # and nothing is sent


@pytest.mark.parametrize("order", [(CHAT, RESPONSES, CLAUDE), (RESPONSES, CLAUDE, CHAT)])
def test_a_conversation_goes_on_over_the_other_apis(order, provider):
    for page, api in enumerate([*order, *order]):
        (model,) = resolve(api)
        model.name = "openai:m"  # as one name may mean either
        provider.will(calling(api, page), saying(api, "Read."))
        assert Agent(model=model, tools=[fetch]).run("Go", conversation="c").status == "done"
        check_type(provider.requests[-1])

    assert json.dumps(provider.requests[-1]).count("lorem ipsum page 0") == 20


class Signing:
    """Signs each thinking block with all that came before it, and refuses one that has moved."""

    def __init__(self, provider):
        self.provider, self.refusals, self.salt = provider, 0, ""

    def will(self, *steps):
        self._steps = list(steps)
        self.provider.replies[:] = [self._reply] * 40

    def _reply(self, request):
        for at, turn in enumerate(request["messages"]):
            signatures = {b["signature"] for b in turn["content"] if b["type"] == "thinking"}
            if signatures - {self._signature(request, at)}:
                self.refusals += 1
                return failure(400, "Invalid `signature` in `thinking` block.")
        step, at = self._steps.pop(0), len(request["messages"])
        thought = {"type": "thinking", "thinking": "", "signature": self._signature(request, at)}
        made = step if isinstance(step, str) else tool_use("fetch", step) | {"id": f"toolu_{at}"}
        return message(thought, made)

    def _signature(self, request, at):
        prefix = [self.salt, request["system"], request["tools"], request["messages"][:at]]
        return hashlib.sha256(json.dumps(prefix).encode()).hexdigest()

    @property
    def resent(self):
        return json.dumps(self.provider.requests[-1]).count('"signature"')


def test_signed_thinking_goes_back_until_history_is_edited(provider):
    claude, pages = Signing(provider), [{"page": 1}, {"page": 2}, "Read."]

    def turn(*steps, **settings):
        claude.will(*steps)
        run = Agent(model=CLAUDE, tools=[fetch], **settings).run("Go", conversation="c")
        assert run.status == "done"
        return claude.resent

    assert [turn(*pages), turn(*pages)] == [2, 5]
    assert turn(*pages, instructions="It is Tuesday.") == 2
    assert turn({"page": 3, "size": 9000}, *pages, context_budget=2000) == 2
    assert claude.refusals == 0
    claude.salt = "something that we cannot know"
    assert turn(*pages, context_budget=2000) <= 2 and claude.refusals <= 1


def test_it_recovers_once_from_a_refused_signature(provider):
    claude, agent = Signing(provider), Agent(model=CLAUDE, tools=[fetch])
    claude.will("Hello.", {"page": 1}, {"page": 2}, "Read.")
    agent.run("Hi", conversation="c")
    claude.salt = "another account"

    assert agent.run("Go", conversation="c").answer == "Read."
    assert (claude.refusals, claude.resent) == (1, 2)


@pytest.mark.parametrize(
    ("category", "status"), [("cyber", "done"), ("reasoning_extraction", "failed")]
)
def test_a_refusal_keeps_its_reason_and_spoils_no_later_turn(category, status, provider):
    refusal = message(
        {"type": "thinking", "thinking": "", "signature": "s"},
        tool_use("fetch", {}),
        stop="refusal",
    )
    refusal["json"]["stop_details"] = {"category": category, "explanation": "It looks harmful."}
    provider.will(refusal)
    agent = Agent(model=[CLAUDE, CHAT], tools=[fetch])

    run = agent.run("Something odd", conversation="c")

    assert run.status == status and f"It looks harmful. ({category})" in run.why()
    assert run.tokens == 1100 * len(provider.requests) and agent.replay(run.id) is None
    assert agent.run("Hello", conversation="c").status == "done"
    assert ("Something odd" in json.dumps(provider.requests[-1])) == (status == "done")


@pytest.mark.parametrize("api", APIS)
def test_nearly_all_of_a_conversations_input_is_a_cacheable_prefix(api, provider):
    agent = Agent(model=api, tools=[fetch])
    for turn in (range(6), range(6, 12), range(12, 17)):
        provider.will(*(calling(api, page) for page in turn), saying(api, "Read."))
        agent.run("Read on.", conversation="c")

    texts = [json.dumps([r["tools"], r.get("system"), history(r)])[:-2] for r in provider.requests]
    assert len(texts) == 20 and all(map(str.startswith, texts[1:], texts))
    assert sum(map(len, texts[:-1])) / sum(map(len, texts)) > 0.85
    assert api != CLAUDE or all("cache_control" in request for request in provider.requests)
    check_type(provider.requests[-1])


def test_cached_tokens_and_their_saving_are_shown(provider, tellwhy):
    provider.will(message("Hi.", cache_read_input_tokens=9000, cache_creation_input_tokens=2000))
    price = {"input": 2, "output": 10, "cache_read": 0.2, "cache_write": 2.5}

    run = Agent(model=AnthropicModel("own", price=price)).run("Hi")

    assert run.cost == pytest.approx((2000 + 1800 + 5000 + 1000) / 1e6)
    assert "9,000 cached, saving $0.01" in run.why() and "9,000 cached" in tellwhy("stats").stdout


def test_writing_to_openais_cache_costs_more(provider):
    details = [{}, {"cache_write_tokens": 1000}]
    provider.will(*(response("Hi.", input_tokens_details=one) for one in details))

    plain, written = (Agent(model="openai-responses:gpt-6.1-terra").run("Hi").cost for _ in details)

    assert written > plain


def test_caching_can_be_turned_off_and_gives_way_to_a_server_that_lacks_it(provider):
    Agent(model=AnthropicModel("m", cache_control=None), tools=[fetch]).run("Hi")
    provider.will(failure(400, "cache_control: Extra inputs are not permitted"))

    assert Agent(model=CLAUDE, tools=[fetch]).run("Hi").status == "done"
    assert ["cache_control" in json.dumps(one) for one in provider.requests] == [False, True, False]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("count", [16, 150])
def test_asking_for_reasons_adds_at_most_a_fifth(count, api, provider):
    schema = {"properties": {"id": {"type": "string"}}}
    tools = [
        Tool(name=f"get_{n}", description="Get a record.", parameters=schema, function=dict)
        for n in range(count)
    ]

    for explain in ("off", "brief"):
        Agent(model=api, tools=tools, explain=explain).run("Hi")

    off, brief = (len(json.dumps(one)) for one in provider.requests)
    assert brief < 1.2 * off and "confidence" in json.dumps(provider.requests[1])


@pytest.mark.parametrize(
    ("api", "status", "said"),
    [
        (CHAT, 400, "This model's maximum context length is 3000 tokens."),
        (CHAT, 400, "Range of input length should be [1, 3000]"),
        (RESPONSES, 400, "Your input exceeds the context window of this model."),
        (CLAUDE, 400, "prompt is too long: 9000 tokens > 3000 maximum"),
        (CLAUDE, 413, "Too large."),
    ],
)
def test_after_an_overflow_it_cuts_and_tries_again(api, status, said, provider):
    steps = []

    def reply(request):
        return failure(status, said) if len(json.dumps(request)) > 12_000 else steps.pop(0)

    provider.will(*[reply] * 100)
    agent = Agent(model=api, tools=[fetch])
    for page, size in enumerate([4000] * 4 + [90_000, 4000]):
        steps += [calling(api, page, size=size), saying(api, "Read.")]
        run = agent.run("Read on.", conversation="c")
        assert run.status == "done" and agent.replay(run.id) is None

    assert 0 < len(column("SELECT 1 FROM events WHERE kind = 'overflow'")) < 4
    assert agent.run("Too much. " * 9000, conversation="c").status == "failed"
    steps.append(saying(api, "Hello."))
    assert agent.run("Hi", conversation="c").status == "done"


class Place(BaseModel):
    town: str


class Receipt(BaseModel):
    place: Place
    note: str | None = None


def test_ollama_is_never_sent_more_than_its_window_nor_a_reference(provider):
    def visit(place: Place):
        return "There."

    provider.loaded = [{"name": "small:latest", "context_length": 4096}]
    provider.will(*[chat("A long account. " * 300)] * 6)
    agent = Agent(model="ollama:small", tools=[visit])

    assert {agent.run("More.", conversation="c").status for _ in range(6)} == {"done"}
    assert "OLLAMA_CONTEXT_LENGTH" in agent.run("Too much. " * 3000).why()
    assert all(
        len(text) < 4 * 4096 and "$ref" not in text for text in map(json.dumps, provider.requests)
    )


def test_a_stated_window_holds_from_the_first_request(provider):
    agent = Agent(model=OpenAIModel("m", context_window=1000))
    said = [{"role": role, "content": "Words. " * 200} for role in ("user", "assistant") * 5]

    agent.run("Hi", history=said)

    assert len(json.dumps(provider.requests[0])) < 4000


@pytest.mark.parametrize("api", APIS)
def test_a_typed_answer_uses_the_providers_own_schema_support(api, provider):
    provider.will(saying(api, '{"place": {"town": "Hull"}, "note": null}'))

    assert Agent(model=api, output=Receipt).run("Where?").answer.place.town == "Hull"

    check_type(sent := provider.requests[0])
    asked = json.dumps(sent.get("response_format") or sent.get("text") or sent["output_config"])
    assert asked.count('"additionalProperties": false') == 2


def test_a_schema_is_not_forced_where_that_would_lose_something(provider):
    class Counts(BaseModel):
        by_town: dict[str, int]

    counts = '{"by_town": {"Hull": 1}}'
    provider.will(message(counts), response(counts), chat(counts))
    provider.will(failure(400, "This response_format type is unavailable now"), chat(counts))
    for api, tools in ((CLAUDE, []), (RESPONSES, []), (CHAT, [fetch]), (CHAT, [])):
        assert Agent(model=api, tools=tools, output=Counts).run("Count").status == "done"

    claude, responses, with_tools, _, again = provider.requests
    assert "output_config" not in claude and responses["text"]["format"]["strict"] is False
    assert "response_format" not in with_tools | again


@pytest.mark.parametrize("api", APIS)
def test_the_sdks_types_refuse_a_key_that_they_lack(api, provider):
    Agent(model=api).run("Hi")
    history(provider.requests[0])[-1]["mood"] = "fine"

    with pytest.raises(ValidationError):
        check_type(provider.requests[0])


def test_headers_and_tokens_are_sent_and_never_recorded(provider):
    tokens = iter(["first-token-0001", "second-token-0002"])
    secret = {"X-Gateway-Key": "gateway-secret-77"}
    model = OpenAIModel(
        "m", api_key=lambda: next(tokens), extra_headers=secret, headers={"X-Team": "billing"}
    )
    provider.will(failure(500, "Bad: gateway-secret-77 first-token-0001"))

    assert Agent(model=model).run("Hi").status == "done"

    assert [one["authorization"][7:12] for one in provider.headers] == ["first", "secon"]
    assert [provider.headers[1][name] for name in ("x-team", *secret)] == [
        "billing",
        *secret.values(),
    ]
    assert in_files("gateway-secret", "token-000", "billing") == []
    check_type(provider.requests[0])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("cloud", ["azure", "azure responses", "bedrock", "vertex"])
def test_a_ready_client_reaches_its_cloud(cloud, streamed, provider, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    url = provider.url
    azure = {"azure_endpoint": url, "api_version": "v", "azure_ad_token_provider": lambda: "t"}
    model, path = {
        "azure": lambda: (
            OpenAIModel("m", client=openai.AsyncAzureOpenAI(**azure)),
            "/deployments/m/chat",
        ),
        "azure responses": lambda: (
            OpenAIResponsesModel("m", client=openai.AsyncAzureOpenAI(**azure)),
            "/openai/responses",
        ),
        "bedrock": lambda: (
            AnthropicModel(
                "m",
                client=anthropic.AsyncAnthropicBedrock(base_url=url, api_key="k", aws_region="r"),
            ),
            "/model/m/invoke",
        ),
        "vertex": lambda: (
            AnthropicModel(
                "m",
                client=anthropic.AsyncAnthropicVertex(
                    base_url=url, access_token="t", region="r", project_id="p"
                ),
            ),
            "/models/m:",
        ),
    }[cloud]()
    provider.will(failure(503))

    stream = Agent(model=model).stream("Hi") if streamed else []
    said = "".join(event.text for event in stream) or Agent(model=model).run("Hi").answer

    assert said == "done" and all(path in one for one in provider.paths)
    assert len(column("SELECT 1 FROM events WHERE kind = 'request'")) == len(provider.paths) == 2


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"max_tokens": 5}, "Use max_output_tokens"),
        ({"stop": ["x"]}, "no setting stop"),
        ({"previous_response_id": "r"}, "keeps the history"),
        ({"price": {"input": 1}}, "price has"),
        ({"context_window": "8k"}, "context_window is"),
        ({"headers": {"X-Name": "a\nb"}}, "X-Name"),
        ({"client": openai.OpenAI(api_key="none", base_url="http://127.0.0.1:9")}, "async client"),
    ],
)
def test_a_wrong_setting_is_named(options, problem):
    with pytest.raises(TellwhyError, match=problem):
        OpenAIResponsesModel("m", **options)


def test_a_released_class_warns_of_a_setting_and_passes_it_on(provider, caplog):
    Agent(model=AnthropicModel("m", temperature=0, extra_body={"own": 1})).run("Hi")

    assert "no setting temperature" in caplog.text
    assert provider.requests[0].items() >= {"temperature": 0, "own": 1}.items()


def test_a_spend_cap_is_not_waited_for_and_deepseek_takes_over(provider):
    capped = failure(429, "You have reached your limit.", "enforced_spend_limit_reached")
    provider.will(calling(CLAUDE, 1), capped)

    run = Agent(model=[CLAUDE, "openai:deepseek-v4-flash"], tools=[fetch]).run("Go")

    assert run.status == "done" and len(provider.requests) == 3
    assert provider.requests[2]["messages"][2]["reasoning_content"] == ""


@pytest.mark.parametrize("wrap", ["<tool_call>\n{}\n</tool_call>", "{}"])
def test_a_call_in_qwens_xml_runs_and_is_not_streamed(wrap, provider):
    made = "<function=fetch>\n<parameter=page>\n7\n</parameter>\n</function>"
    provider.will(chat(f"Looking. {wrap.format(made)}"), chat(f"It wrote `{made[:16]}`."))
    stream = Agent(model=CHAT, tools=[fetch]).stream("Page 7")

    assert "".join(e.text for e in stream) == "Looking. It wrote `<function=fetch>`."
    assert [(one.arguments, one.status) for one in stream.run.calls] == [({"page": 7}, "ok")]


def test_the_catalogue_follows_the_context_and_is_on_record(provider):
    def log_in(context: Context):
        context.deps.append("fetch")

    script = [call("fetch", page=1), call("log_in"), call("fetch", page=1), "Read."]
    agent = Agent(
        model=ScriptedModel(script), tools=[log_in, fetch], tool_filter=lambda context: context.deps
    )

    run = agent.run("Go", deps=["log_*"])

    assert [one.status for one in run.calls] == ["invalid", "ok", "ok"]
    assert re.findall(r"from here on: (\w+)", run.why()) == ["log_in", "all"]
    assert agent.replay(run.id) is None
    assert "tool_filter failed" in agent.run("Go").why()
    Agent(model=CHAT, tools=[log_in, fetch], tool_filter=lambda _: ["fetch"]).run("Go")
    assert [one["function"]["name"] for one in provider.requests[0]["tools"]] == ["fetch"]


def test_a_model_of_ones_own_needs_only_the_protocol():
    class Echo:
        name = "echo"

        def render(self, request):
            return {"said": [[one.role, one.text] for one in request.messages]}

        async def send(self, request, rendered):
            return Reply(text=rendered["said"][-1][1], usage=Usage(3, 3, 0))

    assert Agent(model=Echo()).run("Hello").answer == "Hello"
    with pytest.raises(TellwhyError, match="It has no name"):
        Agent(model=object())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_variables_come_from_a_file(encoding, provider, tellwhy, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    text = 'OPENAI_API_KEY="from-the-file"\r\n# 模型\r\nexport TELLWHY_MODEL=openai:m\r\n'
    text += "OPENAI_BASE_URL=loses-to-the-environment"
    Path(".env").write_bytes(text.encode(encoding))

    tellwhy("run", "refund", "Hi", "--env-file", ".env")

    assert provider.headers[0]["authorization"] == "Bearer from-the-file" and Journal().runs()
    assert "no.env" in tellwhy("--env-file", "no.env", "runs", code=2).stderr


def test_docs_and_help_name_only_current_models():
    from anthropic._data import DEPRECATED_MODELS
    from openai.types.shared import chat_model

    root = Path(__file__).parents[2]
    files = [*root.glob("*.md"), *root.glob("docs/**/*.md"), *root.glob("src/**/*.py")]
    named = {
        name
        for file in files
        for name in re.findall(r"\b(?:gpt|claude)-[\w.-]*\d[\w.-]*\w", file.read_text("utf-8"))
    }
    listed, _, retired = Path(chat_model.__file__).read_text().partition("Deprecated values")
    listed += Path(anthropic.types.model.__file__).read_text()

    assert len(named) > 2
    for name in named:
        assert (
            f'"{name}"' in listed and f'"{name}"' not in retired and name not in DEPRECATED_MODELS
        )


def test_a_stated_price_leaves_the_listed_window(provider):
    for price in (None, {"input": 1, "output": 5}):
        Agent(model=OpenAIModel("gpt-4o", price=price)).run("Hi")

    windows = "SELECT json_extract(facts, '$.context_window') FROM events WHERE kind = 'decision'"
    assert column(windows) == [128_000, 128_000]


def test_requests_that_are_refused_together_all_give_way(provider):
    together = threading.Barrier(2, timeout=10)

    def refuse(request):
        together.wait()
        return failure(400, "cache_control: Extra inputs are not permitted")

    provider.will(refuse, refuse)
    agent = Agent(model=CLAUDE)

    async def both():
        return await asyncio.gather(agent.arun("Hi"), agent.arun("Hello"))

    assert [run.status for run in asyncio.run(both())] == ["done", "done"]
    assert ["cache_control" in sent for sent in provider.requests] == [True, True, False, False]


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        ("box", "http://box:11434/v1"),
        ("box/", "http://box:11434/v1"),
        ("box:8000/v1", "http://box:8000/v1"),
        ("box/llm", "http://box:11434/llm/v1"),
        (":8000", "http://127.0.0.1:8000/v1"),
        ("[::1]", "http://[::1]:11434/v1"),
        ("https://box/v1/", "https://box/v1"),
    ],
)
def test_ollamas_host_may_leave_out_any_part(host, address, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert resolve("ollama:m")[0]._connection.address == address
