"""The viewer's pages over a journal of 100,000 runs.

A few runs are recorded for real. The rest are copies of them with other orders, users and ids,
which are chained and summed up as any run is.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import httpx2

from tellwhy import Agent, Journal, ToolError, Workflow, tool
from tellwhy.events.event import timestamp
from tellwhy.events.state import RunState
from tellwhy.gate.recorder import new_run_id
from tellwhy.storage import conversation_keys
from tellwhy.storage.append import ImportedRun, Rollup
from tellwhy.storage.hash_chain import START, HashChain, Row, decode_row
from tellwhy.storage.store import Store
from tellwhy.testing import ScriptedModel, call

NUMBER = "7350000"  # in every order's, parcel's and user's id, and replaced in each copy
ORDER, CHAT = f"A-{NUMBER}", f"chat-{NUMBER}"
PAGES = {
    "The list of runs": "/",
    "A search for an id in a result": "/?q=%23sf7350007",
    "A search that finds nothing": "/?q=nowhere",
    "A search for Chinese words that most runs have": "/?q=茶壶",
    "A search for an id, by conversation": "/?q=sf7350007&view=conversations",
    "The list of conversations": "/?view=conversations",
    "A user's runs": "/?user=u7350007",
    "The runs with findings": "/?only=findings",
    "The slowest runs": "/?sort=seconds",
    "Failures": "/failures",
    "A run's page": "/runs/last",
    "Approvals": "/approvals",
    "The overview": "/overview",
    "/metrics": "/metrics",
}


@tool(effect="read")
async def lookup_order(order_id: str) -> dict[str, object]:
    if order_id != ORDER:
        raise ToolError("There is no such order.")
    return {
        "order_id": order_id,
        "status": "delivered",
        "items": [{"name": "紫砂茶壶", "price": 128}, {"name": "desk lamp", "price": 42.5}],
        "address": {"street": "18 Harbour Road", "city": "Hangzhou", "zip": "310000"},
        "payment": {"method": "credit card", "id": f"card_{NUMBER}"},
        "parcel": f"SF{NUMBER}",
        "note": "客户已上传破损照片，等待仓库确认。",
    }


def originals(db: Path) -> list[list[Row]]:
    """Record ten runs: a conversation, single requests, and a workflow whose agent fails."""

    def agent(name: str, order: str) -> Agent:
        script = [call("lookup_order", order_id=order), "It was delivered, and you paid by card."]
        return Agent(name=name, model=ScriptedModel(script), tools=[lookup_order], db=db)

    request, user = f"What did I pay for order {ORDER}, and has it arrived?", {"id": f"u{NUMBER}"}
    for _ in range(4):
        agent("chat", ORDER).run(request, user=user, conversation=CHAT)
        agent("mail", ORDER).run(request, user=user)
    states = {"handle": {"agent": agent("clerk", "B-1"), "next": "done"}, "done": {"end": "Done."}}
    Workflow(name="intake", start="handle", states=states, db=db).run(request)
    store = Journal(db)._store
    return [store.verified_rows(id) for id in store.ids()]


def copies(runs: list[list[Row]], store: Store, number: str) -> Iterator[ImportedRun]:
    key = next(filter(None, (json.loads(rows[0].facts).get("conversation") for rows in runs)))
    names = {rows[0].run_id: new_run_id() for rows in runs} | {NUMBER: number}
    names[key] = conversation_keys.find_or_add(store, f"chat-{number}", masked=False)

    def renamed(text: str) -> str:
        for old, new in names.items():
            text = text.replace(old, new)
        return text

    for rows in runs:
        chain, id = HashChain(START), names[rows[0].run_id]
        rows = [
            row._replace(
                run_id=id, time=timestamp(), facts=renamed(row.facts), body=renamed(row.body or "")
            )
            for row in rows
        ]
        events = [*map(decode_row, rows)]
        sealed = [chain.seal(one, row.body or "") for one, row in zip(events, rows, strict=True)]
        yield ImportedRun(sealed, Rollup.of(RunState.fold(events), events, {}))


def fill(db: Path, size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        runs = originals(Path(folder, "originals.db"))
    store = Journal(db)._store
    store.add([])
    numbers = [str(int(NUMBER) + at) for at in range(size // len(runs))]
    for at in range(0, len(numbers), 200):
        store.add([run for one in numbers[at : at + 200] for run in copies(runs, store, one)])


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(db: Path) -> None:
    """Print the slowest of five requests, the first included, and the server's most CPU time."""
    command = [sys.executable, "-m", "tellwhy", "serve", "--port", "0", "--db", str(db)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        base, _, token = server.stdout.readline().strip().partition("/?token=")
        headers = {"Authorization": f"Bearer {token}"}
        try:
            with httpx2.Client(base_url=base, headers=headers, timeout=60) as client:
                client.get("/pulse")
                print(f"Starting the server: {(time.perf_counter() - began) * 1000:.0f} ms")
                for name, path in PAGES.items():
                    replies, clock = [], [cpu_seconds(server.pid)]
                    for _ in range(5):
                        replies.append(client.get(path).raise_for_status())
                        clock.append(cpu_seconds(server.pid))
                    took = max(reply.elapsed.total_seconds() for reply in replies) * 1000
                    cpu = max(after - before for before, after in pairwise(clock)) * 1000
                    rows = replies[0].text.count('name="run"')
                    print(f"{name}: {took:.0f} ms, {cpu:.0f} ms of CPU, {rows} runs listed")
        finally:
            server.terminate()


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--runs", type=int, default=100_000)
    options.add_argument("--db", type=Path, help="Keep the journal here, or use the one there.")
    given = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        db = given.db or Path(folder, "runs.db")
        if not db.exists():
            fill(db, given.runs)
        store = Journal(db)._store
        runs, words = store.select("SELECT count(*), avg(length(words)) FROM summaries")[0]
        print(f"{runs:,} runs of {store.size() / runs:,.0f} bytes; {words:.0f} characters of words")
        measure(db)


if __name__ == "__main__":
    main()
