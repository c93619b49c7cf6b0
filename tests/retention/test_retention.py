"""Erasing and pruning: the text goes, the counts stay, and the chain still verifies."""

import json
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from support.journal import column, in_files, sql
from support.provider import chat, function
from support.shop import scripted
from support.showcase import clerk, fill

from tellwhy import Agent, Journal, Memory, TellwhyError, tool
from tellwhy.testing import ScriptedModel, call

COUNTS = "SELECT id, status, steps, (SELECT count(*) FROM tool_calls WHERE run_id = id) FROM runs"
TEXTS = ("zebra", "紫色斑马", "walrus", "quokka")
NOW = timedelta()


@tool(effect="read")
def find(word: str) -> str:
    return f"{word} 紫色斑马 " * 300


def secretive(**settings):
    script = [call("find", word="zebra", _why={"reason": "The walrus said so."}), "A quokka."]
    return Agent(name="finder", model=ScriptedModel(script), tools=[find], **settings)


def change(query):
    with closing(sqlite3.connect("tellwhy.db")) as connection, connection:
        connection.execute(query)


def test_nothing_of_an_erased_run_is_left_in_the_files(tellwhy, site):
    fill()
    run = secretive(reflect=True, mask=True).run("Find the zebra for a@example.com")
    Journal().feedback(run.id, good=False, by="me", note="No quokka.")
    others = fill()
    site.get(f"/runs/{run.id}")
    counts, receipt = sql(COUNTS), Journal().receipt()
    assert json.loads(tellwhy("erase", run.id, "--dry-run", "--json").stdout)["runs"] == {
        run.id: "named"
    }
    assert in_files(*TEXTS) == [*TEXTS]

    tellwhy("erase", run.id, "--by", "privacy office")

    assert not in_files(*TEXTS) and not sql("SELECT * FROM vault")
    assert Journal().verify(against=receipt) and sql(COUNTS) == counts
    assert "erased by privacy office" in tellwhy("why", run.id).stdout
    assert "R-7781" in Journal().run(others["paid"].id).answer
    for command in ("replay", "resume", "reflect", "fork --step 1", "cause --step 1"):
        assert "was erased" in tellwhy(*command.split(), run.id, code=2).stderr
    for command in (
        "runs",
        "stats",
        "calibrate",
        "export",
        "backtest policy.yaml",
        f"check {run.id}",
        f"erase {run.id}",
    ):
        tellwhy(*command.split())


def test_erasing_follows_the_text_to_teams_forks_and_later_turns():
    boss = Agent(model=ScriptedModel([call("finder", task="zebra"), "Ok."]), tools=[secretive()])
    earlier = scripted("Hello.").run("Hi", conversation="chat")
    boss.fork(boss.run("Go", conversation="chat").id, 2)
    scripted("Hello.").run("And now?", conversation="chat")

    erased = Journal().erase(*column("SELECT id FROM runs WHERE agent = 'finder'"))

    assert sorted(erased["runs"].values()) == ["fork", "later turn", "named", "parent"]
    assert not in_files(*TEXTS)
    assert Journal().run(earlier.id).answer == "Hello."
    assert scripted("Hello.").run("Afresh", conversation="chat").status == "done"


def test_a_conversation_goes_with_its_name_its_memories_and_what_others_recalled(provider):
    provider.will(*[chat("Noted.")] * 3)
    memory = Memory(embedder=None)
    agent = Agent(model="openai:m", memory=memory)
    agent.run("Remember that my pet is a zebra.", conversation="walrus")
    other = agent.run("What is my pet?")
    assert "zebra" in json.dumps(provider.requests[-1])

    erased = Journal().erase(conversation="walrus")

    assert erased["recalled_by"] == [other.id]
    assert not in_files(*TEXTS) and not memory.search("pet zebra")
    assert Journal().run(other.id).answer == "Noted."
    assert Journal().verify()
    with pytest.raises(TellwhyError, match="no conversation"):
        Journal().erase(conversation="other")


def test_a_received_trace_is_erased_with_its_spans(site):
    trace = Path(__file__).parents[1] / "cases/traces/pydantic-ai-clean.json"
    site.post("/v1/traces", json=json.loads(trace.read_bytes()))
    [(id, prompt)] = sql("SELECT id, prompt FROM runs")

    Journal().erase(id)

    assert not in_files(prompt)


