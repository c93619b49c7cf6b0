"""Measure one peer in a process of its own, and print one JSON line.

Imports, building the agent and a warm-up run are not timed. At --cap seconds the model answers
early, which flatters a peer whose cost grows with its history.
"""

import argparse
import asyncio
import json
import os
import resource
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

from bench.speed import adapters, ours
from bench.speed.floor import floor
from bench.speed.rivals import NO_TELEMETRY, agno, langgraph, openai_agents, pydantic_ai, smolagents
from bench.speed.script import SCRIPT, Script

STEPS_IN_ALL = 2000

# Peer name -> (distribution whose version is reported, context manager).
PEERS = {
    "tellwhy": ("tellwhy", ours.scripted),
    "tellwhy-write": ("tellwhy", partial(ours.scripted, effect="write")),
    "tellwhy-openai": ("tellwhy", ours.through_openai),
    "langgraph-openai": ("langgraph", adapters.langgraph),
    "pydantic-ai-openai": ("pydantic-ai-slim", adapters.pydantic_ai),
    "openai-agents-openai": ("openai-agents", adapters.openai_agents),
    "floor-normal": (None, partial(floor, synchronous="NORMAL")),
    "floor-full": (None, partial(floor, synchronous="FULL")),
    "langgraph": ("langgraph", langgraph),
    "langgraph-sqlite": ("langgraph", partial(langgraph, persist=True)),
    "langgraph-sqlite-delta": (
        "langgraph",
        partial(langgraph, persist=True, delta=True),
    ),
    "pydantic-ai": ("pydantic-ai-slim", pydantic_ai),
    "openai-agents": ("openai-agents", openai_agents),
    "openai-agents-sqlite": ("openai-agents", partial(openai_agents, persist=True)),
    "agno": ("agno", agno),
    "agno-sqlite": ("agno", partial(agno, persist=True)),
    "smolagents": ("smolagents", smolagents),
}


def stored_bytes(db: Path) -> int:
    """Return the database's logical size, which includes pages still in the WAL."""
    if not db.exists():
        return 0
    with closing(sqlite3.connect(db)) as conn:
        (pages,) = conn.execute("PRAGMA page_count").fetchone()
        (size,) = conn.execute("PRAGMA page_size").fetchone()
    return pages * size


def peak_rss_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / (2**20 if sys.platform == "darwin" else 2**10), 1)


async def measure(args: argparse.Namespace, db: Path) -> dict:
    distribution, peer = PEERS[args.peer]
    concurrent = args.concurrency > 1
    repeat = args.repeat or (1 if concurrent else max(1, STEPS_IN_ALL // args.steps))
    scripts, errors = [], []

    async with peer(db, concurrent) as run:

        async def checked(run_id, script):
            SCRIPT.set(script)
            answer = await run(run_id)
            if answer != "done" or script.tool_calls != script.asked:
                raise RuntimeError(f"run left the script: {answer!r}, {script}")

        await checked("warm-up", Script(3, 0, float("inf")))
        bytes_before = stored_bytes(db)
        wall, cpu = time.perf_counter(), time.process_time()
        deadline = wall + args.cap
        for _ in range(repeat):
            batch = []
            for _ in range(args.concurrency):
                scripts.append(Script(args.steps, args.model_ms / 1000, deadline))
                batch.append(checked(f"run-{len(scripts)}", scripts[-1]))
            results = await asyncio.gather(*batch, return_exceptions=True)
            errors += [repr(result) for result in results if result is not None]
            if time.perf_counter() > deadline:
                break
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        stored = stored_bytes(db) - bytes_before

    done = sum(script.tool_calls for script in scripts)
    gaps = sorted(b - a for script in scripts for a, b in pairwise(script.moments))
    if not done:
        raise SystemExit(f"no step finished: {errors[:1]}")
    return {
        "peer": args.peer,
        "version": version(distribution) if distribution else sqlite3.sqlite_version,
        "steps": args.steps,
        "runs": len(scripts),
        "concurrency": args.concurrency,
        "steps_done": done,
        "capped": any(s.asked < s.steps for s in scripts) and wall > args.cap,
        "cpu_us_per_step": round(cpu / done * 1e6, 1),
        "wall_us_per_step": round(wall / done * 1e6, 1),
        "p99_us": round(gaps[len(gaps) * 99 // 100] * 1e6, 1),
        "bytes_per_step": round(stored / done),
        "cpu_s": round(cpu, 3),
        "wall_s": round(wall, 3),
        "peak_rss_mb": peak_rss_mb(),
        "errors": len(errors),
        "first_error": errors[0][:200] if errors else None,
    }


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", required=True, choices=PEERS)
    parser.add_argument("--steps", type=positive, default=100, help="steps per run")
    parser.add_argument(
        "--repeat", type=positive, help="batches (default: about 2,000 steps in all)"
    )
    parser.add_argument("--concurrency", type=positive, default=1, help="runs at once")
    parser.add_argument("--model-ms", type=float, default=0, help="model latency")
    parser.add_argument("--cap", type=float, default=60, help="time cap in seconds")
    args = parser.parse_args()
    os.environ.update(NO_TELEMETRY)  # Before any peer is imported.
    with tempfile.TemporaryDirectory() as folder:
        result = asyncio.run(measure(args, Path(folder) / "peer.db"))
    print(json.dumps(result))
    return 1 if result["errors"] else 0


if __name__ == "__main__":
    sys.exit(main())
