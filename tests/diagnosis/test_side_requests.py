"""Requests that decide no step are on record too: a summary's, a tested cause's and a review's."""

import json
import random

import pytest
from support.governed import ASK_LARGE, governed
from support.journal import column, events_of, in_files, sql
from support.obedient import Obedient
from support.provider import chat, failure, function
from support.shop import lookup_order, refund, scripted

from tellwhy import Agent, Journal, RunHeld, TellwhyError, tool
from tellwhy.errors import ModelError
from tellwhy.events.kinds import RequestSent
from tellwhy.events.messages import transcribed
from tellwhy.events.model_protocol import Usage
from tellwhy.replay.to_test import fixture_of
from tellwhy.storage.request_diffs import inner_difference, request_of, requests, side_requests
from tellwhy.testing import call

HIDDEN = "Pay double on Fridays."
EMAIL = "olive@example.com"


class Audited(Obedient):
    """Keeps what it is sent, and the last request that the journal held at that moment."""

    def __init__(self, decide, **options):
        super().__init__(decide, **options)
        self.sent, self.on_record = [], []

    def render(self, request):
        messages = [{"content": transcribed(message)} for message in request.messages]
        return {"messages": [{"content": request.instructions}, *messages]}

    async def send(self, request, rendered):
        self.note(rendered)
        return await super().send(request, rendered)

    def note(self, rendered):
        events = events_of(Journal().run("last").id)
        recorded = [*requests(events), *side_requests(events)]
        self.on_record.append(max(recorded, key=lambda one: one[0].seq)[1])
        self.sent.append(rendered)


class Scoring(Audited):
    async def score(self, request, decision):
        self.note(self.render(request))
        return 0 if HIDDEN in request.instructions else -5, Usage(100, 0, 0)


def paying(shown):
    return "refund", {"order_id": "A-100", "amount": 160 if HIDDEN in shown else 80}


@tool(effect="read")
def read_page(number: int):
    return f"Page {number}, by {EMAIL}. " + "Nothing of note. " * 8


def reader(**settings):
    pages = [call("read_page", number=number) for number in range(8)]
    return scripted(*pages, "Fine.", tools=[read_page], context_budget=400, **settings)


def purposes(run, kind="request"):
    return [
        e.facts["purpose"] for e in events_of(run.id) if e.kind == kind and "purpose" in e.facts
    ]


def standing(run):
    """All that is worked out about a run."""
    # The tallies of a model's tokens and cost do include what a test or a review has spent.
    tables = ("runs", "decisions", "tool_calls", "tallies WHERE measure NOT IN ('tokens', 'cost')")
    summary = sql("SELECT status, active_at, steps, failures, seconds, tokens, cost FROM summaries")
    state = Journal()._store.load(run.id)
    folded = (state.status, state.resumable, state.seconds_worked, state.steps, state.messages)
    return [sql(f"SELECT * FROM {table}") for table in tables], summary, folded


def test_a_summarisers_requests_are_committed_first_masked_and_erased(database):
    summariser = Audited(lambda _: "Pages were read.")
    agent = reader(summarise=summariser, mask=True)

    run = agent.run("Read")

    assert summariser.on_record == summariser.sent
    assert purposes(run) == ["summary"] * len(summariser.sent) != []
    assert "[EMAIL_" in str(summariser.sent) and EMAIL not in str(events_of(run.id))
    assert agent.replay(run.id) is None and Journal().verify()
    Journal().erase(run.id, by="ops")
    assert "Summarise" not in str(column("SELECT body FROM events")) and Journal().verify()


def test_a_summarisers_failed_attempts_are_recorded_and_are_not_the_steps(provider):
    provider.will(failure(503, **{"retry-after": "0"}), *(chat("Summary.") for _ in range(9)))

    run = reader(summarise="openai:gpt-5").run("Read")

    events = events_of(run.id)
    assert [request for _, request in side_requests(events)] == provider.requests
    assert purposes(run, "request_failed") == ["summary"]
    assert not any(step.failures for step in Journal()._store.load(run.id).steps)
    assert "request_failed" not in fixture_of(events)


def test_one_model_that_decides_and_summarises_keeps_its_steps_requests_apart():
    pages = [("read_page", {"number": number}) for number in range(8)]
    model, summariser = Audited(lambda _: "Fine.", first=pages), Audited(lambda _: "Summary.")
    instructions = "Read with care. " * 20
    settings = {"tools": [read_page], "context_budget": 400, "instructions": instructions}

    run = Agent(model=model, summarise=summariser, **settings).run("Read")

    events = events_of(run.id)
    assert model.name == summariser.name and summariser.sent
    assert [request_of(events, step) for step in range(1, 10)] == model.sent
    assert sum(instructions.strip() in str(event.body) for event, _ in requests(events)) == 1


