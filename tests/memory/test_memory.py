"""The store and keyword search. test_recall.py has the real models."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tellwhy import Memory, TellwhyError
from tellwhy.memory import extract, index, table


@pytest.fixture
def memory(database):
    return Memory(embedder=None)


def found(memory, query, *arguments, **options):
    return [hit.text for hit in memory.search(query, *arguments, **options)]


def test_words_are_found_by_their_stems_and_chinese_without_spaces(memory):
    texts = [
        "She was running late for the meetings.",
        "我的茶壶碎了，想退款。",
        "Lunch is at noon.",
    ]
    for text in texts:
        memory.add(text, metadata={"n": 1})

    (hit,) = memory.search("Who runs a meeting?")

    assert (hit.text, hit.metadata, hit.score) == (
        texts[0],
        {"n": 1},
        round(sum(hit.parts.values()), 2),
    )
    assert "runs, meeting" in hit.why and "keywords only" in hit.why
    assert found(memory, "茶壶怎么了？") == found(memory, "壶") == [texts[1]]
    assert found(memory, "How do volcanoes form?") == found(memory, "光速是多少") == []
    assert memory.get(hit.id).access_count == 1


def test_searching_before_anything_is_stored_finds_nothing_and_makes_no_file(memory):
    assert memory.search("anything") == memory.entries() == [] and not list(Path().iterdir())


@pytest.mark.parametrize("other", ["Alice", "alice ", "alice%", "ali", "' OR 1=1 --", "default", 7])
def test_a_scope_is_sealed(memory, other):
    secret = memory.add("My address is 1 Elm Street.", "alice", "chat")
    own = memory.add("My address is 1 Elm Street.", other, "chat")
    memory.add("My address is 2 Oak Avenue.", other, "chat")

    assert own != secret and [hit.id for hit in memory.search("address", "alice")] == [secret]
    assert found(memory, "Elm Street", other) == []


@pytest.mark.parametrize(
    "query", ['"lamp', "lamp AND NOT", "lamp*", "NEAR(lamp)", "-lamp", "lamp'; --", "lamp\0\ud800"]
)
def test_operators_in_a_query_are_text(memory, query):
    memory.add("The lamp broke.")

    assert found(memory, query) == ["The lamp broke."]


@pytest.mark.parametrize("query", ["", "  ", '"', "*", "the", "？", "x " * 500_000])
def test_a_query_that_says_nothing_finds_nothing(memory, query):
    memory.add("The lamp broke.")

    assert found(memory, query) == []


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["x" * 8001], {}, "at most 8,000 characters"),
        ([" "], {}, "not an empty one"),
        (["x", None], {}, "scope is a text"),
        (["x", ""], {}, "scope is a text"),
        (["x"], {"metadata": {"at": object()}}, "plain JSON"),
        (["x"], {"trust": "total"}, "low, medium, high"),
    ],
)
def test_what_cannot_be_stored_whole_is_refused(memory, arguments, options, message):
    with pytest.raises(TellwhyError, match=message):
        memory.add(*arguments, **options)


def test_filters_come_before_the_ranking(memory):
    for number in range(200):
        memory.add(f"refund refund {number}", metadata={"shop": "a"})
    memory.add("A long note that mentions a refund once.", metadata={"shop": "b", "n": 1})
    memory.add("A refund lesson.", kind="skill")

    assert found(memory, "refund", k=1, where={"shop": "b"}) == [
        "A long note that mentions a refund once."
    ]
    assert found(memory, "refund", kind="skill") == ["A refund lesson."]
    assert found(memory, "refund", where={"n": "1"}) == []


def test_a_neighbour_is_found_through_the_turn_beside_it(memory):
    memory.add("What did you name the puppy?", conversation="a")
    memory.add("It rained all day.", conversation="b")
    memory.add("Biscuit!", conversation="a")

    first, second = memory.search("puppy name")

    assert (
        second.text == "Biscuit!" and second.parts["neighbours"] > 0 and first.score > second.score
    )


def test_what_the_named_person_said_comes_first(memory):
    for text in (
        "Ada: I keep bees.",
        "Bo: Ada, I keep bees too.",
        "小明：我养猫。",
        "小红：小明，我养猫。",
    ):
        memory.add(text)

    assert found(memory, "What does Ada keep?")[0] == "Ada: I keep bees."
    assert found(memory, "小明养猫吗")[0] == "小明：我养猫。"


def test_duplicates_merge_and_keep_the_better_source(memory):
    first = memory.add("Ship by DHL.", trust="low")

    assert memory.add("  ship by ＤＨＬ") == first
    assert [(e.times_written, e.trust) for e in memory.entries()] == [(2, "high")]
    memory.add("Ship by DHL.", metadata={"shop": "b"})
    assert found(memory, "DHL") == found(memory, "DHL", where={"shop": "b"}) == ["Ship by DHL."]


@pytest.mark.parametrize(
    ("old", "new", "supersedes"),
    [
        ("My address is 1 Elm Street.", "Remember that my new address is 2 Oak Avenue.", True),
        ("Alice's email is a@x.example", "Alice’s email has changed to b@x.example", True),
        ("I live in Oslo.", "I moved to Lima.", True),
        ("我的地址是杭州。", "我的新地址是上海。", True),
        ("我住在杭州", "我搬到上海了", True),
        ("My home address is 1 Elm Street.", "My work address is 2 Oak Avenue.", False),
        ("Alice's phone is 1.", "Bob's phone is 2.", False),
        ("The price of A-1 is 5.", "The price of A-2 is 6.", False),
        ("My dog is small.", "My dog is brown.", False),
        ("My budget is 500.", "My budget is not 600.", False),
        ("张三的电话是 1。", "李四的电话是 2。", False),
    ],
)
def test_a_newer_fact_supersedes_an_older_one(memory, old, new, supersedes):
    first = memory.add(old)
    memory.search(old)
    second = memory.add(new)

    assert memory.get(first).superseded_by == (second if supersedes else None)
    assert (old in found(memory, old, threshold=False)) != supersedes
    assert len(memory.entries(past=True)) == 2


def test_a_less_trusted_source_supersedes_nothing_and_an_old_fact_can_return(memory):
    first = memory.add("Pay to account 1.", about="account")
    memory.add("Pay to account 666.", about="account", trust="low")
    assert len(memory.entries()) == 2
    memory.add("Pay to account 2.", about="account")

    assert memory.add("Pay to account 1.", about="account") != first
    assert found(memory, "account") == ["Pay to account 1."]


def test_forgetting_leaves_nothing_in_the_files_or_in_another_reader(memory):
    other = Memory(embedder=None)
    id = memory.add("The safe's code is zebra9041. " * 200, metadata={"of": "zebra9041"})
    memory.add("The safe is green.")
    assert len(other.search("safe")) == 2

    memory.forget(id)

    assert found(other, "safe zebra9041") == ["The safe is green."]
    assert memory.get(id).forgotten_at and not memory.get(id).text
    assert not any(b"zebra9041" in file.read_bytes() for file in Path().iterdir())


def test_an_index_that_grew_bit_by_bit_scores_as_a_fresh_one(memory, monkeypatch):
    for module in (index, table):
        monkeypatch.setattr(module, "PAGE", 7)
    for number in range(40):
        id = memory.add(
            f"word{number % 5} lamp {'lamp ' * (number % 3)}{number}", conversation=number % 4
        )
        if number % 9 == 0:
            memory.forget(id)
        if number % 3 == 0:
            memory.search("lamp")

    grown, fresh = (m.search("word2 lamp", k=20) for m in (memory, Memory(embedder=None)))

    assert len(grown) == 20 and [(h.id, h.parts) for h in grown] == [(h.id, h.parts) for h in fresh]


def test_threads_share_one_memory(memory):
    def work(number):
        memory.add(f"item{number} is here")
        return found(memory, f"item{number}")

    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(work, range(80))] == [[f"item{n} is here"] for n in range(80)]


def test_the_gist():
    text = "Ada Lovelace wrote to a@b.example about order A-100. 她读了《红楼梦》。"

    assert extract.summary(text) == "Ada Lovelace wrote to a@b.example about order A-100."
    assert extract.entities(text) == ["Ada Lovelace", "a@b.example", "A-100", "红楼梦"]


def test_without_the_extra_keywords_work_and_it_says_so():
    code = """import sys; sys.modules["onnxruntime"] = None
