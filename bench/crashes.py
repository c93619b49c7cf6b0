"""Disturb a run, resume it, and check that nothing was repeated, lost or damaged.

The run reads, pays, mails, waits for approval, is blocked, is denied and falls back. Its tools
write to a ledger outside the journal. Every attempt is a process of its own, forked for speed.

The faults: `kill` is SIGKILL. `read` reads the journal's files, after which another process opens
and closes it. `fork` forks a child that uses the journal and ends. `daemon` forks, and the parent
ends. `freeze` stops the process, and `lock` locks the journal, each until the lease has lapsed
and another process has tried to resume the run.
"""

import argparse
import atexit
import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tellwhy import Agent, Journal, RunHeld, ToolError, tool
from tellwhy.storage import leases
from tellwhy.storage.store import Store
from tellwhy.testing import ScriptedModel, call

FAULTS = ("kill", "read", "fork", "daemon", "freeze", "lock")
LEASE_SECONDS = 0.1  # in place of 10, so that a thousand can lapse
MOMENTS = 80  # about how many a whole run has
POLICY = """
default: allow
rules:
  - {name: large, tool: pay, when: args.amount > 100, then: ask}
  - {name: cap, tool: pay, when: "total('pay.amount') + args.amount > 1000", then: block}
"""
SCRIPT = [
    [call("lookup", order="A"), call("lookup", order="B")],
    call("pay", order="A", amount=80),
    [call("mail", to="ann"), call("lookup", order="C"), call("mail", to="bo")],
    call("pay", order="B", amount=700),  # approved
    call("pay", order="C", amount=300),  # over the cap only if both earlier payments count
    call("pay", order="D", amount=150),  # denied
    call("archive", order="A"),  # fails, and its fallback stands in
    call("mark", order="A"),
    "done",
]
WRITES = ["pay A", "mail ann", "mail bo", "pay B", "shelve A"]
STATUSES = ["ok"] * 7 + ["blocked", "denied", "error", "ok", "ok"]

fault = "kill"
countdown = -1  # of moments until this process meets its fault
supervisor: Any = None  # a socket, over which it asks for the part that comes from outside


def moment() -> None:
    global countdown
    countdown -= 1
    if countdown or fault == "daemon":
        return
    note("faults", fault)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "fork":
        finish(spawn(lambda: has_run() and Journal().approvals()))
    else:
        if fault == "read":
            for file in Path().iterdir():
                with suppress(FileNotFoundError):
                    file.read_bytes()
        supervisor.send(b".")
        supervisor.recv(1)


def become_daemon(use_journal: Callable[[], object]) -> None:
    """Go on in a child, once the parent has closed its journal and ended."""
    note("faults", fault)
    parent, (up, tell) = os.getpid(), os.pipe()
    if os.fork():
        os.read(up, 1)
        atexit._run_exitfuncs()
        os._exit(0)
    use_journal()
    os.write(tell, b".")
    while os.getppid() == parent:
        time.sleep(0.001)


def note(file: str, line: str) -> None:
    with Path(file).open("a") as lines:
        lines.write(f"{line}\n")


def noted(file: str) -> list[str]:
    return Path(file).read_text().splitlines() if Path(file).exists() else []


def effect(file: str, line: str) -> str:
    moment()
    time.sleep(0.001)
    note(file, line)
    time.sleep(0.001)
    moment()
    return line


def build() -> Agent:
    def lookup(order: str) -> str:
        return effect("reads", order)

    def pay(order: str, amount: float, idempotency_key: str) -> str:
        return effect("ledger", f"pay {order}")

    def mail(to: str) -> str:
        return effect("ledger", f"mail {to}")

    def archive(order: str) -> str:
        moment()
        raise ToolError("The archive is full.")

    def shelve(order: str) -> str:
        return effect("ledger", f"shelve {order}")

    def mark(order: str, idempotency_key: str) -> str:
        return effect("keys", idempotency_key)

    tools = [
        tool(lookup, effect="read"),
        tool(pay, reconcile=lambda order: f"pay {order}" in noted("ledger")),
        mail,
        tool(archive, fallback=shelve),
        tool(mark, effect="idempotent"),
    ]
    return Agent(model=ScriptedModel(SCRIPT), tools=tools, policy="policy.yaml")


def watch_commits() -> None:
    append = Store.append

    def watched(store: Store, appends: Any, **options: Any) -> None:
        moment()
        append(store, appends, **options)
        for row in (row for one in appends for row in one.rows):
            note("committed", row.hash.hex())
        moment()

    Store.append = watched


def carry_on() -> None:
    """Start the run or resume it, and answer its questions as an honest person would."""
    global fault
    agent, journal = build(), Journal()
    run = agent.resume("last") if has_run() else agent.run("Settle A to D.")
    while run.status == "waiting":
        if fault == "daemon":
            become_daemon(partial(agent.resume, run.id))
            fault = "kill"
        asked = run.approval
        if asked and asked.kind == "unknown_outcome":
            line = f"{asked.tool} {next(iter(asked.arguments.values()))}"
            journal.resolve(asked.id, happened=line in noted("ledger"), by="operator")
        elif asked:
            answer = journal.deny if asked.arguments["order"] == "D" else journal.approve
            answer(asked.id, by="operator")
        run = agent.resume(run.id)


def compete() -> None:
    """Resume the run once its lease has lapsed, as a recovery sweep does."""
    time.sleep(2 * LEASE_SECONDS)
    if has_run():
        build().resume("last")


