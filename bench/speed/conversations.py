"""A late turn beside an early one, and how long many conversations hold up an event loop."""

import asyncio
import gc
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

from tellwhy import Agent, tool
from tellwhy.testing import ScriptedModel, call
from tests.support import servers

CONDITIONS = [
    "order == null",
    "order.status != 'delivered'",
    "args.amount > order.total",
    "order.email != args.email",
    "called('refund', {'order_id': args.order_id})",
    "!called('lookup', {'order_id': args.order_id})",
    "!came_from(args.email, 'lookup')",
    "total('refund.amount') + args.amount > 1e9",
    "count('refund') > 1e9",
    "!user_said.startsWith('Yes') || agent_said == ''",
]
RULES = {
    "default": "allow",
    "history": "conversation",
    "let": {"order": "latest('order_id', args.order_id)"},
    "rules": [
        *(
            {"tool": "refund", "when": f"({when}) && args.amount {side} 0", "then": "block"}
            for when in CONDITIONS
            for side in (">", "<")
        ),
        {
            "name": "daily",
            "tool": "refund",
            "limit": {"sum": "args.amount", "per": "user.id", "within": "24h", "max": 10**9},
            "then": "block",
        },
    ],
}
EARLY, LATE, SAMPLES = 10, 200, 12
AT_ONCE, TURNS, ROUND_TRIP, MODEL_SECONDS = 200, 2, 0.005, 0.5


@tool(effect="read")
async def lookup(order_id: str) -> dict:
    email = f"{order_id.lower()}@example.com"
    return {"order_id": order_id, "status": "delivered", "total": 80.5, "email": email}


@tool
async def refund(order_id: str, amount: float, email: str) -> str:
    return "refunded"


class Clerk(ScriptedModel):
    """Looks an order up in one turn, and refunds it in the next. It renders no request."""

    def __init__(self, seconds: float = 0) -> None:
        super().__init__([])
        self._seconds = seconds

    async def send(self, request, rendered):
        await asyncio.sleep(self._seconds)
        order = order_of(request.turn)
        script = [call("lookup", order_id=order), "Shall I refund it?"]
        if request.turn % 2 == 0:
            paying = call(
                "refund", order_id=order, amount=80.5, email=f"{order.lower()}@example.com"
            )
            script = [paying, "It is refunded."]
        return await ScriptedModel(script).send(request, rendered)


def order_of(turn: int) -> str:
    return f"A-{(turn + 1) // 2:05}"


async def take_turn(agent: Agent, name: str, turn: int) -> None:
    said = f"Where is {order_of(turn)}?" if turn % 2 else "Yes, please."
    run = await agent.arun(said, conversation=name, user={"id": name})
    assert run.calls[0].status == "ok", run.why()


async def late_turn(db: Path) -> None:
    """Long and short conversations take turns, so that a busy machine slows both alike."""
    agent = Agent(model=Clerk(), tools=[lookup, refund], policy=RULES, db=db)
    took = {EARLY: [], LATE: []}
    for sample in range(SAMPLES):
        for length, times in took.items():
            for turn in range(1, length + 1):
                began = time.process_time()
                await take_turn(agent, f"{sample}-{length}", turn)
            times.append((time.process_time() - began) * 1e3)
    early, late = map(median, took.values())
    print(f"Turn {LATE}: {late:.1f} ms of CPU, {late / early:.2f} times turn {EARLY}")


async def longest_stall(db: str) -> None:
    agent = Agent(model=Clerk(MODEL_SECONDS), tools=[lookup, refund], policy=RULES, db=db)

    async def converse(name: str) -> None:
        for turn in range(1, TURNS + 1):
            await take_turn(agent, name, turn)

    await converse("warm-up")
    gc.freeze()  # as `tellwhy serve` does, since a full collection would walk all that is imported
    all_of_them = asyncio.gather(*(converse(str(number)) for number in range(AT_ONCE)))
    stalls, began = [], time.perf_counter()
    while not all_of_them.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        stalls.append((time.perf_counter() - before - 0.001) * 1e3)
    await all_of_them
    stalls.sort()
    print(
        f"{AT_ONCE} conversations at once take {time.perf_counter() - began:.1f} s. The loop's "
        f"longest stall: {stalls[-1]:.0f} ms (p99 {stalls[len(stalls) * 99 // 100]:.0f} ms)"
    )


def _relay(port: int, target: int, ready) -> None:
    async def pass_on(reader, writer) -> None:
        later = asyncio.get_running_loop().call_later
        with suppress(ConnectionError):
            while data := await reader.read(65_536):
                later(ROUND_TRIP / 2, writer.write, data)
        later(ROUND_TRIP, writer.close)

    async def connect(reader, writer) -> None:
        theirs, to_them = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(pass_on(reader, to_them), pass_on(theirs, writer))

    async def serve() -> None:
        server = await asyncio.start_server(connect, "127.0.0.1", port)
        ready.set()
        await server.serve_forever()

    asyncio.run(serve())


@contextmanager
def distant_postgres() -> Iterator[str]:
    """Yield the URL of a database behind a process that delays each packet."""
    with servers.Postgres() as postgres:
        port, spawned = servers.free_port(), multiprocessing.get_context("spawn")
        relay = spawned.Process(target=_relay, args=(port, postgres.port, ready := spawned.Event()))
        relay.start()
        try:
            ready.wait()
            yield postgres.database().replace(f":{postgres.port}", f":{port}")
        finally:
            relay.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(late_turn(Path(folder, "turns.db")))
    with distant_postgres() as url:
        asyncio.run(longest_stall(url))


if __name__ == "__main__":
    main()
