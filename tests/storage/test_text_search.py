"""What a search finds, and what it must no longer find."""

import json
from datetime import timedelta

import pytest
from support.journal import column, in_files, sql
from support.logs import conversation, imported
from support.shop import scripted
from test_formats import unpacked

from tellwhy import Journal, Tool
from tellwhy.storage import run_filters, run_lists, text_search
from tellwhy.testing import call

pytestmark = pytest.mark.usefixtures("database")


def found(q="", **asked):
    store = Journal()._store
    text_search.catch_up(store)
    among, _ = run_filters.sought(store, asked | {"q": q})
    return {row["id"] for row in run_lists.runs(store, asked, 1000, among)[0]}


def answering(result):
    parameters = {"properties": {"key": {}}}
    return Tool(name="get", parameters=parameters, effect="read", function=lambda key: result)


def run_with(result, request="Go", key="k", answer="Done.", **settings):
    return scripted(call("get", key=key), answer, tools=[answering(result)], **settings).run(
        request
    )


def test_an_id_is_found_wherever_it_is_and_however_it_is_written():
    padding = " ".join(f"filler{'x' * at}" for at in range(60))
    result = {
        "note": padding,
        "cards": {"gift_7003": {"sum": 88004}},
        "to": "https://x.io/p/SF7005",
    }
    run = run_with(result, f"{padding} 订单ＷＸ－７００１坏了", "#W7002", f"{padding} (R-7006).")
    escaped = run_with(json.dumps({"note": "客户已上传破损照片\nT-7007"}))
    later = [*conversation("Hello"), {"role": "user", "content": "It is #Q7008, sorry"}]
    chat = imported({"messages": later}).runs[0]["id"]

    for query in (
        "wx-7001",
        "#WX7001",
        "ｗｘ－７００１",
        "w7002",
        "＃Ｗ７００２",
        "GIFT_7003",
        "88004",
    ):
        assert found(query) == {run.id}, query
    for query in ("sf7005", "r‑7006", "订单", "坏", "订单WX-7001", "7005 7006", run.id[:6].upper()):
        assert found(query) == {run.id}, query
    assert found("破损") == found("T-7007") == {escaped.id}
    assert found("q7008") == {chat}
    assert found("7005 7008") == found("损破") == found("%") == found("_") == set()


def test_an_id_finds_a_longer_one_only_if_no_run_has_it_whole(monkeypatch):
    longer, other = run_with("A-1001"), run_with("BA-100")
    assert found("A-100") == {longer.id, other.id}
    assert text_search.matching(Journal()._store, "A-100")[1]

    exact = run_with("A-100")

    for few in (500, 1):
        monkeypatch.setattr(text_search, "_FEW", few)
        assert found("A-100") == {exact.id} and found("A-10") == {longer.id, other.id, exact.id}


def test_a_run_is_found_while_it_works_and_a_turn_by_its_own_words():
    seen = []
    peek = Tool(name="peek", parameters={}, function=lambda: seen.append(found("Z-41")))
    script = [call("get", key="k"), call("peek"), "Done."]
    first = scripted(*script, tools=[answering("Z-41"), peek]).run("Go", conversation="c")
    second = scripted("Bye.").run("And Z-42?", conversation="c")

    assert seen == [{first.id}] and found("Z-41") == {first.id} and found("Z-42") == {second.id}


def test_erased_and_pruned_words_go_and_masked_ones_never_come(database):
    erased, pruned = run_with("zebra Z-90071"), run_with("walrus")
    masked = run_with("Write to ann@mailhost.com", "I am 13800138000", mask=True)
    assert (found("zebra"), found("walrus")) == ({erased.id}, {pruned.id})
    assert found("write") == {masked.id} and found("mailhost") == found("13800138000") == set()
    assert not in_files("mailhost", "13800138000")

    Journal().erase(erased.id)
    Journal().prune(timedelta(0), keep=0)

    assert found("zebra") == found("90071") == found("walrus") == set()
    assert not in_files("zebra", "z 90071", "walrus") and "zebra" not in str(
        sql("SELECT * FROM summaries")
    )


def test_words_that_were_read_before_an_erasure_are_not_saved_after_it(monkeypatch):
    run, store = run_with("zebra"), Journal()._store
    sql("UPDATE summaries SET thread = NULL")
    stale = [store.load_alone(run.id)]

    def overtaken(id):
        if not stale:
            return Journal()._store.load_alone(id)
        Journal().erase(id)
        return stale.pop()

    monkeypatch.setattr(store, "load_alone", overtaken)
    text_search.catch_up(store)

    assert not stale and "zebra" not in column("SELECT words FROM summaries")[0]


def test_the_runs_of_format_1_are_read_again(database):
    unpacked(1, database)
    store = Journal()._store
    query = "SELECT run_id FROM tool_calls WHERE result LIKE ?"
    (waiting,) = column(query, "%破损照片%")
    assert "破损照片" not in str(column("SELECT words FROM summaries"))
    assert text_search.catch_up(store, -1) == len(column("SELECT id FROM summaries"))

    assert found("破损照片") == {waiting} and text_search.catch_up(store, -1) == 0


def test_a_masked_user_and_conversation_are_found_by_their_names():
    agent, phone = scripted("Hello.", mask=True), "+8613800138000"
    ours = agent.run("Hi", user={"id": phone}, conversation=f"chat {phone}")
    agent.run("Hi", user={"id": "+8613900139000"}, conversation="other")

    assert found(user=phone) == found(conversation=f"chat {phone}") == {ours.id}
    assert found(user=phone, conversation="other") == found(conversation="none") == set()
