"""Time and memory at a usual size and at ten times that, for each way in which a job can grow."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from tellwhy import Agent, Journal, tool
from tellwhy.testing import ScriptedModel, call


@tool(effect="read")
async def lookup(order_id: str, rows: int = 1) -> list[dict[str, object]]:
    return [{"id": f"{order_id}-{n}", "note": "一把茶壶, sent", "total": n} for n in range(rows)]


def work(db: Path, script: list, prompt: str = "Look up A-1.", runs: int = 1) -> None:
    """Run it, explain it, query it and prove it."""
    agent = Agent(model=ScriptedModel([*script, "Seen."]), tools=[lookup], db=db, max_steps=10**6)
    for _ in range(runs):
        assert agent.run(prompt).status == "done"
    journal = Journal(db)
    assert journal.run("last").why() and journal.stats() and journal.verify().ok


def looking(count: int) -> list:
    return [call("lookup", order_id=f"A-{n}") for n in range(count)]


JOBS: dict[str, tuple[int, Callable[[Path, int], None]]] = {
    "steps in a run": (200, lambda db, n: work(db, looking(n))),
    "calls in a step": (90, lambda db, n: work(db, [looking(n)])),
    "rows in a result": (
        2000,
        lambda db, n: work(db, [call("lookup", order_id="B", rows=n), *looking(3)]),
    ),
    "sentences in a prompt": (
        2000,
        lambda db, n: work(db, looking(3), "Order 17 cost $4.50 on 3 May. " * n),
    ),
    "runs in a journal": (100, lambda db, n: work(db, looking(2), runs=n)),
}


def cost(job: Callable[[Path, int], None], size: int) -> tuple[float, int]:
    """CPU seconds, and then in a second pass the peak of allocated bytes."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        job(Path(folder, "timed.db"), size)
        seconds = time.process_time() - began
        tracemalloc.start()
        job(Path(folder, "traced.db"), size)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return seconds, peak


def main() -> None:
    for name, (size, job) in JOBS.items():
        cost(job, 2)
        (seconds, peak), (longer, higher) = cost(job, size), cost(job, size * 10)
        print(
            f"{name}, {size:,} to {size * 10:,}: {longer / seconds:.1f} times the time "
            f"({longer:.2f} s), and {higher / peak:.1f} times the memory"
        )


if __name__ == "__main__":
    main()
