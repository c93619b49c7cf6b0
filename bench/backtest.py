"""Time a backtest, beside the time that recording its calls took."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tellwhy import Agent, tool
from tellwhy.testing import ScriptedModel, call

POLICY = """
default: allow
rules:
  - {name: looked, tool: refund, when: "!called('lookup', {'order': args.order})", then: block}
  - {name: own-card, tool: refund, when: "!came_from(args.card, 'lookup')", then: block}
  - {name: guessed, tool: refund, when: source.amount == 'none', then: block}
  - {name: budget, tool: refund, when: "total('refund.amount') + args.amount > 350", then: ask}
  - {name: role, when: user.role != 'support', then: block}
"""
CALLS_A_RUN = 10


@tool(effect="read")
async def lookup(order: str) -> dict[str, object]:
    return {"total": 80, "card": f"visa_{order[2:]}77", "notes": "Left at the door. " * 10}


@tool(effect="read")  # so that filling the journal does not wait for the disk
async def refund(order: str, card: str, amount: float) -> str:
    return "refunded"


def backtest(folder: Path, calls: int) -> None:
    orders = [f"A-{100 + number}" for number in range(CALLS_A_RUN // 2)]
    script = [
        made
        for order in orders
        for made in (
            call("lookup", order=order),
            call("refund", order=order, card=f"visa_{order[2:]}77", amount=80),
        )
    ]
    agent = Agent(model=ScriptedModel([*script, "Done."]), tools=[lookup, refund], db=folder / "db")
    began = time.perf_counter()
    for _ in range(calls // CALLS_A_RUN):
        agent.run(f"Refund {', '.join(orders)}.", user={"role": "support"})
    recording = time.perf_counter() - began
    (folder / "policy.yaml").write_text(POLICY)
    command = [sys.executable, "-m", "tellwhy", "backtest", "policy.yaml", "--db", "db", "--json"]
    began = time.perf_counter()
    changes = json.loads(
        subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    )
    took = time.perf_counter() - began
    assert len(changes) == calls // CALLS_A_RUN
    print(f"Backtest of {calls:,} calls: {took:.1f} s, {took / recording:.0%} of recording them.")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--calls", type=int, default=100_000)
    calls = options.parse_args().calls
    with tempfile.TemporaryDirectory() as folder:
        backtest(Path(folder), calls)


if __name__ == "__main__":
    main()