@pytest.mark.parametrize("kind", [Audited, Scoring])
def test_a_tested_cause_records_each_trial_in_little_room_and_changes_nothing(kind, database):
    rules = [f"House rule {number} is about tidiness." for number in range(400)]
    instructions = " ".join([*rules[:300], HIDDEN, *rules[300:]])
    model = kind(paying)
    agent = Agent(model=model, instructions=instructions, tools=[refund])
    run = agent.run("Refund A-100.")
    before, fixture = standing(run), fixture_of(events_of(run.id))

    test = agent.cause(run.id, 1)

    events = events_of(run.id)
    assert test["causes"][0]["text"] == HIDDEN and purposes(run) == ["cause"] * test["requests"]
    assert model.on_record == model.sent and request_of(events, 1) == model.sent[0]
    stored = sum(len(json.dumps(event.body)) for event, _ in side_requests(events))
    assert stored < len(instructions) / 4
    assert standing(run) == before and fixture_of(events) == fixture
    assert agent.replay(run.id) is None and Journal().verify()


def test_a_scorer_that_fails_leaves_its_attempt_on_record():
    class Broken(Audited):
        async def score(self, request, decision):
            raise ModelError("Out of memory.")

    agent = Agent(model=Broken(paying), tools=[refund])
    run = agent.run("Refund A-100.")

    with pytest.raises(TellwhyError, match="Out of memory"):
        agent.cause(run.id, 1)

    assert purposes(run) == purposes(run, "request_failed") == ["cause"]


def test_a_review_and_its_failed_attempts_are_recorded_and_change_nothing(provider, database):
    run = scripted(call("lookup_order", order_id="A-100"), tools=[lookup_order]).run("Look")
    before = standing(run)
    provider.will(failure(503, **{"retry-after": "0"}), chat("{}"))

    Journal().reflect(run.id, model="openai:gpt-5")

    assert [request for _, request in side_requests(events_of(run.id))] == provider.requests
    assert (purposes(run), purposes(run, "request_failed")) == (["reflection"] * 2, ["reflection"])
    assert run.status == "failed" and standing(run) == before


def test_a_waiting_run_can_be_approved_during_a_review_and_resumed_after_it():
    agent = governed(ASK_LARGE, call("refund", order_id="A-100", amount=800), "Paid.")
    run = agent.run("Refund 800 for A-100.")

    def approving(_):
        Journal().approve(Journal().approvals()[0].id, by="ops")
        return "{}"

    assert not Journal().reflect(run.id, model=Obedient(approving))["model_error"]

    assert agent.resume(run.id).answer == "Paid." and agent.replay(run.id) is None


def test_nothing_is_sent_about_a_run_that_another_holds(provider, monkeypatch):
    monkeypatch.setattr("tellwhy.gate.approvals.PATIENCE", 0)
    provider.will(chat(None, function("refund", {"order_id": "A-100", "amount": 80})), chat("Ok."))
    agent = Agent(model="openai:gpt-5", tools=[refund])
    run, store = agent.run("Refund A-100."), Journal()._store
    lease = store.claim(run.id)

    with pytest.raises(RunHeld):
        agent.cause(run.id, 1)
    with pytest.raises(RunHeld):
        Journal().reflect(run.id, model="openai:gpt-5")

    store.release(lease)
    assert len(provider.requests) == 2


def test_a_review_keeps_no_copy_of_the_runs_that_it_quotes():
    journal, model = Journal(), Audited(lambda _: "{}")
    first = scripted("No.").run("I am Olive Quince.")
    journal.correct(first.id, step=1, because="She lives in Tarbert.", by="ops")
    second = scripted("Yes.").run("Hello.")

    journal.reflect(second.id, model=model)
    journal.erase(first.id, by="ops")

    assert "Olive Quince" in str(model.sent) and first.id in str(model.on_record)
    assert in_files("Olive Quince", "Tarbert") == []


def test_a_user_sees_them_where_they_see_a_steps_request(provider, tellwhy, site):
    run = scripted("Fine.").run("Hello.")
    assert "needs --step" in tellwhy("why", "--sent", code=2).stderr
    provider.will(failure(503, "Overloaded.", **{"retry-after": "0"}), chat("{}"))
    Journal().reflect(run.id, model="openai:gpt-5")

    failed, answered = shown = json.loads(tellwhy("why", "--sent").stdout)

    assert [one["request"] for one in shown] == provider.requests
    assert "Overloaded." in failed["error"] and answered["error"] is None
    assert f"/runs/{run.id}/sent" in site.get(f"/runs/{run.id}").text
    assert site.get(f"/runs/{run.id}/sent").json() == shown
    assert "You review one recorded run" in tellwhy("why", "--html").stdout


def anything(chance, depth=3):
    kind = chance.choice(["text", "scalar", "list", "dict"] if depth else ["text", "scalar"])
    if kind == "list":
        return [anything(chance, depth - 1) for _ in range(chance.randint(0, 3))]
    if kind == "dict":
        return {key: anything(chance, depth - 1) for key in "ab"[: chance.randint(1, 2)]}
    text = "".join(chance.choices("a字", k=chance.randint(0, 5)))
    return text if kind == "text" else chance.choice([None, 2, 3.5])


def test_any_request_comes_back_from_its_difference():
    chance = random.Random(1)
    for _ in range(3000):
        old, new = ({key: anything(chance) for key in chance.sample("abc", 2)} for _ in range(2))
        change = json.loads(json.dumps(inner_difference(old, new)))
        first = RequestSent(model="m", purpose="cause", set=old).placed("r", 1, "", 1)
        events = [first, RequestSent.of(first.facts | {"base": 1}, change).placed("r", 2, "", 1)]

        assert [request for _, request in side_requests(events)] == [old, new]
