"""Workers on real PostgreSQL and Temporal servers, beside bare Temporal doing the same waiting."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from pathlib import Path

import psycopg
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from tellwhy import Journal
from tellwhy.targets import load
from tests.support.servers import Postgres, Temporal

STEPS, MODEL_SECONDS, AT_ONCE = 5, 0.2, 16
RUNS_A_WORKER, WAITING, IDLE_SECONDS = 240, 1000, 20

APP = f"""
import asyncio, base64, os
from tellwhy import Agent, tool
from tellwhy.testing import ScriptedModel, call

class Slow(ScriptedModel):
    async def send(self, request, rendered):
        await asyncio.sleep({MODEL_SECONDS})
        return await super().send(request, rendered)

@tool(effect="read")
async def lookup(n: int) -> str:
    return base64.b64encode(os.urandom(768)).decode()

async def pay(amount: int) -> str:
    return "paid"

def clerk(name, model):
    return Agent(name=name, model=model, tools=[lookup, pay], policy="policy.yaml")

busy = clerk("busy", Slow([*(call("lookup", n=n) for n in range({STEPS - 1})), "Done."]))
asking = clerk("asking", ScriptedModel([call("pay", amount=900), "Done."]))
"""
POLICY = "default: allow\nrules: [{name: large, tool: pay, when: args.amount > 500, then: ask}]"


@activity.defn
async def wait() -> float:
    for _ in range(STEPS):
        await asyncio.sleep(MODEL_SECONDS)
    return time.time()


@workflow.defn(sandboxed=False)
class Bare:
    @workflow.run
    async def run(self) -> float:
        return await workflow.execute_activity(wait, start_to_close_timeout=timedelta(minutes=5))


async def bare_worker(address: str, queue: str) -> None:
    await Worker(
        await Client.connect(address),
        task_queue=queue,
        workflows=[Bare],
        activities=[wait],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_activities=AT_ONCE,
    ).run()


@contextmanager
def processes(count: int, *arguments: str) -> Iterator[list[subprocess.Popen[bytes]]]:
    with ExitStack() as running:
        started = []
        for _ in range(count):
            process = subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL)
            started.append(running.enter_context(process))
            running.callback(process.terminate)
        yield started


def rate(ends: list[float]) -> float:
    """Over the middle three fifths, when every worker has started and none has run dry."""
    middle = sorted(ends)[len(ends) // 5 : -len(ends) // 5]
    return (len(middle) - 1) / (middle[-1] - middle[0])


async def bare_rate(address: str, workers: int) -> float:
    client, queue = await Client.connect(address), f"bare-{workers}"
    handles = [
        await client.start_workflow(Bare.run, id=f"{queue}-{n}", task_queue=queue)
        for n in range(RUNS_A_WORKER * workers)
    ]
    with processes(workers, "-m", "bench.fleet", address, queue):
        await asyncio.sleep(RUNS_A_WORKER / AT_ONCE)  # asking for results would slow the server
        while (await client.count_workflows(f"TaskQueue='{queue}' AND CloseTime IS NULL")).count:
            await asyncio.sleep(1)
    return rate([await handle.result() for handle in handles])


def column(url: str, query: str) -> list:
    with psycopg.connect(url) as connection:
        return [row[0] for row in connection.execute(query)]


def until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(1)


def submit(name: str, times: int, url: str, address: str) -> None:
    agent = load(f"app.py:{name}", None, url)
    for _ in range(times):
        agent.submit("Go on.", temporal=address)


def worker(name: str, url: str, address: str) -> tuple[str, ...]:
    return "-m", "tellwhy", "worker", f"app.py:{name}", "--db", url, "--temporal", address


def megabytes(process: subprocess.Popen[bytes]) -> float:
    pages = Path(f"/proc/{process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE") / 2**20


def idle_share(process: subprocess.Popen[bytes]) -> float:
    """Of one core."""

    def used() -> float:
        ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    time.sleep(5)
    before = used()
    time.sleep(IDLE_SECONDS)
    return (used() - before) / IDLE_SECONDS


def throughput(url: str, address: str, workers: int) -> None:
    runs = RUNS_A_WORKER * workers
    submit("busy", runs, url, address)
    log = "SELECT pg_current_wal_lsn() - '0/0'"
    logged = column(url, log)[0]
    with processes(workers, *worker("busy", url, address)) as started:
        until(lambda: column(url, "SELECT count(*) FROM wakeups") == [0])
        memory = max(map(megabytes, started))
    logged = column(url, log)[0] - logged
    ends = column(url, "SELECT ended_at FROM runs WHERE status = 'done'")
    assert len(ends) == runs and Journal(url).verify().ok
    ours = rate([datetime.fromisoformat(end).timestamp() for end in ends])
    bare, steps = asyncio.run(bare_rate(address, workers)), runs * STEPS
    print(
        f"{workers} workers: {ours:.1f} runs a second, and bare Temporal {bare:.1f} "
        f"({ours / bare:.0%}); {memory:.0f} MB a worker; a step has "
        f"{column(url, 'SELECT count(*) FROM events')[0] / steps:.1f} rows, "
        f"{Journal(url)._store.size() / steps:,.0f} bytes and {logged / steps:,.0f} of log",
        flush=True,
    )


def waiting(url: str, address: str) -> None:
    """The same worker with one waiting run, and then with many."""
    with processes(1, *worker("asking", url, address)) as (process,):
        for more, total in ((1, 1), (WAITING - 1, WAITING)):
            submit("asking", more, url, address)
            count = "SELECT count(*) FROM summaries WHERE status = 'waiting'"
            until(lambda: column(url, count) == [total])  # noqa: B023
            share = idle_share(process)
            print(
                f"{total} waiting: {share:.1%} of a core, {megabytes(process):.0f} MB", flush=True
            )


def main() -> None:
    os.environ["PYTHONPATH"] = str(Path.cwd())
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres, Temporal() as temporal:
        os.chdir(folder)
        Path("app.py").write_text(APP)
        Path("policy.yaml").write_text(POLICY)
        for workers in (1, 2, 4):
            throughput(postgres.database(), temporal.address, workers)
        waiting(postgres.database(), temporal.address)


if __name__ == "__main__":
    asyncio.run(bare_worker(*sys.argv[1:])) if sys.argv[1:] else main()
