"""The viewer's pages over a journal of 100,000 runs, beside the same pages over a small one."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

from tellwhy import Agent, ToolError, tool
from tellwhy.testing import ScriptedModel, call


@tool(effect="read")
async def lookup_order(order_id: str) -> dict[str, object]:
    if order_id == "none":
        raise ToolError("There is no such order.")
    return {"item": "desk lamp", "total": 42.5}


def fill(db: Path, size: int) -> None:
    """Real runs of ten agents, of which one fails each time."""
    scripts = (
        [call("lookup_order", order_id="A-100" if n else "none"), "Seen."] for n in range(10)
    )
    agents = [
        Agent(name=f"agent-{n}", model=ScriptedModel(script), tools=[lookup_order], db=db)
        for n, script in enumerate(scripts)
    ]
    for number in range(size):
        agents[number % 10].run(f"What did I pay for order A-100? This is request {number}.")


def timed(db: Path) -> dict[str, float]:
    """In milliseconds: the slowest of five requests, the first included."""
    command = [sys.executable, "-m", "tellwhy", "serve", "--port", "0", "--db", str(db)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        base, _, token = server.stdout.readline().strip().partition("/?token=")
        with httpx2.Client(base_url=base, headers={"Authorization": f"Bearer {token}"}) as client:
            client.get("/pulse")
            times = {"start": (time.perf_counter() - began) * 1000}
            paths = ("/", "/runs/last", "/metrics", "/?q=nowhere", "/?status=failed", "/failures")
            for path in (*paths, "/approvals", "/overview"):
                replies = [client.get(path).raise_for_status() for _ in range(5)]
                times[path] = max(reply.elapsed.total_seconds() * 1000 for reply in replies)
        server.terminate()
    return times


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--runs", type=int, default=100_000)
    size = options.parse_args().runs
    with tempfile.TemporaryDirectory() as name:
        small, large = Path(name, "small.db"), Path(name, "large.db")
        fill(small, 100)
        fill(large, size)
        few, many = timed(small), timed(large)
    for path, took in many.items():
        print(f"{path}: {took:.0f} ms at {size:,} runs, {took / few[path]:.1f} times that at 100")


if __name__ == "__main__":
    main()
