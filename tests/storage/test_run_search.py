"""A user's runs, and a conversation's."""

import json

import pytest
from support.governed import governed
from support.journal import in_files, sql
from support.shop import scripted
from test_formats import unpacked

from tellwhy import Agent, Journal
from tellwhy.storage.store import Store
from tellwhy.testing import ScriptedModel, call

MASKS = [False, True, {"STAFF": r"\d{4}"}]


def found(**filters):
    return [run.id for run in Journal().runs(**filters)]


@pytest.mark.parametrize("mask", MASKS)
def test_each_kind_of_id_finds_its_own_runs_newest_first(mask, database):
    ids = ["ann@example.com", "staff-1234", 42, 13800138000, 2**70, "张三", "[x]"]
    agent = scripted("Hello.", mask=mask)
    first = [agent.run("Hi", user={"id": id}).id for id in ids]
    second = [agent.run("Hi", user={"id": id}).id for id in ids]
    agent.run("Hi", user={"id": "x" * 9000, "role": "42"})

    for id, *runs in zip(ids, second, first, strict=True):
        assert found(user=id) == found(user=str(id)) == runs
    assert found(user=42, limit=1) == [second[2]] and found(user="x" * 512) == []


@pytest.mark.parametrize("mask", MASKS)
def test_filters_combine(mask, database, tellwhy):
    ann, name = {"id": "ann@example.com"}, "chat of ann@example.com"
    paying = governed("- {tool: refund, then: ask}", call("refund", order_id="A", amount=1))
    talking = scripted("Hello.", mask=mask)
    done = talking.run("Hi", user=ann, conversation=name).id
    other = talking.run("Hi", user=ann, conversation="other").id
    waiting = paying.run("Pay", user=ann, conversation=name).id

    assert found(conversation=name) == found(conversation=name, user=ann["id"]) == [waiting, done]
    assert found(conversation=name, status="waiting") == found(status="waiting") == [waiting]
    assert found(user=ann["id"], status="done", agent="refunds") == [other, done]
    assert found(conversation=name, user="bob") == found(conversation="none") == []
    assert found(user=ann["id"], agent="other") == []
    listed = tellwhy("runs", "--user", ann["id"], "--conversation", name, "--json").stdout
    assert [row["id"] for row in json.loads(listed)] == [waiting, done]


def test_a_shared_conversation_gives_each_user_their_own_turns(database):
    agent, said = scripted("Hello."), {"conversation": "group", "scope": "team"}
    ann, *_ = [agent.run("Hi", user={"id": id}, **said).id for id in "abbbbb"]

    assert found(conversation="group", user="a", limit=1) == [ann]


def test_a_child_is_not_listed_beside_its_parent():
    child = Agent(name="clerk", model=ScriptedModel(["Done."]))
    run = scripted(call("clerk", task="Go"), "Done.", tools=[child]).run("Go", user={"id": "a"})

    assert found(user="a") == [run.id]


@pytest.mark.parametrize("mask", [False, True])
def test_an_erased_run_is_not_found(mask, database):
    agent, user = scripted("Hello.", mask=mask), {"id": "ann@example.com"}
    kept, erased = [agent.run("Hi", user=user, conversation="ticket-7").id for _ in range(2)]

    Journal().erase(erased)
    assert found(user=user["id"]) == found(conversation="ticket-7") == [kept]
    Journal().erase(kept)
    assert found(user=user["id"]) == found(conversation="ticket-7") == []
    assert in_files("ann@example.com", "ticket-7") == []


def test_a_masked_id_is_found_from_before_and_after_the_vault_had_a_key(monkeypatch):
    before = scripted("Hello.", mask=True).run("Hi", user={"id": "ann@example.com"}).id
    monkeypatch.setenv("TELLWHY_VAULT_KEY", "a long phrase")
    after = scripted("Hello.", mask=True).run("Hi", user={"id": "ann@example.com"}).id

    assert found(user="ann@example.com") == [after, before]


@pytest.mark.parametrize("id", ["ann@example.com", "of ann@example.com", 13800138000])
def test_a_masked_run_without_a_key_as_format_1_has_it_is_found(id, database, monkeypatch):
    agent = scripted("Hello.", mask=True)
    with monkeypatch.context() as released:
        released.setattr("tellwhy.runner.user_key", lambda *_, masked: None)
        old = agent.run("Hi", user={"id": id}, conversation="c").id
        agent.run("Hi", user={"id": "bob@example.com"})
    new = agent.run("Hi", user={"id": id}, conversation="c").id
    placeholder = Journal().run(old)._state.start.user["id"]

    assert found(user=id) == found(user=id, conversation="c") == [new, old]
    assert found(user=placeholder) == found(user=placeholder, conversation="c") == []


def test_a_damaged_run_does_not_stop_the_upgrade(database):
    unpacked(1, database)
    (id, *_), *_ = sql("SELECT run_id FROM events WHERE seq = 1 AND body IS NOT NULL")
    sql("UPDATE events SET body = '{\"user' WHERE run_id = ? AND seq = 1", id)

    assert found(user="a") == [] and [one.run_id for one in Journal().verify().damage] == [id]


@pytest.mark.parametrize(
    "filters", [{"user": "a"}, {"conversation": "c"}, {"user": "a", "conversation": "c"}]
)
@pytest.mark.parametrize("more", [{}, {"status": "waiting", "agent": "refunds"}])
def test_no_search_reads_more_when_others_have_more_runs(filters, more):
    agent, journal, work = scripted("Hello.", mask=True), Journal(), []
    agent.run("Hi", user={"id": "a"}, conversation="c")
    for others in (range(2), range(2, 30)):
        for n in others:
            agent.run("Hi", user={"id": f"{n}@example.com"}, conversation=f"c{n}")
        journal.runs(**filters)
        work.append(instructions(journal._store, lambda: journal.runs(**filters, **more)))

    assert work[1] < work[0] + 28


def instructions(store: Store, search):
    """Count the steps of SQLite's virtual machine."""
    steps, connection = [], store._reader.connection
    connection.set_progress_handler(lambda: steps.append(1), 1)
    search()
    connection.set_progress_handler(None, 1)
    return len(steps)


@pytest.mark.parametrize(
    "wrong", [{"user": {"id": "a"}}, {"user": ""}, {"status": "open"}, {"limit": 0}]
)
def test_a_wrong_filter_is_named(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} is "):
        Journal().runs(**wrong)


def test_before_the_first_run_there_are_none():
    assert found(user="a", conversation="c") == []
