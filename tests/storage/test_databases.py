"""What SQLite and PostgreSQL must do alike. Other suites also run on both, through `database`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psycopg
import pytest
from support.journal import column, sql
from support.processes import until
from support.servers import PASSWORD, Postgres, free_port
from support.shop import lookup_order, scripted
from support.showcase import fill

from tellwhy import Journal, Memory, TellwhyError
from tellwhy.storage.db import migrations, postgres_reconnect
from tellwhy.storage.db.location import locate
from tellwhy.testing import call

AWKWARD = 'NUL \0, half \ud83d, C:\\udir\\u0000 "x" \\\\ \'; -- %s ? :name 中文 😀'
LOOKUP = call("lookup_order", order_id="A-100")
on_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)


def echo(value: object) -> object:
    return value


def rich_journal():
    Memory(embedder=None).add("Refunds of lamps go to the card.")
    awkward = call("echo", value={AWKWARD: [AWKWARD, 1e-7, True]}, _why={"reason": AWKWARD})
    script = [awkward, call("no\0such \ud800", a=1), AWKWARD]
    settings = {"tools": [echo], "memory": Memory(embedder=None), "mask": True}
    scripted(*script, **settings).run(f"Lamps for a@example.com {AWKWARD}", conversation="c")
    return fill()


def everything(tellwhy, db):
    def shown(*arguments, **options):
        return json.loads(tellwhy(*arguments, "--db", db, "--json", **options).stdout)

    views = {view: sql(f"SELECT * FROM {view}", db=db) for view in set(migrations.names("VIEW"))}
    return {
        **{view: sorted(map(alike, rows), key=repr) for view, rows in views.items()},
        "stats": alike(shown("stats")),
        "listed": shown("runs"),
        "approvals": shown("approvals"),
        "memories": shown("memory", "list"),
        "check": shown("check", code=1),
    }


def alike(value):
    if isinstance(value, dict):
        return {key: alike(one) for key, one in value.items()}
    if isinstance(value, list):
        return sorted(map(alike, value), key=repr)
    if isinstance(value, tuple):
        return tuple(map(alike, value))
    return round(float(value), 9) if type(value) in (int, float) else value


def test_a_migrated_journal_reads_the_same_keeps_its_receipt_and_goes_on(tellwhy, postgres):
    waiting, url = rich_journal()["waiting"], postgres.database()
    receipt = Journal().receipt()

    said = tellwhy("migrate", url)

    assert "Copied 7 runs" in said.stdout and PASSWORD not in said.stdout + said.stderr
    assert everything(tellwhy, url) == everything(tellwhy, "tellwhy.db")
    assert Journal(url).verify(against=receipt).ok
    Journal(url).approve(waiting.approval.id, by="finance")
    assert Memory(url, embedder=None).add("A new one.") and Journal(url).verify().ok
    assert "already holds runs" in tellwhy("migrate", url, code=2).stderr


def test_a_damaged_journal_is_not_migrated(tellwhy, postgres):
    scripted(LOOKUP, "80").run("Go")
    sql("UPDATE events SET body = '{}' WHERE seq = 3")

    assert "Nothing was copied" in tellwhy("migrate", postgres.database(), code=2).stderr


def test_any_text_is_given_back(database):
    run = scripted(call("echo", value=AWKWARD), AWKWARD, tools=[echo]).run(AWKWARD)

    assert Journal().run(run.id).answer == AWKWARD and Journal().verify().ok
    assert json.loads(column("SELECT arguments FROM tool_calls")[0]) == {"value": AWKWARD}


def test_erasing_and_pruning_keep_the_chain(database):
    runs, journal = rich_journal(), Journal()

    assert journal.erase(conversation="c")["purged"]
    assert runs["team"].id in journal.prune(timedelta(0), keep=0)["dropped"]

    assert journal.verify().ok and not sql("SELECT * FROM vault")
    assert not [body for body in column("SELECT body FROM events") if "Lamps for" in (body or "")]


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE events SET body = replace(body, 'A-100', 'A-200') WHERE kind = 'call'",
        "DELETE FROM events WHERE seq = 3",
        "DROP VIEW flight_events",
        "DROP INDEX turns",
    ],
)
def test_verify_sees_a_change(database, change):
    scripted(LOOKUP, "80").run("Go")
    sql(change)

    assert not Journal().verify().ok


@on_postgres
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("DROP VIEW feedback; CREATE VIEW feedback AS SELECT 1 AS good", "view feedback"),
        ("DROP VIEW decisions; CREATE VIEW decisions AS SELECT 1 AS step", "view decisions"),
        ("CREATE RULE quiet AS ON INSERT TO events DO INSTEAD NOTHING", "rule quiet"),
        ("ALTER TABLE events ENABLE ROW LEVEL SECURITY", "row policy of events"),
        (
            "CREATE OR REPLACE FUNCTION tellwhy_text(document text, path text[]) RETURNS text"
            " IMMUTABLE RETURN 'allow'",
            "function tellwhy_text",
        ),
    ],
)
def test_verify_sees_a_definition_that_would_mislead(database, change, named):
    scripted(LOOKUP, "80").run("Go")
    sql(change)

    assert named in Journal().verify().damage[0].message


def test_sql_only_reads(database, tellwhy):
    scripted(LOOKUP, "80").run("Go")
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"

    rows = tellwhy("sql", "SELECT tool, step FROM tool_calls WHERE tool LIKE 'l%';", "--json")

    assert json.loads(rows.stdout) == [{"tool": "lookup_order", "step": 1}]
    assert "read-only" in tellwhy("sql", "DELETE FROM events", code=2).stderr
    assert "vault" in tellwhy("sql", "SELECT * FROM (SELECT * FROM settings) s", code=2).stderr
    assert "stopped after" in tellwhy("sql", endless, "--timeout", "0.2", code=2).stderr
    tellwhy("sql", "SELECT 1; COMMIT; DELETE FROM events", code=2)
    tellwhy("sql", "SELECT set_config('transaction_read_only', 'off', false)", code=2)
    assert Journal().run("last").answer == "80"


def test_many_may_make_the_journal_at_once(database):
    with ThreadPoolExecutor(6) as pool:
        ids = [*pool.map(lambda n: Memory(embedder=None).add(f"Note {n}"), range(6))]

    assert sorted(column("SELECT revision FROM memories")) == [1, 2, 3, 4, 5, 6] and all(ids)


@on_postgres
def test_a_database_that_is_not_ours_or_is_newer_is_left_alone(database):
    sql("CREATE TABLE events (party text)")
    with pytest.raises(TellwhyError, match="not a tellwhy journal"):
        scripted("80").run("Go")
    assert column("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == ["events"]

    sql("DROP TABLE events")
    scripted("80").run("Go")
    sql("UPDATE tellwhy_format SET version = version + 1")
    with pytest.raises(TellwhyError, match="newer tellwhy"):
        Journal().run("last")


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("postgresql://tellwhy:wr0ng-word@{up}/postgres", "password authentication failed"),
        ("postgres://tellwhy:{password}@{up}/nowhere", "createdb"),
        ("postgresql://tellwhy@{up}/postgres?password={password}", "no journal"),
        ("postgresql://tellwhy:wr0ng-word@{down}/postgres", "Cannot reach"),
        ("postgresql://tellwhy:wr0ng@word@{down}/postgres", "%40"),
        ("postgresql://tellwhy:wr0ng/word@{down}/postgres", "%2F"),
        ("postgresql://tellwhy:wr0ng%word@{down}/postgres", "percent-encoded"),
        ("mysql://tellwhy:wr0ng-word@{down}/postgres", "postgresql://"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(postgres, monkeypatch, caplog, url, said):
    monkeypatch.setattr(postgres_reconnect, "FIRST_PATIENCE", 0.3)
    places = {"up": f"127.0.0.1:{postgres.port}", "down": f"127.0.0.1:{free_port()}"}

    with pytest.raises(TellwhyError, match=said) as caught:
        Journal(url.format(password=PASSWORD, **places)).run("last")

    told = f"{caught.value} {caught.value.__cause__} {caplog.text}"
    assert "wr0ng" not in told and PASSWORD not in told


@on_postgres
def test_a_password_in_a_url_is_not_recorded(database):
    def settings() -> list:
        return [os.environ["TELLWHY_DB"], "redis://:other@cache"]

    scripted(call("settings"), "Seen.", tools=[settings]).run("Go")

    recorded = " ".join(column("SELECT body FROM events"))
    assert "postgresql://tellwhy:[KEY_" in recorded and "other" not in recorded
    assert PASSWORD not in recorded + repr(Journal()) + repr(locate(None))


@on_postgres
@pytest.mark.parametrize("arrives", [True, False])
def test_a_commit_whose_answer_is_lost_is_made_once(database, monkeypatch, arrives):
    scripted("80").run("Make the tables")
    send, commits = postgres_reconnect._rows, []

    def unreliably(raw, statements):
        commits.extend([1] * statements.endswith(b"COMMIT"))
        if not (statements.endswith(b"COMMIT") and len(commits) % 2):
            return send(raw, statements)
        if arrives:
            send(raw, statements)
            commits.append(1)  # it is not sent again
        raw.close()
        raise psycopg.OperationalError("The connection was lost.")

    monkeypatch.setattr(postgres_reconnect, "_rows", unreliably)
    run = scripted(LOOKUP, "80").run("Go")

    assert run.answer == "80" and len(commits) >= 8 and Journal().verify().ok
    assert column("SELECT times FROM tallies WHERE hour = '' AND measure = 'call'") == [1]


def test_a_run_waits_for_a_server_that_is_down(postgres, caplog):
    with Postgres() as server, ThreadPoolExecutor(1) as pool:

        def crash() -> str:
            server.stop()
            Path("crashed").touch()
            return "crashed"

        agent = scripted(call("crash"), LOOKUP, "80", tools=[crash, lookup_order], db=server.url())
        running = pool.submit(agent.run, "Go")
        until(lambda: "Waiting up to" in caplog.text or running.done())
        assert not running.done(), running.result()
        server.start()

        assert running.result().answer == "80" and Journal(server.url()).verify().ok
