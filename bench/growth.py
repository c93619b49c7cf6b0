"""Time and memory at a usual size and at ten times that, for each way in which a job can grow.

Arguments pick the jobs that have one of them in their name.
"""

import json
import sys
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tellwhy import Agent, Journal, Workflow, tool
from tellwhy.models import OpenAIModel
from tellwhy.testing import ScriptedModel, call


@tool(effect="read")
async def lookup(order_id: str, rows: int = 1) -> list[dict[str, object]]:
    return [{"id": f"{order_id}-{n}", "note": "一把茶壶, sent", "total": n} for n in range(rows)]


def work(db: Path, script: list, prompt: str = "Look up A-1.", runs: int = 1, **settings) -> None:
    """Run it, explain it, query it and prove it."""
    model = ScriptedModel([*script, "Seen."])
    agent = Agent(model=model, tools=[lookup], db=db, max_steps=10**6, **settings)
    for _ in range(runs):
        assert agent.run(prompt).status == "done"
    journal = Journal(db)
    assert journal.run("last").why() and journal.stats() and journal.verify().ok


def looking(count: int) -> list:
    return [call("lookup", order_id=f"A-{n}") for n in range(count)]


def saved(db: Path, document: object) -> Path:
    (file := db.with_suffix(".json")).write_text(json.dumps(document))  # which is YAML too
    return file


def policy(db: Path, *conditions: str) -> Path:
    rules = [{"when": condition, "then": "block"} for condition in conditions]
    return saved(db, {"default": "allow", "rules": rules})


def states(db: Path, count: int) -> None:
    def step(n: int) -> dict:
        own = tool(lookup.function, name=f"lookup{n}", effect="read")
        return {"tool": own, "with": {"order_id": "${{ input }}"}, "next": f"s{n + 1}"}

    chart = {f"s{n}": step(n) for n in range(count)} | {f"s{count}": {"end": "Seen."}}
    assert Workflow(start="s0", states=chart, db=db).run("A-1").answer


def imported(db: Path, document: object) -> None:
    done = Journal(db).import_runs(saved(db, document))
    assert done.runs and not done.problems


def asking(numbers: range) -> dict:
    calls = [{"name": "lookup", "arguments": {"order_id": f"A-{n}"}} for n in numbers]
    return {"role": "assistant", "tool_calls": calls}


def message(count: int) -> dict:
    results = [{"role": "tool", "content": f"A-{n} is sent."} for n in range(count)]
    return {"messages": [{"role": "user", "content": "Look."}, asking(range(count)), *results]}


def trace(steps: int) -> dict:
    """With no call ids, and no results in its requests."""

    def span(number: int, operation: str, key: str, value: str) -> dict:
        fields = {"gen_ai.operation.name": operation, key: value}
        listed = [{"key": key, "value": {"stringValue": one}} for key, one in fields.items()]
        times = {"startTimeUnixNano": number * 10**9, "endTimeUnixNano": number * 10**9 + 1}
        return {"traceId": "ab", "spanId": f"{number:x}", "attributes": listed, **times}

    spans = []
    for n in range(1, steps + 1):
        said = json.dumps([asking(range(n, n + 1))])
        spans.append(span(2 * n, "chat", "gen_ai.output.messages", said))
        spans.append(span(2 * n + 1, "execute_tool", "gen_ai.tool.name", "lookup"))
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def streamed(db: Path, chunks: int) -> None:
    """From a loopback server, through the SDK."""
    parts = [{"delta": {"content": "一把茶壶, sent. "}}] * chunks + [{"finish_reason": "stop"}]
    body = "".join(f"data: {json.dumps({'choices': [part]})}\n\n" for part in parts).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        list(Agent(model=OpenAIModel("m", base_url=url, api_key="-"), db=db).stream("Go."))
    assert Journal(db).run("last").answer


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
    "calls in a step, under a policy that adds them up": (
        90,
        lambda db, n: work(db, [looking(n)], policy=policy(db, "total('lookup.rows') < 0")),
    ),
    "masked values": (
        1000,
        lambda db, n: work(db, [call("lookup", order_id="B", rows=n)], mask={"ROW": r"B-\d+"}),
    ),
    "rules in a policy": (
        100,
        lambda db, n: work(
            db, looking(3), policy=policy(db, *(f"args.rows == -{k}" for k in range(n)))
        ),
    ),
    "states in a workflow": (190, states),
    "steps in an imported trace": (500, lambda db, n: imported(db, trace(n))),
    "calls in an imported message": (500, lambda db, n: imported(db, message(n))),
    "chunks in a streamed reply": (8000, streamed),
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
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        cost(job, 2)
        (seconds, peak), (longer, higher) = cost(job, size), cost(job, size * 10)
        print(
            f"{name}, {size:,} to {size * 10:,}: {longer / seconds:.1f} times the time "
            f"({longer:.2f} s), and {higher / peak:.1f} times the memory"
        )


if __name__ == "__main__":
    main()
