"""The record stays whole, and a write is made once, whatever else the machine is doing."""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest
from support.governed import APP, ASK_LARGE, app, governed, ledger, refund
from support.journal import column, sql
from support.processes import until
from support.shop import scripted

from tellwhy import Journal, RunHeld, TellwhyError, tool
from tellwhy.storage import leases, liveness, wakeups
from tellwhy.storage.db import database as databases
from tellwhy.storage.db import sqlite
from tellwhy.testing import call

LARGE = call("refund", order_id="A-100", amount=900)
SMALL = call("refund", order_id="A-100", amount=5)
PAYS_LATE = APP.replace(
    "    with open",
    '    Path("began").touch()\n    while Path("hold").exists():\n        time.sleep(0.01)\n'
    "    with open",
)

forking = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@tool(effect="read")
def search() -> int:
    return sum(len(file.read_bytes()) for file in Path().iterdir())


def elsewhere(code):
    """Run Python in another process, and give what it prints."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert not done.returncode, done.stderr
    return done.stdout.strip()


def seen_elsewhere(query):
    return elsewhere(
        f"import sqlite3; c = sqlite3.connect('tellwhy.db'); "
        f"print(c.execute({query!r}).fetchone()[0]); c.close()"
    )


def test_a_tool_that_reads_the_journals_files_loses_no_later_run():
    agent = scripted(call("search"), SMALL, "Paid.", tools=[search, refund])

    for runs in range(1, 4):
        agent.run("Go")
        assert seen_elsewhere("SELECT count(*) FROM runs WHERE status = 'done'") == str(runs)

    assert Path("tellwhy.db-wal").exists() and Journal().verify().ok


def test_reading_the_files_in_the_middle_of_a_commit_lets_no_second_writer_in():
    scripted("Hi.").run("Go")
    intruder = (
        "from tellwhy import Journal\n"
        "from tellwhy.storage.db import database; database.PATIENCE = 0\n"
        "try: Journal().feedback('last', good=True, by='ann')\n"
        "except Exception as error: print(error)"
    )

    with Journal()._store.transaction():
        search.function()
        assert "database is locked" in elsewhere(intruder)

    assert elsewhere(intruder) == "" and Journal().verify().ok


def test_a_process_that_ends_leaves_one_whole_file(tellwhy):
    tellwhy("run", app(""), "Go")

    assert [file.name for file in Path().glob("tellwhy.db*")] == ["tellwhy.db"]


def test_a_journal_that_is_let_go_keeps_no_handle_open():
    before = len([*Path("/proc/self/fd").iterdir()])

    for number in range(20):
        store = Journal(f"{number}.db")._store
        store.setting("name", default="value")
        del store

    assert len([*Path("/proc/self/fd").iterdir()]) <= before


@pytest.mark.parametrize("pattern", ["tellwhy.db*", "tellwhy.db", "*-wal", "*-shm"])
def test_once_a_file_of_the_journal_is_deleted_no_further_tool_runs(pattern):
    def tidy() -> None:
        for file in Path().glob(pattern):
            file.unlink()

    with pytest.raises(TellwhyError, match=r"deleted|no journal"):
        scripted(SMALL, call("tidy"), SMALL, "Paid.", tools=[tidy, refund]).run("Go")

    assert len(ledger()) == 1
    if pattern.startswith("*"):  # the database is still there, with all that was committed
        assert seen_elsewhere("SELECT group_concat(status) FROM tool_calls") == "ok,running"


def test_a_sqlite_that_is_too_old_is_named_before_a_file_is_made(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.31.1")
    sqlite._check_library.cache_clear()

    with pytest.raises(TellwhyError, match=r"needs SQLite 3\.35 or newer.* has 3\.31\.1"):
        scripted("Hi.").run("Go")

    assert not Path("tellwhy.db").exists()


def test_a_child_that_outlives_its_parent_keeps_its_runs(database):
    app("")
    daemon = """
import os, sys, time
from app import agent
agent.run("Go")
parent, (up, tell) = os.getpid(), os.pipe()
if os.fork():
    os.read(up, 1)
    sys.exit()