def test_a_run_that_may_go_on_is_not_erased():
    run = fill()["waiting"]

    with pytest.raises(TellwhyError, match="tellwhy cancel"):
        Journal().erase(run.id)
    assert Journal().approvals()


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM events WHERE kind = 'erased'",
        "UPDATE events SET body = '{}' WHERE seq = 3",
        "UPDATE events SET body = NULL, salt = NULL",
        "UPDATE events SET facts = replace(facts, 'find', 'fund')",
    ],
)
def test_an_erasure_hides_no_tampering(damage):
    Journal().erase(secretive().run("Go").id)

    change(damage)

    assert not Journal().verify()


def test_pruning_keeps_notable_runs_and_gives_space_back(tellwhy):
    runs = fill()
    Journal().approve(runs["waiting"].approval.id, by="me")
    clerk("A-300", 128, "Paid.").resume(runs["waiting"].id)
    clerk("A-300", 128, "Paid.").run("Waits")
    scripted(call("nothing")).run("Fails")
    scripted("Hello.").run("Hi", conversation="chat")
    plain = [secretive().run("Find the zebra") for _ in range(70)]
    counts, receipt, stats = sql(COUNTS), Journal().receipt(), Journal().stats()
    assert not Journal().prune(timedelta(days=7))["dropped"]
    tellwhy("prune", code=2)
    assert (
        "Would drop the detail of 72 runs"
        in tellwhy("prune", "--older-than", "0d", "--keep", "0", "--dry-run").stdout
    )
    assert in_files("zebra")

    done = Journal().prune(NOW, keep=0)

    assert done["kept"] == {
        "flagged": 3,
        "approved": 1,
        "unfinished": 1,
        "failed": 1,
        "conversation": 1,
    }
    assert not in_files(*TEXTS) and done["bytes_after"] < 0.6 * done["bytes_before"]
    assert Journal().verify(against=receipt) and sql(COUNTS) == counts
    assert Journal().stats()["tools"] == stats["tools"]
    assert "was pruned" in Journal().run(plain[0].id).why()
    assert not Journal().prune(NOW, keep=0)["dropped"]


def test_slow_runs_and_the_same_sample_stay_each_time():
    agent = scripted("Hello.")
    for _ in range(400):
        agent.run("Hi")
    assert Journal().prune(NOW, slow=NOW)["kept"] == {"slow": 400}

    first, second = Journal().prune(NOW), Journal().prune(NOW)

    assert 12 < first["kept"]["sampled"] < 80
    assert (second["kept"], second["dropped"]) == (first["kept"], [])


def test_kept_prompts_are_compressed_and_read_the_same(provider, tellwhy):
    provider.will(chat(None, function("find", {"word": "zebra"})), chat("Found."))
    agent = Agent(model="openai:m", tools=[find])
    run = agent.run("Go")
    size = "SELECT sum(length(body)) FROM events WHERE kind = 'request'"
    [before] = column(size)

    Journal().prune(NOW, keep=1)

    assert column(size)[0] < before / 2
    assert (
        json.loads(tellwhy("why", "last", "--step", "2", "--sent").stdout) == provider.requests[1]
    )
    assert Journal().verify() and agent.replay(run.id) is None
    change("""UPDATE events SET body = '{"packed":"AAAA"}' WHERE seq = 2""")
    assert not Journal().verify()


@pytest.mark.parametrize("keep", [0, 1])
def test_a_run_that_lost_only_what_it_recalled_is_still_pruned(keep):
    agent = scripted("Noted.", memory=Memory(embedder=None))
    told, asked = agent.run("Remember that my pet is a zebra."), agent.run("My pet? A quokka?")
    assert Journal().erase(told.id)["recalled_by"] == [asked.id]

    pruned = Journal().prune(NOW, keep=keep)

    assert (pruned["dropped"], pruned["kept"]) == (
        ([], {"sampled": 1}) if keep else ([asked.id], {})
    )
    assert bool(in_files("quokka")) == keep and Journal().verify()
    assert not Journal().prune(NOW, keep=keep)["dropped"]
