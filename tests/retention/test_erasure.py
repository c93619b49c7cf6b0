"""What stays of an erased run holds nothing that was said, and nothing to test a guess against."""

import hashlib
import json
from datetime import timedelta
from pathlib import Path

import pytest
from support.journal import column, in_files, sql
from support.shop import scripted

from tellwhy import Agent, Journal, Memory, TellwhyError
from tellwhy.storage import conversation_keys
from tellwhy.testing import ScriptedModel, call

MADE_UP = "look_up_the_zebra"
PHONE = "+8613800138000"
READER = {"Authorization": "Bearer reader"}


def lasting():
    """All that no erasure takes."""
    return str([sql("SELECT facts FROM events"), sql("SELECT * FROM tallies")])


def notes():
    bodies = column("SELECT body FROM events WHERE kind = 'erased' AND body IS NOT NULL")
    return [json.loads(body).get("note") for body in bodies]


def test_a_made_up_name_is_shown_only_while_and_where_bodies_are(database, site, tellwhy):
    agent = scripted([call("lookup_order", order_id="A-100"), call(MADE_UP)], "Sorry.")
    run = agent.run("Go")
    agent.fork(run.id, 2)

    assert MADE_UP not in lasting() and MADE_UP in run.why()
    assert set(column("SELECT tool FROM tool_calls")) == {"lookup_order", MADE_UP}
    assert set(column("SELECT action FROM decisions")) == {f"lookup_order, {MADE_UP}", "answer"}
    for path in ("/", "/runs.csv", "/metrics", "/overview", "/failures", f"/runs/{run.id}"):
        assert MADE_UP not in site.get(path, headers=READER).text
    assert MADE_UP not in tellwhy("export").stdout
    for file, content in (("bare.pb", []), ("full.pb", ["--content"])):
        tellwhy("export", "--to", file, *content)
        assert (MADE_UP.encode() in Path(file).read_bytes()) == bool(content)

    Journal().erase(run.id)

    assert set(column("SELECT tool FROM tool_calls")) == {"lookup_order", "(unknown)"}
    assert MADE_UP not in str(sql("SELECT * FROM summaries")) and not in_files(MADE_UP)


def test_a_made_up_name_that_memories_were_searched_for_goes_too():
    agent = scripted(call(MADE_UP), call(MADE_UP), "Sorry.", memory=Memory(embedder=None))
    run = agent.run("Go")
    assert len(sql("SELECT * FROM recalls")) == 2 and agent.replay(run.id) is None

    Journal().erase(run.id)

    assert not in_files(MADE_UP)


