"""Token probabilities, votes, feedback, calibration, and patterns across runs."""

import json
import math

import pytest
from support.governed import ledger, refund
from support.journal import column, sql
from support.provider import chat, delta, failure, function, sse
from support.shop import lookup_order, scripted

from tellwhy import Agent, Journal, TellwhyError
from tellwhy.models import OpenAIModel
from tellwhy.testing import ScriptedModel, call

WHY = {"reason": "Asked.", "confidence": 0.9}


def with_tokens(reply, *tokens):
    content = [{"token": token, "logprob": math.log(p)} for token, p in tokens]
    reply["json"]["choices"][0]["logprobs"] = {"content": content}
    return reply


def paying(amount):
    return chat(None, function("refund", {"_why": WHY, "order_id": "A", "amount": amount}))


def confidences():
    return sql("SELECT confidence, confidence_method FROM decisions")


def test_token_probabilities_are_used_where_they_cover_the_decision(provider):
    written = [('{"name": "', 1), ("refund", 0.9), ('", "arguments": {"_why": "80', 0.01)]
    written += [('", "order_id": "', 1), ("A", 1), ('", "amount": ', 1), ("80", 0.6), ("}}", 0.02)]
    provider.will(
        with_tokens(paying(80), *written),
        with_tokens(paying(70), ("One moment.", 0.1)),  # as OpenAI does: the text, not the call
        with_tokens(chat("Paid."), ("Paid", 0.25), (".", 1)),
    )

    Agent(model=OpenAIModel("m", logprobs=True), tools=[refund]).run("Go")

    assert provider.requests[0]["logprobs"] is True
    assert confidences() == [(0.6, "logprob"), (0.9, "self_report"), (0.5, "logprob")]
    assert column("SELECT reason FROM decisions")[0] == "Asked."


def test_token_probabilities_are_gathered_from_every_chunk_of_a_stream(provider):
    chunks = [delta(content="Paid"), delta(content="."), delta("stop")]
    for chunk, (token, p) in zip(chunks, [("Paid", 0.25), (".", 1)], strict=False):
        chunk["choices"][0]["logprobs"] = {"content": [{"token": token, "logprob": math.log(p)}]}
    provider.will(sse(chunks))

    list(Agent(model=OpenAIModel("m", logprobs=True)).stream("Go"))

    assert provider.requests[0]["stream"] and confidences() == [(0.5, "logprob")]


def test_the_majority_of_samples_wins_and_a_vote_runs_no_tool(provider):
    provider.will(paying(800), paying(80), paying("80"))

    run = Agent(model="openai:m", tools=[refund], votes=3).run("Go")

    assert ledger() == ["A 80"] and confidences() == [(0.6667, "vote"), (1, "vote")]
    assert 'refund(order_id="A", amount=800) 33% [voted]' in run.why()
    (each,) = set(column("SELECT input_tokens FROM decisions"))
    assert column("SELECT input_tokens FROM runs") == [6 * each] and len(provider.requests) == 6


def test_models_that_disagree_or_fail_send_the_call_to_a_person(provider):
    provider.will(failure(400))
    first, other = (ScriptedModel([call("refund", order_id="A", amount=n)]) for n in (80, 8))

    run = Agent(model=first, tools=[refund], votes=[other, "openai:m"], min_confidence=0.6).run(
        "Go"
    )

    assert (run.approval.arguments["amount"], run.approval.confidence) == (80, 0.3333)
    assert ledger() == []


def test_an_outvoted_text_is_never_streamed(provider):
    provider.will(chat("Wrong."), paying(80), paying(80))

    stream = Agent(model="openai:m", tools=[refund], votes=3).stream("Go")

    assert "".join(event.text for event in stream) == "done"


@pytest.mark.parametrize("settings", [{"votes": 0}, {"votes": 3, "model": "local"}])
def test_a_vote_that_could_say_nothing_is_refused(settings):
    with pytest.raises(TellwhyError, match="votes"):
        Agent(**settings)


def judged(confidence, good, times):
    agent = scripted(call("lookup_order", order_id="A-100", _why={"confidence": confidence}), "Hm.")
    for _ in range(times):
        Journal().feedback(agent.run("A-100").id, good=good, step=None if good else 1, by="lead")


def test_calibrate_suggests_the_lowest_threshold_that_keeps_the_error_rate(tellwhy):
    judged(0.9, True, 30)
    assert "Not enough labels" in tellwhy("calibrate").stdout
    for confidence, good, times in [(0.7, True, 30), (0.4, True, 10), (0.4, False, 10)]:
        judged(confidence, good, times)

    (method,) = json.loads(tellwhy("calibrate", "--json").stdout)["methods"]

    assert (method["method"], method["labels"], method["wrong"]) == ("self_report", 80, 10)
    assert [row["right"] for row in method["bins"]] == [0.5, 1, 1]
    assert method["auroc"] == pytest.approx(65 / 70)
    assert "min_confidence=0.7 " in tellwhy("calibrate").stdout
    assert "min_confidence=0.4 " in tellwhy("calibrate", "--error-rate", "0.25").stdout


def test_a_confidence_that_knows_nothing_gets_no_threshold():
    judged(0.9, True, 40)
    judged(0.9, False, 20)

    assert Journal().calibrate()["methods"][0]["suggestion"] is None


def test_the_latest_feedback_counts_and_a_bad_run_blames_no_step(tellwhy):
    judged(0.9, True, 1)

    tellwhy("feedback", "last", "Bad", "--by", "lead", "--note", "答非所问")

    report = Journal().calibrate()
    assert (report["methods"], report["bad_runs_without_a_step"]) == ([], 1)
    assert "lead found the run bad: “答非所问”" in tellwhy("why").stdout and Journal().verify().ok
    assert sql("SELECT step, good FROM feedback") == [(None, 1), (None, 0)]
    assert "no step 9" in tellwhy("feedback", "last", "bad", "--step", "9", code=2).stderr


def test_stats_show_what_keeps_happening(provider, tellwhy):
    for order, confidence in (("Z-1", 0.2), ("Z-2", 0.4), ("A-100", 0.9)):
        arguments = {"order_id": order, "_why": {"confidence": confidence}}
        provider.will(chat(None, function("lookup_order", arguments)), chat("Hm."))
        Agent(model="openai:gpt-4o", tools=[lookup_order]).run(order)
    Agent(model="openai:silent", tools=[lookup_order], explain="off").run("Hi")

    figures = Journal().stats()

    assert figures["weakest_actions"][0]["mean"] == pytest.approx(0.5)
    assert figures["tools"][0]["failure_rate"] == pytest.approx(2 / 3)
    assert [(f["error"], f["runs"]) for f in figures["recurring_failures"]] == [
        ("There is no order Z-2.", 2)
    ]
    explaining, silent = figures["models"]
    assert explaining["explain_tokens"] > 0 and explaining["cost"] > 0
    assert not silent["explain_tokens"] and silent["cost"] is None
    assert "FOR EXPLAINING" in tellwhy("stats").stdout


@pytest.mark.parametrize(("name", "share"), [("body", 1), ("sql", 0.5)])
def test_only_free_text_may_differ_between_votes_that_agree(name, share):
    texts = ("SELECT * FROM orders WHERE id = 1", "DELETE FROM orders WHERE id > 0")
    first, other = (ScriptedModel([call("act", **{name: text}), "done"]) for text in texts)

    Agent(model=first, votes=[other]).run("Go")

    assert confidences()[0] == (share, "vote")
