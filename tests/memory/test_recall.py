"""Search with the real embedder and reranker."""

import json
from pathlib import Path

import pytest
from support.needs import skip_outside_ci
from support.shop import scripted

from tellwhy import Memory, TellwhyError
from tellwhy.memory import model_cache

CASES = json.loads((Path(__file__).parents[1] / "cases/recall.json").read_bytes())
ENGLISH = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


@pytest.fixture(scope="module", autouse=True)
def models():
    if not (
        model_cache.embedder(model_cache.EMBEDDER) and model_cache.reranker(model_cache.RERANKER)
    ):
        skip_outside_ci("The embedder or the reranker could not be fetched.")


def filled(**models):
    memory = Memory(**models)
    for one in CASES["memories"]:
        memory.add(one["text"])
    return memory


def test_the_networks_give_what_their_makers_published():
    # The figures are those of its model card.
    odds = model_cache.reranker(ENGLISH["reranker"]).score(
        "How many people live in Berlin?",
        [
            "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 "
            "square kilometers.",
            "Berlin is well known for its museums.",
        ],
    )

    assert odds == pytest.approx([8.607, -4.320], abs=0.4)


def test_meaning_is_found_without_shared_words_and_across_languages(database):
    memory = filled()

    for query, expected in {
        "When does my kid begin classes?": "My daughter starts school in September.",
        "What is my shipping address?": "我的收货地址是杭州市西湖区文三路 90 号。",
        "用户对什么过敏？": "The user is allergic to peanuts.",
        "我的宠物叫什么名字？": "我养了一只叫豆豆的猫。",
    }.items():
        hit = memory.search(query)[0]
        assert hit.text == expected and {"meaning", "reranker"} <= hit.parts.keys()


def test_an_unrelated_question_recalls_nothing_as_a_rule():
    memory = filled()

    assert sum(bool(memory.search(query)) for query in CASES["unrelated"]) <= 2
    assert len(memory.search(CASES["unrelated"][0], threshold=False)) == 5


def test_an_english_model_does_not_rank_chinese():
    memory = filled(**ENGLISH)

    (chinese,) = memory.search("龙井茶")
    mixed = memory.search("Which tea? 龙井茶 please", threshold=False)[0]

    assert "keywords only" in chinese.why and chinese.parts.keys().isdisjoint(
        {"meaning", "reranker"}
    )
    assert mixed.id == chinese.id and mixed.why.count("unreadable") == 2


def test_a_change_of_embedder_is_noticed_and_made_good(caplog):
    filled(**ENGLISH)

    hit = Memory().search("When does my kid begin classes?")[0]

    assert "daughter" in hit.text and f"were embedded with {ENGLISH['embedder']}" in caplog.text
    caplog.clear()
    assert Memory().search("When does my kid begin classes?")[0].parts == hit.parts
    assert not caplog.text


def test_the_end_of_a_long_memory_is_read_too():
    memory = filled()
    long = memory.add(
        "The minutes cover routine matters. " * 180 + "The vault opens with code 7731."
    )

    question = "What is the code of the vault?"
    hit = memory.search(question)[0]
    whole, start = model_cache.reranker(model_cache.RERANKER).score(
        question, [hit.text, hit.text[:3000]]
    )

    assert hit.id == long and whole > start + 1


def test_a_named_model_that_cannot_load_is_an_error(tmp_path):
    with pytest.raises(TellwhyError, match=r"has no config\.json"):
        Memory(embedder=str(tmp_path)).add("x")


def follow(memory, *messages):
    for message in messages:
        scripted("Noted.", memory=memory).run(message)
    return [entry.text for entry in memory.entries()]


def test_a_fact_in_words_that_no_rule_knows_is_kept_by_its_meaning():
    fact = "Head chef at a seafood place, nine years now."

    assert follow(Memory(), fact, "What a downpour!", "Thanks, that helped.") == [fact]


def test_a_doubtful_word_forgets_only_where_the_meaning_agrees():
    memory, facts = Memory(), ["I am allergic to peanuts.", "I owe my cousin 4,000."]

    assert follow(memory, *facts, "Drop the peanuts from my basket.") == facts[::-1]
    assert follow(memory, "That bit about my cousin was private, so scrub it.") == facts[:1]
