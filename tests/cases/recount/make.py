"""Make a journal whose totals format 1 counted twice. Run it with the release on the PYTHONPATH."""

import gzip
import os
import sqlite3
import subprocess
import tempfile
from pathlib import Path

from support import servers

from tellwhy import Agent, Journal
from tellwhy.runner import Runner
from tellwhy.testing import ScriptedModel, call

HERE = Path(__file__).absolute().parent
times_out = [True, True, False, True]


def pay() -> str:
    if times_out.pop(0):
        raise TimeoutError
    return "paid"


def agent(*script):
    return Agent(name="clerk", model=ScriptedModel(script), tools=[pay])


Runner.launching = lambda self: {"folder": "."}  # so that it holds no path of whoever made it
os.chdir(tempfile.mkdtemp())
journal, paying = Journal(), agent(call("pay"), "Paid.")
for happened in (True, False):
    run = paying.run("Pay.")
    journal.resolve(run.approval.id, happened=happened, by="ops")
    paying.resume(run.id)
paying.run("Pay.")  # its outcome stays unknown
failed = agent(call("made_up")).run("Fail, and then answer.")
agent(call("made_up"), "Done.").resume(failed.id)
agent().resume(agent().run("Fail twice.").id)

with sqlite3.connect("tellwhy.db") as connection:
    connection.execute("VACUUM INTO 'copy.db'")
(HERE / "1.db.gz").write_bytes(gzip.compress(Path("copy.db").read_bytes(), mtime=0))
with servers.Postgres() as server:
    journal.migrate(url := server.database())
    dump = subprocess.check_output([server.programs / "pg_dump", "--no-owner", url])
(HERE / "1.sql.gz").write_bytes(gzip.compress(dump, mtime=0))