def has_run() -> bool:
    return bool(select("SELECT id FROM runs"))


def select(query: str) -> list[Any]:
    if not Path("tellwhy.db").exists():
        return []
    with closing(sqlite3.connect("tellwhy.db")) as connection:
        if not connection.execute("PRAGMA user_version").fetchone()[0]:
            return []
        return [row[0] for row in connection.execute(query)]


def spawn(work: Callable[[], object]) -> int:
    if child := os.fork():
        return child
    try:
        with suppress(RunHeld):  # another process has the run, and this one rightly stops
            work()
        if fault == "fork":
            atexit._run_exitfuncs()
    except BaseException:
        note("errors", traceback.format_exc())
    finally:
        os._exit(0)


def finish(child: int) -> bool:
    """Wait for a process, and say whether it was killed."""
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def attempt(kind: str = "kill", *, at_moment: int = -1, after_seconds: float | None = None) -> bool:
    """Carry the run on in a new process, and say whether that was killed."""
    ours, theirs = socket.socketpair()

    def work() -> None:
        global fault, countdown, supervisor
        fault, countdown, supervisor = kind, at_moment, theirs
        carry_on()

    child = spawn(work)
    theirs.close()
    if after_seconds is not None:
        time.sleep(after_seconds)
        os.kill(child, signal.SIGKILL)
    with ours, suppress(ConnectionError):  # a process that lost its run may end at any time
        while ours.recv(1):  # until the process has ended, and any that it left behind
            disturb(kind, child)
            ours.send(b".")
    if (killed := finish(child)) and after_seconds is not None:
        note("faults", kind)
    assert not noted("errors"), "\n".join(noted("errors"))
    return killed


def disturb(kind: str, child: int) -> None:
    """Do the part of a fault that comes from outside, while the process waits at its moment."""
    if kind == "read":
        has_run()
        return
    rival = spawn(compete)
    if kind == "freeze":
        os.kill(child, signal.SIGSTOP)
        # Frozen inside a commit, it holds the rival up until it wakes.
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline and not os.waitid(
            os.P_PID, rival, os.WEXITED | os.WNOHANG | os.WNOWAIT
        ):
            time.sleep(0.01)
        os.kill(child, signal.SIGCONT)
    elif has_run():
        with closing(sqlite3.connect("tellwhy.db", isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(3 * LEASE_SECONDS)
    finish(rival)


def trial(disturbances: Callable[[], object], tally: Counter[str]) -> int:
    """Take one run to its end, check it, and say how many faults it met."""
    with ExitStack() as stack:  # a TemporaryDirectory would be deleted by each child that ends
        stack.callback(shutil.rmtree, folder := tempfile.mkdtemp())
        os.chdir(folder)
        Path("policy.yaml").write_text(POLICY)
        disturbances()
        attempt()
        assert noted("ledger") == WRITES, f"the writes were {noted('ledger')}"
        assert len(set(noted("keys"))) == 1, "the idempotency key changed"
        assert select("SELECT status || ' ' || answer FROM runs") == ["done done"]
        assert select("SELECT status FROM tool_calls ORDER BY call_id") == STATUSES
        assert select("SELECT count(*) FROM decisions") == [len(SCRIPT)], "a step was redone"
        assert select("SELECT count(*) FROM answers WHERE answer IN ('approved', 'denied')") == [2]
        stored = set(select("SELECT lower(hex(hash)) FROM events"))
        assert stored >= {line for line in noted("committed") if len(line) == 64}, "events lost"
        assert not (damage := Journal().verify().damage), damage
        tally.update(select("SELECT answer FROM answers WHERE answer LIKE '%happened'"))
        faults = noted("faults")
        tally.update(faults)
        tally.update(faults=len(faults), runs=1)
        os.chdir("/")
    return len(faults)


def at_every_moment(kinds: list[str], tally: Counter[str]) -> None:
    """Before and after each journal write, and before and after each tool's effect."""
    for kind in kinds:
        number = 1
        while trial(partial(attempt, kind, at_moment=number), tally) and kind != "daemon":
            number += 1


def at_random(kinds: list[str], faults: int, seed: int, tally: Counter[str]) -> None:
    """Several in a run. A kill comes at any instruction: in commits and in recovery too."""
    chance, began = random.Random(seed), time.monotonic()
    trial(lambda: None, Counter())
    length = time.monotonic() - began

    def until_through() -> None:
        for _ in range(8):
            if (kind := chance.choice(kinds)) != "kill":
                attempt(kind, at_moment=chance.randint(1, MOMENTS // len(noted("ledger") or "-")))
            else:
                attempt(after_seconds=chance.uniform(0.1, 0.6) * length)
            if select("SELECT id FROM runs WHERE status = 'done'"):
                return

    while tally["faults"] < faults:
        trial(until_through, tally)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-moment", action="store_true", help="instead of at random")
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=FAULTS, help="these faults")
    parser.add_argument("--faults", type=int, default=1000, help="how many at random")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    os.environ.pop("TELLWHY_DB", None)
    os.environ.pop("TELLWHY_NOTIFY", None)

    leases.LEASE_SECONDS = LEASE_SECONDS
    watch_commits()
    tally: Counter[str] = Counter()
    if options.every_moment:
        at_every_moment(options.only, tally)
    else:
        at_random(options.only, options.faults, options.seed, tally)
    json.dump(tally, sys.stdout)
    print("\nNo write was repeated, no event was lost, and every journal verified.")


if __name__ == "__main__":
    main()
