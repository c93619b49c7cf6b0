"""A hosted model's reason for its answer, and a provider's reasoning text."""

import json
import math

import pytest
from pydantic import BaseModel, ConfigDict
from support.logs import imported
from support.provider import chat, message, reasoning, response
from support.shop import scripted

from tellwhy import Agent, Journal
from tellwhy.models import OpenAIModel

WHY = {"reason": "B lasts longer.", "confidence": 0.8, "alternatives": ["A: one year only"]}
TAG = f"<_why>{json.dumps(WHY)}</_why>"
APIS = [("openai-chat:m", chat), ("openai-responses:m", response), ("anthropic:m", message)]


class Choice(BaseModel):
    model_config = ConfigDict(extra="forbid")
    plan: str


def flat(text):
    return " ".join(text.split())


def streamed(agent, **options):
    stream = agent.stream("A or B?", **options)
    return "".join(event.text for event in stream), stream.run


@pytest.mark.parametrize(("model", "reply"), APIS)
def test_an_answer_has_a_reason_that_only_why_and_the_model_see(model, reply, provider):
    provider.will(reply(f"Take B, as 1 < 3.\n\n{TAG}"), reply("Welcome."))
    agent = Agent(model=model, explain="full")

    text, run = streamed(agent, conversation="c")
    thanked = agent.run("Thanks.", conversation="c")

    assert text == run.answer == run.messages[-1]["content"] == "Take B, as 1 < 3."
    told = "Why B lasts longer. [stated] Confidence 80% [stated] Weighed A: one year only [stated]"
    assert told in flat(run.why()) and run.confidence == 0.8
    assert "<_why>" in json.dumps(provider.requests[0])
    assert "B lasts longer." in json.dumps(provider.requests[1])
    assert thanked.confidence is None and "Why missing" in flat(thanked.why())
    assert agent.replay(run.id) is None and len(provider.requests) == 2


@pytest.mark.parametrize(("model", "reply"), APIS)
@pytest.mark.parametrize("written", [{"plan": "B", "_why": WHY}, {"_why": WHY, "plan": "B"}])
def test_a_typed_answer_has_its_reason_in_a_field(model, reply, written, provider):
    provider.will(reply(json.dumps(written, indent=1)))

    text, run = streamed(Agent(model=model, explain="full", output=Choice))

    assert (run.answer, json.loads(text)) == (Choice(plan="B"), {"plan": "B"})
    assert "B lasts longer. [stated]" in run.why()
    assert '"_why": {' in json.dumps(provider.requests[0])  # in the schema that it is held to


@pytest.mark.parametrize(
    ("written", "answer", "reason"),
    [
        (f"{TAG}\nTake B.", "Take B.", "B lasts longer."),
        (f"Take B. {TAG} Bye.", "Take B. Bye.", "B lasts longer."),
        (f"Take B. {TAG.removesuffix('</_why>')}", "Take B.", "B lasts longer."),
        ("Take B. <_why>It lasts.</_why>", "Take B.", "It lasts."),
        ('Take B. <_why>{"reason": "It la', "Take B.", None),
        ("The tag <_why> is mine, ", "The tag <_why> is mine, ", None),
    ],
)
def test_an_awkward_explanation_never_spoils_the_answer(written, answer, reason, provider, tellwhy):
    provider.will(chat(written))

    text, run = streamed(Agent(model="openai:m", explain="full"))

    assert text == run.answer == answer
    assert json.loads(tellwhy("why", "--json").stdout)["steps"][0]["reason"] == reason


def test_only_full_asks_an_answer_for_its_reason(provider):
    provider.will(chat(f"B. {TAG}"))

    run = Agent(model="openai:m").run("A or B?")

    assert "_why" not in json.dumps(provider.requests) and run.answer == f"B. {TAG}"


def test_the_reason_is_no_part_of_a_measured_confidence(provider):
    reply = chat(f"B{TAG}")
    tokens = [{"token": "B", "logprob": math.log(0.9)}, {"token": TAG, "logprob": -9}]
    reply["json"]["choices"][0]["logprobs"] = {"content": tokens}
    provider.will(reply)

    assert Agent(model=OpenAIModel("m", logprobs=True), explain="full").run("?").confidence == 0.9


def test_an_answers_reason_is_masked():
    why = json.dumps({"reason": "Ask ann@example.com", "alternatives": ["bob@example.com"]})

    run = scripted(f"B. <_why>{why}</_why>", explain="full", mask=True).run("A or B?")

    assert "Ask [EMAIL_" in run.why() and "example.com" not in Journal().run(run.id).why()


THOUGHT = "Three years beat one."
SUMMARY = [{"type": "summary_text", "text": THOUGHT}]
DETAILS = [{"type": "reasoning.text", "text": THOUGHT}, {"type": "x", "data": "sealed"}]


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        ("openai:m", chat("B.", reasoning_content=THOUGHT)),
        ("openai:m", chat("B.", reasoning=THOUGHT, reasoning_details=DETAILS)),
        ("openai:m", chat("B.", reasoning_details=DETAILS)),
        ("openai:m", chat(f"<think>\n{THOUGHT}\n</think>B.")),
        ("openai-responses:m", response(reasoning("rs_1") | {"summary": SUMMARY}, "B.")),
        ("anthropic:m", message({"type": "thinking", "thinking": THOUGHT, "signature": "x"}, "B.")),
    ],
)
def test_a_providers_reasoning_is_shown_as_stated(model, reply, provider, tellwhy):
    provider.will(reply)

    run = Agent(model=model).run("A or B?")

    (step,) = json.loads(tellwhy("why", "--json").stdout)["steps"]
    assert (step["reasoning"], step["reasoning_method"], step["reason"]) == (
        THOUGHT,
        "stated",
        None,
    )
    assert f"Reasoning {THOUGHT} [stated]" in flat(run.why()) and run.answer == "B."
    assert THOUGHT in tellwhy("why", "--html").stdout


def test_reasoning_is_masked_and_sealed_reasoning_is_none(provider):
    provider.will(chat("B.", reasoning="Ask ann@example.com"), response(reasoning("rs_1"), "B."))

    masked = Agent(model="openai:m", mask=True).run("A or B?")
    sealed = Agent(model="openai-responses:m").run("A or B?")

    assert "Reasoning Ask [EMAIL_" in flat(masked.why()) and "Reasoning" not in sealed.why()


@pytest.mark.parametrize(
    "said",
    [
        {"content": "B.", "reasoning_content": THOUGHT},
        {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": "B."}]},
    ],
)
def test_an_imported_reply_keeps_its_reasoning(said):
    imported({"messages": [{"role": "user", "content": "A or B?"}, {"role": "assistant", **said}]})

    assert f"Reasoning {THOUGHT} [stated]" in flat(Journal().run("last").why())
