"""The journal on whichever PostgreSQL a user has: stock or with pgvector, and as any role."""

from datetime import timedelta

import numpy as np
import psycopg
import pytest
from support.journal import column, sql
from support.shop import scripted
from support.showcase import fill
from test_formats import unpacked

from tellwhy import Journal, Memory, TellwhyError
from tellwhy.memory import model_cache
from tellwhy.memory.embedder import Embedder

TEXTS = ["The kettle leaks.", "Lunch is at noon.", "Bees make honey.", "The lamp is broken."]


class Letters(Embedder):
    """An embedder that needs no download: a text's vector counts its letters."""

    size = 26
    baseline = (0.3, 0.1)

    def __init__(self, name):
        self.name = name

    def embed(self, texts):
        counts = [[text.lower().count(chr(97 + at)) for at in range(self.size)] for text in texts]
        return [np.float32(one / np.linalg.norm(one)) if any(one) else None for one in counts]


@pytest.fixture(autouse=True)
def letters(monkeypatch):
    monkeypatch.setattr(model_cache, "embedder", lambda name: name and Letters(name))


def vector_type(url):
    return sql("SELECT DISTINCT pg_typeof(vector)::text FROM memories", db=url)[0][0]


def remember(db, embedder="letters"):
    for text in [*TEXTS, "1234"]:
        Memory(db, embedder=embedder).add(text)


def meanings(db):
    hits = Memory(db, embedder="letters", reranker=None).search("teakettles", threshold=False)
    return {hit.text: hit.parts.get("meaning", 0) for hit in hits}


def check_memory(url, way):
    """Memories that came to the server that way are found as they are on SQLite."""
    remember("tellwhy.db")
    if way == "migrated":
        assert Journal("tellwhy.db").migrate(url).ok
    else:
        remember(url, "letters" if way == "added" else "another")

    expected = meanings("tellwhy.db")
    assert next(iter(expected)) == TEXTS[0] and expected[TEXTS[0]] > 0
    for _ in range(2):  # the second reads what the first may have embedded anew
        assert meanings(url) == pytest.approx(expected, abs=0.011)
    assert Journal(url).verify().ok


ways = pytest.mark.parametrize("way", ["added", "migrated", "embedded anew"])


@ways
def test_memory_works_where_the_role_has_no_pgvector(postgres, way):
    url = postgres.database(owner="ordinary")

    check_memory(url, way)

    assert vector_type(url) == "bytea"


@ways
def test_memory_uses_pgvector_once_a_superuser_has_created_it(postgres, pgvector, way):
    url = postgres.database(owner="ordinary")
    sql("CREATE EXTENSION vector", db=url.replace("ordinary", "admin"))

    check_memory(url, way)

    assert vector_type(url) == "halfvec"


def test_a_pgvector_without_halfvec_is_not_used(postgres, pgvector):
    url = postgres.database()
    sql("CREATE EXTENSION vector; ALTER TYPE halfvec RENAME TO not_before_0_7", db=url)

    check_memory(url, "added")

    assert vector_type(url) == "bytea"


def test_a_journal_stays_as_it_is_when_pgvector_comes_later(postgres, pgvector):
    url = postgres.database(owner="ordinary")
    scripted("80", db=url).run("Go")
    sql("CREATE EXTENSION vector", db=url.replace("ordinary", "admin"))

    check_memory(url, "added")

    assert vector_type(url) == "bytea"


def test_an_ordinary_role_can_run_query_erase_prune_and_verify(postgres, tellwhy, monkeypatch):
    monkeypatch.setenv("TELLWHY_DB", postgres.database(owner="ordinary"))
    runs, journal = fill(), Journal()

    assert "waiting" in tellwhy("sql", "SELECT status FROM runs").stdout
    assert journal.erase(runs["invented"].id)["purged"]
    assert runs["team"].id in journal.prune(timedelta(0), keep=0)["dropped"]
    assert journal.verify().ok and column("SHOW is_superuser") == ["off"]


def test_an_erasure_is_not_called_purged_while_another_role_can_still_see_it(postgres):
    url = postgres.database(owner="ordinary")
    run = scripted("80", db=url).run("Go")

    with psycopg.connect(url.replace("ordinary", "admin"), autocommit=True) as auditor:
        auditor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")

        assert not Journal(url).erase(run.id)["purged"]


def test_a_role_that_may_not_make_tables_is_told_so(postgres):
    url = postgres.database().replace("//tellwhy:", "//ordinary:")

    with pytest.raises(TellwhyError, match="permission denied for schema public"):
        scripted("80", db=url).run("Go")


def test_an_older_server_is_refused_and_left_empty(postgres, monkeypatch):
    url = postgres.database()
    monkeypatch.setattr(psycopg.ConnectionInfo, "server_version", 14_0012)

    with pytest.raises(TellwhyError, match="runs PostgreSQL 14, and tellwhy needs 15 or newer"):
        scripted("80", db=url).run("Go")

    assert sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'", db=url) == []


def test_the_planners_statistics_keep_no_sample_of_what_was_erased(postgres):
    url, names = postgres.database(), ["zebra", "walrus", "quokka"]
    agent = scripted("Noted.", db=url, mask=True, memory=Memory(url, embedder="letters"))
    for name in names:
        agent.run(f"Remember that I am {name}@example.com.", conversation=name)
        scripted("Hi.", db=url).run("Hi", user={"id": name})
    erasable = {
        "salt": "SELECT encode(salt, 'hex') FROM events",
        "original": "SELECT encode(sealed, 'hex') FROM vault",
        "memory": "SELECT content_hash FROM memories",
        "conversation": "SELECT digest FROM conversation_keys",
    }
    values = {kind: [row[0] for row in sql(query, db=url)] for kind, query in erasable.items()}
    values["user"] = names
    sql("ANALYZE", db=url)

    Journal(url).erase(*(run.id for run in Journal(url).runs()))

    samples = str(sql("SELECT s::text FROM pg_stats s WHERE schemaname = 'public'", db=url))
    assert all(values.values()) and "run_started" in samples
    assert [kind for kind, each in values.items() if any(one in samples for one in each)] == []


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_an_upgrade_deletes_the_samples_that_format_1_let_the_planner_take(database):
    unpacked(1, database)
    sql("ANALYZE")
    sampled = "SELECT attname FROM pg_stats WHERE attname IN ('salt', 'sealed', 'content_hash')"
    assert sorted(column(sampled)) == ["content_hash", "salt", "sealed"]

    assert Journal().verify().ok and column(sampled) == []
