"""What a workflow's transition costs, and how long four branches take, with the journal on."""

import asyncio
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path

from tellwhy import Agent, Workflow, tool
from tellwhy.testing import ScriptedModel, call

ROUNDS = 7


@tool(effect="read")
async def add_one(number: int) -> int:
    return number + 1


def transition(db: Path, count: int) -> float:
    """Milliseconds each. With the call of a tiny tool, and the run's start and end."""
    again = {"when": f"result < {count}", "to": "count"}
    states = {
        "count": {
            "tool": add_one,
            "with": {"number": "${{ visits.count }}"},
            "next": [again, "done"],
        },
        "done": {"end": "${{ result }}"},
    }
    workflow = Workflow(start="count", states=states, db=db)
    began = time.perf_counter()
    assert workflow.run("Count").answer == count
    return (time.perf_counter() - began) / count * 1000


def write() -> None:
    time.sleep(1)


async def async_write() -> None:
    await asyncio.sleep(1)


def branches(db: Path, action: dict[str, object]) -> float:
    """Seconds for a whole run of four branches, each of which takes one."""
    states = {
        "fan": {"parallel": dict.fromkeys("abcd", action), "next": "done"},
        "done": {"end": "ok"},
    }
    workflow = Workflow(start="fan", states=states, db=db)
    began = time.perf_counter()
    assert workflow.run("Go").status == "done"
    return time.perf_counter() - began


def floor(db: Path, count: int = 1000) -> float:
    """Three rows and a commit in bare SQLite, which is what a transition stores."""
    connection = sqlite3.connect(db)
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; CREATE TABLE IF NOT EXISTS t (x)"
    )
    began = time.perf_counter()
    for _ in range(count):
        with connection:
            connection.executemany("INSERT INTO t VALUES (?)", [("x" * 300,)] * 3)
    took = time.perf_counter() - began
    connection.close()
    return took / count * 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        db = Path(name) / "runs.db"
        transition(db, 10)
        rounds = [
            (transition(db, 100), transition(db, 1000), floor(Path(name) / "floor.db"))
            for _ in range(ROUNDS)
        ]
        child = Agent(name="child", model=ScriptedModel([call("write"), "Done."]), tools=[write])
        actions: dict[str, dict[str, object]] = {
            "sync writes": {"tool": write},
            "async writes": {"tool": async_write},
            "agents that write": {"agent": child},
        }
        for what, action in actions.items():
            times = [branches(db, action) for _ in range(ROUNDS)]
            median, slowest = statistics.median(times), max(times)
            print(f"Four {what} of one second: {median:.3f} s, and at most {slowest:.3f} s.")
    short, long, bare = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"A transition: {short:.2f} ms at 100, {long:.2f} ms at 1,000 ({long / short:.2f} times)."
    )
    print(f"Bare SQLite: {bare:.3f} ms, so a transition is {long / bare:.0f} times that.")


if __name__ == "__main__":
    main()
