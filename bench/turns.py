"""What a turn costs late in a long conversation, what a `limit` costs, and whether it holds.

Arguments pick the parts: turns, limit or race.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tellwhy import Agent, Journal, tool
from tellwhy.events.messages import kept
from tellwhy.events.model_protocol import Reply
from tellwhy.gate import conversation
from tellwhy.gate.gate import Gate
from tellwhy.storage.limits import Ledger
from tellwhy.testing import ScriptedModel, call
from tests.support import servers

RULES = """
default: allow
history: conversation
let:
  order: latest('order_id', args.order_id)
rules:
  - {tool: refund, when: "order == null || order.status != 'delivered'", then: block}
  - {tool: refund, when: args.amount > order.total, then: block}
  - {tool: refund, when: "called('refund', {'order_id': args.order_id})", then: block}
  - {tool: refund, when: "!came_from(args.email, 'lookup')", then: block}
  - {tool: refund, when: "total('refund.amount') > 1e9 || count('refund') > 1e9", then: block}
  - {tool: refund, when: "!user_said.startsWith('Yes') || agent_said == ''", then: block}
  - {tool: refund, when: "source.amount == 'none'", then: block}
"""
DAILY = """
default: allow
rules:
  - name: daily
    tool: pay
    limit: {sum: args.amount, per: user.id, within: 24h, max: MAX}
    then: block
"""
EARLY, LATE, MEASURED = 200, 2_000, 40


@tool(effect="read")
async def lookup(order_id: str) -> dict:
    email = f"{order_id.lower()}@example.com"
    return {"order_id": order_id, "status": "delivered", "total": 80.5, "email": email}


@tool(effect="read")  # so that no wait for the disk comes between the measurements
async def refund(order_id: str, amount: float, email: str) -> str:
    return "refunded"


@tool(effect="read")
async def pay(amount: float) -> str:
    return "paid"


class Clerk(ScriptedModel):
    """Looks an order up in one turn, and refunds it in the next. Its requests hold the history."""

    def __init__(self) -> None:
        super().__init__([])
        self._rendered = {}  # by id, each with its message so that the id stays its own

    def render(self, request):
        for message in request.messages[-12:]:
            self._rendered.setdefault(id(message), (message, kept(message)))
        known = self._rendered.get
        return {"messages": [(known(id(m)) or (m, kept(m)))[1] for m in request.messages]}

    async def send(self, request, rendered) -> Reply:
        order = f"A-{(request.turn + 1) // 2:05}"
        if request.turn % 2:
            script = [call("lookup", order_id=order), "Shall I refund it?"]
        else:
            email = request.messages[-3].value["email"] if request.step == 1 else ""
            script = [call("refund", order_id=order, amount=80.5, email=email), "It is refunded."]
        return await ScriptedModel(script).send(request, rendered)


@contextmanager
def timing(owner: type, *names: str) -> Iterator[list[float]]:
    """Add up the seconds that are spent in some methods."""
    spent, originals = [0.0], {name: getattr(owner, name) for name in names}

    def timed(method):
        def run(*arguments, **keywords):
            began = time.perf_counter()
            try:
                return method(*arguments, **keywords)
            finally:
                spent[0] += time.perf_counter() - began

        return run

    for name, method in originals.items():
        setattr(owner, name, timed(method))
    try:
        yield spent
    finally:
        for name, method in originals.items():
            setattr(owner, name, method)


def long_conversations(db: Path, mask: bool) -> None:
    """Two conversations take turns, so that a busy machine slows both alike."""
    agent = Agent(model=Clerk(), tools=[lookup, refund], policy=RULES, mask=mask, db=db)
    store, turns = Journal(db)._store, {EARLY: 0, LATE: 0}

    def pair(length: int) -> list[str]:
        turns[length] += 2
        said = [f"Where is A-{turns[length] // 2:05}?", "Yes, please."]
        runs = [agent.run(one, conversation=str(length), user={"id": "u1"}) for one in said]
        assert [one.calls[0].status for one in runs] == ["ok", "ok"], runs[1].why()
        return [run.id for run in runs]

    for length in turns:
        while turns[length] < length - MEASURED:
            pair(length)
    found = {length: [] for length in turns}
    for length in [*turns] * (MEASURED // 2):
        began = time.perf_counter()
        with timing(Gate, "assess", "add_step", "__init__") as policy:
            ids = pair(length)
        took = time.perf_counter() - began
        rows = [row for id in ids for row in store.unverified_rows(id)]
        size = sum(len(row.facts) + len((row.body or "").encode()) for row in rows)
        found[length].append((size / 2, policy[0] / 2 * 1e6, took / 2 * 1e3))
    early, late = ([*map(statistics.median, zip(*found[n], strict=True))] for n in turns)
    names = ("bytes", "the policy's µs", "a whole turn's ms")
    for name, before, after in zip(names, early, late, strict=True):
        print(f"mask={mask}: {name}: {before:,.0f} at {EARLY}, {after:,.0f} at {LATE:,}", end="")
        print(f" ({after / before:.2f} times)")
    conversation._in_memory.clear()
    began = time.perf_counter()
    pair(LATE)
    print(f"mask={mask}: a process that is new to it takes {time.perf_counter() - began:.1f} s")


def full_ledger(name: str, db: object, charges: int = 1_000_000) -> None:
    """Fill one customer's counter, half of it within the day."""
    script = ScriptedModel([call("pay", amount=1), "Paid."])
    agent = Agent(model=script, tools=[pay], policy=DAILY.replace("MAX", "1000000000"), db=db)
    agent.run("Pay 1", user={"id": "u1"})
    store, now = Journal(db)._store, time.time()
    ((counter,),) = map(tuple, store.select("SELECT counter FROM limit_charges"))
    with store.transaction() as connection:
        connection.execute("DELETE FROM limit_charges")
        connection.execute(
            f"""WITH RECURSIVE counted (n) AS (
                SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < {charges})
            INSERT INTO limit_charges
            SELECT '{counter}', {now - 172_801} + n * 172800.0 / {charges},
                '1', CAST(n AS text), 'run' || n, 'call' FROM counted"""
        )
    times = []
    for _ in range(200):
        with timing(Ledger, "__init__", "used", "charge") as ledger, timing(Gate, "assess") as rule:
            run = agent.run("Pay 1", user={"id": "u1"})
        times.append((ledger[0] + rule[0]) * 1e3)
    used = run._state.steps[0].calls[0].intent.limits[0]["used"]
    took = f"{statistics.median(times):.2f} ms (p99 {sorted(times)[-3]:.2f})"
    print(f"{name}: a limit takes {took} with {charges:,} calls on record, {used:,} in its window")


