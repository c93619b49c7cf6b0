"""Check a conversation's page against real conversations, and time that of a long one.

The conversations are those of tau-bench, AgentRx and tau2-bench. What a page must show is read from
their own messages, and what must light up from the journal's SQL.
"""

import argparse
import gzip
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from html.parser import HTMLParser
from pathlib import Path
from sqlite3 import connect
from typing import Any, NamedTuple

import httpx2
from playwright.sync_api import Page, sync_playwright

from bench.viewer import fill
from tellwhy import Agent, Journal, tool
from tellwhy.testing import ScriptedModel, call
from tellwhy.text.json_text import Json, as_text, flatten

VALUES_A_PAGE = 5
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
LIT = """() => {
  const marks = document.querySelectorAll("mark"), mark = marks[0];
  if (marks.length !== 1) return null;
  const field = mark.closest("[data-field], .label"), before = new Range();
  before.setStart(field, 0);
  before.setEndBefore(mark);
  const box = mark.getClientRects()[0];
  const top = box && document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
  return {
    at: mark.closest("[data-text]").dataset.text, field: field.dataset.field ?? null,
    text: mark.textContent, before: String(before),
    seen: mark.contains(top ?? null),
  };
}"""


class Transcript(HTMLParser):
    """A page's messages, calls and results, in their order there."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.found: list[list[str]] = []
        self._open: tuple[str, int] | None = None  # the element being read, and its depth
        self._role = ""
        self.feed(html[html.index('<div class="transcript">') : html.index("<aside")])

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        if self._open:
            self._open = self._open[0], self._open[1] + (tag == self._open[0])
        elif "data-role" in given:
            self._role = str(given["data-role"])
        elif given.get("class") == "markdown":
            self._begin("assistant", tag)
        elif "data-call" in given:
            self._begin("call", tag)
        elif "data-text" in given:
            self._begin(self._role or "tool", tag)

    def handle_endtag(self, tag: str) -> None:
        if self._open and tag == self._open[0]:
            self._open = (tag, self._open[1] - 1) if self._open[1] else None

    def handle_data(self, data: str) -> None:
        if self._open:
            self.found[-1][1] += data

    def _begin(self, kind: str, tag: str) -> None:
        self.found.append([kind, ""])
        self._open, self._role = (tag, 0), ""


def as_data(text: str) -> Any:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict | list):
            return value
    return text


def in_record(messages: list[Json]) -> Iterator[tuple[str, str]]:
    """Yield what happened. Each result follows its call."""
    for at, message in enumerate(messages):
        if message["role"] in ("user", "assistant") and message["content"]:
            yield message["role"], message["content"]
        for made in message.get("tool_calls") or ():
            yield "call", made["function"]["name"]
            yield "tool", result_of(made, messages[at:])


def result_of(made: Json, later: list[Json]) -> str:
    return next(one["content"] for one in later if one.get("tool_call_id") == made["id"])


def is_in_order(html: str, messages: list[Json]) -> bool:
    """Compare a reply's letters, as Markdown takes its signs, and the first value of JSON."""

    def same(kind: str, shown: str, said: str) -> bool:
        is_a_tree = kind == "tool" or (kind == "assistant" and as_data(said) is not said)
        if kind == "assistant" and not is_a_tree:
            said = re.sub(r"```\w+", "", said)  # a fence's language is no text
            return re.findall(r"[^\W\d_]", shown) == re.findall(r"[^\W\d_]", said)
        if is_a_tree:
            return as_text(next(flatten(as_data(said)), ("", said))[1])[:200] in shown
        return shown.split() == said.split()

    shown, said = Transcript(html).found, [*in_record(messages)]
    return len(shown) == len(said) and all(
        kind == role and same(kind, text, content)
        for (kind, text), (role, content) in zip(shown, said, strict=True)
    )


class Value(NamedTuple):
    step: int
    call: str
    path: str
    source: Json


def traced_values(db: Path, run_id: str) -> list[Value]:
    with closing(connect(db)) as journal:
        query = "SELECT step, call_id, sources FROM tool_calls WHERE run_id = ? ORDER BY call_id"
        calls = journal.execute(query, [run_id]).fetchall()
    return [
        Value(step, id, path, source)
        for step, id, sources in calls
        for path, source in json.loads(sources or "{}").items()
        if "at" in source
    ]


def texts_in(messages: list[Json]) -> dict[str, str]:
    """Return a log's texts under the names that a source's `at` has for them."""
    texts, step, heard = {"instructions": messages[0]["content"]}, 0, 0
    for at, message in enumerate(messages[1:], 1):
        if message["role"] == "assistant":
            step, heard = step + 1, 0
            for number, made in enumerate(message.get("tool_calls") or (), 1):
                texts[f"c{step:05}{number:03}"] = result_of(made, messages[at:])
        elif message["role"] == "user":
            texts["request" if at == 1 else f"message-{step}-{heard}"] = message["content"]
            heard += 1
    return texts


def lights_its_source(page: Page, value: Value, texts: dict[str, str]) -> bool:
    """Click it. The recorded characters alone must light up, and be in sight."""
    source, field = value.source, value.source.get("field", "")
    if "in_key" in source:
        whole = field.rpartition(".")[2]
    else:
        whole = str(dict(flatten(as_data(texts[source["at"]])))[field])
    start, end = source.get("span", (0, len(whole)))
    page.evaluate("step => location.hash = `step-${step}`", value.step)  # which unfolds it
    page.locator(f'[data-argument="{value.call} {value.path}"] a.value').click()
    lit = page.evaluate(LIT)
    return bool(
        lit
        and (lit["at"], lit["text"], lit["seen"]) == (source["at"], whole[start:end], True)
        and lit["field"] == (None if "in_key" in source else field)
        and lit["before"].endswith(whole[max(start - 40, 0) : start])
        and lit["text"][:90] in source.get("near", source.get("quote", ""))
    )