agent.run("Go")
os.write(tell, b".")
while os.getppid() == parent:
    time.sleep(0.01)
agent.run("Go")
os._exit(0)
"""

    elsewhere(daemon)

    assert len(ledger()) == 3 and column("SELECT status FROM runs") == ["done"] * 3


@forking
def test_a_process_forked_while_other_threads_run_an_agent_can_run_it_too(database):
    agent, stop = scripted(SMALL, "Paid.", tools=[refund], mask=True), threading.Event()
    agent.run("Go")

    def keep_running():
        while not stop.is_set():
            agent.run("Go")

    threads = [threading.Thread(target=keep_running) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(target=agent.run, args=("Child",))
            child.start()
            child.join(30)
            child.kill()
            assert child.exitcode == 0
    finally:
        stop.set()
        for thread in threads:
            thread.join()

    assert column("SELECT status FROM runs WHERE prompt = 'Child'") == ["done"] * 10
    assert column("SELECT status FROM runs") == ["done"] * len(ledger()) and Journal().verify().ok


@contextmanager
def locked():
    """As another program does that holds the journal."""
    if url := os.environ.get("TELLWHY_DB"):
        with psycopg.connect(url) as connection:
            connection.execute("LOCK events, leases, settings")
            yield
    else:
        with closing(sqlite3.connect("tellwhy.db", isolation_level=None, timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


async def while_locked(work):
    """Only this loop ends the lock, so work that blocks the loop never finishes."""
    with locked():
        task = asyncio.ensure_future(work)
        for _ in range(30):
            await asyncio.sleep(0.01)
        assert not task.done()
    return await task


async def streamed(agent):
    stream = agent.stream("Go")
    async for _ in stream:
        pass
    return stream.run


@pytest.mark.parametrize(
    "work",
    [
        lambda agent, _: agent.arun("Go"),
        lambda agent, _: agent.arun("Go", conversation="c"),
        lambda agent, _: scripted("Hi.", mask=True).arun("Go"),
        lambda agent, _: streamed(agent),
        lambda agent, waiting: agent.aresume(waiting.id),
    ],
)
def test_a_locked_journal_leaves_the_callers_event_loop_free(database, work):
    agent = governed(ASK_LARGE, LARGE)
    waiting = agent.run("Go")
    Journal().approve(waiting.approval.id, by="finance")

    run = asyncio.run(while_locked(work(agent, waiting)))

    assert run.status in ("waiting", "done") and Journal().verify().ok
    assert not sql("SELECT * FROM leases")


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_lock_that_begins_in_the_middle_of_a_run_costs_it_no_event(database, cancelled):
    async def main():
        began, go = asyncio.Event(), asyncio.Event()

        async def look(n: int) -> int:
            began.set()
            await go.wait()
            await asyncio.sleep(n / 100)
            if cancelled and n == 3:  # the last to end
                asyncio.get_running_loop().call_later(0.1, task.cancel)
            return n

        reads = [call("look", n=n) for n in range(4)]
        agent = scripted(reads, SMALL, "Paid.", tools=[tool(look, effect="read"), refund])
        task = asyncio.create_task(agent.arun("Go"))
        await began.wait()
        go.set()
        await while_locked(asyncio.wait([task]))

    asyncio.run(main())

    assert column("SELECT status FROM runs") == ["cancelled" if cancelled else "done"]
    assert len(ledger()) == (0 if cancelled else 1) and Journal().verify().ok
    assert column("SELECT status FROM tool_calls WHERE tool = 'look'") == ["ok"] * 4
    assert not sql("SELECT * FROM leases")


def test_a_lease_that_could_not_be_given_up_is_given_up_later(monkeypatch):
    monkeypatch.setattr(databases, "PATIENCE", 0)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.05)
    store = Journal()._store
    lease = store.claim(scripted("Hi.").run("Go").id)

    with locked():
        store.release(lease)
        assert sql("SELECT * FROM leases")

    until(lambda: not sql("SELECT * FROM leases"))


@contextmanager
def about_to_pay(code=PAYS_LATE):
    """A process inside its refund, which pays once the file `hold` is gone."""
    Path("hold").touch()
    target = app("")
    Path("app.py").write_text(code)
    process = subprocess.Popen([sys.executable, "-m", "tellwhy", "run", target, "Go"])
    try:
        until(Path("began").exists)
        yield process
    finally:
        process.kill()
        process.wait()


def reconciling():
    return scripted(LARGE, "done", tools=[tool(refund, reconcile=lambda: bool(ledger()))])


def test_a_holder_that_is_running_keeps_its_run_however_late_its_renewal(database):
    never_renews = (
        f"from tellwhy.storage import leases\nleases.HEARTBEAT_SECONDS = 999\n{PAYS_LATE}"
    )
    with about_to_pay(never_renews) as process:
        sql("UPDATE leases SET expires = expires - 86400")  # as after a jump of the clock

        with pytest.raises(RunHeld, match=f"held by process {process.pid}"):
            reconciling().resume("last")

        Path("hold").unlink()
        assert process.wait(60) == 0

    assert len(ledger()) == 1 and column("SELECT status FROM tool_calls") == ["ok"]


@pytest.mark.parametrize("then", [signal.SIGCONT, signal.SIGKILL])
def test_not_happened_is_believed_only_once_a_frozen_holder_is_gone(database, then):
    with about_to_pay() as process:
        with locked():  # so that it is not frozen inside a commit
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
        sql("UPDATE leases SET expires = expires - ?", leases.LEASE_SECONDS + 1)

        for _ in range(2):
            unknown = reconciling().resume("last").approval
        assert unknown.kind == "unknown_outcome" and not ledger()
        with pytest.raises(TellwhyError, match="may still make the call"):
            Journal().resolve(unknown.id, happened=False, by="ops")

        process.send_signal(then)
        Path("hold").unlink()
        process.wait(60)

    assert reconciling().resume("last").status == "done" and len(ledger()) == 1


def test_a_holder_on_another_machine_lapses_but_is_not_known_to_be_gone():
    far = f"from tellwhy.storage import liveness\nliveness._namespace = lambda: 'far'\n{PAYS_LATE}"
    with about_to_pay(far):
        pass

    with pytest.raises(RunHeld, match="try again in"):
        reconciling().resume("last")
    sql("UPDATE leases SET expires = expires - ?", leases.LEASE_SECONDS + 1)

    assert reconciling().resume("last").approval.kind == "unknown_outcome" and not ledger()


def test_a_later_process_with_a_dead_holders_id_does_not_hold_its_run():
    name, started, *rest = liveness.this_process().split("\n")

    assert liveness.state_of("\n".join([name, started, *rest])) == "running"
    assert liveness.state_of("\n".join([name, str(int(started) - 1), *rest])) == "gone"
    assert liveness.state_of("\n".join([name, *rest])) == "unknown"  # as format 1 has it


def test_a_jump_of_this_machines_clock_does_not_move_the_servers(postgres, monkeypatch):
    store, true = Journal(postgres.database())._store, time.time
    store.setting("name", default="value")
    monkeypatch.setattr(time, "time", lambda: true() + 3600)

    with store.transaction() as connection:
        assert connection.now() == pytest.approx(true(), abs=600)


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
@pytest.mark.parametrize("skew", [3600, -3600])
def test_a_lease_and_a_wakeup_are_read_by_the_servers_clock(database, monkeypatch, skew):
    run, store, true = scripted("Hi.").run("Go"), Journal()._store, time.time
    for id, left in ((run.id, 600), ("lapsed", -600)):
        sql("INSERT INTO leases VALUES (?, 't', ?, ?, NULL)", id, "far\n1\nfar\n1", true() + left)
    assert store.is_held(run.id)
    with store.transaction() as connection:
        wakeups.add(connection, run.id, "queue")

    monkeypatch.setattr(time, "time", lambda: true() + skew)

    assert store.is_held(run.id) and not store.is_held("lapsed")
    wakeups.mark_notified(store, wakeups.due(store, "queue"))
    assert not wakeups.due(store, "queue")
    assert column("SELECT due FROM wakeups") == [pytest.approx(true(), abs=600)]
