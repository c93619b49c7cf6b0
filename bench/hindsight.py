"""Time a backtest, and compare `reflect`'s root causes with the labels of AgentRx's authors."""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from bench.findings import as_openai
from tellwhy import Agent, Journal, tool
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


def root_causes(data: Path, folder: Path, model: str | None) -> None:
    def read(name: str) -> list[dict]:
        with gzip.open(data / "agentrx_tau" / name) as lines:
            return [*map(json.loads, lines)]

    runs = {run["task_id"]: run["traj"] for run in read("failed.jsonl.gz")}
    journal, labelled, named = Journal(folder / "agentrx"), [], []
    for label in read("labels.jsonl.gz"):
        messages = [*map(as_openai, runs[label["trajectory_id"]])]
        (folder / "run.json").write_text(json.dumps({"messages": messages}))
        run = journal.import_runs(folder / "run.json").runs[0]["id"]
        journal.feedback(run, good=False, by="its reward")
        report = journal.reflect(run, model=model)
        # The labels count messages from 1, and a step is one of the assistant's.
        places = [at for at, one in enumerate(messages, 1) if one["role"] == "assistant"]
        steps = {one["failure_id"]: one["step_number"] for one in label["failures"]}
        labelled.append(steps[label["root_cause"]["failure_id"]])
        named.append(places[report["root_cause"]["step"] - 1])
        print(labelled[-1], named[-1], report["root_cause"]["method"], report["model_error"] or "")
    right = sum(a == b for a, b in zip(labelled, named, strict=True))
    constant = Counter(labelled).most_common(1)[0][1]
    print(f"Root cause exact: {right} of {len(labelled)}. The best constant guess: {constant}.")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("data", type=Path, help="The folder that holds agentrx_tau.")
    options.add_argument("--calls", type=int, default=100_000, help="0 skips the backtest.")
    options.add_argument("--model", help="A reviewer for reflect. Default: none.")
    given = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root_causes(given.data, Path(folder), given.model)
        if given.calls:
            backtest(Path(folder), given.calls)


if __name__ == "__main__":
    main()
