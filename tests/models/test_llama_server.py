"""All three APIs against a real server, with the smallest model."""

import json

import pytest
from support.needs import program
from support.sdk_types import check_type
from support.servers import LlamaServer

from tellwhy import Agent, Journal, tool
from tellwhy.models import AnthropicModel, OpenAIModel, OpenAIResponsesModel
from tellwhy.storage.records import Records
from tellwhy.storage.request_diffs import requests


@pytest.fixture(scope="module")
def server(weights):
    with LlamaServer(program("llama-server"), weights) as running:
        yield running


@tool(effect="read")
def weather(city: str) -> str:
    """Get the weather in a city."""
    return "snowy"


def shown_how():
    """A model this small calls a tool only after it has seen that done."""
    for city, sky in (("Paris", "sunny"), ("Rome", "cloudy"), ("Lima", "windy")):
        made = {"name": "weather", "arguments": json.dumps({"city": city})}
        yield {"role": "user", "content": f"What is the weather in {city}?"}
        yield {"role": "assistant", "tool_calls": [{"id": city, "function": made}]}
        yield {"role": "tool", "tool_call_id": city, "content": sky}
        yield {"role": "assistant", "content": f"It is {sky} in {city}."}


def model_of(kind, server):
    longest = "max_output_tokens" if kind is OpenAIResponsesModel else "max_tokens"
    address = server.url if kind is AnthropicModel else f"{server.url}/v1"
    return kind("small", base_url=address, api_key="none", **{longest: 60})


KINDS = [OpenAIModel, OpenAIResponsesModel, AnthropicModel]


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_call_and_its_answer_streamed_and_not(kind, server):
    agent = Agent(model=model_of(kind, server), tools=[weather], explain="off")
    stream = agent.stream("What is the weather in Oslo?", history=shown_how())
    streamed = "".join(event.text for event in stream)

    for run in (stream.run, agent.run("What is the weather in Oslo?", history=shown_how())):
        assert [(one.arguments, one.status) for one in run.calls] == [({"city": "Oslo"}, "ok")]
        assert "snowy" in run.answer and run.tokens > 200
        for _, request in requests(Records(Journal()._store).events(run.id)):
            check_type(request)
    assert streamed.strip() == stream.run.answer.strip()


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_overflow_is_cut(kind, server):
    said = [{"role": role, "content": "Hello there. " * 150} for role in ("user", "assistant") * 4]

    run = Agent(model=model_of(kind, server), max_steps=1).run("Say yes.", history=said)

    assert run._state.steps[0].overflows and run._state.steps[0].decision
