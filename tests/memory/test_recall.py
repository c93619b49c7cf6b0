"""Search with the real embedder and reranker."""

import json
from pathlib import Path

import pytest
from support.needs import skip_outside_ci
from support.shop import scripted

from tellwhy import Memory, TellwhyError
from tellwhy.memory import model_cache
from tellwhy.memory.classifier import reader
from tellwhy.memory.embedder import OwnEmbedder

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


def told(*messages):
    memory = Memory()
    for message in messages:
        scripted("Noted.", memory=memory).run(message)
    return memory


def current(memory):
    return [entry.text for entry in memory.entries()]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("I live in Stroud.", "Picked up the keys on Friday, so it's a flat in Frome for us."),
        ("我每周三晚上学书法。", "老师时间排不开，书法课挪到周日下午了。"),
        ("My niece's birthday is May 4.", "Sorry, typo, it's the 24th."),
    ],
)
def test_a_change_in_other_words_is_put_before_its_fact(old, new):
    memory = told("I am allergic to kiwi.", old, new)

    by_text = {entry.text: entry for entry in memory.entries()}
    assert by_text[old].amended_by == [by_text[new].id]
    assert by_text["I am allergic to kiwi."].amended_by == []


@pytest.mark.parametrize(
    ("fact", "asking"),
    [
        ("I earn 52,000 a year.", "My pay is private really, so no need to hang on to it."),
        ("家里保险柜的密码是 771204。", "想了想，密码这种东西放你这儿不踏实，清了吧。"),
    ],
)
def test_a_request_to_forget_in_other_words_erases_that_fact_alone(fact, asking):
    assert current(told(fact, "I play the oboe.", asking)) == ["I play the oboe."]


@pytest.mark.parametrize(
    "saying",
    [
        "Yes, those details are right, carry on.",
        "I'm not happy with how this has been handled.",
        "I'd prefer not to be passed around again, can you sort it out here?",
        "Take the second item off my order.",
        "Forget what I told you about my tattoo.",
        "对，就是这单，麻烦快点。",
    ],
)
def test_the_turns_of_a_support_chat_neither_keep_nor_erase(saying):
    facts = ["I pay with the Visa card ending 4242.", "My address is 12 Elm Road."]

    assert current(told(*facts, saying)) == facts[::-1]


def test_a_fit_is_kept_on_disk_and_made_anew_if_that_is_damaged(tmp_path):
    asked = []

    def by_length(texts):
        asked.extend(texts)
        return [[len(text), len(text.split()), 9] for text in texts]

    def read_in_a_new_process():
        embedder = OwnEmbedder(by_length)
        embedder.cache = tmp_path / "fits"
        asked.clear()
        return reader(embedder)(["I keep bees."])[0].lasting, len(asked)

    first, second = read_in_a_new_process(), read_in_a_new_process()
    (file,) = (tmp_path / "fits").iterdir()
    file.write_bytes(file.read_bytes()[:999])

    assert first[1] > 1000 and second == (first[0], 1)
    assert read_in_a_new_process() == first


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