def imported(records: list[Json], folder: Path) -> dict[str, Json]:
    """Import the logs into `journal.db`, and return each under its run's id."""
    logs, by_name = folder / "logs.jsonl", {one["id"]: one["messages"] for one in records}
    lines = (json.dumps({"id": name, "messages": said}) for name, said in by_name.items())
    logs.write_text("\n".join(lines), encoding="utf-8")
    runs = Journal(folder / "journal.db").import_runs(logs).runs
    return {run["id"]: by_name[run["external_id"]] for run in runs}


@contextmanager
def served(db: Path) -> Iterator[tuple[httpx2.Client, str, int]]:
    """Yield a client, the address for a browser, and the server's process id."""
    command = [sys.executable, "-m", "tellwhy", "serve", "--port", "0", "--db", str(db)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        base, _, token = (address := server.stdout.readline().strip()).partition("/?token=")
        try:
            with httpx2.Client(
                base_url=base, headers={"Authorization": f"Bearer {token}"}
            ) as client:
                client.get("/pulse", timeout=60)
                yield client, address, server.pid
        finally:
            server.terminate()


def check(records: list[Json], folder: Path, wanted: int) -> None:
    runs, db, draw = imported(records, folder), folder / "journal.db", random.Random(0)
    with served(db) as (client, address, _), sync_playwright() as playwright:
        wrong = [id for id in runs if not is_in_order(client.get(f"/runs/{id}").text, runs[id])]
        print(f"In the record's order: {len(runs) - len(wrong)} of {len(runs)} pages", *wrong)
        program = shutil.which("chromium") or shutil.which("google-chrome")
        page = playwright.chromium.launch(executable_path=program, args=QUIET).new_page()
        page.goto(address)
        clicked, missed = 0, []
        for id in draw.sample([*runs], len(runs)):
            values = traced_values(db, id)
            if values := draw.sample(values, min(len(values), VALUES_A_PAGE, wanted - clicked)):
                page.goto(str(client.base_url.join(f"/runs/{id}")))
                texts, clicked = texts_in(runs[id]), clicked + len(values)
                missed += ((id, one) for one in values if not lights_its_source(page, one, texts))
        print(f"Lit up their recorded source: {clicked - len(missed)} of {clicked} values", *missed)


@tool(effect="read")
async def lookup_order(order_id: str) -> dict[str, object]:
    lines = [{"item": "desk lamp", "price": 30}, {"item": "bulb", "price": 12.5}]
    return {"order_id": order_id, "status": "delivered", "total": 42.5, "lines": lines}


@tool
async def refund(order_id: str, amount: float) -> dict[str, object]:
    return {"status": "refunded", "receipt": f"R-7{order_id[2:]}"}


def converse(db: Path, turns: int) -> str:
    """Look an order up in one turn and refund it in the next. Return the last turn's id."""
    why, said = {"reason": "The customer asked for it.", "confidence": 0.9}, []
    for order in (f"A-{1000 + number}" for number in range(turns // 2)):
        found = f"Order **{order}** was delivered:\n\n- desk lamp, $30\n- bulb, $12.50"
        paying = call("refund", order_id=order, amount=42.5, _why=why)
        said += [
            (f"Where is order {order}?", [call("lookup_order", order_id=order, _why=why), found]),
            ("It is damaged. Refund it.", [paying, f"I have refunded $42.50 for order {order}."]),
        ]
    model = ScriptedModel.conversation(*(script for _, script in said))
    agent = Agent(name="support", model=model, tools=[lookup_order, refund], db=db)
    return [agent.run(message, conversation="long").id for message, _ in said][-1]


def cpu_seconds(process: int) -> float:
    ticks = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def time_page(db: Path) -> None:
    path, took = f"/runs/{converse(db, 100)}", []
    with served(db) as (client, _, server):
        for _ in range(11):
            began, cpu = time.perf_counter(), cpu_seconds(server)
            size = len(client.get(path).raise_for_status().content)
            took.append(((time.perf_counter() - began) * 1000, (cpu_seconds(server) - cpu) * 1000))
    walls, cpus = (sorted(one) for one in zip(*took[1:], strict=True))
    print(f"100 turns, {size // 1024} KB. A new server's first request:", end=" ")
    print("{:.0f} ms, with {:.0f} ms of CPU".format(*took[0]))
    print(f"  The next ten: median {walls[5]:.0f} ms, slowest {walls[-1]:.0f} ms;", end=" ")
    print(f"CPU median {cpus[5]:.0f} ms, slowest {cpus[-1]:.0f} ms")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("data", type=Path, help="the folder that has conversations/runs.jsonl.gz")
    options.add_argument("--values", type=int, default=500)
    options.add_argument("--runs", type=int, default=100_000, help="beside the long conversation")
    given = options.parse_args()
    with gzip.open(given.data / "conversations/runs.jsonl.gz", "rt", encoding="utf-8") as lines:
        records = [*map(json.loads, lines)]
    with tempfile.TemporaryDirectory() as name:
        check(records, Path(name), given.values)
        fill(large := Path(name, "large.db"), given.runs)
        time_page(large)


if __name__ == "__main__":
    main()
