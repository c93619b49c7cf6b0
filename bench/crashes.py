"""Kill a run with SIGKILL, resume it, and check that nothing was repeated, lost or damaged.

The run reads, pays, mails, waits for approval, is blocked, is denied and falls back. Its tools
write to a ledger outside the journal. Every attempt is a process of its own, forked for speed.
"""

import argparse
import json
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from tellwhy import Agent, Journal, ToolError, tool
from tellwhy.journal.store import Store
from tellwhy.testing import ScriptedModel, call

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

countdown = -1  # of moments until this process kills itself


def moment() -> None:
    global countdown
    countdown -= 1
    if countdown == 0:
        os.kill(os.getpid(), signal.SIGKILL)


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


def carry_on() -> None:
    """Start the run or resume it, and answer its questions as an honest person would."""
    append = Store.append

    def watched(store: Store, appends: Any, **options: Any) -> None:
        moment()
        append(store, appends, **options)
        for row in (row for one in appends for row in one.rows):
            note("committed", row.hash.hex())
        moment()

    Store.append = watched
    agent, journal = build(), Journal()
    run = agent.resume("last") if select("SELECT id FROM runs") else agent.run("Settle A to D.")
    while run.status == "waiting":
        asked = run.approval
        if asked and asked.kind == "unknown_outcome":
            line = f"{asked.tool} {next(iter(asked.arguments.values()))}"
            journal.resolve(asked.id, happened=line in noted("ledger"), by="operator")
        elif asked:
            answer = journal.deny if asked.arguments["order"] == "D" else journal.approve
            answer(asked.id, by="operator")
        run = agent.resume(run.id)


def select(query: str) -> list[Any]:
    if not Path("tellwhy.db").exists():
        return []
    with closing(sqlite3.connect("tellwhy.db")) as connection:
        if not connection.execute("PRAGMA user_version").fetchone()[0]:
            return []
        return [row[0] for row in connection.execute(query)]


def attempt(*, at_moment: int = -1, after_seconds: float | None = None) -> bool:
    """Whether the process was killed before it was through."""
    global countdown
    if (child := os.fork()) == 0:
        countdown = at_moment
        try:
            carry_on()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if after_seconds is not None:
        time.sleep(after_seconds)
        os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL), "the run raised an error"
    return code != 0


def trial(kills: Callable[[], int], tally: Counter[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("policy.yaml").write_text(POLICY)
        killed = kills()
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
        tally.update(kills=killed, runs=1)
        os.chdir("/")
    return killed


def at_every_moment(tally: Counter[str]) -> None:
    """Before and after each journal write, and before and after each tool's effect."""
    number = 1
    while trial(lambda number=number: attempt(at_moment=number), tally):
        number += 1


def at_random(kills: int, seed: int, tally: Counter[str]) -> None:
    """From outside, at any instruction: in SQLite's commits and in recovery too."""
    chance, began = random.Random(seed), time.monotonic()
    trial(lambda: 0, Counter())
    length = time.monotonic() - began

    def until_through() -> int:
        killed = 0
        while killed < 8 and attempt(after_seconds=chance.uniform(0.1, 0.6) * length):
            killed += 1
        return killed

    while tally["kills"] < kills:
        trial(until_through, tally)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-moment", action="store_true", help="instead of random kills")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    os.environ.pop("TELLWHY_DB", None)
    os.environ.pop("TELLWHY_NOTIFY", None)
    import tellwhy.policy.reading  # noqa: F401  (once, and not in every fork)

    tally: Counter[str] = Counter()
    if options.every_moment:
        at_every_moment(tally)
    else:
        at_random(options.kills, options.seed, tally)
    json.dump(tally, sys.stdout)
    print("\nNo write was repeated, no event was lost, and every journal verified.")


if __name__ == "__main__":
    main()
