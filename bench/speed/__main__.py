"""The cost of a step and a turn. Each figure is the median of processes that take turns."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from bench.speed.compare import compare_cpu, compare_instructions
from bench.speed.measure import PEERS, positive
from bench.speed.rivals import NO_TELEMETRY

ROUNDS = 5
LONG = ("--steps", "1000")
TOGETHER = ("--steps", "5", "--concurrency", "500", "--model-ms", "50")
OURS = [
    *(("floor-normal",), ("tellwhy",), ("tellwhy", *LONG), ("floor-full",), ("tellwhy-write",)),
    *(("floor-normal", *TOGETHER), ("tellwhy", *TOGETHER)),
]
IMPORTS = {
    "agno": "from agno.agent import Agent",
    "langgraph": "from langchain.agents import create_agent",
    "openai-agents": "from agents import Agent",
    "pydantic-ai": "from pydantic_ai import Agent",
    "smolagents": "from smolagents import ToolCallingAgent",
}
FIRST_RUN = """from tellwhy import Agent
from tellwhy.testing import ScriptedModel, call
def echo(text: str): return text
Agent(model=ScriptedModel([call("echo", text="go"), "done"]), tools=[echo]).run("go")"""


def python(*arguments: str) -> str:
    return subprocess.check_output([sys.executable, *arguments], text=True)


def measured(peer: str, *options: str) -> dict:
    return json.loads(python("-m", "bench.speed.measure", "--peer", peer, *options))


def medians(cases: list[tuple[str, ...]]) -> list[dict]:
    rounds = defaultdict(list)
    for _ in range(ROUNDS):
        for case in cases:
            rounds[case].append(measured(*case))
    numbers = [key for key, value in rounds[cases[0]][0].items() if type(value) in (int, float)]
    return [
        some[0] | {key: median(one[key] for one in some) for key in numbers}
        for some in rounds.values()
    ]


def seconds_of(code: str) -> float:
    timed = f"import time; began = time.perf_counter()\n{code}\nprint(time.perf_counter() - began)"
    return median(float(python("-c", timed)) for _ in range(ROUNDS))


def seconds_to_list() -> float:
    began = time.perf_counter()
    python("-m", "tellwhy", "runs")
    return time.perf_counter() - began


def show(row: dict, floor: dict) -> None:
    capped = " (cut short)" if row["capped"] else ""
    print(
        f"{row['peer']} {row['version']}, {row['steps']} steps{capped}: "
        f"{row['cpu_us_per_step']:,.0f} µs of CPU a step "
        f"({row['cpu_us_per_step'] / floor['cpu_us_per_step']:.1f} floors), "
        f"p99 {row['p99_us']:,.0f} µs, {row['bytes_per_step']:,} bytes",
        flush=True,
    )


def show_all() -> None:
    floor, ours, long, synced, write, few, many = medians(OURS)
    for row in (floor, ours, long, synced, write):
        show(row, floor)
    print(f"1,000 steps to 100: {long['cpu_us_per_step'] / ours['cpu_us_per_step']:.2f}")
    for name, base, row in (("A write", synced, write), ("500 runs at once", few, many)):
        print(
            f"{name}: {row['wall_s']:.2f} s, {row['wall_s'] / base['wall_s']:.1f} times the "
            f"floor's wall time, {row['peak_rss_mb']:.0f} MB, {row['errors']} errors"
        )
    adapters = [name for name in PEERS if name.endswith("-openai")]
    for options in ((), LONG):
        for peer in adapters:
            show(measured(peer, *options, "--repeat", "1", "--cap", "30"), floor)
    for peer in PEERS:
        if not (peer.startswith(("tellwhy", "floor")) or peer in adapters):
            show(measured(peer, "--repeat", "2", "--cap", "20"), floor)
    print(python("-m", "bench.speed.conversations"), end="")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TELLWHY_DB"] = f"{folder}/journal.db"
        ours_alone = {"tellwhy": "from tellwhy import Agent", "with a first run": FIRST_RUN}
        for name, code in (IMPORTS | ours_alone).items():
            print(f"Importing {name}: {seconds_of(code):.3f} s")
        print(f"tellwhy runs: {median(seconds_to_list() for _ in range(ROUNDS)):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--against", type=Path, metavar="SRC", help="only compare a step with another checkout's"
    )
    parser.add_argument("--rounds", type=positive, default=9, help="turns that each checkout takes")
    parser.add_argument("--instructions", action="store_true", help="count them, with valgrind")
    args = parser.parse_args()
    os.environ.update(NO_TELEMETRY)
    if args.against is None:
        show_all()
    elif not (args.against / "tellwhy/__init__.py").is_file():
        parser.error(f"{args.against} holds no package tellwhy. Give a checkout's src folder.")
    elif args.instructions:
        compare_instructions(args.against)
    else:
        compare_cpu(args.against, args.rounds)


if __name__ == "__main__":
    main()