@pytest.mark.parametrize("declared", [[], [{"type": "function", "function": {"name": "search"}}]])
@pytest.mark.parametrize("answer", ["Error: no such tool.", f"Unknown tool {MADE_UP}"])
def test_a_made_up_name_in_an_imported_run_goes_too(declared, answer):
    messages = [{"role": "user", "content": "Go"}]
    for name, result in (("search", "Two lamps."), (MADE_UP, answer)):
        made = {"id": name[:3], "type": "function", "function": {"name": name, "arguments": "{}"}}
        messages += [
            {"role": "assistant", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": name[:3], "content": result},
        ]
    Path("log.jsonl").write_text(json.dumps({"messages": messages, "tools": declared}))
    Journal().import_runs("log.jsonl")
    assert column("SELECT tool FROM tool_calls ORDER BY step") == ["search", MADE_UP]

    Journal().erase("last")

    assert column("SELECT tool FROM tool_calls ORDER BY step") == ["search", "(unknown)"]
    assert not in_files(MADE_UP)


@pytest.mark.parametrize("mask", [False, True])
def test_a_note_does_not_repeat_what_was_erased(mask):
    agent = scripted("Noted.", mask=mask)
    agent.run("I am Olive, 我叫张伟, olive@example.com", conversation=PHONE, user={"id": "u-77"})
    key = "sk-proj-" + "a1B2c3D4" * 5
    note = f"Ticket 4711 from Olive (张伟先生, u-77, olive@example.com, {PHONE}) with {key}"

    Journal().erase(conversation=PHONE, by=f"owner of {PHONE}", note=note)

    assert not in_files("olive", "张伟", "u-77", PHONE[3:], key)
    assert notes()[0].startswith("Ticket 4711 from [erased] ([erased]先生, ")


def test_a_signature_is_masked_as_its_run_was():
    mask = {"staff": r"E\d{6}"}
    erased, _ = (scripted("Hi.", mask=mask).run("Go") for _ in range(2))

    Journal().erase(erased.id, by="E123456", note="For a@example.com")
    Journal().prune(timedelta(0), keep=0, by="E654321")

    assert not in_files("E123456", "E654321", "a@example.com")


def test_the_note_of_a_cancel_that_came_too_late_goes_too():
    run, store = scripted("Hi.").run("Go"), Journal()._store
    lease = store.claim(run.id)
    store.ask_to_cancel(run.id, {"by": "me", "note": "The zebra asked."})
    store.release(lease)

    Journal().erase(run.id)

    assert not in_files("zebra")


def test_erasing_again_replaces_a_note_and_repeating_an_erasure_does_not(database):
    run, journal = scripted("Hi.").run("I am Olive"), Journal()
    for _ in range(2):
        journal.erase(run.id, by="me", note="Olive of Quokka Street asked")
        assert notes() == ["[erased] of Quokka Street asked"]
    receipt = journal.receipt()

    journal.erase(run.id, by="me", note="Ticket 4711")
    assert notes() == ["Ticket 4711"] and not in_files("Quokka")
    journal.erase(run.id, by="me")

    assert notes() == [None] and journal.verify(against=receipt).ok
    assert "erased by me" in journal.run(run.id).why()


@pytest.mark.parametrize("phrase", ["", "a long phrase"])
@pytest.mark.parametrize("by_name", [True, False])
def test_nothing_links_an_erased_conversation_to_its_name(database, monkeypatch, phrase, by_name):
    monkeypatch.setenv("TELLWHY_VAULT_KEY", phrase)
    first, _ = (scripted("Hi.", mask=True).run("Hi", conversation=PHONE) for _ in range(2))
    (digest,) = column("SELECT digest FROM conversation_keys")
    assert digest not in lasting()

    erased = Journal().erase(conversation=PHONE) if by_name else Journal().erase(first.id)

    assert len(erased["runs"]) == 2 and not sql("SELECT * FROM conversation_keys")
    assert not in_files(digest, hashlib.sha256(PHONE.encode()).hexdigest()[:32])


def turn_of(name, **settings):
    return scripted("Hi.", **settings).run("Hi", conversation=name)._state.start.facts["turn"]


def test_a_conversation_is_not_split_when_the_phrase_comes_later_or_is_missing(
    database, monkeypatch, caplog
):
    assert (turn_of(PHONE, mask=True), turn_of("open")) == (1, 1)
    before = column("SELECT digest FROM conversation_keys")
    monkeypatch.setenv("TELLWHY_VAULT_KEY", "a long phrase")
    assert (turn_of(PHONE, mask=True), turn_of("open")) == (2, 2)
    assert len({*before} & {*column("SELECT digest FROM conversation_keys")}) == 1

    monkeypatch.delenv("TELLWHY_VAULT_KEY")
    assert turn_of("open") == 3
    for act in (lambda: turn_of(PHONE, mask=True), lambda: Journal().erase(conversation=PHONE)):
        with pytest.raises(TellwhyError, match="TELLWHY_VAULT_KEY"):
            act()
    monkeypatch.setenv("TELLWHY_VAULT_KEY", "another phrase")
    assert turn_of("new") == 1 and "another TELLWHY_VAULT_KEY" in caplog.text


def test_a_conversation_of_format_1_goes_on_and_can_be_erased(database, monkeypatch):
    with monkeypatch.context() as then:
        digest = hashlib.sha256(PHONE.encode()).hexdigest()[:32]
        then.setattr(conversation_keys, "find_or_add", lambda *_, **__: digest)
        turn_of(PHONE)
    monkeypatch.setenv("TELLWHY_VAULT_KEY", "a long phrase")

    assert turn_of(PHONE, mask=True) == 2
    assert len(Journal().erase(conversation=PHONE)["runs"]) == 2


def pay():
    raise TimeoutError


@pytest.mark.parametrize("in_a_child", [False, True])
def test_a_write_of_unknown_outcome_must_be_resolved_before_it_goes(database, in_a_child):
    agent, journal = scripted(call("pay"), tools=[pay]), Journal()
    if in_a_child:
        agent = Agent(model=ScriptedModel([call("refunds", task="Pay")]), tools=[agent])
    run = journal.cancel(agent.run("Pay the zebra").id, by="me")
    (unknown,) = journal.approvals()

    with pytest.raises(TellwhyError, match=f"tellwhy resolve {unknown.id}"):
        journal.erase(run.id)
    assert not journal.prune(timedelta(0), keep=0)["dropped"]
    assert journal.approvals() == [unknown]

    journal.resolve(unknown.id, happened=True, by="me")
    journal.erase(run.id)
    assert not in_files("zebra")
