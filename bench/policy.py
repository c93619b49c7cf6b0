"""What a ten-rule policy costs a call, when all ten rules cover it and none ends the work early."""

import statistics
import tempfile
import time
import timeit
from pathlib import Path

from tellwhy import Agent, tool
from tellwhy.gate.gate import Gate, judgement_of
from tellwhy.policy.call_history import CallHistory
from tellwhy.testing import ScriptedModel, call

CONDITIONS = [
    "args.amount > 500",
    "args.amount <= 0",
    "user.role != 'finance' && args.amount > 200",
    "!(args.currency in ['EUR', 'USD'])",
    "!args.order_id.matches('^A-[0-9]+$')",
    "!called('lookup_order', {'order_id': args.order_id})",
    "total('refund.amount') + args.amount > 1000000",
    "source.amount == 'none'",
    "confidence < 0.5",
    "!args.email.endsWith('@example.com')",
]
ORDERS = 500


@tool(effect="read")
async def lookup_order(order_id: str) -> dict:
    return {"total": 80.5, "email": "ann@example.com"}


@tool(effect="read")  # so that no wait for the disk comes between the measurements
async def refund(order_id: str, amount: float, currency: str, email: str) -> str:
    return "refunded"


def main() -> None:
    script, times = [], []
    for number in range(ORDERS):
        order, why = f"A-{number}", {"confidence": 0.9}
        details = {"amount": 80.5, "currency": "EUR", "email": "ann@example.com"}
        script.append(call("lookup_order", order_id=order))
        script.append(call("refund", order_id=order, **details, _why=why))
    assess, add, upkeep, repeated = Gate.assess, CallHistory.add, [], []

    def timed_upkeep(history, *calls):
        began = time.perf_counter()
        add(history, *calls)
        upkeep.append((time.perf_counter() - began) * 1e6)

    def timed(gate, proposal, answers):
        def judge():
            return judgement_of(assessed := assess(gate, proposal, answers), None), assessed

        began = time.perf_counter()
        verdict, assessed = judge()
        if proposal.call.tool == "refund":
            times.append((time.perf_counter() - began) * 1e6)
            assert verdict.verdict == "allow", verdict
            if len(times) == ORDERS:
                repeated.append(timeit.timeit(judge, number=1000) * 1000)
        return assessed

    Gate.assess, CallHistory.add = timed, timed_upkeep
    with tempfile.TemporaryDirectory() as folder:
        rules = (f'  - {{tool: refund, when: "{text}", then: block}}' for text in CONDITIONS)
        policy = Path(folder, "policy.yaml")
        policy.write_text("\n".join(["default: allow", "rules:", *rules]))
        agent = Agent(
            model=ScriptedModel([*script, "done"]),
            tools=[lookup_order, refund],
            policy=policy,
            db=Path(folder, "bench.db"),
            max_steps=len(script) + 1,
        )
        began = time.perf_counter()
        assert agent.run("Refund them all.", user={"role": "support"}).answer == "done"
        step = ((time.perf_counter() - began) * 1e6 - repeated[0] * 1000) / len(script)
    times = [judging + kept for judging, kept in zip(times, upkeep[2::4], strict=True)]
    median, tenth = statistics.median(times), len(times) // 10
    print(f"{len(CONDITIONS)} rules, timed inside a run of {len(script):,} steps")
    print(f"median {median:.0f} µs a call, mean {statistics.mean(times):.0f} µs", end=", ")
    print(f"p99 {statistics.quantiles(times, n=100)[-1]:.0f} µs")
    print(f"{median / step:.0%} of a step's {step:.0f} µs")
    print(f"{repeated[0]:.0f} µs when one call is judged over and over, with warm caches")
    growth = statistics.median(times[-tenth:]) / statistics.median(times[:tenth])
    print(f"the last tenth of the run costs {growth:.2f} times the first")


if __name__ == "__main__":
    main()
