"""What a step costs in this checkout, beside what it costs in another."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

SOURCE = Path(__file__).absolute().parents[2] / "src"
STEPS = 100


def compare_cpu(other: Path, rounds: int) -> None:
    """Print the medians of processes that take turns, and the ratio within a round."""
    pairs = [(_cpu(SOURCE), _cpu(other)) for _ in range(rounds)]
    here, there = map(median, zip(*pairs, strict=True))
    ratios = [ours / theirs for ours, theirs in pairs]
    print(f"A step: {here:,.0f} µs of CPU here, {there:,.0f} in {other}")
    print(f"Ratio: {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f}, {rounds} rounds)")


def compare_instructions(other: Path) -> None:
    """Print what two more runs add to a process, which leaves out its start."""
    here, there = (
        (_instructions(source, runs=3) - _instructions(source, runs=1)) / (2 * STEPS)
        for source in (SOURCE, other)
    )
    print(f"A step: {here:,.0f} instructions here, {there:,.0f} in {other}")
    print(f"Ratio: {here / there:.3f}")


def _cpu(source: Path) -> float:
    return json.loads(_measure(source, runs=20))["cpu_us_per_step"]


def _instructions(source: Path, runs: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        counts = Path(folder, "counts")
        callgrind = ("valgrind", "--quiet", "--tool=callgrind", f"--callgrind-out-file={counts}")
        _measure(source, runs, under=callgrind)
        return int(re.findall(rb"(?m)^totals: (\d+)", counts.read_bytes())[0])


def _measure(source: Path, runs: int, under: tuple[str, ...] = ()) -> bytes:
    command = [*under, sys.executable, "-m", "bench.speed.measure", "--peer", "tellwhy"]
    options = ["--steps", str(STEPS), "--repeat", str(runs), "--cap", "3600"]
    environment = os.environ | {"PYTHONPATH": str(source.absolute()), "PYTHONHASHSEED": "0"}
    return subprocess.check_output([*command, *options], env=environment)
