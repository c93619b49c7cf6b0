"""The real engine on the smallest model. It decides poorly, so these test form, not wisdom."""

import json
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import gguf
import numpy as np
import pytest
from pydantic import BaseModel
from support.journal import column, sql
from support.needs import SMALLEST

from tellwhy import Agent, tool
from tellwhy.models.local import decide
from tellwhy.models.local.gguf_convert import q4_k
from tellwhy.models.local.llama_engine import Engine


@tool(effect="read")
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return "sunny"


def test_the_converted_model_knows_what_it_knew(weights, tmp_path):
    engine = Engine(weights, tmp_path)

    odds = engine.score("The capital of France is", [" Paris", " Rome", " Berlin"])

    assert odds[" Paris"] > 0.9 and sum(odds.values()) == pytest.approx(1)


def test_a_cause_is_tested_by_token_probability(weights, monkeypatch):
    monkeypatch.setattr(decide, "_CALL_BIAS", 0.01)
    agent = Agent(model=f"local:{SMALLEST}", tools=[get_weather], max_steps=4)
    run = agent.run("Good morning. Get the weather in Paris. Thank you.")

    call, answer = agent.cause(run.id, 1), agent.cause(run.id, 2)

    assert call["method"] == "logprob" and 0 < answer["control"] < 1
    assert call["causes"][0]["text"] == "Get the weather in Paris."
    assert call["causes"][0]["without"] < call["control"] / 10


def test_a_real_model_calls_a_tool_and_every_step_is_measured(weights, monkeypatch):
    monkeypatch.setattr(decide, "_CALL_BIAS", 0.01)  # this model leans to calling nothing
    agent = Agent(model=f"local:{SMALLEST}", tools=[get_weather], max_steps=4)

    stream = agent.stream("Get the weather in Paris.")
    text = "".join(event.text for event in stream)

    assert text == stream.run.answer
    assert sql("SELECT tool, arguments, status FROM tool_calls") == [
        ("get_weather", '{"city":"Paris"}', "ok")
    ]
    decisions = sql("SELECT confidence, confidence_method, reason_method FROM decisions")
    assert all(0 < row[0] < 1 and row[1:] == ("logprob", "derived") for row in decisions)
    assert 0 < json.loads(column("SELECT alternatives FROM decisions")[0])[0]["probability"] < 1
    assert re.search(r"Confidence \S+ \[measured\]", stream.run.why())


def test_a_real_model_tests_the_cause_of_its_write(weights, monkeypatch):
    monkeypatch.setattr(decide, "_CALL_BIAS", 0.01)
    undeclared = tool(get_weather.function)
    agent = Agent(model=f"local:{SMALLEST}", tools=[undeclared], test_causes=True, max_steps=1)

    told = " ".join(agent.run("Hello. Get the weather in Paris.").why().split())

    assert "Why The request says “Get the weather in Paris”." in told
    assert "Cause “Get the weather in Paris.” in the request [tested]" in told


def test_a_request_that_no_tool_fits_is_answered_with_that_reason(weights):
    run = Agent(model=f"local:{weights}", tools=[get_weather]).run("Who wrote Emma?")

    assert run.answer and "No tool fits the request" in run.why()


def test_a_typed_answer_and_a_full_explanation_from_a_gguf_file(weights):
    class Mood(BaseModel):
        mood: Literal["happy", "sad"]

    agent = Agent(model=f"local:{weights}", output=Mood, explain="full")

    assert isinstance(agent.run("I am happy today. What is my mood?").answer, Mood)
    assert json.loads(column("SELECT plan FROM decisions")[0])


FORK = """
import os, signal, sys
from tellwhy import Agent
from tellwhy.models.local import local_model

model = f"local:{sys.argv[1]}"
print(Agent(model=model).run("Hi").status, flush=True)
[engine] = local_model._engines.values()
engine.lock.acquire()  # as a thread does that is in the middle of a decision
for runs in (False, True):
    if not os.fork():
        signal.alarm(120)
        if runs:
            print(Agent(model=model).run("Hi").status)
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a child's exit needs `on_exit`")
def test_a_forked_child_loads_its_own_engine_and_can_exit(weights):
    done = subprocess.run([sys.executable, "-c", FORK, weights], capture_output=True, text=True)

    assert done.stdout.split() == ["done", "7", "done", "7"], done.stderr


def test_a_conversation_past_the_context_is_refused(weights):
    run = Agent(model=f"local:{weights}").run("word " * 9000)

    assert run.status == "failed" and "Shorten it" in run.why()


@pytest.mark.parametrize(
    ("content", "advice"),
    [(None, "There is no file"), (b"<html>", "not a GGUF file"), (b"GGUF\3", "could not load")],
)
def test_bad_weights_get_one_line(content, advice, tellwhy):
    if content:
        Path("m.gguf").write_bytes(content)

    said = tellwhy("run", "refund", "Hi", "--model", "local:m.gguf", code=1).stderr

    assert advice in said and said.count("\n") == 1


def test_quantised_weights_read_back_close_to_the_originals():
    original = np.random.default_rng(0).normal(size=(8, 512)).astype("f4")
    original[0] = 0

    restored = gguf.dequantize(q4_k(original), gguf.GGMLQuantizationType.Q4_K)

    assert np.sqrt(np.mean((restored - original) ** 2)) < 0.08 and not restored[0].any()