RACER = """
import os, random, sys, time
from tellwhy import Agent
from tellwhy.testing import ScriptedModel, call

def pay(amount: float):
    os.write(os.open("paid", os.O_APPEND | os.O_CREAT | os.O_WRONLY), b"%d\\n" % amount)
    time.sleep(0.005)

print(flush=True)
sys.stdin.readline()
while True:
    script = ScriptedModel([call("pay", amount=random.randint(1, 40)), "Paid."])
    Agent(model=script, tools=[pay], policy=sys.argv[1]).run("Pay", user={"id": "u1"})
"""


def race(name: str, db: object, folder: Path, most: int = 8_000) -> None:
    """Eight processes spend one limit, and one is killed and replaced every so often."""

    def started() -> subprocess.Popen:
        command = [sys.executable, "-c", RACER, DAILY.replace("MAX", str(most))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(
            command, cwd=folder, env=os.environ | {"TELLWHY_DB": str(db)}, **pipes
        )

    def let_go(racer: subprocess.Popen) -> subprocess.Popen:
        racer.stdout.readline()
        racer.stdin.close()
        return racer

    spare = [started() for _ in range(28)]
    for racer in spare:
        racer.stdout.peek()
    racers, pick, kills = [let_go(spare.pop()) for _ in range(8)], random.Random(17), 0
    try:
        while spare:
            time.sleep(pick.uniform(0.1, 0.5))
            racers[at := pick.randrange(8)].kill()
            racers[at].wait()
            racers[at], kills = let_go(spare.pop()), kills + 1
        while Journal(db).stats()["block"] < 200:
            time.sleep(0.5)
    finally:
        for racer in racers + spare:
            racer.kill()
            racer.wait()
    paid = [*map(json.loads, (folder / "paid").read_text().split())]
    (folder / "paid").unlink()
    assert sum(paid) <= most and Journal(db).verify().ok
    print(f"{name}: {sum(paid):,} of {most:,} paid in {len(paid)} calls, with {kills} kills")


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name, servers.Postgres() as postgres:
        folder = Path(name)
        if "turns" in parts:
            for mask in (False, True):
                long_conversations(folder / f"{mask}.db", mask)
        if "limit" in parts:
            full_ledger("SQLite", folder / "limit.db")
            full_ledger("PostgreSQL", postgres.database())
        if "race" in parts:
            race("SQLite", folder / "race.db", folder)
            race("PostgreSQL", postgres.database(), folder)


if __name__ == "__main__":
    main(sys.argv[1:] or ["turns", "limit", "race"])
