"""Make this folder's journals with the released code. tests/test_release.py says how."""

import gzip
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing
from datetime import timedelta
from pathlib import Path

import psycopg
from psycopg.types.numeric import FloatLoader
from support.provider import Provider, chat, failure, function
from support.servers import Postgres
from tellwhy.db.schema import names

from tellwhy import Agent, Journal
from tellwhy.journal import holders, leases
from tellwhy.runner import Runner

HERE = Path(__file__).absolute().parent
REQUEST = "Please refund order A-300, it arrived broken."


def change_the_release():
    """Keep the maker's folder and host out of the journal, and let no example's approval expire."""
    launching = Runner.launching
    Runner.launching = lambda self: launching(self) | {"folder": "."}
    socket.gethostname = lambda: "localhost"
    holders._namespace = lambda: ""
    Agent.__init__.__kwdefaults__["approval_expiry"] = timedelta(days=36_500)
    sys.path.insert(0, "")


def crash():
    from old_shop import agents

    os.environ["OLD_SHOP_CRASH"] = "1"
    agents.crashing.run("Please refund 28 of order A-300.")


def fill(provider):
    """Make every run, and return their ids by name."""
    from old_shop import agents

    from tellwhy.examples import refund

    journal = Journal()
    assert subprocess.run([sys.executable, __file__, "crash"]).returncode == 9
    runs = {"crashed": journal.run("last"), "approved": agents.clerk.run(REQUEST)}
    journal.approve(runs["approved"].approval.id, by="finance", note="The photo shows it.")
    agents.clerk.resume(runs["approved"].id)
    provider.will(
        failure(500, retry_after=0),
        chat(None, function("lookup_order", {"order_id": "A-300"})),
        chat(None, function("refund", {"order_id": "A-300", "amount": 128})),
    )
    runs |= {
        "waiting": agents.clerk.run(REQUEST, user={"id": "u1"}),
        "example": refund.agent.run(REQUEST),
        "masked": agents.masked.run(f"{REQUEST} I am buyer@example.com."),
        "team": agents.lead.run(REQUEST),
        "first_turn": agents.talker.run("What is order A-300?", conversation="teapot"),
        "second_turn": agents.talker.run("订单 A-300 是什么？", conversation="teapot"),
        "workflow_loop": agents.circle.run("Go"),
        "loop_warning": agents.repeater.run("What is order A-300?"),
        "false_claim": agents.boaster.run("Refund order A-400."),
        "invented": agents.inventor.run(REQUEST),
        "compacted": agents.reader.run("Read the handbook."),
        "max_steps": agents.hurried.run(REQUEST),
        "max_seconds": agents.slow.run("Count the stock."),
        "voted": agents.voter.run("I prefer green tea. What is order A-300?"),
        "retried": agents.tracker.run("Where is my parcel?"),
    }
    journal.feedback(runs["invented"].id, good=False, by="support", note="The wrong order.")
    journal.correct(runs["invented"].id, step=1, because="It guessed the order.", by="support")
    time.sleep(leases.LEASE_SECONDS)  # until the crashed run's lease has lapsed
    return {name: run.id for name, run in runs.items()}


def views(connection):
    found = {}
    for view in names("VIEW"):
        cursor = connection.execute(f"SELECT * FROM {view}")
        found[view] = {"columns": [one[0] for one in cursor.description], "rows": cursor.fetchall()}
    return found


def printed(runs, receipt):
    lines = [f"why {id}{flag}" for id in receipt["runs"] for flag in ("", " --json")]
    lines += [f"replay {id}" for id in runs.values()]
    lines += ["check", "check --json", "approvals --json"]
    command = [sys.executable, HERE / "commands.py"]
    return json.loads(subprocess.check_output(command, input=json.dumps(lines).encode()))


def save(name, data):
    (HERE / name).write_bytes(gzip.compress(data, mtime=0))


def make(database):
    """Fill the journal that TELLWHY_DB names, and save it with what the release says of it."""
    url = os.environ["TELLWHY_DB"]
    with Provider() as provider:
        os.environ.update(OPENAI_BASE_URL=f"{provider.url}/v1", OPENAI_API_KEY="sk-test-0123456789")
        os.environ["TELLWHY_MODEL"] = "openai:gpt-5"
        runs = fill(provider)
    if database == "sqlite":
        connection = sqlite3.connect(url)
        connection.execute("VACUUM INTO 'copy.db'")
        save("sqlite.db.gz", Path("copy.db").read_bytes())
        command = [sys.executable, "-m", "tellwhy", "to-test", runs["approved"]]
        subprocess.run([*command, "--out", "generated.py"], check=True)
        for name in ("generated.py", "generated.json"):
            shutil.copy(name, HERE)
    else:
        connection = psycopg.connect(url, autocommit=True)
        connection.adapters.register_loader("numeric", FloatLoader)
        save("postgres.sql.gz", subprocess.check_output(["pg_dump", "--no-owner", url]))
    with closing(connection):
        shown = {"runs": runs, "receipt": Journal().receipt(), "views": views(connection)}
    shown["commands"] = printed(runs, shown["receipt"])
    save(f"{database}.json.gz", json.dumps(shown).encode())


def main():
    with Postgres() as server:
        assert server.has_pgvector
        for database, url in (("sqlite", "tellwhy.db"), ("postgres", server.database())):
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                shutil.copytree(HERE / "old_shop", "old_shop")
                environment = os.environ | {"TELLWHY_DB": url, "TZ": "UTC"}
                subprocess.run([sys.executable, __file__, database], env=environment, check=True)


if __name__ == "__main__":
    change_the_release()
    match sys.argv[1:]:
        case ["crash"]:
            crash()
        case [database]:
            make(database)
        case _:
            main()
