"""Where two conversations, and two long values, differ."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.logs import conversation, imported
from support.shop import scripted

from tellwhy import Journal
from tellwhy.explain.changes import changed_fields, marked
from tellwhy.testing import call


def changes(before, after):
    return [[text for text, changed in side if changed] for side in marked(before, after)]


def differing(compared):
    rows = compared["conversation"]
    return [(row["role"], row["turns"], row["texts"]) for row in rows if row["differences"]]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("Refund order A-100, please.", "Refund order A-101, please.", [["A-100"], ["A-101"]]),
        ("请给订单退款，谢谢", "请给订单换货，谢谢", [["退款"], ["换货"]]),
        ("Pay it by card", "Pay it with cash", [["by card"], ["with cash"]]),
        ("Do cancel it", "Do not cancel it", [[], ["not "]]),
        ("word " * 50_000 + "yes", "word " * 50_000 + "no", [["yes"], ["no"]]),
        ("a\n" + "b, " * 9000 + "c", "x\n" + "b, " * 9000 + "y", [["a", "c"], ["x", "y"]]),
    ],
    ids=range(6),
)
def test_only_the_changed_words_are_marked(before, after, expected):
    assert changes(before, after) == expected
    assert all(len("".join(text for text, _ in side)) < 600 for side in marked(before, after))


@given(st.text("ab 1-.,\n\r退", max_size=25), st.text("ab 1-.,\n\r退", max_size=25))
def test_short_texts_stay_whole_and_what_is_not_marked_is_shared(before, after):
    sides = marked(before, after)

    assert ["".join(text for text, _ in side) for side in sides] == [before, after]
    assert len({"".join(text for text, changed in side if not changed) for side in sides}) == 1


def test_changed_fields_are_named_at_any_depth():
    before = {"items": [{"price": 1}, {"price": 2}], "paid": 1, "old": None}
    after = {"items": [{"price": 1}, {"price": "2"}], "paid": True}

    assert [
        tuple(one.values()) for one in changed_fields(json.dumps(before), json.dumps(after))
    ] == [
        ("items[1].price", "2", '"2"'),
        ("paid", "1", "true"),
        ("old", "null", None),
    ]
    assert changed_fields("5", "6") == changed_fields("{}", "no JSON") == []


def test_imported_chats_that_differ_only_in_a_later_message_differ(tellwhy):
    def chat(said):
        messages = [*conversation("Hi"), *conversation(said)]
        return imported({"messages": messages}).runs[0]["id"]

    ours, theirs = chat("Cancel A-1"), chat("Keep A-1")
    compared = Journal().diff(ours, theirs)

    assert not compared["same"] and compared["parts_at"] is None
    assert differing(compared) == [("user", [2, 2], ["Cancel A-1", "Keep A-1"])]
    assert "Turn 2, user: message" in (shown := tellwhy("diff", ours, theirs).stdout)
    assert "Keep A-1" in shown


def test_earlier_turns_are_compared_and_a_fork_has_those_of_its_original(tellwhy):
    agent = scripted(call("lookup_order", order_id="A-100"), "Seen.")
    chats = {"a": ["Hi", "It is blue", "Refund it"], "b": ["Hi", "Hm", "It is blue", "Refund it"]}
    ours, theirs = ([agent.run(s, conversation=name) for s in chats[name]][-1] for name in chats)
    fork = agent.fork(ours.id, 2)

    assert differing(Journal().diff(ours.id, theirs.id))[0] == ("user", [None, 2], [None, "Hm"])
    compared = Journal().diff(fork.id, ours.id)
    assert compared["same"] and len(compared["conversation"]) == 9
    assert compared["forks"] == [{"of": ours.id, "step": 2}, None]
    assert "A is a fork of B, from step 2." in tellwhy("diff", fork.id, ours.id).stdout