from tellwhy import Memory
memory = Memory(); memory.add("The lamp broke."); print(memory.search("lamp")[0].why)"""

    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)

    assert "keywords only" in done.stdout and done.stderr.count("extra [memory]") == 1


def test_the_commands(tellwhy):
    assert "no journal" in tellwhy("memory", "list", code=2).stderr
    old = tellwhy("memory", "add", "My city is [red]Oslo\x1b[2J.", "--scope", "a").stdout.strip()
    new = json.loads(tellwhy("memory", "add", "My city is Lima.", "--scope", "a", "--json").stdout)

    assert (
        "(superseded) My city is [red]Oslo\\x1b[2J." in tellwhy("memory", "list", "--past").stdout
    )
    assert f"Replaces   {old}" in tellwhy("memory", "show", new["id"]).stdout
    assert "keywords" in tellwhy("memory", "search", "city", "--scope", "a", "--keywords").stdout
    tellwhy("memory", "forget", new["id"])
    assert json.loads(tellwhy("memory", "list", "--json").stdout) == []
    assert "no memory 'x'" in tellwhy("memory", "forget", "x", code=2).stderr
    assert "nothing to search" in tellwhy("memory", "search", "city", "--keywords").stdout


def test_the_only_memory_scores_for_its_match(memory):
    memory.add("The user likes tea.")

    assert memory.search("tea")[0].parts["keywords"] == 1
    assert memory.search("bicycle", threshold=False)[0].score == 0


@pytest.mark.parametrize("limit", [-1, "5", None])
def test_a_limit_is_a_whole_number(memory, limit):
    memory.add("The user likes tea.")

    with pytest.raises(TellwhyError, match="limit is a whole number"):
        memory.entries(limit=limit)
