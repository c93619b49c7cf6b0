"""Workers as processes of their own, and the agents that they work for."""

import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.governed import ASK_LARGE, policy
from support.journal import column
from support.processes import until
from tellwhy.targets import load

APP = """
import asyncio, os, time
from datetime import timedelta
from pathlib import Path
from tellwhy import Agent, tool
from tellwhy.testing import ScriptedModel, call

def note(what):
    with open("ledger", "a") as ledger:
        print(what, os.getpid(), file=ledger)

async def held(name):
    while Path(f"hold-{name}").exists() or Path(f"hold-{name}-{os.getpid()}").exists():
        await asyncio.sleep(0.02)

@tool(effect="read")
async def look(idempotency_key: str):
    note(f"look {idempotency_key}")
    await held("look")
    return "seen"

async def refund(amount: float, idempotency_key: str):
    note(f"refund {idempotency_key}")
    await held("refund")
    return "refunded"

@tool(effect="read")
async def crash():
    note("crash -")
    os._exit(9)

def clerk(name, *calls, **settings):
    script, tools = ScriptedModel([*calls, "Finished."]), [look, refund, crash]
    return Agent(name=name, model=script, tools=tools, policy="policy.yaml", **settings)

small = clerk("small", call("look"), call("refund", amount=5), call("look"))
large = clerk("large", call("refund", amount=900))
hasty = clerk("hasty", call("refund", amount=900), approval_expiry=timedelta(seconds=2))
fatal = clerk("fatal", call("crash"))
script = ScriptedModel([call("small", task="Go"), call("large", task="Go"), "Both."])
boss = Agent(name="boss", model=script, tools=[small, large])
"""


class Fleet:
    def __init__(self, address, running):
        self.address = address
        self._running = running
        policy(ASK_LARGE)
        Path("app.py").write_text(APP)

    def submit(self, name, times=1):
        agent = load(f"app.py:{name}")
        return [agent.submit("A secret request.", temporal=self.address).id for _ in range(times)]

    def worker(self, *names, options=(), ready=True):
        targets = [f"app.py:{name}" for name in names]
        command = [sys.executable, "-m", "tellwhy", "worker", *targets, *options]
        with Path("starting.log").open("w") as log:
            process = subprocess.Popen([*command, "--temporal", self.address], stderr=log)
        process.log = Path("starting.log").rename(f"{process.pid}.log")
        self._running.callback(process.wait)
        self._running.callback(process.send_signal, signal.SIGKILL)
        until(lambda: not ready or "Working for" in process.log.read_text(), process)
        return process


@contextmanager
def fleet_at(temporal):
    with ExitStack() as running:
        yield Fleet(temporal.address, running)


def calls(tool, process=None):
    """The idempotency key of each time that the tool really ran."""
    rows = map(
        str.split, Path("ledger").read_text().splitlines() if Path("ledger").exists() else ()
    )
    return [
        key
        for name, key, pid in rows
        if name == tool and (process is None or pid == str(process.pid))
    ]


def statuses():
    return sorted(column("SELECT status FROM summaries WHERE is_child = 0"))


def settle(*expected):
    until(lambda: statuses() == sorted(expected))
